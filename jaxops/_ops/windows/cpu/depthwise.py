"""Depthwise convolution and its two transposes as sums of shifted slices, for the CPU.

XLA's own CPU code takes the groups one at a time, which is many times slower when each has one
channel. Here there is one term for each tap of the filter, and XLA fuses the terms into one loop.
Arrays are padded before that loop, so that whatever computes them writes the padding too.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.sweeps.sums import sum_together
from jaxops._ops.windows.cpu.storing import unfused
from jaxops._ops.windows.geometry import Windows
from jaxops._ops.windows.native import Native
from jaxops._ops.windows.shifts import MAX_UNROLLED, Blocks, add_up

_TERMS_PER_PASS = 16  # For windows too large to unroll.
_SUMS_PER_PASS = 13  # With many more, XLA no longer vectorises the loop.
_MAX_COPIES = 4  # How much larger than x and y the copies of x may be.


def pays(windows: Windows, filters_per_channel: int) -> bool:
    """Each channel is copied for each of its filters, which a large stride makes wasteful."""
    height, width = windows.slides
    given, results = height.size * width.size, height.steps * width.steps
    return given * filters_per_channel <= _MAX_COPIES * (given + results * filters_per_channel)


class Depthwise(Native):
    def convolve(self, x: Array, w: Array) -> Array:
        def total(padded: Array, weights: Array) -> Array:
            def term(tap: Any) -> Array:
                weight = weights[tap].reshape(self.windows.arranged(1, 1, 1, -1))
                return self._seen_by(tap, padded) * weight

            return add_up(term, self.windows.cells, _TERMS_PER_PASS)

        return unfused(total, self._padded_input(x, w.shape[3]), lax.collapse(w, 0, 3))

    def filter_gradient(self, x: Array, g: Array) -> Array:
        windows, start = self.windows, [before for before, _ in self._gradient_padding]

        def sums(padded: Array, padded_g: Array, taps: Any) -> Array:
            g = self._slice(padded_g, start, [slide.steps for slide in windows.slides])
            terms = {str(i): self._seen_by(tap, padded) * g for i, tap in enumerate(taps)}
            totals = sum_together(terms, (0, *windows.axes))
            return jnp.stack([totals[name] for name in terms])

        def every_sum(padded: Array, padded_g: Array) -> Array:
            passes = -(-windows.cells // _SUMS_PER_PASS)
            if passes == 1:
                return sums(padded, padded_g, range(windows.cells))
            # The last pass may repeat some taps, whose sums are dropped.
            shape = (passes, -(-windows.cells // passes))
            taps = np.resize(np.arange(windows.cells, dtype=np.int32), shape)
            totals = lax.map(functools.partial(sums, padded, padded_g), taps)
            return lax.collapse(totals, 0, 2)[: windows.cells]

        def row_by_row(padded: Array, padded_g: Array) -> Array:
            g = self._slice(padded_g, start, [slide.steps for slide in windows.slides])
            rows = jnp.arange(windows.height.window, dtype=jnp.int32)
            return lax.map(functools.partial(self._row_gradient, padded, g), rows)

        is_large = windows.cells > _SUMS_PER_PASS and windows.width.steps <= MAX_UNROLLED
        padded = self._padded_input(x, g.shape[windows.channel_axis])
        dw = unfused(
            row_by_row if is_large else every_sum, padded, self._pad(g, self._gradient_padding)
        )
        return dw.reshape(windows.height.window, windows.width.window, 1, -1)

    def _row_gradient(self, padded: Array, g: Array, row: Array) -> Array:
        """Return `(S, C)` for one row of the filter, with one term for each column of g."""
        (height, width), (down, across) = self.windows.slides, self.windows.axes

        def total(seen: Array, g: Array) -> Array:
            def term(column: int) -> Array:
                at = column * width.stride
                window = lax.slice_in_dim(seen, at, at + width.reach, width.dilation, across)
                return window * lax.slice_in_dim(g, column, column + 1, axis=across)

            return add_up(term, width.steps)

        spans = (height.span, padded.shape[across])
        seen = self._slice(padded, (row * height.dilation, 0), spans, (height.stride, 1))
        sums = unfused(total, seen, g).sum((0, down))
        return sums if self.windows.channel_axis == 3 else sums.T

    def data_gradient(self, w: Array, g: Array) -> Array:
        """Cut x into blocks of one stride, each of which gathers from the windows it lies in."""
        rows, columns = map(Blocks.by_stride, self.windows.slides)
        (ups, row_taps), (lefts, column_taps) = map(_taps_by_shift, (rows, columns))
        axis = self.windows.channel_axis
        row_axis, column_axis = (2, 4) if axis == 3 else (3, 5)

        # For each term, the weight that reaches each cell of a block, and whether any does.
        (top, _), (left, _) = self._gradient_padding
        starts = np.array(list(itertools.product(ups + top, lefts + left)), np.int32)
        row, column = row_taps[:, None, :, None], column_taps[None, :, None, :]
        by_cell = (len(starts), rows.length, columns.length, -1)
        reaches = ((row >= 0) & (column >= 0)).reshape(by_cell)

        def lined_up(values: Array) -> Array:
            if axis == 3:
                return lax.expand_dims(values, (0, 1, 3))
            return lax.expand_dims(values.transpose(2, 0, 1), (0, 2, 4))

        def term(padded: Array, weights: Array, i: Any) -> Array:
            start = starts[i].tolist() if isinstance(i, int) else jnp.asarray(starts)[i]
            shifted = self._slice(padded, start, (rows.count, columns.count))
            product = lax.expand_dims(shifted, (row_axis, column_axis)) * lined_up(weights[i])
            if reaches.all():
                return product
            return jnp.where(lined_up(jnp.asarray(reaches)[i]), product, 0)

        def total(*arrays: Array) -> Array:
            return add_up(functools.partial(term, *arrays), len(starts), _TERMS_PER_PASS)

        weights = w[row, column].reshape(by_cell)
        blocks = unfused(total, self._pad(g, self._gradient_padding), weights)
        dx = rows.joined(columns.joined(blocks, column_axis), row_axis)
        if w.shape[3] == self.groups:
            return dx
        copies = (self.groups, w.shape[3] // self.groups)
        return dx.reshape(*dx.shape[:axis], *copies, *dx.shape[axis + 1 :]).sum(axis + 1)

    @property
    def _gradient_padding(self) -> list[tuple[int, int]]:
        """Both gradients read g padded alike, so that it is stored once."""
        axes = map(Blocks.by_stride, self.windows.slides)
        return [
            (max(-b.shifts[0], 0), max(b.count + b.shifts[-1] - b.slide.steps, 0)) for b in axes
        ]

    def _padded_input(self, x: Array, outputs: int) -> Array:
        """Pad x, and repeat each channel for every filter that reads it."""
        padded = self._pad(x, [(slide.before, slide.after) for slide in self.windows.slides])
        if outputs == self.groups:
            return padded
        axis = self.windows.channel_axis
        shape = (*padded.shape[: axis + 1], outputs // self.groups, *padded.shape[axis + 1 :])
        repeated = jnp.broadcast_to(lax.expand_dims(padded, [axis + 1]), shape)
        return lax.collapse(repeated, axis, axis + 2)

    def _pad(self, x: Array, pads: Sequence[tuple[int, int]]) -> Array:
        none, (rows, columns) = (0, 0, 0), ((*pad, 0) for pad in pads)
        return lax.pad(x, jnp.zeros((), x.dtype), self.windows.arranged(none, rows, columns, none))

    def _seen_by(self, tap: Any, padded: Array) -> Array:
        """Return the cell under one tap in every window."""
        height, width = self.windows.slides
        row, column = divmod(tap, width.window)
        start = (row * height.dilation, column * width.dilation)
        return self._slice(padded, start, (height.span, width.span), (height.stride, width.stride))

    def _slice(
        self, x: Array, start: Any, spans: Sequence[int], strides: Sequence[int] = (1, 1)
    ) -> Array:
        for axis, at, span, stride in zip(self.windows.axes, start, spans, strides, strict=True):
            if not isinstance(at, int):
                x, at = lax.dynamic_slice_in_dim(x, at, span, axis), 0
            x = lax.slice_in_dim(x, at, at + span, stride, axis)
        return x


def _taps_by_shift(blocks: Blocks) -> tuple[np.ndarray, np.ndarray]:
    """Return the shifts at which taps meet a block, and the tap for each cell there, or -1."""
    slide, shifts = blocks.slide, np.array(blocks.shifts)
    offset = np.arange(blocks.length) + slide.before - shifts[:, None] * slide.stride
    is_tap = (offset >= 0) & (offset < slide.reach) & (offset % slide.dilation == 0)
    # Every tap may fall on padding.
    used = np.flatnonzero(is_tap.any(axis=1)) if is_tap.any() else np.array([0])
    return shifts[used], np.where(is_tap, offset // slide.dilation, -1)[used]
