"""Batch norm's running statistics."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._core.dtypes import cast, compute_dtype, widen
from jaxops._core.sharding import reshard_like
from jaxops._ops.normalization.moments import Moments


class RunningStats(NamedTuple):
    """Batch norm's running mean and variance, each `(C,)` and at least float32.

    >>> print(jaxops.RunningStats.init(2).var)
    [1. 1.]
    """

    mean: Array
    var: Array

    @classmethod
    def init(cls, channels: int, dtype: DTypeLike = jnp.float32) -> "RunningStats":
        """Return mean 0 and variance 1."""
        dtype = compute_dtype(dtype)
        return cls(jnp.zeros(channels, dtype), jnp.ones(channels, dtype))


def update_rate(op: str, decay: ArrayLike) -> Array:
    """Return `1 - decay`."""
    checked = checks.bounded(op, "decay", decay, 1)
    # Subtracted before rounding: in float32, 1 - 0.9999 keeps only three digits.
    return jnp.asarray(1.0 - decay) if isinstance(decay, int | float) else 1 - widen(checked)


def checked_stats(op: str, stats: RunningStats, shape: tuple[int, ...]) -> RunningStats:
    if not isinstance(stats, tuple) or len(stats) != 2:
        raise TypeError(f"{op}: stats must be a RunningStats, got {type(stats).__name__}")
    checked = []
    for name, value in zip(("stats.mean", "stats.var"), stats, strict=True):
        value = checks.floats(op, name, value)
        checks.has_shape(op, name, value, shape)
        checked.append(stop_gradient(widen(value)))
    return RunningStats(*checked)


@functools.partial(jax.jit, static_argnums=3)
def updated_stats(
    stats: RunningStats, moments: Moments, rate: Array, unbiased: bool
) -> RunningStats:
    shift, correction, variance, count = moments
    if unbiased:
        variance = variance * count / jnp.maximum(count - 1, 1)

    mean, variance = cast(shift + correction, stats.mean.dtype), cast(variance, stats.var.dtype)
    # A step that overflowed is skipped by the optimizer, and must leave no trace here either.
    is_sound = jnp.isfinite(mean) & jnp.isfinite(variance)

    def blend(old: Array, new: Array, enough: Array) -> Array:
        weight = cast(stop_gradient(rate), old.dtype)
        new, is_used = (reshard_like(a, jax.typeof(old)) for a in (new, enough & is_sound))
        blended = jnp.where(is_used, (1 - weight) * old + weight * new, old)
        # full_like keeps a weak type too, whose loss would make jit trace a second time.
        return jax.vmap(lax.full_like)(old, blended) if old.weak_type else blended

    return RunningStats(
        blend(stats.mean, mean, count > 0),
        blend(stats.var, variance, count > int(unbiased)),
    )
