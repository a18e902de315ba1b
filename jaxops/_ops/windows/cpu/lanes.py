"""A convolution with narrow groups, such as a depthwise one, as sums of shifted slices.

Such a group cannot fill a matrix product. So the groups lie along the last axis, where each takes
one lane of a vector, and XLA fuses a term for each tap and channel into one loop. Arrays are padded
before that loop, so that whatever computes them writes the padding too.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import widen
from jaxops._core.sums import sum_together
from jaxops._ops.windows.cpu.copies import padded, taps_by_shift
from jaxops._ops.windows.cpu.job import Form
from jaxops._ops.windows.cpu.storing import unfused
from jaxops._ops.windows.shifts import MAX_UNROLLED, Blocks

_MOST_TERMS = 81
_SUMS_PER_LOOP = 9  # With many more, XLA no longer vectorises the loop.
_MOST_SUMS = 32


class Lanes(Form):
    @property
    def copies(self) -> int:
        return self.job.elements // 4  # Pieces gain no speed here, so wait for large images.

    def convolve(self, x: Array, w: Array) -> Array:
        def total(x: Array, weights: Array) -> Array:
            def term(start: Any, weight: Array) -> Array:
                return self._seen(x, start) * lax.broadcast_to_rank(weight, x.ndim)

            return _add_up(term, self._starts, weights)

        weights = lax.collapse(self._in_lanes(w), 0, -2)
        return _in_channels(unfused(total, self._padded_input(x), weights))

    def data_gradient(self, w: Array, g: Array) -> Array:
        """Cut x into blocks of one stride, each of which gathers from the windows it lies in."""
        job, rank = self.job, len(self.job.slides)
        blocks = [Blocks.by_stride(slide) for slide in job.slides]
        shifts, taps = zip(*map(taps_by_shift, blocks), strict=True)
        if not all(map(len, shifts)):  # Every tap falls on padding.
            shape = job.windows.input_shape(g.shape[0], job.groups * job.inputs)
            return widen(jnp.zeros(shape, g.dtype))
        pads = {
            axis: (-int(s[0]), b.count + int(s[-1]) - b.slide.steps)
            for axis, (s, b) in enumerate(zip(shifts, blocks, strict=True), 1)
        }
        starts = _grid([*(s - s[0] for s in shifts), range(job.outputs)])
        # For each shift on each axis, and each cell of a block, the tap that reaches it, or -1.
        index = np.broadcast_arrays(
            *(
                np.expand_dims(t, [i for i in range(2 * rank) if i % rank != axis])
                for axis, t in enumerate(taps)
            )
        )
        cells = [n for b in blocks for n in (1, b.length)]
        weights = jnp.moveaxis(self._in_lanes(w)[tuple(index)], -2, rank)
        weights = weights.reshape(-1, 1, *cells, job.inputs, job.groups)
        reaches = (np.min(index, 0) >= 0).reshape(-1, 1, *cells, 1, 1).repeat(job.outputs, 0)

        def total(g: Array, weights: Array) -> Array:
            def term(start: Any, weight: Array, is_reached: Any) -> Array:
                seen = _slice(g, start, [*(b.count for b in blocks), 1], [1] * (rank + 1))
                product = lax.expand_dims(seen, range(2, 2 * rank + 1, 2)) * weight
                return product if reaches.all() else jnp.where(is_reached, product, 0)

            return _add_up(term, starts, weights, reaches)

        dx = unfused(total, padded(self._in_lanes(g), pads), weights)
        for axis, block in enumerate(blocks, 2):
            dx = block.joined(dx, axis)
        return _in_channels(dx)

    def filter_gradient(self, x: Array, g: Array) -> Array:
        job = self.job
        is_small = job.windows.cells * job.inputs <= _MOST_SUMS
        x, g = self._padded_input(x), self._in_lanes(g)
        dw = unfused(self._tap_by_tap, x, g) if is_small else self._row_by_row(x, g)
        return _in_channels(dw.reshape(*job.window, job.inputs, job.outputs, job.groups))

    def _tap_by_tap(self, x: Array, g: Array) -> Array:
        starts, sums = self._starts, []
        for some in np.array_split(starts, -(-len(starts) // _SUMS_PER_LOOP)):
            terms = {str(i): lax.collapse(self._seen(x, at) * g, -2) for i, at in enumerate(some)}
            totals = sum_together(terms, tuple(range(g.ndim - 2)))
            sums += [totals[name] for name in terms]
        return jnp.stack(sums)

    def _row_by_row(self, x: Array, g: Array) -> Array:
        """For each row of the filter, add up runs of g's columns, and then the runs' sums."""
        *outer, last = self.job.slides
        axis = len(self.job.slides)
        runs = -(-last.steps // MAX_UNROLLED)
        columns = -(-last.steps // runs)
        if runs > 1:
            length = (columns - 1) * last.stride + last.reach
            places = np.arange(runs)[:, None] * columns * last.stride + np.arange(length)
            x = jnp.take(
                padded(x, {axis: (0, int(places.max()) + 1 - x.shape[axis])}),
                places,
                axis,
                mode="clip",
            )
            g = padded(g, {axis: (0, runs * columns - last.steps)})
            g, axis = g.reshape(*g.shape[:axis], runs, columns, *g.shape[-2:]), axis + 1

        def total(x: Array, g: Array, start: Any) -> Array:
            seen = _slice(x, start, [s.span for s in outer], [s.stride for s in outer])

            def term(column: int) -> Array:
                at = column * last.stride
                window = lax.slice_in_dim(seen, at, at + last.reach, last.dilation, axis)
                of_g = lax.slice_in_dim(g, column, column + 1, axis=axis)
                return lax.expand_dims(window, [-2]) * lax.expand_dims(of_g, [-3])

            return functools.reduce(lax.add, map(term, range(columns)))

        def row(start: Any) -> Array:
            return unfused(lambda x, g: total(x, g, start), x, g).sum(tuple(range(axis)))

        starts = _grid(range(0, s.reach, s.dilation) for s in outer)
        return lax.map(row, starts) if len(starts) > 1 else row(starts[0])

    @property
    def _starts(self) -> np.ndarray:
        """For each tap and each channel of a group, where it lies in the first window."""
        job = self.job
        return _grid([*(range(0, s.reach, s.dilation) for s in job.slides), range(job.inputs)])

    def _seen(self, x: Array, start: Any) -> Array:
        """Return the cell under one tap in every window, for one channel of each group."""
        slides = self.job.slides
        return _slice(x, start, [*(s.span for s in slides), 1], [*(s.stride for s in slides), 1])

    def _in_lanes(self, a: Array) -> Array:
        """Split the channels into `(channels of a group, groups)`."""
        groups = self.job.groups
        return widen(a).reshape(*a.shape[:-1], groups, a.shape[-1] // groups).mT

    def _padded_input(self, x: Array) -> Array:
        pads = {axis: (s.before, s.after) for axis, s in enumerate(self.job.slides, 1)}
        return padded(self._in_lanes(x), pads)


def _grid(axes: Iterable[Iterable[int]]) -> np.ndarray:
    return np.array(list(itertools.product(*axes)), np.int32)


def _in_channels(a: Array) -> Array:
    return lax.collapse(a.mT, -2)


def _slice(x: Array, start: Any, spans: Sequence[int], strides: Sequence[int]) -> Array:
    """Slice the axes after the batch. `start` may be traced."""
    rest = x.shape[len(spans) + 1 :]
    sizes, steps = (x.shape[0], *spans, *rest), (1, *strides, *[1] * len(rest))
    if isinstance(start, np.ndarray):
        begins = [0, *start.tolist(), *[0] * len(rest)]
        return lax.slice(x, begins, [at + n for at, n in zip(begins, sizes, strict=True)], steps)
    zero = np.int32(0)
    x = lax.dynamic_slice(
        x, [zero, *start, *[zero] * len(rest)], sizes, allow_negative_indices=False
    )
    return lax.slice(x, [0] * x.ndim, sizes, steps)


def _add_up(term: Callable[..., Array], *tables: Any) -> Array:
    """Sum `term` over the rows of the tables: in one fused loop, or in several if they are many."""
    count = len(tables[0])
    passes = -(-count // _MOST_TERMS)
    each = count // passes if passes == 1 else count // (2 * passes)

    def unrolled(tables: Sequence[Any]) -> Array:
        return functools.reduce(
            lax.add, (term(*(t[i] for t in tables)) for i in range(len(tables[0])))
        )

    first = each + count % each
    total = unrolled([table[:first] for table in tables])
    if first == count:
        return total
    rest = [table[first:].reshape(-1, each, *table.shape[1:]) for table in tables]
    return lax.scan(lambda total, rows: (total + unrolled(rows), None), total, rest)[0]
