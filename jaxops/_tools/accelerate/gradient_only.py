"""Using an op only in programs that differentiate it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxops._core.autodiff.tangents import jvp_of_perturbed


def where_differentiated(
    op: Callable[..., Array], otherwise: Callable[..., Array]
) -> Callable[..., Array]:
    """For ops that gain only in the gradient. A linear `otherwise` can still be transposed."""
    function = jax.custom_jvp(lambda *arrays: otherwise(*arrays))

    def rule(primals: Any, tangents: Any) -> Any:
        return jvp_of_perturbed(op, primals, tangents)

    function.defjvp(rule, symbolic_zeros=True)
    return function
