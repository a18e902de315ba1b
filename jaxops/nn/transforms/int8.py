"""Rounding a layer's weight to int8 so that little of the error reaches its output. No data needed.

Neighbouring pixels are alike, and after a ReLU all channels are positive. So what harms a layer is
less each weight's rounding error than the sum of the errors.
"""

import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._dtypes import widen
from jaxops.int8 import Quantized, dequantize, quantize
from jaxops.nn.layers.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.functions import activated
from jaxops.nn.layers.normalization import BatchNorm
from jaxops.nn.layers.squeeze_excite import SqueezeExcite
from jaxops.nn.models.efficientnet import InvertedResidual
from jaxops.normalization.running_stats import RunningStats

# The window's axes and the input channels' axis, from the end since a scan stacks weights in front.
_AXES: dict[Any, tuple[tuple[int, ...], int]] = {
    Dense: ((), -2),
    Conv1d: ((-3,), -2),
    Conv2d: ((-4, -3), -2),
    Conv3d: ((-5, -4, -3), -2),
    ConvTranspose1d: ((-3,), -1),
    ConvTranspose2d: ((-4, -3), -1),
    ConvTranspose3d: ((-5, -4, -3), -1),
}
LINEAR = tuple(_AXES)
_HALVINGS = 16
_NORMAL_QUANTILES = np.array([statistics.NormalDist().inv_cdf((i + 0.5) / 64) for i in range(64)])


def with_int8_weights(model: Any) -> Any:
    """Round the plain convolutions and dense layers. A subclass may compute something else."""

    def rounded(node: Any) -> Any:
        is_float = type(node) in _AXES and not isinstance(node.weight, Quantized)
        return in_int8(node) if is_float else node

    return jax.tree.map(rounded, model, is_leaf=lambda node: isinstance(node, tuple(_AXES)))


def with_int8_projection(block: InvertedResidual, norm: BatchNorm, stats: Any) -> InvertedResidual:
    """These narrowing convolutions cause most of the error in MobileNetV2 and EfficientNet.

    `block` is folded, and `norm` is the one that followed its depthwise convolution.
    """
    conv = block.project.conv
    is_pointwise = isinstance(conv.weight, Array) and conv.weight.shape[:-2] == (1, 1)
    if not is_pointwise or not (block.excite is None or type(block.excite) is SqueezeExcite):
        return block
    conv = in_int8_after(conv, norm, stats, block.excite)
    return block.replace(project=block.project.replace(conv=conv))


@jax.jit
def in_int8(layer: Any) -> Any:
    """Make the errors cancel within each window, or over the inputs where there is no window."""
    (window, inputs), weight = _AXES[type(layer)], widen(layer.weight)
    scale = quantize(weight, (*window, inputs)).scale
    together = window if math.prod(weight.shape[axis] for axis in window) > 1 else (inputs,)
    values = _balanced(weight / jnp.where(scale == 0, 1, scale), together)
    return layer.replace(weight=Quantized(values.astype(jnp.int8), scale))


def _balanced(exact: Array, axes: tuple[int, ...]) -> Array:
    """Round with an offset, found by bisection, at which the errors along `axes` sum to under 1/2.

    That rounds the other way only the few values that were nearest to halfway.
    """

    def rounded(offset: Array | float) -> Array:
        return jnp.round(exact + offset).clip(-127, 127)

    def excess(offset: Array | float) -> Array:
        return (rounded(offset) - exact).sum(axes, keepdims=True)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_low = excess(middle) < -0.5
        return jnp.where(is_low, middle, low), jnp.where(is_low, high, middle)

    plain = excess(0.0)
    half = jnp.full_like(plain, 0.5)
    _, offset = lax.fori_loop(0, _HALVINGS, halve, (-half, half))
    # Equal values change together, which can overshoot.
    return rounded(jnp.where(jnp.abs(excess(offset)) < jnp.abs(plain), offset, 0))


@jax.jit
def in_int8_after(conv: Any, norm: BatchNorm, stats: RunningStats, excite: Any) -> Any:
    """Round a 1 x 1 convolution that follows `norm`, and take the mean error out of its bias.

    The norm's output is taken to be normal, which gives each input channel's mean.
    """
    spread = widen(norm.scale) * jnp.sqrt(stats.var / (stats.var + norm.eps))
    samples = widen(norm.bias)[None] + jnp.outer(_NORMAL_QUANTILES.astype(spread.dtype), spread)
    mean = activated(samples, norm.activation, "xla").mean(0).reshape(1, 1, 1, -1)
    if excite is not None:
        mean = excite.apply(mean)
    small = in_int8(conv)
    lost = Conv2d(conv.weight - dequantize(small.weight), groups=conv.groups).apply(mean)
    return small.replace(bias=conv.bias + lost.ravel())
