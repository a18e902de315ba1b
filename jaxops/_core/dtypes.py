"""The precision rule: half precision is computed in float32 and rounded once."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from custom_kernels.formula import cast, widen

__all__ = ["cast", "compute_dtype", "float_result_type", "is_float", "widen"]


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    dtype = jnp.dtype(dtype)
    return jnp.dtype(jnp.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def float_result_type(*arrays: Array) -> np.dtype:
    """Return the promoted type, or the float type that JAX would divide such integers in."""
    dtype = jnp.result_type(*arrays)
    return dtype if is_float(dtype) else jnp.dtype("float64" if dtype.itemsize == 8 else "float32")
