"""Laying the cells of each window side by side as channels, and adding them back into place."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.windows.cpu.storing import unfused
from jaxops._ops.windows.geometry import Slide
from jaxops._ops.windows.shifts import MAX_UNROLLED, Blocks, take

_FEW_COPIES = 9

Along = Mapping[int, Slide]
"""A slide for each of some neighbouring spatial axes of a channels-last image."""


def starts(slide: Slide) -> range:
    """Where the first window's taps lie in the image."""
    return range(-slide.before, slide.reach - slide.before, slide.dilation)


def padded(x: Array, pads: Mapping[int, tuple[int, int]]) -> Array:
    config = [(*pads.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def windows_of(x: Array, along: Along) -> Array:
    """Return the image with one pixel for each window, whose channels are `(*taps, C)`."""
    slides = list(along.values())
    counts, strides = [s.steps for s in slides], [s.stride for s in slides]
    corners = list(itertools.product(*map(starts, slides)))
    if len(corners) > _FEW_COPIES:
        return _gathered(x, along)
    copies = [take(x, list(along), corner, counts, strides) for corner in corners] if along else [x]
    return jnp.concatenate(copies, -1)


def _gathered(x: Array, along: Along) -> Array:
    """One gather, whose code does not grow with the window."""
    axes, slides, rank = list(along), list(along.values()), x.ndim
    x = lax.optimization_barrier(padded(x, {a: (s.before, s.after) for a, s in along.items()}))
    corners = np.stack(list(np.indices([s.steps for s in slides], np.int32)), -1)
    corners = corners * np.array([s.stride for s in slides], np.int32)
    if axes[-1] < rank - 2 or any(s.dilation > 1 for s in slides):
        taps = itertools.product(*(range(0, s.reach, s.dilation) for s in slides))
        places = np.moveaxis(corners[..., None, :] + np.array(list(taps), np.int32), -1, 0)
        cells = x[(*[slice(None)] * axes[0], *places)]
        return lax.collapse(jnp.moveaxis(cells, axes[-1] + 1, -2), -2)
    # A window's cells along the last axis are one run of memory, which matters for few channels.
    corners[..., -1] *= x.shape[-1]
    sizes = (*x.shape[: axes[0]], *(s.reach for s in slides[:-1]), slides[-1].reach * x.shape[-1])
    offsets = (*range(axes[0]), *range(rank - 1, rank - 1 + len(axes)))
    numbers = lax.GatherDimensionNumbers(offsets, (), tuple(axes))
    cells = lax.gather(lax.collapse(x, -2), corners, numbers, sizes, mode="promise_in_bounds")
    return lax.collapse(cells, rank - 1)


def added_into_place(windows: Array, along: Along) -> Array:
    """The transpose of `windows_of`.

    Each axis is cut into blocks of one stride. A block lies in few windows, so it is a short sum.
    """
    axes, rank = list(along), windows.ndim
    blocks = [Blocks.by_stride(slide) for slide in along.values()]
    meetings = list(itertools.product(*map(_meetings, blocks)))
    if len(meetings) > MAX_UNROLLED and len(axes) > 1:
        windows = added_into_place(windows, {axes[0]: along[axes[0]]})
        return added_into_place(windows, {axis: along[axis] for axis in axes[1:]})

    def share(cells: Array, meeting: Sequence[tuple[int, range, range]]) -> Array:
        cells = take(cells, axes, [shift for shift, _, _ in meeting], [b.count for b in blocks])
        pads = [(0, 0, 0)] * cells.ndim
        for axis, block, (_, taps, places) in zip(itertools.count(rank - 1), blocks, meeting):
            cells = lax.slice_in_dim(cells, taps[0], taps[-1] + 1, taps.step, axis)
            pads[axis] = (places[0], block.length - 1 - places[-1], places.step - 1)
        return lax.pad(cells, jnp.zeros((), cells.dtype), pads)

    def total(windows: Array) -> Array:
        cells = windows.reshape(*windows.shape[:-1], *(s.window for s in along.values()), -1)
        if not meetings:  # Every tap falls on padding.
            sizes = [along[a].size if a in along else n for a, n in enumerate(windows.shape[:-1])]
            return jnp.zeros((*sizes, cells.shape[-1]), cells.dtype)
        sums = functools.reduce(lax.add, (share(cells, meeting) for meeting in meetings))
        cell_axes = [axis + i + 1 for i, axis in enumerate(axes)]
        image = jnp.moveaxis(sums, range(rank - 1, sums.ndim - 1), cell_axes)
        for axis in axes:
            image = lax.collapse(image, axis, axis + 2)
        return image

    image = unfused(total, windows)
    return padded(image, {axis: (0, s.size - image.shape[axis]) for axis, s in along.items()})


def taps_by_shift(blocks: Blocks) -> tuple[np.ndarray, np.ndarray]:
    """Return the shifts at which taps meet a block, and the tap for each cell there, or -1."""
    slide, shifts = blocks.slide, np.array(blocks.shifts, int)
    offset = np.arange(blocks.length) + slide.before - shifts[:, None] * slide.stride
    is_tap = (offset >= 0) & (offset < slide.reach) & (offset % slide.dilation == 0)
    used = is_tap.any(axis=1)
    return shifts[used], np.where(is_tap, offset // slide.dilation, -1)[used]


def _meetings(blocks: Blocks) -> list[tuple[int, range, range]]:
    """For each window that a block lies in: its shift, its taps there, and their cells."""
    meetings = []
    for shift, taps in zip(*taps_by_shift(blocks), strict=True):
        cells = np.flatnonzero(taps >= 0).tolist()
        places = range(cells[0], cells[-1] + 1, blocks.slide.dilation if cells[1:] else 1)
        meetings.append((int(shift), range(int(taps[cells[0]]), int(taps[cells[-1]]) + 1), places))
    return meetings
