"""Finding each window's maximum, and sending a gradient back to where it was.

XLA's own max-pool gradient searches the input again and scatters. Saving the position of each
maximum instead turns the backward pass into comparisons, and lets the input be freed.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._dtypes import is_float, widen
from jaxops._windows import Slide, Windows

_MAX_UNROLLED = 64


def maxima(x: Array, windows: Windows, relu: bool) -> tuple[Array, Array]:
    """Return each window's maximum, and the row-major position in the window of its first one.

    Where no cell wins, because of `relu` or padding, the position is one past the last cell.
    """
    height, width = windows.slides
    cells = height.window * width.window
    dtype = jnp.uint8 if cells < 256 else jnp.int32
    lowest = -np.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min
    pads = windows.arranged((0, 0, 0), *((s.before, s.after, 0) for s in windows.slides), (0, 0, 0))
    padded = lax.pad(x, jnp.array(lowest, x.dtype), pads)
    spans = windows.arranged(None, height.span, width.span, None)

    def cell(index: Any) -> Array:
        values = padded
        for axis, start in enumerate(windows.arranged(None, *divmod(index, width.window), None)):
            if start is not None:
                values = _slice(values, start, spans[axis], axis)
        strides = windows.arranged(1, height.stride, width.stride, 1)
        return lax.slice(values, (0,) * 4, values.shape, strides)

    def challenge(index: Any, leader: tuple[Array, Array]) -> tuple[Array, Array]:
        (best, position), values = leader, cell(index)
        wins = ~(values <= best) & (best == best)  # The first NaN wins, and is never beaten.
        return jnp.where(wins, values, best), jnp.where(wins, jnp.asarray(index, dtype), position)

    # Starting at the first cell inside the image keeps padding from winning a tie with -inf.
    first = np.minimum(
        _first_inside(height, cells)[:, None] * width.window + _first_inside(width, cells), cells
    )
    like, first = cell(0), first.reshape(windows.output_shape(1, 1))
    best = jnp.full_like(like, 0 if relu else lowest)
    position = jnp.full_like(like, cells, dtype)
    if not relu:
        position = jnp.minimum(position, first.astype(dtype))
        if is_float(x.dtype) and (first == cells).any():
            best = jnp.where(first == cells, jnp.finfo(x.dtype).min, best)
    return _fold(challenge, (best, position), cells)


def route(position: Array, g: Array, windows: Windows) -> Array:
    """Send each `g` to the cell at `position` in its window, adding where windows overlap.

    The image is cut into blocks of one stride. A block lies in only a few windows, so each of its
    cells gathers from those, and nothing is scattered.
    """
    height, width = windows.slides
    (rows, row_reach), (columns, column_reach) = _blocks(height), _blocks(width)
    first = 1 if windows.channel_axis == 3 else 2
    block_axes = (first + 1, first + 3)
    pads = windows.arranged(
        (0, 0, 0),
        (row_reach - 1, rows - height.steps, 0),
        (column_reach - 1, columns - width.steps, 0),
        (0, 0, 0),
    )
    padded_g, padded_position = (lax.pad(a, jnp.zeros((), a.dtype), pads) for a in (g, position))
    row_in_block = lax.expand_dims(
        jnp.arange(height.stride, dtype=jnp.int32), [i for i in range(6) if i != block_axes[0]]
    )
    column_in_block = lax.expand_dims(
        jnp.arange(width.stride, dtype=jnp.int32), [i for i in range(6) if i != block_axes[1]]
    )

    def share(index: Any) -> Array:
        """Return what each block gets from the window that starts some blocks before it."""
        up, left = divmod(index, column_reach)

        def shifted(a: Array) -> Array:
            a = _slice(a, row_reach - 1 - up, rows, first)
            return lax.expand_dims(
                _slice(a, column_reach - 1 - left, columns, first + 1), block_axes
            )

        row, column = up * height.stride + row_in_block, left * width.stride + column_in_block
        inside = (row < height.window) & (column < width.window)
        cell = jnp.where(inside, row * width.window + column, -1)
        return jnp.where(
            shifted(padded_position).astype(jnp.int32) == cell, widen(shifted(padded_g)), 0
        )

    total = _fold(lambda i, total: total + share(i + 1), share(0), row_reach * column_reach - 1)
    batch, channels = g.shape[0], g.shape[windows.channel_axis]
    image = total.reshape(
        windows.arranged(batch, rows * height.stride, columns * width.stride, channels)
    )
    for axis, slide in enumerate(windows.slides, first):
        image = lax.slice_in_dim(image, slide.before, slide.before + slide.size, axis=axis)
    return image


def _blocks(slide: Slide) -> tuple[int, int]:
    """Return how many blocks cover the image and its leading padding, and how many a window."""
    return -(-(slide.before + slide.size) // slide.stride), -(-slide.window // slide.stride)


def _first_inside(slide: Slide, otherwise: int) -> np.ndarray:
    """Return each window's first offset that is not padding."""
    start = np.arange(slide.steps) * slide.stride - slide.before
    return np.where(
        (start > -slide.window) & (start < slide.size), np.maximum(-start, 0), otherwise
    )


def _slice(x: Array, start: Any, size: int, axis: int) -> Array:
    if isinstance(start, int):
        return lax.slice_in_dim(x, start, start + size, axis=axis)
    return lax.dynamic_slice_in_dim(x, start, size, axis)


def _fold(step: Callable[[Any, Any], Any], carry: Any, count: int) -> Any:
    """Run `step` for each index: unrolled so that XLA fuses it, or as a loop if it is long."""
    if count > _MAX_UNROLLED:
        return lax.scan(lambda c, i: (step(i, c), None), carry, jnp.arange(count, dtype=jnp.int32))[
            0
        ]
    for index in range(count):
        carry = step(index, carry)
    return carry
