"""A convolution's passes as matrix products, where the CPU runs those faster.

XLA's own filter gradient takes several times as long as the forward pass, since it is a convolution
whose window is a whole image. Images here are channels-last.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxops._core.sharding import explicit_sharding
from jaxops._ops.windows.cpu.storing import unfused, when_ready
from jaxops._ops.windows.geometry import Windows
from jaxops._ops.windows.native import Native
from jaxops._ops.windows.shifts import MAX_UNROLLED, take

_MIN_PRODUCTS_PER_IMAGE = 1 << 17  # Below this, compiling more code costs more than it saves.
_MAX_COPIES = 4  # How much larger than x and g their shifted copies may be.
_PIXELS_PER_PRODUCT = 512  # So that both factors stay in the cache.


def pays(windows: Windows, inputs: int, outputs: int) -> bool:
    """Tell whether `Products` suits a convolution with so many channels."""
    height, width = windows.slides
    pixels = height.steps * width.steps
    given = height.size * width.size * inputs + pixels * outputs
    return (
        windows.cells <= MAX_UNROLLED
        and pixels * windows.cells * inputs * outputs >= _MIN_PRODUCTS_PER_IMAGE
        and pixels * _copied_channels(windows, inputs, outputs) <= _MAX_COPIES * given
    )


class Products(Native):
    def convolve(self, x: Array, w: Array) -> Array:
        if not self._prefers_patches(w):
            return super().convolve(x, w)
        return times(self._patches(x), lax.collapse(w, 0, 3), self.precision)

    def data_gradient(self, w: Array, g: Array) -> Array:
        (height, width), (rows, columns) = self.windows.slides, self._offsets
        # With a stride, XLA would multiply the zeros that it spreads into g.
        is_sparse = height.stride * width.stride >= max(2, self.windows.cells / _MAX_COPIES)
        if not is_sparse and not self._prefers_patches(w):
            return super().data_gradient(w, g)

        def share(patches: Array, tap: int, start: tuple[int, int]) -> Array:
            pads = [
                (at, slide.size - at - slide.span, slide.stride - 1)
                for at, slide in zip(start, (height, width), strict=True)
            ]
            cells = lax.slice_in_dim(patches, tap * w.shape[2], (tap + 1) * w.shape[2], axis=3)
            return lax.pad(cells, jnp.zeros((), g.dtype), [(0, 0, 0), *pads, (0, 0, 0)])

        def total(patches: Array) -> Array:
            starts = enumerate(itertools.product(rows, columns))
            return functools.reduce(lax.add, (share(patches, *start) for start in starts))

        patches = times(g, lax.collapse(w, 0, 3), self.precision, transposed=True)
        return unfused(total, patches) if self.windows.cells > 1 else total(patches)

    def filter_gradient(self, x: Array, g: Array) -> Array:
        """Lay shifted copies side by side, so that one product gives every tap's gradient."""
        (height, width), (rows, columns) = self.windows.slides, self._offsets
        inputs, outputs = x.shape[3], g.shape[3]
        if self.windows.cells > 1:
            x, g = when_ready(x, g)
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
            self.windows.cells == 1
            or (height.size < height.reach and width.size < width.reach)
            or height.steps * width.steps <= w.shape[2] // 4
        )

    @property
    def _offsets(self) -> list[range]:
        """For each axis, where the first window's taps lie in the image."""
        return [range(-s.before, s.reach - s.before, s.dilation) for s in self.windows.slides]

    def _patches(self, x: Array) -> Array:
        height, width = self.windows.slides
        if self.windows.cells > 1 and height.dilation == width.dilation == 1:
            return lax.collapse(unfused(self._gathered, x), 3, 5)
        starts = itertools.product(*self._offsets)
        return _side_by_side(x, starts, (height.steps, width.steps), (height.stride, width.stride))

    def _gathered(self, x: Array) -> Array:
        """Copy each row of a window as one run, which is long even with few channels."""
        (height, width), channels = self.windows.slides, x.shape[3]
        across = (width.before * channels, width.after * channels, 0)
        pads = [(0, 0, 0), (height.before, height.after, 0), across]
        padded = lax.pad(lax.collapse(x, 2, 4), jnp.zeros((), x.dtype), pads)
        steps = np.indices((1, height.steps, width.steps), np.int32)[1:].transpose(1, 2, 3, 0)
        corners = steps * np.int32([height.stride, width.stride * channels])
        # With corners for each image, or XLA would gather with the batch inside and transpose.
        patches = lax.gather(
            lax.optimization_barrier(padded),
            jnp.zeros_like(x[:, :1, :1, :1], jnp.int32) + corners,
            lax.GatherDimensionNumbers((3, 4), (), (1, 2), (0,), (0,)),
            (1, height.window, width.window * channels),
            mode="promise_in_bounds",
        )
        return patches


class Grouped(Native):
    """XLA's own filter gradient takes a hundred times as long as the other passes with groups."""

    def filter_gradient(self, x: Array, g: Array) -> Array:
        one = Products(self.windows, 1, self.precision)
        groups = [
            jnp.moveaxis(a.reshape(*a.shape[:3], self.groups, a.shape[3] // self.groups), 3, 0)
            for a in (x, g)
        ]
        dw = lax.map(lambda group: one.filter_gradient(*group), groups)
        return lax.collapse(jnp.moveaxis(dw, 0, 3), 3, 5)


def _side_by_side(x: Array, starts: Iterable[Any], counts: Any, strides: Any) -> Array:
    copies = [take(x, (1, 2), start, counts, strides) for start in starts]
    return copies[0] if len(copies) == 1 else lax.collapse(jnp.stack(copies, 3), 3, 5)


def times(x: Array, matrix: Array, precision: Any, transposed: bool = False) -> Array:
    """Return `x @ matrix`, or `x @ matrix.T`, for a batch of images or for stacks of both."""
    stack = tuple(range(x.ndim - 4))
    axes = (((len(stack) + 1,), (len(stack) + transposed,)), (stack, stack))

    def product(x: Array, matrix: Array) -> Array:
        flat = lax.dot_general(lax.collapse(x, -4, -1), matrix, axes, precision)
        return flat.reshape(*x.shape[:-1], flat.shape[-1])

    # Reshaped in the open, x would be computed once for each shape in which it is used.
    return unfused(product, x, matrix)


def _copied_channels(windows: Windows, inputs: int, outputs: int) -> int:
    """Return the width of both factors together, the narrower way."""
    height, width = windows.slides
    patches = windows.cells * inputs + outputs
    shared = width.window * inputs + height.window * outputs
    return min(patches, shared) if height.stride == 1 else patches


def outer_sum(a: Array, b: Array, precision: Any) -> Array:
    """Return `a.T @ b` over all the pixels of two batches of images, or of two stacks of them.

    It is a sum of products over pieces, which the cores can share and whose factors fit the cache.
    """
    narrow, wide = a.shape[-1], b.shape[-1]
    if narrow > wide:
        return outer_sum(b, a, precision).mT
    *stack, batch, height, width = a.shape[:-1]
    is_fixed = not export.is_symbolic_dim(batch) and not any(jax.typeof(a).sharding.spec)
    rows = height * batch if is_fixed else height
    most = max(_PIXELS_PER_PRODUCT // width, 1)
    rows = max(n for n in range(1, most + 1) if rows % n == 0)
    # The pieces' results should be smaller than the images.
    is_cut = rows * width * (narrow + wide) >= 1.5 * narrow * wide
    shape = (*stack, batch * height // rows, rows * width)

    def product(a: Array, b: Array) -> Array:
        a, b = (lax.collapse(factor, -4, -1) for factor in (a, b))
        sharding = explicit_sharding(jax.core.ShapedArray((1,) * a.ndim, a.dtype), a, b)
        if is_cut:
            a, b, sharding = a.reshape(*shape, narrow), b.reshape(*shape, wide), None
        pixels, others = (a.ndim - 2,), tuple(range(a.ndim - 2))
        axes = ((pixels, pixels), (others, others))
        return lax.dot_general(a, b, axes, precision, out_sharding=sharding)

    products = unfused(product, a, b)
    return products.sum(-3) if is_cut else products
