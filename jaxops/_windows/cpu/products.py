"""An ungrouped convolution's passes as matrix products, where the CPU runs those faster.

XLA's own filter gradient takes several times as long as the forward pass, since it is a convolution
whose window is a whole image. Images here are channels-last.
"""

import functools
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
        if not self._prefers_patches(w):
            return super().convolve(x, w)
        return times(self._patches(x), lax.collapse(w, 0, 3), self.precision)

    def data_gradient(self, w: Array, g: Array) -> Array:
        if not self._prefers_patches(w):
            return super().data_gradient(w, g)
        (height, width), (rows, columns) = self.windows.slides, self._offsets
        patches = times(g, lax.collapse(w, 0, 3).T, self.precision)

        def share(tap: int, start: tuple[int, int]) -> Array:
            pads = [
                (at, slide.size - at - slide.span, slide.stride - 1)
                for at, slide in zip(start, (height, width), strict=True)
            ]
            cells = lax.slice_in_dim(patches, tap * w.shape[2], (tap + 1) * w.shape[2], axis=3)
            return lax.pad(cells, jnp.zeros((), g.dtype), [(0, 0, 0), *pads, (0, 0, 0)])

        shares = itertools.starmap(share, enumerate(itertools.product(rows, columns)))
        return functools.reduce(lax.add, shares)

    def filter_gradient(self, x: Array, g: Array) -> Array:
        """Lay shifted copies side by side, so that one product gives every tap's gradient."""
        (height, width), (rows, columns) = self.windows.slides, self._offsets
        inputs, outputs = x.shape[3], g.shape[3]
        patch_channels = self.windows.cells * inputs + outputs
        if _copied_channels(self.windows, inputs, outputs) == patch_channels:
            dw = outer_sum(self._patches(x), g, self.precision)
            return dw.reshape(len(rows), len(columns), inputs, outputs)
        # Shifting x by columns and g by rows takes R + S copies in place of R * S.
        counts = (height.size, width.steps)
        across = _side_by_side(x, [(0, column) for column in columns], counts, (1, width.stride))
        down = _side_by_side(g, [(-row, 0) for row in rows], counts, (1, 1))
        dw = outer_sum(across, down, self.precision)
        return dw.reshape(len(columns), inputs, len(rows), outputs).transpose(2, 0, 1, 3)

    def _prefers_patches(self, w: Array) -> bool:
        """A 1 x 1 window copies nothing, and XLA's own code is slow on few pixels."""
        height, width = self.windows.slides
        return (
            self.windows.is_pointwise
            or (height.size < height.reach and width.size < width.reach)
            or 4 * height.size * width.size <= w.shape[2]
        )

    @property
    def _offsets(self) -> list[range]:
        """For each axis, where the first window's taps lie in the image."""
        return [range(-s.before, s.reach - s.before, s.dilation) for s in self.windows.slides]

    def _patches(self, x: Array) -> Array:
        height, width = self.windows.slides
        starts = itertools.product(*self._offsets)
        return _side_by_side(x, starts, (height.steps, width.steps), (height.stride, width.stride))


def _side_by_side(x: Array, starts: Iterable[Any], counts: Any, strides: Any) -> Array:
    copies = [take(x, (1, 2), start, counts, strides) for start in starts]
    return copies[0] if len(copies) == 1 else lax.collapse(jnp.stack(copies, 3), 3, 5)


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

    # The pieces' results should be at most a third the size of the images.
    if rows * width * (channels + b.shape[3]) < 3 * channels * b.shape[3]:
        return unfused(whole, a, b)
    return unfused(in_pieces, a, b).sum(0)
