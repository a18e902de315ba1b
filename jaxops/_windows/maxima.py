"""Finding each window's maximum, and sending a gradient back to where it was.

XLA's own max-pool gradient searches the input again and scatters. Saving the position of each
maximum instead turns the backward pass into comparisons, and lets the input be freed.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._dtypes import is_float, widen
from jaxops._windows.geometry import Windows
from jaxops._windows.shifts import Blocks, add_up, fold, take

_MAX_JOINT = 4


def maxima(x: Array, *, windows: Windows, relu: bool) -> tuple[Array, Array]:
    """Return each window's maximum, and the row-major position in the window of its first one.

    NaN beats every finite number.
    Where no cell wins, because of `relu` or padding, the position is one past the last cell.
    """
    if is_float(x.dtype) and x.dtype.itemsize < 2:
        # Most of these types have no infinity, which the search starts from.
        y, position = maxima(widen(x), windows=windows, relu=relu)
        floor = jnp.where(y == jnp.finfo(y.dtype).min, float(jnp.finfo(x.dtype).min), y)
        return floor.astype(x.dtype), position
    joint = not windows.is_padded and windows.cells <= _MAX_JOINT
    y, position = lax.platform_dependent(
        x,
        cpu=functools.partial(_in_one_pass if joint else _in_two_separate_passes, windows=windows),
        default=functools.partial(_in_two_passes, windows=windows),
    )
    if relu:
        return jnp.where(y <= 0, 0, y), jnp.where(y <= 0, windows.cells, position)
    if is_float(x.dtype) and any(max(s.before, s.after) >= s.window for s in windows.slides):
        y = jnp.where(_first_in_image(windows) < windows.cells, y, jnp.finfo(x.dtype).min)
    return y, position


def _largest(x: Array, windows: Windows) -> Array:
    first = _cell(x, windows, 0)
    return fold(lambda i, y: lax.max(y, _cell(x, windows, i + 1)), first, windows.cells - 1)


def _nowhere(y: Array, windows: Windows) -> Array:
    return jnp.full_like(y, windows.cells, jnp.uint8 if windows.cells < 255 else jnp.int32)


def _search(x: Array, y: Array, windows: Windows) -> Array:
    # No cell is below NaN. A second test of each cell would make XLA's CPU backend store it.
    bar = jnp.where(y == y, y, np.inf) if is_float(y.dtype) else y

    def earlier(countdown: Any, position: Array) -> Array:
        index = windows.cells - 1 - countdown
        wins = ~(_cell(x, windows, index) < bar)
        return jnp.where(wins, jnp.asarray(index, position.dtype), position)

    position = fold(earlier, _nowhere(y, windows), windows.cells)
    if not windows.is_padded:
        return position
    # The padding holds the lowest value, so it wins only where every cell does.
    return jnp.where(
        y == np.array(_lowest(x), x.dtype),
        _first_in_image(windows).astype(position.dtype),
        position,
    )


def _in_two_passes(x: Array, windows: Windows) -> tuple[Array, Array]:
    y = _largest(x, windows)
    return y, _search(x, y, windows)


def _in_two_separate_passes(x: Array, windows: Windows) -> tuple[Array, Array]:
    # XLA's CPU backend would repeat the search for every cell of the gradient. It fuses across a
    # barrier, but not across a conditional.
    y, always = _largest(x, windows), lax.optimization_barrier(True)
    return y, lax.cond(always, lambda: _search(x, y, windows), lambda: _nowhere(y, windows))


def _in_one_pass(x: Array, windows: Windows) -> tuple[Array, Array]:
    """A joint reduction is the one way to get two results from one loop on the CPU."""
    cells = [lax.broadcast(_cell(x, windows, i), (windows.cells,)) for i in range(windows.cells)]
    index = jnp.zeros_like(cells[0], jnp.uint8) + np.arange(windows.cells, dtype=np.uint8).reshape(
        -1, 1, 1, 1, 1
    )
    values = cells[0]
    for i in range(1, windows.cells):
        values = jnp.where(index == i, cells[i], values)

    def first_largest(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        b_first = b[1] < a[1]
        takes_b = (b[0] > a[0]) | (b[0] == a[0]) & b_first
        takes_b |= (b[0] != b[0]) & ((a[0] == a[0]) | b_first)
        return lax.max(a[0], b[0]), lax.select(takes_b, b[1], a[1])

    start = (np.array(_lowest(x), x.dtype), np.uint8(windows.cells))
    return lax.reduce((values, index), start, first_largest, (0,))


def route(position: Array, g: Array, windows: Windows) -> Array:
    """Send each `g` to the cell at `position` in its window, adding where windows overlap.

    Each cell gathers from the windows that it lies in, so nothing is scattered.
    """
    rows, columns = map(Blocks.of, windows.slides)
    row_axis, column_axis = (2, 4) if windows.channel_axis == 3 else (3, 5)

    def share(index: Any) -> Array:
        up, left = divmod(index, len(columns.shifts))
        shifts = (rows.shifts[0] + up, columns.shifts[0] + left)
        chosen, shifted = (
            lax.expand_dims(
                take(a, windows.axes, shifts, (rows.count, columns.count)), (row_axis, column_axis)
            )
            for a in (position, g)
        )
        row, has_row = rows.offsets(shifts[0], row_axis, 6)
        column, has_column = columns.offsets(shifts[1], column_axis, 6)
        nowhere = jnp.iinfo(position.dtype).max
        cell = jnp.where(has_row & has_column, row * windows.width.window + column, nowhere)
        return jnp.where(chosen == cell.astype(position.dtype), widen(shifted), 0)

    total = add_up(share, len(rows.shifts) * len(columns.shifts))
    return rows.joined(columns.joined(total, column_axis), row_axis)


def _lowest(x: Array) -> float:
    return -np.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min


def _cell(x: Array, windows: Windows, index: Any) -> Array:
    """Return the cell at one row-major position of every window."""
    height, width = windows.slides
    row, column = divmod(index, width.window)
    starts = (row - height.before, column - width.before)
    counts, strides = (height.steps, width.steps), (height.stride, width.stride)
    return take(x, windows.axes, starts, counts, strides, _lowest(x))


def _first_in_image(windows: Windows) -> Array:
    """Return the position of each window's first cell that is not padding, or one past its last."""
    position, touches = jnp.int32(0), jnp.bool_(True)
    for axis, slide in zip(windows.axes, windows.slides, strict=True):
        start = jnp.arange(slide.steps, dtype=jnp.int32) * slide.stride - slide.before
        start = lax.expand_dims(start, [i for i in range(4) if i != axis])
        position = position * slide.window + jnp.maximum(-start, 0)
        touches &= (start > -slide.window) & (start < slide.size)
    return jnp.where(touches, position, windows.cells)
