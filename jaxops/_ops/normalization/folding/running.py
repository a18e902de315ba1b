"""A convolution and its norm, folded or not: alone, with a shortcut, or before a max pool."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxops._core.autodiff.label import label
from jaxops._core.dtypes import cast, compute_dtype
from jaxops._kernels.sweeper import along
from jaxops._ops.normalization.arguments import checked_residual
from jaxops._ops.normalization.folding import conditions
from jaxops._ops.normalization.folding.conv_bn import OP, ConvBN
from jaxops._ops.normalization.folding.evaluation import normalize_convolution
from jaxops._ops.normalization.folding.site import Site
from jaxops._ops.normalization.folding.training import Fold, normalize_products
from jaxops._ops.normalization.moments import (
    Moments,
    batch_moments,
    moments_over_axis,
    tied_to_input,
)
from jaxops._ops.normalization.passes import Mode, NormOutput, inverse_std, normalize
from jaxops._ops.normalization.running_stats import RunningStats


def apply(
    layer: ConvBN, residual: Array | None = None, mask: Array | None = None
) -> tuple[NormOutput, RunningStats]:
    if mask is not None or not conditions.folds(layer, residual=residual):
        # What a mask leaves out must not reach the other pixels, not even through rounding.
        x = layer.convolved(exactly=mask is not None)
        y, moments = layer.norm.apply(x, residual, mask)
        return y, layer.norm.stats_after(moments)
    if layer.norm.mode.training:
        y, (stats,) = _one_product((layer,), residual)
        return y, stats
    x, norm = label(layer.x, Site.of((layer,), residual)), layer.norm
    arrays = (x, layer.w, norm.scale, norm.bias, residual, norm.eps, *norm.stats)
    return normalize_convolution(*arrays, conv=layer.conv, mode=norm.mode), norm.stats


def with_shortcut(layer: ConvBN, shortcut: ConvBN) -> tuple[NormOutput, RunningStats, RunningStats]:
    """Apply `layer` with the result of `shortcut` as its residual."""
    mode, other = layer.norm.mode, shortcut.norm.mode
    is_alike = (
        layer.output_type == shortcut.output_type
        and layer.conv.precision == shortcut.conv.precision
        and (other.training, other.axis_name, other.activation) == (True, mode.axis_name, None)
    )
    # With fixed statistics, joining the inputs would only keep a second copy of them.
    if mode.training and is_alike and conditions.folds(layer, shortcut):
        y, (stats, shortcut_stats) = _one_product((layer, shortcut), None)
        return y, stats, shortcut_stats
    residual, shortcut_stats = apply(shortcut)
    assert isinstance(residual, Array)
    return *apply(layer, checked_residual(OP, residual, layer.output_type)), shortcut_stats


def max_pooled(layer: ConvBN, pool: Callable[[Any], Array]) -> tuple[Array, RunningStats]:
    """Apply `layer` and then a max pool.

    The norm and a rising activation keep the order of a channel's values, or reverse it if its
    scale is negative. So the pool can come first, and leave them a fraction of the values.
    """
    if not conditions.pools_first(layer):
        y, stats = apply(layer)
        return pool(y), stats
    norm, mode, axis = layer.norm, layer.norm.mode, layer.norm.mode.channel_axis
    sign = cast(jnp.where(norm.scale < 0, -1, 1), compute_dtype(layer.x.dtype))
    w = cast(layer.w, sign.dtype) * along(sign, 0 if axis == 1 else 3, 4)
    x = layer._replace(w=w).convolved()
    if mode.training:
        flipped = batch_moments(stop_gradient(x), None, mode.sweep, None, mode.zero_on_overflow)
        correction, variance = tied_to_input(x, None, flipped, axis, None)
        # Averaged over devices with the signs taken out again, since each may have its own scales.
        own = Moments(sign * flipped.shift, sign * correction, variance, flipped.n_values)
        moments, _ = moments_over_axis(own, mode.axis_name)
    else:
        moments = Moments.fixed(*norm.stats, sign.dtype)

    gain = cast(norm.scale, sign.dtype) * inverse_std(moments.variance, norm.eps)
    offset = cast(norm.bias, sign.dtype) - moments.correction * gain
    unscaled = (0.0, None, sign * moments.shift, jnp.ones_like(gain))
    fixed = dataclasses.replace(mode, training=False, axis_name=None)
    y, _ = normalize(pool(x), sign * gain, offset, None, *unscaled, mode=fixed)
    return y, norm.stats_after(stop_gradient(moments))


def _one_product(
    layers: tuple[ConvBN, ...], residual: Array | None
) -> tuple[NormOutput, list[RunningStats]]:
    """Train pointwise layers whose results are added up, with their inputs side by side."""
    first, axis = layers[0], layers[0].norm.mode.channel_axis
    mode, dtype = _channels_last(first.norm.mode), compute_dtype(first.x.dtype)
    x = label(jnp.concatenate([layer.rows() for layer in layers], -1), Site.of(layers, residual))
    if residual is not None:
        residual = jnp.moveaxis(lax.broadcast_to_rank(residual, 4), axis, -1)
    w = jnp.concatenate([cast(layer.matrix(), dtype) for layer in layers])
    norms = [(each.norm.scale, each.norm.bias, each.norm.eps[None]) for each in layers]
    scale, bias, eps = jax.tree.map(lambda *a: jnp.stack([cast(v, dtype) for v in a]), *norms)
    fold = Fold(mode, tuple(layer.inputs for layer in layers), first.conv.precision)
    y, (*rows, count) = normalize_products(x, w, scale, bias, residual, eps, fold=fold)
    moments = (Moments._make((*branch, count)) for branch in zip(*rows, strict=True))
    stats = [layer.norm.stats_after(m) for layer, m in zip(layers, moments, strict=True)]
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, axis), y), stats


def _channels_last(mode: Mode) -> Mode:
    return dataclasses.replace(mode, sweep=dataclasses.replace(mode.sweep, channel_axis=3))
