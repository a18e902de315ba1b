"""An ungrouped convolution's passes as matrix products, where the CPU runs those faster.

XLA's own filter gradient takes several times as long as the forward pass, since it is a convolution
whose window is a whole image. Images here are channels-last.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._sharding import explicit_sharding
from jaxops._windows.geometry import Windows
from jaxops._windows.native import Native
from jaxops._windows.shifts import MAX_UNROLLED, take, unfused

_MIN_PRODUCTS_PER_IMAGE = 1 << 17  # Below this, compiling more code costs more than it saves.
_MAX_COPIES = 4  # How much larger than x and g their shifted copies may be.
_PIXELS_PER_PRODUCT = 512  # So that both factors stay in the cache.


def pays(windows: Windows, inputs: int, outputs: int) -> bool:
    """Tell whether `Products` suits a convolution with so many channels."""
    height, width = windows.slides
    pixels = height.steps * width.steps
    given = height.size * width.size * inputs + pixels * outputs
    return (
        windows.channel_axis == 3
        and windows.cells <= MAX_UNROLLED
        and pixels * windows.cells * inputs * outputs >= _MIN_PRODUCTS_PER_IMAGE
        and pixels * _copied_channels(windows, inputs, outputs) <= _MAX_COPIES * given
    )


class Products(Native):
    def convolve(self, x: Array, w: Array) -> Array:
        if self._is_pointwise:
            return times(x, w[0, 0], self.precision)
        return super().convolve(x, w)

    def data_gradient(self, w: Array, g: Array) -> Array:
        if self._is_pointwise:
            return times(g, w[0, 0].T, self.precision)
        return super().data_gradient(w, g)

    def filter_gradient(self, x: Array, g: Array) -> Array:
        """Lay shifted copies side by side, so that one product gives every tap's gradient."""
        windows, precision = self.windows, self.precision
        (height, width), inputs, outputs = windows.slides, x.shape[3], g.shape[3]
        rows, columns = (range(-s.before, s.reach - s.before, s.dilation) for s in windows.slides)

        def side_by_side(a: Array, starts: Iterable[Any], count: int, strides: Any) -> Array:
            copies = [take(a, (1, 2), start, (count, width.steps), strides) for start in starts]
            return lax.collapse(jnp.stack(copies, 3), 3, 5)

        if _copied_channels(windows, inputs, outputs) == windows.cells * inputs + outputs:
            starts = itertools.product(rows, columns)
            patches = side_by_side(x, starts, height.steps, (height.stride, width.stride))
            return outer_sum(patches, g, precision).reshape(
                len(rows), len(columns), inputs, outputs
            )
        # Shifting x by columns and g by rows takes R + S copies in place of R * S.
        across = side_by_side(
            x, [(0, column) for column in columns], height.size, (1, width.stride)
        )
        down = side_by_side(g, [(-row, 0) for row in rows], height.size, (1, 1))
        dw = outer_sum(across, down, precision).reshape(len(columns), inputs, len(rows), outputs)
        return dw.transpose(2, 0, 1, 3)

    @property
    def _is_pointwise(self) -> bool:
        slides = self.windows.slides
        return not self.windows.is_padded and all(s.window == s.stride == 1 for s in slides)


def times(x: Array, matrix: Array, precision: Any) -> Array:
    """Return `x @ matrix` for a batch of images."""

    def product(x: Array, matrix: Array) -> Array:
        flat = jnp.matmul(lax.collapse(x, 0, 3), matrix, precision=precision)
        return flat.reshape(*x.shape[:3], matrix.shape[1])

    # Reshaped in the open, x would be computed once for each shape in which it is used.
    return unfused(product, x, matrix)


def _copied_channels(windows: Windows, inputs: int, outputs: int) -> int:
    """Return the width of both factors together, the narrower way."""
    height, width = windows.slides
    patches = windows.cells * inputs + outputs
    shared = width.window * inputs + height.window * outputs
    return min(patches, shared) if height.stride == 1 else patches


def outer_sum(a: Array, b: Array, precision: Any) -> Array:
    """Return `a.T @ b` over all the pixels of two batches of images."""
    if a.shape[3] > b.shape[3]:
        return outer_sum(b, a, precision).T
    batch, height, width, channels = a.shape
    rows = max(n for n in range(1, max(_PIXELS_PER_PRODUCT // width, 1) + 1) if height % n == 0)

    def whole(*factors: Array) -> Array:
        result = jax.core.ShapedArray((channels, b.shape[3]), a.dtype)
        sharding = explicit_sharding(result, *factors)
        flat = (lax.collapse(factor, 0, 3) for factor in factors)
        return jnp.einsum("pa,pb->ab", *flat, precision=precision, out_sharding=sharding)

    def in_pieces(*factors: Array) -> Array:
        shape = (batch * (height // rows), rows * width)
        pieces = (lax.collapse(f, 0, 3).reshape(*shape, f.shape[3]) for f in factors)
        return jnp.einsum("npa,npb->nab", *pieces, precision=precision)

    if rows * width < 4 * channels:  # The pieces' results would be nearly as large as the images.
        return unfused(whole, a, b)
    return unfused(in_pieces, a, b).sum(0)
