"""An identity that leaves a note in a traced program, where it outlasts JAX's caches."""

from collections.abc import Hashable, Iterator
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._core.jaxprs import equations_in

_label_p = Primitive("label")
_label_p.def_impl(lambda x, note: x)
_label_p.def_abstract_eval(lambda x, note: x)
mlir.register_lowering(_label_p, lambda ctx, x, note: [x])
batching.defvectorized(_label_p)
ad.primitive_jvps[_label_p] = lambda x, tangent, note: (label(x[0], note), tangent[0])


def label(x: Array, note: Hashable) -> Array:
    """Attach `note` to `x`, and not to its tangent."""
    return _label_p.bind(x, note=note)


def labels(jaxpr: Any, kind: type) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield each note of a kind in a program, with its array's shape after every vmap."""
    for equation in equations_in(jaxpr):
        if equation.primitive is _label_p and isinstance(equation.params["note"], kind):
            yield equation.params["note"], equation.outvars[0].aval.shape
