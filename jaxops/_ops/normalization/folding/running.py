"""Running a unit folded or as two ops: alone, with a projection shortcut, or before a max pool."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxops._core.autodiff.label import label
from jaxops._core.dtypes import cast, compute_dtype
from jaxops._kernels.xla import along
from jaxops._ops.normalization.arguments import checked_residual
from jaxops._ops.normalization.folding import conditions
from jaxops._ops.normalization.folding.evaluation import normalize_convolution
from jaxops._ops.normalization.folding.site import Site
from jaxops._ops.normalization.folding.training import Fold, normalize_products
from jaxops._ops.normalization.folding.unit import OP, Unit
from jaxops._ops.normalization.moments import Moments, batch_moments, pooled_moments, tied_to_input
from jaxops._ops.normalization.passes import Mode, Output, inverse_std, normalize
from jaxops._ops.normalization.running_stats import RunningStats


def apply(
    unit: Unit, residual: Array | None = None, mask: Array | None = None
) -> tuple[Output, RunningStats]:
    if mask is not None or not conditions.folds(unit, residual=residual):
        # What a mask leaves out must not reach the other pixels, not even through rounding.
        x = unit.convolved(exactly=mask is not None)
        y, moments = unit.norm.apply(x, residual, mask)
        return y, unit.norm.stats_after(moments)
    if unit.norm.mode.training:
        y, (stats,) = _one_product((unit,), residual)
        return y, stats
    x, norm = label(unit.x, Site.of((unit,), residual)), unit.norm
    arrays = (x, unit.w, norm.scale, norm.bias, residual, norm.eps, *norm.stats)
    return normalize_convolution(*arrays, conv=unit.conv, mode=norm.mode), norm.stats


def with_shortcut(unit: Unit, shortcut: Unit) -> tuple[Output, RunningStats, RunningStats]:
    """Apply `unit` with the result of `shortcut` as its residual."""
    mode, other = unit.norm.mode, shortcut.norm.mode
    is_alike = (
        unit.output_type == shortcut.output_type
        and unit.conv.precision == shortcut.conv.precision
        and other == dataclasses.replace(mode, sweep=other.sweep, activation=None, fork=False)
    )
    # With fixed statistics, joining the inputs would only keep a second copy of them.
    if mode.training and is_alike and conditions.folds(unit, shortcut):
        y, (stats, shortcut_stats) = _one_product((unit, shortcut), None)
        return y, stats, shortcut_stats
    residual, shortcut_stats = apply(shortcut)
    assert isinstance(residual, Array)
    return *apply(unit, checked_residual(OP, residual, unit.output_type)), shortcut_stats


def max_pooled(unit: Unit, pool: Callable[[Any], Array]) -> tuple[Array, RunningStats]:
    """Apply `unit` and then a max pool.

    The norm and a rising activation keep the order of a channel's values, or reverse it if its
    scale is negative. So the pool can come first, and leave them a fraction of the values.
    """
    if not conditions.pools_first(unit):
        y, stats = apply(unit)
        return pool(y), stats
    norm, mode, axis = unit.norm, unit.norm.mode, unit.norm.mode.channel_axis
    sign = cast(jnp.where(norm.scale < 0, -1, 1), compute_dtype(unit.x.dtype))
    w = cast(unit.w, sign.dtype) * along(sign, 0 if axis == 1 else 3, 4)
    x = unit._replace(w=w).convolved()
    if mode.training:
        flipped = batch_moments(stop_gradient(x), None, mode.sweep, None)
        correction, variance = tied_to_input(x, None, flipped, axis, None)
        # Pooled with the signs taken out again, since parts with their own scales differ in them.
        own = Moments(sign * flipped.shift, sign * correction, variance, flipped.n_values)
        moments, _ = pooled_moments(own, mode.axis_name)
    else:
        moments = Moments.fixed(*norm.stats, sign.dtype)

    gain = cast(norm.scale, sign.dtype) * inverse_std(moments.variance, norm.eps)
    offset = cast(norm.bias, sign.dtype) - moments.correction * gain
    unscaled = (0.0, None, sign * moments.shift, jnp.ones_like(gain))
    fixed = dataclasses.replace(mode, training=False, axis_name=None)
    y, _ = normalize(pool(x), sign * gain, offset, None, *unscaled, mode=fixed)
    return y, norm.stats_after(stop_gradient(moments))


def _one_product(
    units: tuple[Unit, ...], residual: Array | None
) -> tuple[Output, list[RunningStats]]:
    """Train pointwise units whose results are added up, with their inputs side by side."""
    first, axis = units[0], units[0].norm.mode.channel_axis
    mode, dtype = _channels_last(first.norm.mode), compute_dtype(first.x.dtype)
    x = label(jnp.concatenate([unit.rows() for unit in units], -1), Site.of(units, residual))
    if residual is not None:
        residual = jnp.moveaxis(lax.broadcast_to_rank(residual, 4), axis, -1)
    w = jnp.concatenate([cast(unit.matrix(), dtype) for unit in units])
    norms = [(u.norm.scale, u.norm.bias, u.norm.eps[None]) for u in units]
    scale, bias, eps = jax.tree.map(lambda *a: jnp.stack([cast(v, dtype) for v in a]), *norms)
    fold = Fold(mode, tuple(unit.inputs for unit in units), first.conv.precision)
    y, (*rows, count) = normalize_products(x, w, scale, bias, residual, eps, fold=fold)
    moments = (Moments._make((*branch, count)) for branch in zip(*rows, strict=True))
    stats = [unit.norm.stats_after(m) for unit, m in zip(units, moments, strict=True)]
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, axis), y), stats


def _channels_last(mode: Mode) -> Mode:
    return dataclasses.replace(mode, sweep=dataclasses.replace(mode.sweep, channel_axis=3))
