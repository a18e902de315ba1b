"""An identity that `vmap` maps, along axis 0, whenever it maps any of some other arrays.

JAX batches a `custom_jvp`'s function and its rule apart, and trusts that their results come out
mapped alike. Where they do not, gradients are summed over the examples or axes are swapped, without
an error. So both end in this.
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
    if all(dim is None for dim in dims):
        return _mapped_with_p.bind(*args), None
    y = batching.bdim_at_front(args[0], dims[0], axis.size, mesh_axis=axis.explicit_mesh_axis)
    return _mapped_with_p.bind(y, *args[1:]), 0


_mapped_with_p.def_impl(lambda y, *_: y)
_mapped_with_p.def_abstract_eval(lambda y, *_: y)
mlir.register_lowering(_mapped_with_p, lambda ctx, y, *_: [y])
ad.primitive_jvps[_mapped_with_p] = lambda args, tangents: (_mapped_with_p.bind(*args), tangents[0])
batching.fancy_primitive_batchers[_mapped_with_p] = _batch
ad.primitive_transposes[_mapped_with_p] = lambda g, _, *others: [g, *[None] * len(others)]
