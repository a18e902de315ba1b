"""The precision rule: half precision is computed in float32 and rounded once."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    dtype = jnp.dtype(dtype)
    return jnp.dtype(jnp.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def float_result_type(*arrays: Array) -> np.dtype:
    """Return the promoted type, or the float type that JAX would divide such integers in."""
    dtype = jnp.result_type(*arrays)
    return dtype if is_float(dtype) else jnp.dtype("float64" if dtype.itemsize == 8 else "float32")


def cast(x: Array, dtype: DTypeLike) -> Array:
    """Like `astype`, but a Python scalar of the right type stays weakly typed."""
    return x if x.dtype == dtype else x.astype(dtype)


def widen(x: Array) -> Array:
    """Half precision is computed in float32 and rounded once."""
    return cast(x, jnp.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x
