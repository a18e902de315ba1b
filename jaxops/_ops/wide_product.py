"""Products of half-precision arrays that are not rounded to half precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import compute_dtype, widen
from jaxops._core.settings import is_plain


def wide_product(product: Callable[..., Array], a: Array, b: Array, dtype: Any) -> Array:
    """Return `product(a, b)` in the type that `dtype` is computed in."""
    wide = functools.partial(product, preferred_element_type=compute_dtype(dtype))
    if jnp.result_type(a, b) != jnp.bfloat16 or jax.__version_info__ >= (0, 12, 1) or is_plain():
        return wide(a, b)
    # Older versions fail on some of these, on a CPU that has bfloat16 instructions.
    return lax.platform_dependent(a, b, cpu=lambda a, b: wide(widen(a), widen(b)), default=wide)
