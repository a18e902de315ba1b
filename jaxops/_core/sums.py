"""Summing several terms over the same axes, in one pass on the CPU too."""

import functools
from typing import Any

import jax
from jax import Array, export, lax

from jaxops._core.autodiff.joint_sum import joint_sum
from jaxops._core.platforms import by_platform

# XLA vectorises across the channels only if it unrolls a run, which it does up to about 8 terms.
# Longer runs are still better than none, until a running sum would start to lose digits.
_UNROLLED, _OTHER_RUNS = (8, 7, 6, 5, 4), (*range(9, 257), 3, 2)
_LANES = 4


def sum_together(
    terms: dict[str, Array], axes: tuple[int, ...], *, costly: bool = False, cheap: bool = False
) -> dict[str, Array]:
    """Return `{name: term.sum(axes)}` for terms of one shape.

    XLA's CPU backend stores each term before it sums it, unless they are reduced jointly. That
    is fast over short runs of an axis, with contiguous lanes behind it. `costly` is for two terms
    that share so much work that XLA would store it on a GPU too. `cheap` is for terms that XLA
    computes twice rather than store, which lets a short run be used where it does not divide.
    """
    run = _run(jax.typeof(next(iter(terms.values()))), axes, cheap) if terms else None
    plain, special = functools.partial(_plain, axes), {}
    if run is not None:
        special["cpu"] = functools.partial(_in_runs, axes, *run)
    if costly and axes:
        special["cuda"] = functools.partial(_as_complex, axes)
    return by_platform(terms, default=plain, **special)


def _run(like: Any, axes: tuple[int, ...], may_leave_a_rest: bool) -> tuple[int, int] | None:
    """Return an axis and a length of run along it."""
    last = like.ndim - 1
    sizes = {
        axis: like.shape[axis]
        for axis in axes
        if like.sharding.spec[axis] is None
        and not export.is_symbolic_dim(like.shape[axis])
        and like.shape[axis]
    }
    if axes == (last,):
        lengths = (n for n in _UNROLLED if sizes[last] % n == 0 and sizes[last] >= _LANES * n)
        return (last, next(lengths, sizes[last])) if sizes else None
    inner = {axis: size for axis, size in sizes.items() if 0 < axis < last}
    # The first axis may be auto-sharded, so each device's part of it must hold whole runs.
    first = {0: sizes[0] / jax.device_count()} if 0 in sizes else {}
    whole = {axis: size - size % _UNROLLED[0] for axis, size in inner.items() if may_leave_a_rest}
    choices = ((inner, _UNROLLED), (first, _UNROLLED), (whole, _UNROLLED), (inner, _OTHER_RUNS))
    runs = (
        (axis, n)
        for candidates, lengths in choices
        for n in lengths
        for axis, size in candidates.items()
        if size and size % n == 0
    )
    return next(runs, None)


def _plain(axes: tuple[int, ...], terms: dict[str, Array]) -> dict[str, Array]:
    return {name: term.sum(axes) for name, term in terms.items()}


def _as_complex(axes: tuple[int, ...], terms: dict[str, Array]) -> dict[str, Array]:
    total = lax.complex(*terms.values()).sum(axes)
    return dict(zip(terms, (total.real, total.imag), strict=True))


def _in_runs(
    axes: tuple[int, ...], axis: int, length: int, terms: dict[str, Array]
) -> dict[str, Array]:
    shape = next(iter(terms.values())).shape
    count, rest = divmod(shape[axis], length)
    if rest:

        def part(start: int, stop: int, length: int) -> dict[str, Array]:
            cut = {name: lax.slice_in_dim(a, start, stop, axis=axis) for name, a in terms.items()}
            return _in_runs(axes, axis, length, cut)

        end = count * length
        return jax.tree.map(lax.add, part(0, end, length), part(end, end + rest, rest))
    # Along the last axis, the lanes come from the axis itself.
    split, run = ((length, count), axis) if axis == len(shape) - 1 else ((count, length), axis + 1)
    runs = [a.reshape(*shape[:axis], *split, *shape[axis + 1 :]) for a in terms.values()]
    return _plain(axes, dict(zip(terms, joint_sum(runs, run), strict=True)))
