"""An identity that leaves a note in a traced program, where it outlasts JAX's caches."""

from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_label_p = Primitive("label")
_label_p.def_impl(lambda x, note: x)
_label_p.def_abstract_eval(lambda x, note: x)
mlir.register_lowering(_label_p, lambda ctx, x, note: [x])
batching.defvectorized(_label_p)


def label(x: Array, note: Hashable) -> Array:
    """Attach `note` to `x`. It has no derivative, so use it inside a custom rule."""
    return _label_p.bind(x, note=note)


def labels(jaxpr: Any) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield each note in a program, with the shape that its array has after every vmap."""
    for equation in jaxpr.eqns:
        if equation.primitive is _label_p:
            yield equation.params["note"], equation.outvars[0].aval.shape
        for value in jax.tree.leaves(equation.params):
            if hasattr(value, "eqns"):
                yield from labels(value)
