"""Each window's mean, and its transpose."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxops._core.barriers import barrier
from jaxops._core.dtypes import cast, widen
from jaxops._core.platforms import by_platform
from jaxops._ops.windows.cpu.storing import unfused
from jaxops._ops.windows.geometry import Slide, Windows
from jaxops._ops.windows.routing import gathered, overlaps, single_axes
from jaxops._ops.windows.shifts import MAX_UNROLLED, Blocks
from jaxops._ops.windows.stages import WindowCell, in_stages, needs_stages

# The windows that a CPU gathers from: along all axes, and along one.
_MAX_AT_ONCE, _MAX_GATHERED = 9, 16


def averages(x: Array, *, windows: Windows) -> Array:
    def native(x: Array) -> Array:
        return windows.reduce(widen(x), 0, lax.add)

    if not needs_stages(windows):
        totals = native(x)
    else:
        staged = functools.partial(_sums_in_stages, windows=windows)
        totals = by_platform(x, cpu=staged, default=native)
    return cast(_per_cell(totals, windows), x.dtype)


def shares(g: Array, *, windows: Windows) -> Array:
    """Give each cell its share of `g` from every window that it lies in."""
    parts = _per_cell(widen(g), windows)
    native, sliced, on_cpu = (
        functools.partial(form, windows=windows) for form in (_slid_back, gathered, _spread_on_cpu)
    )
    # "SAME" on a symbolic size leaves the shifts unknown.
    if any(is_symbolic_dim(slide.before) for slide in windows.slides):
        return cast(native(parts), g.dtype)
    on_cuda = sliced if overlaps(windows) <= MAX_UNROLLED else native
    # For a few large windows, the native form's work would grow with the square of the pixels.
    is_trivial = all(len(b.shifts) == 1 or b.count == 1 for b in map(Blocks.of, windows.slides))
    forms = {"cpu": on_cpu, "cuda": on_cuda, "default": on_cuda if is_trivial else native}
    return cast(by_platform(parts, plain=on_cuda, **forms), g.dtype)


def _sums_in_stages(x: Array, windows: Windows) -> Array:
    def merge(terms: list[WindowCell]) -> list[Array]:
        return [functools.reduce(lax.add, (widen(term.of(term.arrays[0])) for term in terms))]

    return in_stages(x, windows, merge, fill=0)[0]


def _walk_back(g: Array, windows: Windows) -> tuple[Array, Windows]:
    """Space `g` out so that the same windows, with a stride of 1, lead back to the image."""
    none, pads = (0, 0, 0), ((*s.transposed_padding, s.stride - 1) for s in windows.slides)
    spaced = lax.pad(g, jnp.zeros((), g.dtype), windows.arranged(none, *pads, none))
    back = (Slide(s.size + s.window - 1, s.window, 1, 1, 0, 0) for s in windows.slides)
    return spaced, Windows(tuple(back), windows.channel_axis)


def _slid_back(g: Array, windows: Windows) -> Array:
    spaced, back = _walk_back(g, windows)
    return back.reduce(spaced, 0, lax.add)


def _spread_on_cpu(g: Array, windows: Windows) -> Array:
    def spread(g: Array, windows: Windows) -> Array:
        if overlaps(windows) <= _MAX_GATHERED:
            return gathered(g, windows)
        return _sums_in_stages(*_walk_back(g, windows))

    if overlaps(windows) == 1:
        # XLA would otherwise compute a window's gradient again for each of its cells.
        return gathered(barrier(g), windows)
    is_few = overlaps(windows) <= _MAX_AT_ONCE
    for walk in [windows] if is_few else single_axes(windows):
        g = unfused(functools.partial(spread, windows=walk), g)
    return g


def _per_cell(totals: Array, windows: Windows) -> Array:
    """Divide by each window's area."""
    if not any(slide.overhang for slide in windows.slides):
        return _divided(totals, windows.cells)
    xp: Any = jnp if any(is_symbolic_dim(s.size) for s in windows.slides) else np
    lengths = (
        xp.where(xp.arange(s.steps) == s.steps - 1, s.window - s.overhang, s.window)
        for s in windows.slides
    )
    return _divided(totals, functools.reduce(xp.outer, lengths).reshape(windows.output_shape(1, 1)))


def _divided(totals: Array, areas: Any) -> Array:
    """Divide so that a window of ones gives exactly 1.

    XLA would multiply by a rounded reciprocal, and a GPU's division is approximate too. So the
    reciprocal is split into its leading bits and the rest, which is never 0, to spare infinities.
    """

    def divided(totals: Array) -> Array:
        return totals / (areas if isinstance(areas, int) else areas.astype(totals.dtype))

    if isinstance(areas, Array) or not np.any(areas & (areas - 1)):
        return divided(totals)
    unit = 2 ** (np.log2(areas).astype(np.int64) + 23)
    leading = (unit - 1) // areas
    parts = (leading / unit, (unit - leading * areas) / areas / unit)
    high, low = (np.asarray(part, totals.dtype) for part in parts)
    return by_platform(totals, plain=divided, default=lambda totals: totals * high + totals * low)
