"""Rounding a layer's weight to int8 so that little of the error reaches its output. No data needed.

Neighbouring pixels are alike, and after a ReLU all channels are positive. So what harms a layer is
less each weight's rounding error than the sum of the errors.
"""

import functools
import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.dtypes import compute_dtype
from jaxops._ops.int8 import Int8Weight, Quantized, library_for
from jaxops.nn.layers import convolution
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.functions import activated

LINEAR = (
    Dense,
    convolution.Conv1d,
    convolution.Conv2d,
    convolution.Conv3d,
    convolution.ConvTranspose1d,
    convolution.ConvTranspose2d,
    convolution.ConvTranspose3d,
)
"""These types are matched exactly, since a subclass may compute something else."""

_NORMAL_QUANTILES = np.array([statistics.NormalDist().inv_cdf((i + 0.5) / 64) for i in range(64)])
_BLOCK = 1 << 14


def weight_shape(layer: Any) -> tuple[int, ...]:
    return (layer.weight.values if isinstance(layer.weight, Int8Weight) else layer.weight).shape


def in_int8(layer: Any, input_mean: Any = None) -> Any:
    """Make the errors cancel within each window, or over the inputs where there is no window.

    Given the mean of each input channel, the bias makes up for what is left where it can.
    """
    xp = library_for(layer, input_mean)
    weight = xp.asarray(layer.weight, compute_dtype(layer.weight.dtype))
    # Axes count from the end, since a scan stacks weights in front.
    window = tuple(range(-2 - getattr(layer, "_axes", 0), -2))
    inputs = -1 if isinstance(layer, convolution.Transposed) else -2
    scale = xp.abs(weight).max((*window, inputs), keepdims=True) / 127
    exact = weight / xp.where(scale == 0, 1, scale)
    if (cells := math.prod(weight.shape[axis] for axis in window)) > 1:
        values = _balanced(exact.reshape(*weight.shape[: window[0]], cells, -1), -2)
    else:
        values = _balanced(exact, inputs)
    values = values.reshape(weight.shape)
    changes = {"weight": Quantized(values.astype(np.int8), scale)}
    mixes_all = inputs == -2 and getattr(layer, "groups", 1) == 1
    if input_mean is not None and layer.bias is not None and mixes_all:
        lost = (weight - values * scale).sum(window)
        changes["bias"] = xp.asarray(layer.bias) + xp.einsum("...i,...io->...o", input_mean, lost)
    return layer.replace(**jax.device_put(changes))


def _balanced(exact: Any, axis: int) -> Any:
    """Round so that the errors along `axis` sum to at most 1/2.

    That rounds the other way only the few values that were nearest to halfway.
    """
    xp, nearest = library_for(exact), exact.round()
    excess = (nearest - exact).sum(axis, keepdims=True)
    direction = xp.sign(excess)
    slack = (exact - nearest) * direction
    count = xp.nan_to_num(xp.abs(excess)).round().astype(np.int32)
    # Values that are level with the first one to stay all stay, so equal ones cannot overshoot.
    limit = xp.take_along_axis(xp.sort(slack, axis), count, axis)
    return (nearest - direction * (slack < limit)).clip(-127, 127)


def is_pointwise(conv: Any) -> bool:
    is_plain = type(conv) is convolution.Conv2d and not isinstance(conv.weight, Int8Weight)
    return is_plain and conv.groups == 1 and conv.weight.shape[:-2] == (1, 1)


def mean_after(norm: Any, stats: Any, excite: Any) -> Any:
    """Predict each channel's mean after a batch norm, whose output is taken to be normal.

    `excite` is `None`, or a `SqueezeExcite` with pointwise convolutions that follows the norm.
    """
    xp = library_for(norm, stats, excite, norm.eps)

    def wide(array: Any) -> Any:
        return xp.asarray(array, np.float32)

    spread = wide(norm.scale) * xp.sqrt(wide(stats.var) / (wide(stats.var) + wide(norm.eps)))
    samples = wide(norm.bias)[None] + xp.outer(wide(_NORMAL_QUANTILES), spread)
    gate = mean = _activated(samples, norm.activation).mean(0)
    if excite is None:
        return mean
    for conv, activation in ((excite.reduce, excite.activation), (excite.expand, excite.gate)):
        bias = 0 if conv.bias is None else wide(conv.bias)
        gate = _activated(gate @ wide(conv.weight)[0, 0] + bias, activation)
    return mean * gate


def _activated(x: Any, activation: Any) -> Any:
    """NumPy's arrays go through JAX in blocks of one size, which is compiled once."""
    if library_for(x) is jnp:
        return _activate(x, activation)
    with jax.ensure_compile_time_eval():
        blocks = [_activate(b, activation) for b in np.resize(x, (x.size // _BLOCK + 1, _BLOCK))]
    return np.concatenate(blocks)[: x.size].reshape(x.shape)


_activate = jax.jit(functools.partial(activated, implementation="xla"), static_argnums=1)
