"""Finding each window's maximum, and sending a gradient back to where it was.

XLA's own max-pool gradient searches the input again and scatters. Saving the position of each
maximum instead turns the backward pass into comparisons, and lets the input be freed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._dtypes import is_float, widen
from jaxops._windows.geometry import Slide, Windows

_MAX_JOINT = 4
_MAX_UNROLLED = 64


def maxima(x: Array, *, windows: Windows, relu: bool) -> tuple[Array, Array]:
    """Return each window's maximum, and the row-major position in the window of its first one.

    NaN beats every finite number.
    Where no cell wins, because of `relu` or padding, the position is one past the last cell.
    """
    joint = not windows.is_padded and windows.cells <= _MAX_JOINT
    y, position = lax.platform_dependent(
        x,
        cpu=functools.partial(_in_one_pass if joint else _in_two_separate_passes, windows=windows),
        default=functools.partial(_in_two_passes, windows=windows),
    )
    if relu:
        return jnp.where(y <= 0, 0, y), jnp.where(y <= 0, windows.cells, position)
    touches_image = np.outer(*map(_touches_image, windows.slides))
    if is_float(x.dtype) and not touches_image.all():
        y = jnp.where(touches_image.reshape(windows.output_shape(1, 1)), y, jnp.finfo(x.dtype).min)
    return y, position


def _largest(x: Array, windows: Windows) -> Array:
    first = _cell(x, windows, 0)
    return _fold(lambda i, y: lax.max(y, _cell(x, windows, i + 1)), first, windows.cells - 1)


def _nowhere(y: Array, windows: Windows) -> Array:
    return jnp.full_like(y, windows.cells, jnp.uint8 if windows.cells < 255 else jnp.int32)


def _search(x: Array, y: Array, windows: Windows) -> Array:
    # No cell is below NaN. A second test of each cell would make XLA's CPU backend store it.
    bar = jnp.where(y == y, y, np.inf) if is_float(y.dtype) else y

    def earlier(countdown: Any, position: Array) -> Array:
        index = windows.cells - 1 - countdown
        wins = ~(_cell(x, windows, index) < bar)
        if windows.is_padded:
            wins &= _is_inside(windows, *divmod(index, windows.width.window))
        return jnp.where(wins, jnp.asarray(index, position.dtype), position)

    return _fold(earlier, _nowhere(y, windows), windows.cells)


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

    The image is cut into blocks of one stride. A block lies in only a few windows, so each of its
    cells gathers from those, and nothing is scattered.
    """
    height, width = windows.slides
    blocks = [-(-s.size // s.stride) for s in windows.slides]
    ups, lefts = (_windows_before_block(s) for s in windows.slides)
    row_axis, column_axis = (2, 4) if windows.channel_axis == 3 else (3, 5)

    def offsets(slide: Slide, earlier: Any, axis: int) -> tuple[Array, Array]:
        """Return where a block's cells lie in a window, and whether they do."""
        offset = jnp.arange(slide.stride, dtype=jnp.int32) + (earlier * slide.stride + slide.before)
        offset = lax.expand_dims(offset, [i for i in range(6) if i != axis])
        return offset, (offset >= 0) & (offset < slide.window)

    def share(index: Any) -> Array:
        up, left = divmod(index, len(lefts))
        up, left = ups[0] + up, lefts[0] + left
        chosen, shifted = (
            lax.expand_dims(_take(a, windows, (-up, -left), blocks), (row_axis, column_axis))
            for a in (position, g)
        )
        row, has_row = offsets(height, up, row_axis)
        column, has_column = offsets(width, left, column_axis)
        nowhere = jnp.iinfo(position.dtype).max
        cell = jnp.where(has_row & has_column, row * width.window + column, nowhere)
        return jnp.where(chosen == cell.astype(position.dtype), widen(shifted), 0)

    total = _fold(lambda i, total: total + share(i + 1), share(0), len(ups) * len(lefts) - 1)
    # One axis at a time, since explicit sharding refuses a reshape that merges two.
    for axis in (column_axis, row_axis):
        total = lax.collapse(total, axis - 1, axis + 1)
    return _take(total, windows, (0, 0), (height.size, width.size))


def _lowest(x: Array) -> float:
    return -np.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min


def _cell(x: Array, windows: Windows, index: Any) -> Array:
    """Return the cell at one row-major position of every window."""
    height, width = windows.slides
    row, column = divmod(index, width.window)
    starts = (row - height.before, column - width.before)
    counts, strides = (height.steps, width.steps), (height.stride, width.stride)
    return _take(x, windows, starts, counts, strides, _lowest(x))


def _windows_before_block(slide: Slide) -> range:
    """Return each k such that block b overlaps window b - k."""
    first = -((slide.before + slide.stride - 1) // slide.stride)
    return range(first, (slide.window - 1 - slide.before) // slide.stride + 1)


def _touches_image(slide: Slide) -> np.ndarray:
    start = np.arange(slide.steps) * slide.stride - slide.before
    return (start > -slide.window) & (start < slide.size)


def _is_inside(windows: Windows, row: Any, column: Any) -> Array:
    """Tell for each window whether one of its cells is in the image rather than the padding."""
    inside = []
    for slide, offset in zip(windows.slides, (row, column), strict=True):
        at = jnp.arange(slide.steps, dtype=jnp.int32) * slide.stride + (offset - slide.before)
        inside.append((at >= 0) & (at < slide.size))
    return (inside[0][:, None] & inside[1][None]).reshape(windows.output_shape(1, 1))


def _take(
    x: Array,
    windows: Windows,
    starts: Sequence[Any],
    counts: Sequence[int],
    strides: Sequence[int] = (1, 1),
    fill: float = 0,
) -> Array:
    """Slice the height and width, with `fill` for whatever lies outside `x`."""
    axes = (1, 2) if windows.channel_axis == 3 else (2, 3)
    filler = jnp.array(fill, x.dtype)
    if isinstance(starts[0], int):
        # One slice and then one pad fuse into their consumer; a padded input would be copied.
        begins, ends, steps, pads = [0] * 4, list(x.shape), [1] * 4, [(0, 0, 0)] * 4
        for axis, start, count, stride in zip(axes, starts, counts, strides, strict=True):
            inside = [
                at for at in range(start, start + count * stride, stride) if 0 <= at < ends[axis]
            ]
            begins[axis], ends[axis] = (inside[0], inside[-1] + 1) if inside else (0, 0)
            before = (inside[0] - start) // stride if inside else 0
            steps[axis], pads[axis] = stride, (before, count - before - len(inside), 0)
        return lax.pad(lax.slice(x, begins, ends, steps), filler, pads)
    for axis, start, count, stride in zip(axes, starts, counts, strides, strict=True):
        at = start + stride * jnp.arange(count, dtype=jnp.int32)
        found = lax.expand_dims(
            (at >= 0) & (at < x.shape[axis]), [i for i in range(4) if i != axis]
        )
        x = jnp.where(found, jnp.take(x, at, axis, mode="clip"), filler)
    return x


def _fold(step: Callable[[Any, Any], Any], carry: Any, count: int) -> Any:
    """Run `step` for each index: unrolled so that XLA fuses it, or as a loop if it is long."""
    if count > _MAX_UNROLLED:
        indices = jnp.arange(count, dtype=jnp.int32)
        return lax.scan(lambda carry, i: (step(i, carry), None), carry, indices)[0]
    for index in range(count):
        carry = step(index, carry)
    return carry
