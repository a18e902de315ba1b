"""A 3 x 3 convolution's passes by Winograd's F(4 x 4, 3 x 3), with a quarter of the products.

The result is cut into tiles of 4 x 4, each of which reads 6 x 6 cells. Those and the filter are
taken for polynomials and evaluated at six points on each axis. There, convolving is one matrix
product over the channels for each pair of points, and interpolating gives the tile.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._windows.cpu.products import outer_sum, times
from jaxops._windows.cpu.storing import unfused, when_ready
from jaxops._windows.geometry import Windows
from jaxops._windows.native import Native
from jaxops._windows.shifts import take

_TILE, _WINDOW = 4, 3
_SPAN = _TILE + _WINDOW - 1
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # They lose fewer digits than 0, ±1 and ±2.
_MIN_TILES, _MIN_CHANNELS = 40, 16  # Below these, the transforms cost more than they save.


def _evaluation(terms: int) -> np.ndarray:
    """Return the matrix from a polynomial's terms to its values at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(_SPAN)).T
_OUTPUT = _evaluation(_TILE)
_FILTER = np.kron(_evaluation(_WINDOW), _evaluation(_WINDOW))


def pays(windows: Windows, batch: int, inputs: int, outputs: int) -> bool:
    height, width = windows.slides
    return (
        all((s.window, s.stride, s.dilation) == (_WINDOW, 1, 1) for s in windows.slides)
        and min(height.steps, width.steps) >= _TILE - 1
        and min(inputs, outputs) >= _MIN_CHANNELS
        and batch * _tiles(height.steps) * _tiles(width.steps) >= _MIN_TILES
    )


class Winograd(Native):
    """Images are channels-last."""

    def convolve(self, x: Array, w: Array) -> Array:
        x, w = when_ready(x, w)
        m = times(self._input_at_points(x), _filter_at_points(w, _FILTER), None)
        return _interpolated(m, [slide.steps for slide in self.windows.slides])

    def data_gradient(self, w: Array, g: Array) -> Array:
        sizes = [slide.size for slide in self.windows.slides]
        starts = [-slide.transposed_padding[0] for slide in self.windows.slides]
        w, g = when_ready(w, g)
        flipped = _filter_at_points(w, _FILTER[:, ::-1])
        m = times(_at_points(g, _INPUT, starts, sizes), flipped, None, transposed=True)
        return _interpolated(m, sizes)

    def filter_gradient(self, x: Array, g: Array) -> Array:
        x, g = when_ready(x, g)
        factors = self._input_at_points(x), _at_points(g, _OUTPUT, (0, 0), g.shape[1:3])
        du = outer_sum(*factors, None)
        dw = jnp.tensordot(_FILTER.T.astype(du.dtype), du, 1)
        return dw.reshape(_WINDOW, _WINDOW, *dw.shape[1:])

    def _input_at_points(self, x: Array) -> Array:
        slides = self.windows.slides
        return _at_points(x, _INPUT, [-s.before for s in slides], [s.steps for s in slides])


def _tiles(size: int) -> int:
    return -(-size // _TILE)


def _filter_at_points(w: Array, matrix: np.ndarray) -> Array:
    return jnp.tensordot(matrix.astype(w.dtype), lax.collapse(w, 0, 2), 1)


def _at_points(x: Array, matrix: np.ndarray, starts: Sequence[int], sizes: Sequence[int]) -> Array:
    """Return `(36, N, rows of tiles, columns of tiles, C)`, for tiles that cover `sizes`."""

    def along(spatial: int, axis: int, x: Array) -> Array:
        start, count = starts[spatial], _tiles(sizes[spatial])
        return _mixed(matrix, lambda i: take(x, [axis], [start + i], [count], [_TILE]), spatial)

    rows = unfused(functools.partial(along, 0, 1), x)
    return lax.collapse(unfused(functools.partial(along, 1, 3), rows), 0, 2)


def _interpolated(m: Array, sizes: Sequence[int]) -> Array:
    m = m.reshape(_SPAN, _SPAN, *m.shape[1:])
    columns = unfused(lambda m: _mixed(_OUTPUT.T, lambda i: m[:, i], 4), m)
    tiles = unfused(lambda m: _mixed(_OUTPUT.T, lambda i: m[i], 2), columns)
    return lax.collapse(lax.collapse(tiles, 3, 5), 1, 3)[:, : sizes[0], : sizes[1]]


def _mixed(matrix: np.ndarray, term: Callable[[int], Array], axis: int) -> Array:
    """Return the sums of the terms weighted by each row of `matrix`, stacked along `axis`."""

    def weighted(i: int) -> Array:
        values = lax.expand_dims(term(i), [axis])
        shape = [-1 if other == axis else 1 for other in range(values.ndim)]
        return values * matrix[:, i].reshape(shape).astype(values.dtype)

    return functools.reduce(lax.add, map(weighted, range(matrix.shape[1])))
