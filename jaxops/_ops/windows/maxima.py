"""Finding each window's maximum, and where it is.

XLA's own max-pool gradient searches the input again and scatters. Saving the position of each
maximum instead turns the backward pass into comparisons, and lets the input be freed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import cast, is_float, widen
from jaxops._core.platforms import by_platform
from jaxops._core.sharding import without_explicit_sharding
from jaxops._ops.windows.cpu.storing import unfused
from jaxops._ops.windows.geometry import Windows
from jaxops._ops.windows.shifts import MAX_UNROLLED
from jaxops._ops.windows.stages import (
    WindowCell,
    all_cells,
    in_stages,
    needs_stages,
    tiles_the_image,
)

_MAX_JOINT = 4
_NO_PLACE = np.iinfo(np.int32).max


def maxima(x: Array, *, windows: Windows, relu: bool) -> tuple[Array, Array]:
    """Return each window's maximum, and the row-major position in the window of its first one.

    NaN beats every finite number.
    Where no cell wins, because of `relu` or padding, the position is one past the last cell.
    """
    wide = _with_infinity(x)
    joint = not windows.is_padded and windows.cells <= _MAX_JOINT
    on_cpu = functools.partial(_in_one_pass if joint else _in_stored_passes, windows=windows)
    small = windows.cells <= MAX_UNROLLED
    elsewhere = functools.partial(_in_two_passes if small else _in_one_walk, windows=windows)
    others = functools.partial(_unlocated, windows=windows) if searches_again(x) else elsewhere
    y, position = by_platform(wide, cpu=on_cpu, cuda=elsewhere, plain=elsewhere, default=others)
    if relu:
        position = jnp.where(y <= 0, windows.cells, position)
    return _finished(y, x.dtype, windows, relu), position


def searches_again(x: Array) -> bool:
    """Tell whether platforms other than a CPU and CUDA skip the positions, for JAX's own gradient.

    That needs `x` itself. What is saved cannot wait for the target to be known, so only a machine
    of another kind, such as a TPU, pays for keeping it.
    """
    is_usual_float = is_float(x.dtype) and x.dtype.itemsize > 1
    return jax.default_backend() not in ("cpu", "gpu") and is_usual_float


def maxima_alone(x: Array, *, windows: Windows, relu: bool) -> Array:
    """Return the maxima without their positions, which XLA cannot drop from a joint search."""
    return _finished(_largest(_with_infinity(x), windows), x.dtype, windows, relu)


def _with_infinity(x: Array) -> Array:
    """Most 8-bit floats have no infinity, which the search starts from."""
    return widen(x) if is_float(x.dtype) and x.dtype.itemsize < 2 else x


def _finished(y: Array, dtype: Any, windows: Windows, relu: bool) -> Array:
    """Return `y` in `dtype`, with its lowest finite number for the windows that are all padding."""
    if relu:
        y = by_platform(
            y, plain=lambda y: jnp.maximum(y, 0), default=lambda y: jnp.where(y <= 0, 0, y)
        )
    elif is_float(dtype) and any(s.may_miss_the_image for s in windows.slides):
        y = jnp.where(_first_in_image(windows) < windows.cells, y, float(jnp.finfo(dtype).min))
    return cast(y, dtype)


def _largest(x: Array, windows: Windows) -> Array:
    def native(x: Array) -> Array:
        return windows.reduce(x, _lowest(x), lax.max)

    def sliced(x: Array) -> Array:
        return _largest_of(all_cells([x], windows))

    def staged(x: Array) -> Array:
        return in_stages(x, windows, lambda terms: [_largest_of(terms)], fill=_lowest(x))[0]

    # XLA's own form compares bfloat16 as it is, where each slice would be converted.
    is_quick = x.dtype == jnp.bfloat16 and tiles_the_image(windows)
    return by_platform(
        x,
        cpu=staged if needs_stages(windows) and not is_quick else native,
        cuda=sliced if windows.cells <= MAX_UNROLLED else native,
        default=native,
    )


def _values(term: WindowCell) -> Array:
    return term.of(term.arrays[0], _lowest(term.arrays[0]))


def _largest_of(terms: Sequence[WindowCell]) -> Array:
    return functools.reduce(lax.max, map(_values, terms))


def _nowhere(y: Array, windows: Windows) -> Array:
    return jnp.full_like(y, windows.cells, jnp.uint8 if windows.cells < 255 else jnp.int32)


def _if_wins(term: WindowCell, y: Array, otherwise: Array) -> Array:
    """Return the position of the term's best cell, wherever that is the maximum `y`."""
    # No cell is below NaN. A second test of each cell would make XLA's CPU backend store it.
    bar = jnp.where(y == y, y, np.inf) if is_float(y.dtype) else y
    position = jnp.asarray(term.position, otherwise.dtype)
    if len(term.arrays) > 1:  # An earlier stage has merged several cells into this one.
        position += term.of(term.arrays[1])
    return jnp.where(_values(term) < bar, otherwise, position)


def _search(terms: Sequence[WindowCell], y: Array, windows: Windows) -> Array:
    position = _nowhere(y, windows)
    for term in terms[::-1]:
        position = _if_wins(term, y, position)
    return position


def _off_the_padding(position: Array, y: Array, windows: Windows) -> Array:
    """The padding holds the lowest value, so it wins only where every cell does."""
    if not windows.is_padded:
        return position
    first = _first_in_image(windows).astype(position.dtype)
    return jnp.where(y == np.array(_lowest(y), y.dtype), first, position)


def _unlocated(x: Array, windows: Windows) -> tuple[Array, Array]:
    y = _largest(x, windows)
    return y, _nowhere(y, windows)


def _in_two_passes(x: Array, windows: Windows) -> tuple[Array, Array]:
    y = _largest(x, windows)
    return y, _off_the_padding(_search(all_cells([x], windows), y, windows), y, windows)


def _in_one_walk(x: Array, windows: Windows) -> tuple[Array, Array]:
    """One `reduce_window` of the values and their places, for windows too large to unroll."""

    def walk(x: Array) -> tuple[Array, Array]:
        # In these units, a cell's place less its window's is its position in the window.
        place, corner = jnp.zeros_like(x, jnp.int32), jnp.int32(0)
        shape = windows.output_shape(1, 1)
        for axis, slide in zip(windows.axes, windows.slides, strict=True):
            start = lax.broadcasted_iota(jnp.int32, shape, axis) * slide.stride - slide.before
            place = place * slide.window + lax.broadcasted_iota(jnp.int32, x.shape, axis)
            corner = corner * slide.window + start
        initial = (np.array(_lowest(x), x.dtype), np.int32(_NO_PLACE))
        y, place = lax.reduce_window((x, place), initial, _first_largest, *windows.walk)
        return y, jnp.where(place == _NO_PLACE, windows.cells, place - corner)

    y, position = without_explicit_sharding(walk, x)(x)
    return y, position.astype(_nowhere(y, windows).dtype)


def _in_stored_passes(x: Array, windows: Windows) -> tuple[Array, Array]:
    def merge(terms: list[WindowCell]) -> tuple[Array, Array]:
        y = _largest_of(terms)
        # XLA's CPU backend would repeat the search for every cell of the gradient.
        return y, unfused(lambda y: _search(terms, y, windows), y)

    y, position = in_stages(x, windows, merge, fill=_lowest(x), pads_first=True)
    return y, _off_the_padding(position, y, windows)


def _in_one_pass(x: Array, windows: Windows) -> tuple[Array, Array]:
    """A joint reduction is the one way to get two results from one loop on the CPU."""
    cells = [lax.broadcast(_values(term), (windows.cells,)) for term in all_cells([x], windows)]
    index = jnp.zeros_like(cells[0], jnp.uint8) + np.arange(windows.cells, dtype=np.uint8).reshape(
        -1, *[1] * x.ndim
    )
    values = cells[0]
    for i in range(1, windows.cells):
        values = jnp.where(index == i, cells[i], values)

    start = (np.array(_lowest(x), x.dtype), np.uint8(windows.cells))
    return lax.reduce((values, index), start, _first_largest, (0,))


def _first_largest(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Combine two pairs of a value and its place."""
    b_first = b[1] < a[1]
    takes_b = (b[0] > a[0]) | (b[0] == a[0]) & b_first
    takes_b |= (b[0] != b[0]) & ((a[0] == a[0]) | b_first)
    return lax.max(a[0], b[0]), lax.select(takes_b, b[1], a[1])


def _lowest(x: Array) -> float:
    return -np.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min


def _first_in_image(windows: Windows) -> Array:
    """Return the position of each window's first cell that is not padding, or one past its last."""
    position, touches = jnp.int32(0), jnp.bool_(True)
    for axis, slide in zip(windows.axes, windows.slides, strict=True):
        start = jnp.arange(slide.steps, dtype=jnp.int32) * slide.stride - slide.before
        start = lax.expand_dims(start, [i for i in range(windows.rank) if i != axis])
        position = position * slide.window + jnp.maximum(-start, 0)
        touches &= (start > -slide.window) & (start < slide.size)
    return jnp.where(touches, position, windows.cells)
