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

from jaxops._core.dtypes import widen
from jaxops._ops.windows.cpu.job import Form, Job
from jaxops._ops.windows.cpu.products import outer_sum, times
from jaxops._ops.windows.cpu.storing import unfused, when_ready
from jaxops._ops.windows.shifts import take

_TILE, _WINDOW = 4, 3
_SPAN = _TILE + _WINDOW - 1
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # They lose fewer digits than 0, ±1 and ±2.
_MIN_TILES, _MIN_CHANNELS = 40, 32  # Below these, the transforms cost more than they save.


def _evaluation(terms: int) -> np.ndarray:
    """Return the matrix from a polynomial's terms to its values at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(_SPAN)).T
_OUTPUT = _evaluation(_TILE)
_FILTER = np.kron(_evaluation(_WINDOW), _evaluation(_WINDOW))
# The transpose of `_INPUT`, for a tile's four inner cells. They also hold the last cell of the tile
# before and the first of the next, which only the last and the first point read.
_OVERLAP_TERMS = [*((point, 0) for point in range(_SPAN)), (_SPAN - 1, -1), (0, 1)]
_OVERLAP = np.hstack([_INPUT.T[1:-1], np.eye(_TILE)[:, [0, -1]] * _INPUT[[-1, 0], [-1, 0]]])


def pays(job: Job) -> bool:
    slides = job.slides
    return (
        len(slides) == 2
        and job.groups == 1
        and all((s.window, s.stride, s.dilation) == (_WINDOW, 1, 1) for s in slides)
        and min(s.steps for s in slides) >= _TILE - 1
        and min(job.inputs, job.outputs) >= _MIN_CHANNELS
        and (job.batch or 1) * _tiles(slides[0].steps) * _tiles(slides[1].steps) >= _MIN_TILES
    )


class Winograd(Form):
    """Both gradients start from g at the points, which XLA shares."""

    @property
    def copies(self) -> int:
        return self.job.elements * _SPAN**2 // _TILE**2

    def convolve(self, x: Array, w: Array) -> Array:
        x, w = when_ready(x, w)
        m = times(self._input_at_points(x), _filter_at_points(w))
        slides = self.job.slides

        def interpolated(points: Array, spatial: int, axis: int) -> Array:
            return _mixed(_OUTPUT.T, lambda i: _point(points, i), axis + 1)

        return _image(m, interpolated, [range(slide.steps) for slide in slides])

    def data_gradient(self, w: Array, g: Array) -> Array:
        u = _filter_at_points(when_ready(w, g)[0])
        dv = times(_gradient_at_points(g), u, transposed=True)
        # Tiles overlap by two cells, so cut x between them. The first block may be all padding.
        firsts = [(slide.before - 1) // _TILE for slide in self.job.slides]
        starts = [(slide.before - 1) % _TILE for slide in self.job.slides]
        cells = [range(at, at + s.size) for at, s in zip(starts, self.job.slides, strict=True)]

        def overlapped(points: Array, spatial: int, axis: int) -> Array:
            def term(i: int) -> Array:
                point, shift = _OVERLAP_TERMS[i]
                count = _tiles(cells[spatial].stop)
                return take(_point(points, point), [axis], [firsts[spatial] + shift], [count])

            return _mixed(_OVERLAP, term, axis + 1)

        return _image(dv, overlapped, cells)

    def filter_gradient(self, x: Array, g: Array) -> Array:
        factors = self._input_at_points(when_ready(x, g)[0]), _gradient_at_points(g)
        du = outer_sum(*factors, self.job.batch is not None, stack=1)
        dw = jnp.tensordot(_FILTER.T.astype(du.dtype), du, 1)
        return dw.reshape(_WINDOW, _WINDOW, *dw.shape[1:])

    def _input_at_points(self, x: Array) -> Array:
        slides = self.job.slides
        return _at_points(x, _INPUT, [-s.before for s in slides], [s.steps for s in slides])


def _tiles(size: int) -> int:
    return -(-size // _TILE)


def _filter_at_points(w: Array) -> Array:
    w = widen(w)
    return jnp.tensordot(_FILTER.astype(w.dtype), lax.collapse(w, 0, 2), 1)


def _gradient_at_points(g: Array) -> Array:
    return _at_points(g, _OUTPUT, (0, 0), g.shape[1:3])


def _at_points(x: Array, matrix: np.ndarray, starts: Sequence[int], sizes: Sequence[int]) -> Array:
    """Return `(36, N, rows of tiles, columns of tiles, C)`, for tiles that cover `sizes`."""

    def along(spatial: int, axis: int, x: Array) -> Array:
        start, count = starts[spatial], _tiles(sizes[spatial])
        return _mixed(matrix, lambda i: take(x, [axis], [start + i], [count], [_TILE]), spatial)

    rows = unfused(functools.partial(along, 0, 1), x)
    return lax.collapse(unfused(functools.partial(along, 1, 3), rows), 0, 2)


def _image(points: Array, along: Callable[[Array, int, int], Array], kept: list[range]) -> Array:
    """Turn the points into cells, `along` one spatial axis at a time, and keep some of those."""

    def columns(points: Array) -> Array:
        return along(points.reshape(_SPAN, _SPAN, *points.shape[1:]).swapaxes(0, 1), 1, 3)

    def rows(points: Array) -> Array:
        tiles = along(points, 0, 1)
        image = lax.collapse(lax.collapse(tiles, 3, 5), 1, 3)
        return image[:, kept[0].start : kept[0].stop, kept[1].start : kept[1].stop]

    return unfused(rows, unfused(columns, points))


def _point(points: Array, index: int) -> Array:
    return lax.index_in_dim(points, index, keepdims=False)


def _mixed(matrix: np.ndarray, term: Callable[[int], Array], axis: int) -> Array:
    """Return the sums of the terms weighted by each row of `matrix`, stacked along `axis`."""

    def weighted(i: int) -> Array:
        values = lax.expand_dims(widen(term(i)), [axis])
        shape = [-1 if other == axis else 1 for other in range(values.ndim)]
        return values * matrix[:, i].reshape(shape).astype(values.dtype)

    return functools.reduce(lax.add, map(weighted, range(matrix.shape[1])))
