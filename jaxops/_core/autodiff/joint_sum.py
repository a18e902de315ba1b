"""Summing several arrays along one axis in one loop. `lax.reduce` can, but has no transpose."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_joint_sum_p = Primitive("joint_sum")
_joint_sum_p.multiple_results = True


def joint_sum(terms: Sequence[Array], axis: int) -> list[Array]:
    """Return `[term.sum(axis) for term in terms]`, for floats of one shape unsharded on `axis`."""
    return _joint_sum_p.bind(*terms, axis=axis)


@_joint_sum_p.def_impl
def _reduce(*terms: Array, axis: int) -> list[Array]:
    zeros = [term.dtype.type(0) for term in terms]
    return lax.reduce(list(terms), zeros, functools.partial(jax.tree.map, operator.add), (axis,))


@_joint_sum_p.def_abstract_eval
def _result_types(*types: Any, axis: int) -> list[Any]:
    def summed(like: Any) -> Any:
        shape, spec = ((*a[:axis], *a[axis + 1 :]) for a in (like.shape, tuple(like.sharding.spec)))
        return like.update(shape=shape, sharding=like.sharding.update(spec=jax.P(*spec)))

    return list(map(summed, types))


def _jvp(terms: Sequence[Array], tangents: Sequence[Any], *, axis: int) -> Any:
    sums = joint_sum(terms, axis)
    return sums, [
        ad.Zero(jax.typeof(total).to_tangent_aval()) if isinstance(t, ad.Zero) else t.sum(axis)
        for total, t in zip(sums, tangents, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *terms: Any, axis: int) -> list[Array | None]:
    return [
        jnp.broadcast_to(lax.expand_dims(g, [axis]), term.aval.shape)
        if ad.is_undefined_primal(term) and not isinstance(g, ad.Zero)
        else None
        for g, term in zip(cotangents, terms, strict=True)
    ]


def _batch(mapped: Any, terms: Sequence[Array], dims: Sequence[int | None], *, axis: int) -> Any:
    if all(dim is None for dim in dims):
        return joint_sum(terms, axis), dims
    in_front = [
        batching.bdim_at_front(term, dim, mapped.size, mesh_axis=mapped.explicit_mesh_axis)
        for term, dim in zip(terms, dims, strict=True)
    ]
    return joint_sum(in_front, axis + 1), [0] * len(terms)


mlir.register_lowering(_joint_sum_p, mlir.lower_fun(_reduce, multiple_results=True))
ad.primitive_jvps[_joint_sum_p] = _jvp
ad.primitive_transposes[_joint_sum_p] = _transpose
batching.fancy_primitive_batchers[_joint_sum_p] = _batch
