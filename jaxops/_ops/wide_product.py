"""Products of half-precision arrays that are not rounded to half precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.compat import cpu_multiplies_bfloat16
from jaxops._core.dtypes import compute_dtype, widen
from jaxops._core.platforms import by_platform


def wide_product(product: Callable[..., Array], a: Array, b: Array, dtype: Any) -> Array:
    """Return `product(a, b)` in the type that `dtype` is computed in."""
    wide = functools.partial(product, preferred_element_type=compute_dtype(dtype))
    if jnp.result_type(a, b) != jnp.bfloat16 or cpu_multiplies_bfloat16():
        return wide(a, b)
    return by_platform(a, b, cpu=lambda a, b: wide(widen(a), widen(b)), default=wide)
