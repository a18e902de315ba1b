"""Each window's mean, and its transpose."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxops._core.dtypes import cast, widen
from jaxops._core.settings import is_plain
from jaxops._ops.windows.geometry import Windows
from jaxops._ops.windows.shifts import spread


def averages(x: Array, *, windows: Windows) -> Array:
    wide, walk = widen(x), windows
    if not is_plain():
        none, pads = (0, 0, 0), ((s.before, s.after, 0) for s in windows.slides)
        wide = lax.pad(wide, jnp.zeros((), wide.dtype), windows.arranged(none, *pads, none))
        walk = windows.after_padding()
    return cast(_per_cell(walk.reduce(wide, 0, lax.add), windows), x.dtype)


def shares(g: Array, *, windows: Windows) -> Array:
    """Give each cell its share of `g` from every window that it lies in."""
    return cast(spread(_per_cell(widen(g), windows), windows), g.dtype)


def _per_cell(totals: Array, windows: Windows) -> Array:
    """Divide by each window's area."""
    if not any(slide.overhang for slide in windows.slides):
        return totals / windows.cells
    xp: Any = jnp if any(is_symbolic_dim(s.size) for s in windows.slides) else np
    lengths = (
        xp.where(xp.arange(s.steps) == s.steps - 1, s.window - s.overhang, s.window)
        for s in windows.slides
    )
    areas = functools.reduce(xp.outer, lengths)
    return totals / areas.astype(totals.dtype).reshape(windows.output_shape(1, 1))
