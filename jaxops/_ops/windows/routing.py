"""Sending each window's gradient back to its cells, or to the one that held its maximum."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import cast, widen
from jaxops._core.platforms import by_platform
from jaxops._core.sharding import without_explicit_sharding
from jaxops._ops.windows.cpu.storing import unfused
from jaxops._ops.windows.geometry import Slide, Windows
from jaxops._ops.windows.shifts import MAX_UNROLLED, Blocks, take, unravel

_MAX_CELLS_ON_CPU = 32


def route(position: Array, g: Array, windows: Windows) -> Array:
    """Send each `g` to the cell at `position` in its window, adding where windows overlap."""

    def gather(position: Array, g: Array) -> Array:
        return gathered(g, windows, position)

    scatter = functools.partial(_scattered, windows=windows)
    elsewhere: Callable[[Array, Array], Array] = scatter
    if overlaps(windows) <= MAX_UNROLLED:
        elsewhere = gather
    elif all(overlaps(walk) <= MAX_UNROLLED for walk in single_axes(windows)):
        elsewhere = functools.partial(_axis_by_axis, windows=windows)
    if all(slide.window <= slide.stride for slide in windows.slides):
        return elsewhere(position, g)
    # A CPU gathers with vectors across the channels, and only if XLA fuses nothing into that.
    gathers = windows.cells <= _MAX_CELLS_ON_CPU and windows.channel_axis != 1
    on_cpu = functools.partial(unfused, gather) if gathers else scatter
    return by_platform(position, g, cpu=on_cpu, default=elsewhere)


def single_axes(windows: Windows) -> Iterator[Windows]:
    """Yield walks along one axis each, which lead from the result back to the image in turn."""
    for i, slide in enumerate(windows.slides):
        before = (Slide(s.size, 1, 1, 1, 0, 0) for s in windows.slides[:i])
        after = (Slide(s.steps, 1, 1, 1, 0, 0) for s in windows.slides[i + 1 :])
        yield Windows((*before, slide, *after), windows.channel_axis)


def overlaps(windows: Windows) -> int:
    """Return the number of terms in `gathered`, which is about the windows that a cell lies in."""
    return math.prod(len(Blocks.of(slide).shifts) for slide in windows.slides)


def search_and_route(x: Array, g: Array, windows: Windows) -> Array:
    """Route `g` as JAX's own gradient does, which searches `x` again."""
    dtype = jnp.promote_types(x.dtype, (widen(g) if overlaps(windows) > 4 else g).dtype)
    # XLA's search would pass over a NaN.
    keys = cast(jnp.where(x == x, x, np.inf), dtype)
    _, pullback = jax.vjp(lambda keys: windows.reduce(keys, -np.inf, lax.max), keys)
    return cast(pullback(cast(g, dtype))[0], g.dtype)


def gathered(
    g: Array,
    windows: Windows,
    position: Array | None = None,
    combine: Callable[[Array, Array], Array] = lax.add,
) -> Array:
    """Let each cell add up `g` over its windows, or over those whose `position` is its own."""
    blocks = [Blocks.of(slide) for slide in windows.slides]
    # Each spatial axis becomes two: its blocks, and then a block's cells.
    cell_axes = [axis + i + 1 for i, axis in enumerate(windows.axes)]
    rank, counts = g.ndim + len(blocks), [b.count for b in blocks]

    def share(shifts: Sequence[int]) -> Array:
        def shifted(a: Array) -> Array:
            return lax.expand_dims(take(a, windows.axes, shifts, counts), cell_axes)

        cell, inside = np.zeros((1,) * rank, int), np.ones((1,) * rank, bool)
        for block, shift, axis in zip(blocks, shifts, cell_axes, strict=True):
            offset, has_offset = block.offsets(shift, axis, rank)
            inside, cell = inside & has_offset, cell * block.slide.window + offset
        if position is None:
            return jnp.where(inside, widen(shifted(g)), 0)
        cell = np.where(inside, cell, jnp.iinfo(position.dtype).max).astype(position.dtype)
        return jnp.where(shifted(position) == cell, widen(shifted(g)), 0)

    total = functools.reduce(combine, map(share, itertools.product(*(b.shifts for b in blocks))))
    for block, axis in zip(blocks[::-1], cell_axes[::-1], strict=True):
        total = block.joined(total, axis)
    return cast(total, g.dtype)


def _axis_by_axis(position: Array, g: Array, windows: Windows) -> Array:
    """Route to a row, and then along it. Windows that choose the same row agree on its cell."""
    wide, rest = widen(g), windows.cells
    for walk in single_axes(windows):
        rest //= walk.cells
        row, within = divmod(position, rest)
        wide, position = gathered(wide, walk, row), gathered(within, walk, row, lax.max)
    return cast(wide, g.dtype)


def _scattered(position: Array, g: Array, windows: Windows) -> Array:
    """Add each `g` into place, which costs the same however many windows overlap."""
    slides, position = windows.slides, position.astype(jnp.int32)
    place: Any = 0
    offsets = unravel(position, [slide.window for slide in slides])
    for axis, slide, offset in zip(windows.axes, slides, offsets, strict=True):
        start = lax.broadcasted_iota(jnp.int32, g.shape, axis) * slide.stride - slide.before
        place = place * slide.size + start + offset
    first, last = windows.axes[0], windows.axes[-1] + 1
    place = lax.collapse(jnp.where(position < windows.cells, place, -1), first, last)
    shape = windows.input_shape(g.shape[0], g.shape[windows.channel_axis])
    updates = lax.collapse(widen(g), first, last)
    others = tuple(axis for axis in range(3) if axis != first)
    axes = lax.ScatterDimensionNumbers((), (first,), (first,), others, others)

    def add(place: Array, updates: Array) -> Array:
        zeros = lax.collapse(jnp.zeros(shape, updates.dtype), first, last)
        return lax.scatter_add(zeros, place[..., None], updates, axes, mode="drop").reshape(shape)

    return cast(without_explicit_sharding(add, g)(place, updates), g.dtype)
