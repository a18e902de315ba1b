"""Finding each window's maximum, and sending a gradient back to where it was.

XLA's own max-pool gradient searches the input again and scatters. Saving the position of each
maximum instead turns the backward pass into comparisons, and lets the input be freed.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import cast, is_float, widen
from jaxops._core.settings import is_plain
from jaxops._ops.windows.cpu.storing import unfused
from jaxops._ops.windows.geometry import Windows
from jaxops._ops.windows.shifts import Blocks, add_up, fold, take

_MAX_JOINT = 4


def maxima(x: Array, *, windows: Windows, relu: bool) -> tuple[Array, Array]:
    """Return each window's maximum, and the row-major position in the window of its first one.

    NaN beats every finite number.
    Where no cell wins, because of `relu` or padding, the position is one past the last cell.
    """
    wide = _with_infinity(x)
    joint = not windows.is_padded and windows.cells <= _MAX_JOINT
    on_cpu = _in_one_pass if joint else _in_two_separate_passes
    if is_plain():
        y, position = _in_two_passes(wide, windows)
    else:
        y, position = lax.platform_dependent(
            wide,
            cpu=functools.partial(on_cpu, windows=windows),
            default=functools.partial(_in_two_passes, windows=windows),
        )
    if relu:
        position = jnp.where(y <= 0, windows.cells, position)
    return _finished(y, x.dtype, windows, relu), position


def maxima_alone(x: Array, *, windows: Windows, relu: bool) -> Array:
    """Return the maxima without their positions, which XLA cannot drop from a joint search."""
    wide = _with_infinity(x)
    y = windows.reduce(wide, _lowest(wide), lax.max) if is_plain() else _largest(wide, windows)
    return _finished(y, x.dtype, windows, relu)


def _with_infinity(x: Array) -> Array:
    """Most 8-bit floats have no infinity, which the search starts from."""
    return widen(x) if is_float(x.dtype) and x.dtype.itemsize < 2 else x


def _finished(y: Array, dtype: Any, windows: Windows, relu: bool) -> Array:
    """Return `y` in `dtype`, with its lowest finite number for the windows that are all padding."""
    if relu:
        y = jnp.maximum(y, 0) if is_plain() else jnp.where(y <= 0, 0, y)
    elif is_float(dtype) and any(s.may_miss_the_image for s in windows.slides):
        y = jnp.where(_first_in_image(windows) < windows.cells, y, float(jnp.finfo(dtype).min))
    return cast(y, dtype)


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
    # XLA's CPU backend would repeat the search for every cell of the gradient.
    y = _largest(x, windows)
    return y, unfused(functools.partial(_search, windows=windows), x, y)


def _in_one_pass(x: Array, windows: Windows) -> tuple[Array, Array]:
    """A joint reduction is the one way to get two results from one loop on the CPU."""
    cells = [lax.broadcast(_cell(x, windows, i), (windows.cells,)) for i in range(windows.cells)]
    index = jnp.zeros_like(cells[0], jnp.uint8) + np.arange(windows.cells, dtype=np.uint8).reshape(
        -1, *[1] * x.ndim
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
    """Send each `g` to the cell at `position` in its window, adding where windows overlap."""
    gathered = functools.partial(_gathered, windows=windows)
    if is_plain() or all(slide.window <= slide.stride for slide in windows.slides):
        return gathered(position, g)
    # On a CPU, a sum over several windows is far slower if XLA fuses it with its neighbours.
    on_cpu = functools.partial(unfused, gathered)
    return lax.platform_dependent(position, g, cpu=on_cpu, default=gathered)


def _gathered(position: Array, g: Array, windows: Windows) -> Array:
    """Let each cell gather from the windows that it lies in, so that nothing is scattered."""
    blocks = [Blocks.of(slide) for slide in windows.slides]
    # Each spatial axis becomes two: its blocks, and then a block's cells.
    cell_axes = [axis + i + 1 for i, axis in enumerate(windows.axes)]
    counts, choices = [b.count for b in blocks], [len(b.shifts) for b in blocks]

    def share(index: Any) -> Array:
        shifts = [b.shifts[0] + i for b, i in zip(blocks, _unravel(index, choices), strict=True)]
        chosen, shifted = (
            lax.expand_dims(take(a, windows.axes, shifts, counts), cell_axes) for a in (position, g)
        )
        cell, inside = blocks[0].offsets(shifts[0], cell_axes[0], chosen.ndim)
        for block, shift, axis in zip(blocks[1:], shifts[1:], cell_axes[1:], strict=True):
            offset, has_offset = block.offsets(shift, axis, chosen.ndim)
            inside, cell = inside & has_offset, cell * block.slide.window + offset
        cell = jnp.where(inside, cell, jnp.iinfo(position.dtype).max)
        return jnp.where(chosen == cell.astype(position.dtype), widen(shifted), 0)

    total = add_up(share, math.prod(choices))
    for block, axis in zip(blocks[::-1], cell_axes[::-1], strict=True):
        total = block.joined(total, axis)
    return cast(total, g.dtype)


def _unravel(index: Any, sizes: Sequence[int]) -> list[Any]:
    """Return the coordinates of a row-major `index`, which may be traced."""
    coordinates = [index]
    for size in sizes[:0:-1]:
        coordinates[:1] = divmod(coordinates[0], size)
    return coordinates


def _lowest(x: Array) -> float:
    return -np.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min


def _cell(x: Array, windows: Windows, index: Any) -> Array:
    """Return the cell at one row-major position of every window."""
    slides = windows.slides
    offsets = _unravel(index, [slide.window for slide in slides])
    starts = [offset - slide.before for offset, slide in zip(offsets, slides, strict=True)]
    counts, strides = [slide.steps for slide in slides], [slide.stride for slide in slides]
    return take(x, windows.axes, starts, counts, strides, _lowest(x))


def _first_in_image(windows: Windows) -> Array:
    """Return the position of each window's first cell that is not padding, or one past its last."""
    position, touches = jnp.int32(0), jnp.bool_(True)
    for axis, slide in zip(windows.axes, windows.slides, strict=True):
        start = jnp.arange(slide.steps, dtype=jnp.int32) * slide.stride - slide.before
        start = lax.expand_dims(start, [i for i in range(windows.rank) if i != axis])
        position = position * slide.window + jnp.maximum(-start, 0)
        touches &= (start > -slide.window) & (start < slide.size)
    return jnp.where(touches, position, windows.cells)
