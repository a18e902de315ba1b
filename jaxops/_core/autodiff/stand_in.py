"""Letting a function stand in for a result that has no derivative of its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxops._core.autodiff.mapping import mapped_with
from jaxops._core.autodiff.tangents import jvp_of_perturbed


def standing_for(function: Callable[..., Any], result: Any, *args: Any) -> Any:
    """Return `result`, which equals `function(*args)`. If that is differentiated, use the call."""

    @jax.custom_jvp
    def chosen(result: Any, args: Any) -> Any:
        return mapped_with(result, args)

    @functools.partial(chosen.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> Any:
        return jvp_of_perturbed(
            lambda *args: mapped_with(function(*args), args), primals[1], tangents[1]
        )

    return chosen(result, args)
