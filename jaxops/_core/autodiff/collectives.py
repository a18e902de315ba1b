"""Sums and maxima over a named axis, for use inside gradient rules.

JAX traces a rule only when it needs it. In `grad(jit(vmap(f, axis_name=...)))` the vmap has ended
by then, and `lax.psum` refuses the name. These primitives wait for the vmap to reach them instead.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Names = tuple[Hashable, ...]


def _over_vmaps(collective: Callable[..., Array], reduce: Callable[..., Array]) -> Primitive:
    primitive = Primitive(f"late_{collective.__name__}")

    def batch(axis: Any, args: Sequence[Array], dims: Sequence[Any], *, names: Names) -> Any:
        (x,), (dim,) = args, dims
        if axis.name not in names:
            return primitive.bind(x, names=names), dim
        x = reduce(lax.broadcast(x, (axis.size,)), 0) if dim is None else reduce(x, dim)
        others = tuple(name for name in names if name != axis.name)
        return primitive.bind(x, names=others) if others else x, None

    def unclaimed(x: Array, *, names: Names) -> Array:
        """On JAX 0.7, the axis of a pmap is neither a vmap's nor a mesh's."""
        return collective(x, names)

    primitive.def_impl(unclaimed)
    primitive.def_abstract_eval(lambda x, names: x)
    mlir.register_lowering(primitive, mlir.lower_fun(unclaimed, multiple_results=False))
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


_sum_p, _max_p = _over_vmaps(lax.psum, jnp.sum), _over_vmaps(lax.pmax, jnp.max)
ad.deflinear2(_sum_p, lambda g, _, names: [_sum_p.bind(g, names=names)])


def _across(x: Array, axis_name: Any, collective: Callable[..., Array], late: Primitive) -> Array:
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    of_mesh = jax.sharding.get_abstract_mesh().manual_axes
    if sharded := tuple(name for name in names if name in of_mesh):
        x = collective(x, sharded)
    mapped = tuple(name for name in names if name not in of_mesh)
    return late.bind(x, names=mapped) if mapped else x


def psum(x: Array, axis_name: Hashable | None) -> Array:
    return x if axis_name is None else _across(x, axis_name, lax.psum, _sum_p)


def pmax(x: Array, axis_name: Hashable) -> Array:
    return _across(x, axis_name, lax.pmax, _max_p)
