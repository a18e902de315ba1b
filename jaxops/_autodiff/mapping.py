"""An identity that `vmap` maps whenever it maps any of some other arrays.

An op's tangent is mapped if any argument is. If its value were not, as when it ignores the mapped
argument, `custom_jvp` would reconcile the two by summing the tangent over the examples.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_mapped_with_p = Primitive("mapped_with")


def mapped_with(results: Any, arrays: Any) -> Any:
    return jax.tree.map(lambda y: _mapped_with_p.bind(y, *jax.tree.leaves(arrays)), results)


def _batch(axis: Any, args: Sequence[Array], dims: Sequence[int | None]) -> tuple[Any, int | None]:
    y, dim = args[0], dims[0]
    if dim is None and any(d is not None for d in dims):
        y, dim = batching.bdim_at_front(y, None, axis.size, mesh_axis=axis.explicit_mesh_axis), 0
    return _mapped_with_p.bind(y, *args[1:]), dim


_mapped_with_p.def_impl(lambda y, *_: y)
_mapped_with_p.def_abstract_eval(lambda y, *_: y)
mlir.register_lowering(_mapped_with_p, lambda ctx, y, *_: [y])
ad.primitive_jvps[_mapped_with_p] = lambda args, tangents: (_mapped_with_p.bind(*args), tangents[0])
batching.fancy_primitive_batchers[_mapped_with_p] = _batch
