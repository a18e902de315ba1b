"""Making arrays."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import is_float
from jaxops._core.sharding import reshard_like


def fill(value: ArrayLike, like: ArrayLike) -> Array:
    """An array with the shape and dtype of `like`, every element of which is `value`.

    `value` is a scalar or an array of one element.

    Gradient: `dvalue = sum(g)`, and 0 for `like`.

    >>> print(jaxops.fill(7.0, jnp.zeros(3)))
    [7. 7. 7.]
    """
    given = value
    value, like = checks.array("fill", "value", value), checks.array("fill", "like", like)
    if value.size != 1:
        raise ValueError(f"fill: value must have one element, got shape {value.shape}")
    if jnp.issubdtype(like.dtype, jnp.integer) and not isinstance(given, jax.core.Tracer):
        number, limits = np.asarray(given).item(), jnp.iinfo(like.dtype)
        if not limits.min <= number <= limits.max:
            raise ValueError(f"fill: value must fit like's dtype {like.dtype}, got {number}")
    value = value if is_float(like.dtype) else stop_gradient(value)
    return _fill(value.reshape(()), stop_gradient(like))


def _full(value: Array, like: Array) -> Array:
    return reshard_like(jnp.broadcast_to(value.astype(like.dtype), like.shape), jax.typeof(like))


_fill = differentiable(_full, lambda _, g: (g, None), name="fill")


def rand(key: Array, shape: int | Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
    """A uniform random array of `shape`: floats in `[0, 1)`, or integers over their whole type.

    There is no gradient.

    >>> x = jaxops.rand(jax.random.key(0), (2, 3))
    >>> print(x.shape, bool(x.min() >= 0), bool(x.max() < 1))
    (2, 3) True True
    """
    if not isinstance(key, Array) and not hasattr(key, "dtype"):
        raise TypeError(f"rand: key must come from jax.random.key, got {type(key).__name__}")
    shape = checks.shape("rand", "shape", shape)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if is_float(dtype):
        return jax.random.uniform(key, shape, dtype)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"rand: dtype must be a float or integer type, got {dtype}")
    bits = jax.random.bits(key, shape, f"uint{jnp.iinfo(dtype).bits}")
    return lax.bitcast_convert_type(bits, dtype)
