"""What a batch norm has in place of its statistics while `recalibrate` measures them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._ops.normalization.batch import batch_norm
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._ops.normalization.stand_ins import StandIn


class Spread(NamedTuple):
    """Per channel: how many values there were, their mean, and their squared deviations' sum."""

    n_values: Any
    mean: Any
    squares: Any

    def joined(self, other: "Spread") -> "Spread":
        """Pool two sets of values, held in JAX or NumPy arrays."""
        total, gap = self.n_values + other.n_values, other.mean - self.mean
        share = other.n_values / total.clip(1)
        squares = self.squares + other.squares + gap * gap * self.n_values * share
        return Spread(total, self.mean + gap * share, squares)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally(StandIn):
    stats: RunningStats
    spread: Spread
    unbiased: Array

    @classmethod
    def of(cls, stats: RunningStats) -> "Tally":
        zero = jnp.zeros_like(stats.mean)
        return cls(stats, Spread(zero, zero, zero), zero)

    def batch_norm(self, x: Any, scale: Any, bias: Any, **options: Any) -> tuple[Any, "Tally"]:
        y, _ = batch_norm(x, scale, bias, self.stats, **options)
        mask = jnp.broadcast_to(True if options.get("mask") is None else options["mask"], x.shape)
        x, mask = (jnp.moveaxis(a, options.get("channel_axis", -1), -1) for a in (x, mask))
        return y, self._including(x, mask, options["unbiased"])

    def _including(self, x: Array, kept: Array, unbiased: bool) -> "Tally":
        dtype, axes = self.spread.mean.dtype, tuple(range(x.ndim - 1))
        x = jnp.asarray(x, dtype)
        n_values = kept.sum(axes, dtype=jnp.uint32).astype(dtype)

        def mean(values: Array) -> Array:
            return jnp.where(kept, values, 0).sum(axes) / n_values.clip(1)

        shift = mean(x)
        deviation = x - jnp.expand_dims(shift, axes)
        correction = mean(deviation)
        variance = (mean(deviation * deviation) - correction * correction).clip(0)
        spread = self.spread.joined(Spread(n_values, shift + correction, variance * n_values))
        return Tally(self.stats, spread, jnp.full_like(shift, unbiased))
