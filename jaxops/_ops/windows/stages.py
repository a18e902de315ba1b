"""Combining the cells of a large window in stages, on a CPU.

XLA's `reduce_window` visits one cell at a time, where a sum of shifted slices is vectorised. So a
large window is combined one axis after another, and a long axis in chunks of chunks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.barriers import barrier
from jaxops._ops.windows.cpu.storing import unfused
from jaxops._ops.windows.geometry import Slide, Windows
from jaxops._ops.windows.shifts import MAX_UNROLLED, take

_MAX_AT_ONCE = 16
_MAX_ALONG_AN_AXIS = 32
_CHUNK = 8


class WindowCell(NamedTuple):
    """One cell of every window."""

    arrays: Sequence[Array]
    axes: Sequence[int]
    starts: Sequence[Any]
    counts: Sequence[int]
    strides: Sequence[int]
    position: int
    """Where the cell lies in its window, in row-major order."""

    def of(self, array: Array, fill: float = 0) -> Array:
        return take(array, self.axes, self.starts, self.counts, self.strides, fill)


Merge = Callable[[list[WindowCell]], Sequence[Array]]


def all_cells(arrays: Sequence[Array], windows: Windows) -> list[WindowCell]:
    slides = windows.slides
    counts, strides = [slide.steps for slide in slides], [slide.stride for slide in slides]
    corners = itertools.product(*([i - s.before for i in range(s.window)] for s in slides))
    return [
        WindowCell(arrays, windows.axes, at, counts, strides, i) for i, at in enumerate(corners)
    ]


def tiles_the_image(windows: Windows) -> bool:
    """XLA has a vectorised form of its own for such windows."""
    tiles = all(slide.window == slide.stride or slide.steps == 1 for slide in windows.slides)
    return tiles and not windows.is_padded


def needs_stages(windows: Windows) -> bool:
    """In small windows, slices beat even XLA's vectorised form."""
    most_cells = MAX_UNROLLED if windows.channel_axis == 1 else _MAX_AT_ONCE
    return not tiles_the_image(windows) or windows.cells <= most_cells


def in_stages(
    x: Array, windows: Windows, merge: Merge, *, fill: float, pads_first: bool = False
) -> Sequence[Array]:
    """Merge the cells of each window, with `fill` for padding. The last result is not stored.

    `merge` gets terms in the order of their positions, and returns the arrays of the next stage.
    """
    # Each term would test for the padding, which costs more than a copy if there are many.
    reads = math.prod(slide.window / slide.stride for slide in windows.slides)
    if windows.is_padded and (pads_first or reads > 4):
        pads = [(before, after, 0) for before, after in windows.walk[2]]
        x = unfused(functools.partial(lax.pad, x, jnp.array(fill, x.dtype), pads))
        windows = windows.after_padding()
    if windows.cells <= _MAX_AT_ONCE:
        return merge(all_cells([x], windows))

    def stored(terms: list[WindowCell]) -> Sequence[Array]:
        return unfused(lambda: merge(terms))

    moving = [
        (axis, slide)
        for axis, slide in zip(windows.axes, windows.slides, strict=True)
        if (slide.window, slide.stride, slide.before, slide.after) != (1, 1, 0, 0)
    ]
    unit = 1
    terms: list[WindowCell] = []
    # The last axis goes first, so that earlier terms always hold earlier cells.
    for axis, slide in moving[::-1]:
        terms = _along(stored(terms) if terms else [barrier(x)], axis, slide, unit, stored)
        unit *= slide.window
    return merge(terms)


def _along(
    arrays: Sequence[Array], axis: int, slide: Slide, unit: int, merge: Merge
) -> list[WindowCell]:
    """Return few terms that cover the windows of one axis, whose cells are `unit` apart."""
    gap, steps = slide.dilation, slide.steps

    def terms(cells: range, count: int, stride: int) -> list[WindowCell]:
        starts = {i: i * gap - slide.before for i in cells}
        return [
            WindowCell(arrays, [axis], [at], [count], [stride], i * unit)
            for i, at in starts.items()
        ]

    if slide.window <= _MAX_ALONG_AN_AXIS:
        return terms(range(slide.window), steps, slide.stride)
    # Windows share the chunks, of which one starts every `step` cells.
    length, chunks = _CHUNK * gap, slide.window // _CHUNK
    stride = length if steps == 1 else slide.stride
    step = math.gcd(stride, length)
    count = ((steps - 1) * stride + (chunks - 1) * length) // step + 1
    over_chunks = Slide(count, chunks, stride // step, length // step, 0, 0)
    whole = _along(
        merge(terms(range(_CHUNK), count, step)), axis, over_chunks, unit * _CHUNK, merge
    )
    return whole + terms(range(chunks * _CHUNK, slide.window), steps, slide.stride)
