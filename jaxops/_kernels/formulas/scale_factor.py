"""The scale-factor kernel: an int32 accumulator times a scale for each row and column."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import widen
from jaxops._kernels.sweeper import Formula, Results, Sweeper


def multiply(sweep: Sweeper, acc: Array, scale: Array, multiplier: Array) -> Array:
    """Return `acc * (scale * multiplier)` in `scale`'s dtype, computed in `multiplier`'s."""
    results, _ = sweep(
        Formula.of(_scale_factor, dtype=scale.dtype),
        acc.shape,
        {"acc": acc},
        per_channel={"multiplier": multiplier},
        per_row={"scale": scale},
    )
    return results["y"]


def _scale_factor(acc: Array, scale: Array, multiplier: Array, *, dtype: Any) -> Results:
    acc, scale = acc.astype(multiplier.dtype), widen(scale)
    factor, scaled = scale * multiplier, acc * scale
    # The factor can leave the floats' range where the result does not. The other order then holds.
    is_lost = (jnp.abs(factor) < jnp.finfo(factor.dtype).tiny) | (jnp.abs(factor) == jnp.inf)
    y = jnp.where(is_lost & (jnp.abs(scaled) < jnp.inf), scaled * multiplier, acc * factor)
    return {"y": y.astype(dtype)}, {}
