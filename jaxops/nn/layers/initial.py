"""A new layer's arrays. Each new shape would cost JAX a compile, so they are shaped on the host.

Random ones are cut from blocks of one size, which are the same inside and outside of `jit`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BLOCK = 1 << 15


def full(size: int, value: float, dtype: Any = np.float32) -> Array:
    return jax.device_put(np.full(size, value, dtype))


def normal(key: Array, shape: tuple[int, ...], deviation: float) -> Array:
    return _drawn(key, shape, deviation, is_normal=True)


def uniform(key: Array, shape: tuple[int, ...], bound: float) -> Array:
    return _drawn(key, shape, bound, is_normal=False)


def _drawn(key: Array, shape: tuple[int, ...], scale: float, is_normal: bool) -> Array:
    size, block = math.prod(shape), functools.partial(_block, key, is_normal=is_normal)
    indices = np.arange(-(-size // _BLOCK), dtype=np.uint32)
    if isinstance(first := block(indices[0]), jax.core.Tracer):
        # The barrier keeps XLA from merging the scale with the draw's own, which rounds otherwise.
        noise = lax.optimization_barrier(lax.map(block, indices) if size > _BLOCK else first)
        return noise.ravel()[:size].reshape(shape) * np.float32(scale)
    values = np.concatenate([first, *map(block, indices[1:])])
    return jax.device_put(values[:size].reshape(shape) * np.float32(scale))


@functools.partial(jax.jit, static_argnames="is_normal")
def _block(key: Array, index: Any, is_normal: bool) -> Array:
    key = jax.random.fold_in(key, index)
    if is_normal:
        return jax.random.normal(key, (_BLOCK,), jnp.float32)
    return jax.random.uniform(key, (_BLOCK,), jnp.float32, -1, 1)
