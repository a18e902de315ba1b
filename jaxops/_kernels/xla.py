"""Lining a value for each channel up with an array."""

import jax.numpy as jnp
from jax import Array


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Shape a per-channel vector to broadcast against arrays with channels on `axis`."""
    return jnp.expand_dims(vector, [i for i in range(ndim) if i != axis])
