"""Differentiating only the perturbed arguments: a zero tangent times an infinite input is NaN."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxops._dtypes import is_float


def restrict_to_perturbed(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Callable[..., Any], list[Array], list[Array]]:
    """Return `function` of the perturbed leaves alone, with their values and their tangents."""
    leaves, tree = jax.tree.flatten(primals)
    moving = {
        i: tangent
        for i, tangent in enumerate(tree.flatten_up_to(tangents))
        if not isinstance(tangent, SymbolicZero | ad.Zero) and is_float(tangent.dtype)
    }

    def restricted(*values: Array) -> Any:
        new = dict(zip(moving, values, strict=True))
        return function(*tree.unflatten(new.get(i, leaf) for i, leaf in enumerate(leaves)))

    return restricted, [leaves[i] for i in moving], list(moving.values())


def jvp_of_perturbed(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    return jax.jvp(*restrict_to_perturbed(function, primals, tangents))
