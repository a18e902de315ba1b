"""Summing several terms over the same axes, in one pass on the CPU too."""

import functools
import operator
from typing import Any

import jax
from jax import Array, export, lax

_MAX_SEQUENTIAL = 256  # A longer running sum would start to lose digits.


def sum_together(terms: dict[str, Array], axes: tuple[int, ...]) -> dict[str, Array]:
    """Return `{name: term.sum(axes)}` for terms of one shape.

    XLA's CPU backend stores each term before it sums it, unless they are reduced jointly. That
    is fast along a short axis, with contiguous lanes behind it.
    """
    if not terms:
        return {}
    like = jax.typeof(next(iter(terms.values())))
    short = [
        axis
        for axis in axes
        if 0 < axis < like.ndim - 1
        and like.sharding.spec[axis] is None
        and not export.is_symbolic_dim(like.shape[axis])
        and 1 < like.shape[axis] <= _MAX_SEQUENTIAL
    ]
    return _staged_on_cpu(axes, short[-1], terms) if short else _plain(axes, terms)


def _plain(axes: tuple[int, ...], terms: dict[str, Array]) -> dict[str, Array]:
    return {name: term.sum(axes) for name, term in terms.items()}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _staged_on_cpu(axes: tuple[int, ...], first: int, terms: dict[str, Array]) -> dict[str, Array]:
    def staged(terms: dict[str, Array]) -> dict[str, Array]:
        zeros = {name: term.dtype.type(0) for name, term in terms.items()}
        partial = lax.reduce(terms, zeros, functools.partial(jax.tree.map, operator.add), (first,))
        return _plain(axes, {name: lax.expand_dims(p, (first,)) for name, p in partial.items()})

    return lax.platform_dependent(terms, cpu=staged, default=functools.partial(_plain, axes))


@_staged_on_cpu.defjvp
def _sum_tangents(axes: tuple[int, ...], first: int, primals: Any, tangents: Any) -> Any:
    return _staged_on_cpu(axes, first, *primals), _plain(axes, *tangents)
