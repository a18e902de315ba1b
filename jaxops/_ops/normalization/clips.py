"""The activations that only clip, in the forms that XLA fuses best on a GPU."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.formulas.activation_table import ACTIVATIONS, ActivationRule


class Clip(NamedTuple):
    low: float
    high: float

    def value(self, z: Array) -> Array:
        """As `maximum` and `minimum`, which XLA fuses into a product or a convolution."""
        return _clipped(self, z)

    def pull_back(self, g: Array, z: Array) -> Array:
        """XLA would write a boolean mask to memory in an extra pass, so this avoids one."""
        margin = z - self.low if self.high == math.inf else jnp.minimum(z - self.low, self.high - z)
        return _where_positive(margin, g)


CLIPS: dict[ActivationRule | None, Clip] = {
    row: Clip(*row.bounds) for row in ACTIVATIONS.values() if row.bounds
}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _clipped(clip: Clip, z: Array) -> Array:
    z = jnp.maximum(z, clip.low)
    return z if clip.high == math.inf else jnp.minimum(z, clip.high)


@_clipped.defjvp
def _zero_at_the_kinks(clip: Clip, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (z,), (dz,) = primals, tangents
    return _clipped(clip, z), jnp.where((z > clip.low) & (z < clip.high), dz, 0)


@jax.custom_jvp
def _where_positive(margin: Array, g: Array) -> Array:
    """`where(margin > 0, g, 0)`. Multiplying floats instead would turn an infinite g into NaN."""
    integers = np.dtype(f"int{8 * g.dtype.itemsize}")
    first_nan = np.array(np.inf, g.dtype).view(integers) + integers.type(1)
    bits = jnp.maximum(lax.bitcast_convert_type(margin, integers), 0)
    is_positive = jnp.clip(jnp.minimum(bits, first_nan - bits), 0, 1)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(g, integers) * is_positive, g.dtype)


@_where_positive.defjvp
def _select_tangents(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _where_positive(*primals), jnp.where(primals[0] > 0, tangents[1], 0)
