"""Turning a trained model into one that only predicts."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks
from jaxops._dtypes import compute_dtype
from jaxops.int8 import Quantized
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Transposed
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm
from jaxops.nn.layers.residual import ResidualBlock
from jaxops.nn.layers.sequential import Sequential
from jaxops.nn.layers.statistics import is_missing
from jaxops.nn.models.efficientnet import InvertedResidual
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.freezing import thaw_all
from jaxops.nn.transforms.int8 import LINEAR, with_int8_projection, with_int8_weights
from jaxops.normalization.running_stats import checked_stats

Model = TypeVar("Model", bound=Layer)

_OP = "for_inference"


def for_inference(model: Model, state: Any, int8: bool = False) -> tuple[Model, Any]:
    """Fold each batch norm into the convolution or dense layer before it, and unfreeze the rest.

    That covers a `ConvNorm`, and neighbours in a `Sequential` or in a `ResidualBlock`'s path. A
    `FoldedNorm` takes the norm's place. Other norms stay, with their statistics, and so do those
    inside a layer of yours that does not set `only_calls_parts`.

    With `int8=True`, the weights of convolutions and dense layers are stored as `Quantized`, with
    one scale for each output channel. Convolutions still compute in x's dtype.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 1)
    >>> layer = jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(8, activation="relu"))
    >>> print(*jaxops.nn.for_inference(layer, layer.init_state()))
    ConvNorm(conv=Conv2d(weight=f32[1,1,3,8], bias=f32[8]), norm=FoldedNorm(activation='relu')) None
    """
    surgery.check_model(_OP, model)
    int8 = _checks.flag(_OP, "int8", int8)
    folded, state = _fold_all(*thaw_all(_OP, model, state), int8)
    return with_int8_weights(folded) if int8 else folded, state


def _only_calls_parts(layer: Layer) -> bool:
    """A declaration covers only the methods that its class has."""
    for members in map(vars, type(layer).__mro__):
        if "only_calls_parts" in members:
            return members["only_calls_parts"]
        names = [name for name in members if name == "__call__" or not name.startswith("__")]
        if any(inspect.isfunction(members[n]) or isinstance(members[n], property) for n in names):
            break
    return False


def _fold_all(original: Layer, old_state: Any, int8: bool) -> tuple[Any, Any]:
    if not _only_calls_parts(original) or not surgery.contains(original, BatchNorm):
        return original, old_state
    change = functools.partial(_fold_all, int8=int8)
    layer, state = surgery.map_parts(_OP, original, old_state, change)
    if int8 and type(original) is InvertedResidual:
        units = original.depthwise, original.project
        if all(type(unit) is ConvNorm and _can_fold(unit.conv, unit.norm) for unit in units):
            layer = with_int8_projection(layer, original.depthwise.norm, old_state["depthwise"])
    if type(layer) is ConvNorm and _can_fold(layer.conv, layer.norm):
        return ConvNorm(*_folded(layer.conv, layer.norm, state)), None
    if type(layer) is Sequential:
        layers, state = _fold_neighbours(layer.layers, state)
        return Sequential(layers), state
    if type(layer) is ResidualBlock:
        path, path_state = _fold_neighbours(layer.path, state["path"])
        return layer.replace(path=path), state | {"path": path_state}
    return layer, state


def _fold_neighbours(layers: Sequence[Any], states: Any) -> tuple[Sequence[Any], Any]:
    pairs = [i for i in range(1, len(layers)) if _can_fold(layers[i - 1], layers[i])]
    if not pairs:
        return layers, states
    new_layers, states = list(layers), list(states)
    for i in pairs:
        new_layers[i - 1 : i + 1], states[i] = _folded(layers[i - 1], layers[i], states[i]), None
    return new_layers if isinstance(layers, list) else tuple(new_layers), tuple(states)


def _can_fold(linear: Any, norm: Any) -> bool:
    is_linear = type(linear) in LINEAR and getattr(linear, "activation", None) is None
    return is_linear and type(norm) is BatchNorm


def _folded(linear: Any, norm: Any, stats: Any) -> tuple[Layer, FoldedNorm]:
    """Outside `jit` this runs in NumPy, since JAX would compile anew for each shape."""
    if is_missing(stats):
        raise stats.refusal(_OP)
    stats = checked_stats(_OP, stats, norm.scale.shape)
    arrays = jax.tree.leaves((linear, norm, stats, norm.eps))
    xp: Any = jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np

    def wide(array: Any) -> Any:
        return xp.asarray(array, compute_dtype(array.dtype))

    gain = wide(norm.scale) / xp.sqrt(wide(stats.var) + xp.asarray(norm.eps, stats.var.dtype))
    offset = -wide(stats.mean) if linear.bias is None else wide(linear.bias) - wide(stats.mean)
    weight = linear.weight
    if isinstance(weight, Quantized):
        weight = weight._replace(scale=wide(weight.scale) * _by_output(linear, weight.values, gain))
    else:
        weight = wide(weight) * _by_output(linear, weight, gain)
    folded = linear.replace(weight=weight, bias=wide(norm.bias) + offset * gain)
    return jax.device_put(folded) if xp is np else folded, FoldedNorm(norm.activation)


def _by_output(linear: Any, weight: Any, gain: Any) -> Any:
    """Shape one value per output channel to fit the weight. A scan stacks both in front."""
    stack, transposed = gain.shape[:-1], isinstance(linear, Transposed)
    channels = weight.shape[-2] * linear.groups if transposed else weight.shape[-1]
    _checks.has_shape(
        _OP, f"the scale of the norm after a {type(linear).__name__}", gain, (*stack, channels)
    )
    if transposed:
        gain = gain.reshape(*stack, linear.groups, -1).swapaxes(-1, -2)
        if linear.groups > 1:
            gain = gain.repeat(weight.shape[-1] // linear.groups, axis=-1)
    return gain.reshape(*stack, *[1] * (weight.ndim - gain.ndim), *gain.shape[len(stack) :])
