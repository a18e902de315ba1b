"""Batch norm's arguments, checked, for the calls that share them."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

from jax import Array, export, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.dtypes import cast, compute_dtype
from jaxops._kernels.choice import Implementation, choose
from jaxops._kernels.sweeper import Sweeper
from jaxops._ops.activation_lookup import ActivationLike, lookup
from jaxops._ops.normalization.moments import Moments
from jaxops._ops.normalization.passes import Mode, NormOutput, normalize
from jaxops._ops.normalization.running_stats import (
    RunningStats,
    checked_stats,
    update_rate,
    updated_stats,
)

Shaped = Any
"""The array that is normalised, or only its type."""


class NormArguments(NamedTuple):
    """One batch norm's parameters, statistics and settings."""

    scale: Array
    bias: Array
    stats: RunningStats
    rate: Array
    eps: Array
    unbiased: bool
    mode: Mode

    @classmethod
    def checked(
        cls,
        op: str,
        x: Shaped,
        scale: ArrayLike,
        bias: ArrayLike,
        stats: RunningStats,
        /,
        *,
        decay: ArrayLike = 0.9,
        eps: ArrayLike = 1e-5,
        unbiased: bool = False,
        **options: Any,
    ) -> Self:
        """Check `batch_norm`'s keywords, for any op that takes them."""
        mode = checked_mode(op, x, **options)
        scale = checks.per_channel(op, "scale", scale, x, mode.channel_axis)
        return cls(
            scale,
            checks.per_channel(op, "bias", bias, x, mode.channel_axis),
            checked_stats(op, stats, scale.shape),
            update_rate(op, decay),
            checks.bounded(op, "eps", eps),
            checks.flag(op, "unbiased", unbiased),
            mode,
        )

    def apply(
        self, x: Array, residual: Array | None = None, mask: Array | None = None
    ) -> tuple[NormOutput, Moments]:
        arrays = (x, self.scale, self.bias, residual, self.eps, mask, *self.stats)
        return normalize(*arrays, mode=self.mode)

    def stats_after(self, moments: Moments) -> RunningStats:
        if not self.mode.training:
            return self.stats
        return updated_stats(self.stats, moments, self.rate, self.unbiased)


def checked_mode(
    op: str,
    x: Shaped,
    /,
    *,
    training: bool,
    activation: ActivationLike | None = None,
    channel_axis: int = -1,
    axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
    fork: bool = False,
    _has_residual: bool = False,
    _zero_on_overflow: bool = False,
    **unknown: Any,
) -> Mode:
    refuse_keywords(op, unknown)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must have rank 2 or more, got shape {x.shape}")
    axis = checks.axis(op, "channel_axis", channel_axis, x.shape)
    training = checks.flag(op, "training", training)
    if training:
        count = math.prod(x.shape[:axis] + x.shape[axis + 1 :], start=_parts(op, axis_name))
        if not export.is_symbolic_dim(count) and count < 2:
            raise ValueError(
                f"{op}: training needs more than one value per channel in x, got shape {x.shape} "
                f"with channels on axis {axis}; use a larger batch, axis_name, or training=False"
            )
    row = None if activation is None else lookup(op, activation)
    # With a residual, kernels keep the gate in bits, and so move fewer bytes than XLA.
    saves_passes = _has_residual and axis == x.ndim - 1 and row is not None and row.gate is not None
    choice = choose(op, implementation, x, activation=row, saves_passes=saves_passes)
    fork = checks.flag(op, "fork", fork)
    return Mode(Sweeper(op, choice, axis), training, axis_name, row, fork, _zero_on_overflow)


def refuse_keywords(op: str, names: Iterable[str]) -> None:
    for name in names:
        raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")


def _parts(op: str, axis_name: Hashable | None) -> int:
    try:
        return 1 if axis_name is None else lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"{op}: axis_name must name an axis of a vmap or shard_map, got {axis_name!r}"
        ) from None


def checked_residual(op: str, residual: ArrayLike | None, x: Shaped) -> Array | None:
    if residual is None:
        return None
    residual = checks.floats(op, "residual", residual)
    checks.broadcasts_to(op, "residual", residual, x.shape)
    return cast(residual, compute_dtype(x.dtype)) if residual.itemsize > 4 else residual


def checked_mask(op: str, mask: ArrayLike | None, x: Shaped) -> Array | None:
    if mask is None:
        return None
    mask = checks.array(op, "mask", mask)
    if mask.dtype != bool:
        raise TypeError(f"{op}: mask must be boolean, got {mask.dtype}")
    checks.broadcasts_to(op, "mask", mask, x.shape)
    return mask
