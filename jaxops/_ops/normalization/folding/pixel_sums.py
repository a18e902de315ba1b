"""Products that sum over the pixels of a batch, in pieces short enough for tensor cores.

Tensor cores truncate as they accumulate, so a long sum of squares comes out low, by up to a
millionth for each row. Whether XLA or cuBLAS splits such a sum depends on the card and the version.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
from jax import Array, export, lax

from jaxops._core.barriers import barrier
from jaxops._ops.wide_product import wide_product

MOST_ROWS = 1792
# A gradient's terms have both signs, so most of what they lose cancels.
MOST_ROWS_OF_A_GRADIENT = 2 * MOST_ROWS


class PixelPieces(NamedTuple):
    """Each piece is several whole images, or an equal part of one."""

    images: int
    pixels: int

    @classmethod
    def of(cls, x: Array, pixels: int, most_rows: int) -> "PixelPieces":
        """Return the longest pieces for the batch of x, with images of so many pixels."""
        if pixels > most_rows or export.is_symbolic_dim(batch := x.shape[0]):
            return cls(1, _largest_divisor(pixels, most_rows))
        # No piece may lie across two devices.
        mesh = jax.typeof(x).sharding.mesh
        sharing = (size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        devices = jax.device_count() if mesh.empty else math.prod(sharing)
        return cls(_largest_divisor(batch // math.gcd(batch, devices), most_rows // pixels), pixels)

    @property
    def rows(self) -> int:
        return self.images * self.pixels

    def split(self, x: Array) -> Array:
        """Return `(groups of images, images, parts of an image, pixels, channels)`."""
        batch, height, width, channels = x.shape
        groups, parts = batch // self.images, height * width // self.pixels
        sharding = jax.typeof(x).sharding
        by_group = jax.NamedSharding(sharding.mesh, jax.P(sharding.spec[0]))
        return lax.reshape(
            x,
            (groups, self.images, parts, self.pixels, channels),
            out_sharding=by_group if sharding.mesh.explicit_axes else None,
        )


def _largest_divisor(number: int, limit: int) -> int:
    return next(n for n in range(min(number, limit), 0, -1) if number % n == 0)


def pixel_product(x: Array, other: Array, most_rows: int, precision: Any) -> Array:
    """Return `x.T @ other` for two batches of channels-last images, in at least float32."""
    pieces = PixelPieces.of(x, x.shape[1] * x.shape[2], most_rows)
    axes = (((1, 3), (1, 3)), ((0, 2), (0, 2)))
    product = functools.partial(lax.dot_general, dimension_numbers=axes, precision=precision)
    partial_sums = wide_product(product, pieces.split(x), pieces.split(other), x.dtype)
    # Without the barrier, XLA may make one long sum of the two again.
    return barrier(partial_sums).sum((0, 1))
