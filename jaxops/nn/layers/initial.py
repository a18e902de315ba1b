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
from jax.nn.initializers import Initializer

_BLOCK = 1 << 15


def chosen(cls: type, weight_init: Initializer, key: Any, shape: tuple[int, ...]) -> Array:
    """Draw with the caller's initialiser, which compiles for each shape as JAX functions do."""
    start = f"{cls.__name__}.init: weight_init must"
    if not callable(weight_init):
        raise TypeError(f"{start} be one of jax.nn.initializers, got {weight_init!r}")
    try:
        weight = weight_init(key, shape, jnp.float32)
    except TypeError as error:
        fix = "; pass key= if it draws random numbers" if key is None else ""
        raise TypeError(f"{start} take (key, shape, dtype), got {error}{fix}") from error
    if getattr(weight, "shape", None) != shape:
        raise TypeError(
            f"{start} return an array of shape {shape}, got {getattr(weight, 'shape', weight)}; "
            "one such as he_normal has to be called first, as in weight_init=he_normal()"
        )
    return jnp.asarray(weight)


def scale(
    cls: type, size: int, weight_init: Initializer | None, key: Any, value: float = 1
) -> Array:
    return full(size, value) if weight_init is None else chosen(cls, weight_init, key, (size,))


def full(size: int, value: float, dtype: Any = np.float32) -> Array:
    return jax.device_put(np.full(size, value, dtype))


def normal(key: Array, shape: tuple[int, ...], deviation: float) -> Array:
    return _drawn(key, shape, deviation, is_normal=True)


def uniform(key: Array, shape: tuple[int, ...], bound: float) -> Array:
    return _drawn(key, shape, bound, is_normal=False)


def _drawn(key: Array, shape: tuple[int, ...], spread: float, is_normal: bool) -> Array:
    size, block = math.prod(shape), functools.partial(_block, key, is_normal=is_normal)
    indices = np.arange(-(-size // _BLOCK), dtype=np.uint32)
    if isinstance(first := block(indices[0]), jax.core.Tracer):
        # The barrier keeps XLA from merging the scale with the draw's own, which rounds otherwise.
        noise = lax.optimization_barrier(lax.map(block, indices) if size > _BLOCK else first)
        return noise.ravel()[:size].reshape(shape) * np.float32(spread)
    values = np.concatenate([first, *map(block, indices[1:])])
    return jax.device_put(values[:size].reshape(shape) * np.float32(spread))


@functools.partial(jax.jit, static_argnames="is_normal")
def _block(key: Array, index: Any, is_normal: bool) -> Array:
    key = jax.random.fold_in(key, index)
    if is_normal:
        return jax.random.normal(key, (_BLOCK,), jnp.float32)
    return jax.random.uniform(key, (_BLOCK,), jnp.float32, -1, 1)
