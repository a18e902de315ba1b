"""Looking through a traced program."""

from collections.abc import Container, Iterator
from typing import Any

import jax


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """Yield each equation, and after it those of the functions that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for param in jax.tree.leaves(equation.params):
            if hasattr(param, "eqns"):
                yield from equations_in(param)


def uses(jaxpr: Any, primitives: Container[str]) -> bool:
    return any(equation.primitive.name in primitives for equation in equations_in(jaxpr))
