"""Turning a trained model into one that only predicts."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import _checks
from jaxops._dtypes import widen
from jaxops.int8 import Quantized
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Conv1d, Conv2d, ConvTranspose2d
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm
from jaxops.nn.layers.residual import InvertedResidual, ResidualBlock
from jaxops.nn.layers.sequential import Sequential
from jaxops.nn.layers.squeeze_excite import SqueezeExcite
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.freezing import thaw_all
from jaxops.nn.transforms.int8 import in_int8, in_int8_after
from jaxops.normalization.running_stats import checked_stats

Model = TypeVar("Model", bound=Layer)

_OP = "for_inference"
# Types are matched exactly throughout, since a subclass may compute something else.
_LINEAR = (Conv1d, Conv2d, ConvTranspose2d, Dense)


def for_inference(model: Model, state: Any, int8: bool = False) -> tuple[Model, Any]:
    """Fold each batch norm into the convolution or dense layer before it, and unfreeze the rest.

    That covers a `ConvNorm`, and neighbours in a `Sequential` or in a `ResidualBlock`'s path, at
    any depth. A `FoldedNorm` takes the norm's place. Other norms stay, with their statistics.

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
    result: Any = jax.tree.map(_in_int8, folded, is_leaf=_is_linear) if int8 else folded
    return result, state


def _is_linear(node: Any) -> bool:
    return isinstance(node, _LINEAR)


def _in_int8(layer: Any) -> Any:
    if type(layer) not in _LINEAR or isinstance(layer.weight, Quantized):
        return layer
    return in_int8(layer)


def _fold_all(original: Layer, old_state: Any, int8: bool) -> tuple[Layer, Any]:
    change = functools.partial(_fold_all, int8=int8)
    layer, state = surgery.map_children(_OP, original, old_state, change)
    if int8 and type(layer) is InvertedResidual:
        return _with_int8_projection(layer, original, old_state), state
    if type(layer) is ConvNorm and _can_fold(layer.conv, layer.norm):
        return ConvNorm(*_folded(layer.conv, layer.norm, state)), None
    if type(layer) is Sequential:
        layers, state = _fold_neighbours(layer.layers, state)
        return Sequential(layers), state
    if type(layer) is ResidualBlock:
        path, path_state = _fold_neighbours(layer.path, state and state["path"])
        return layer.replace(path=path), state and state | {"path": path_state}
    return layer, state


def _with_int8_projection(block: InvertedResidual, unfolded: Any, state: Any) -> InvertedResidual:
    """These narrowing convolutions cause most of the error in MobileNetV2 and EfficientNet."""
    units = unfolded.depthwise, unfolded.project
    if not all(type(unit) is ConvNorm and _can_fold(unit.conv, unit.norm) for unit in units):
        return block
    conv = block.project.conv
    is_pointwise = isinstance(conv.weight, Array) and conv.weight.shape[:-2] == (1, 1)
    if not is_pointwise or not (block.excite is None or type(block.excite) is SqueezeExcite):
        return block
    conv = in_int8_after(conv, unfolded.depthwise.norm, state["depthwise"], block.excite)
    return block.replace(project=block.project.replace(conv=conv))


def _fold_neighbours(layers: Sequence[Any], states: Any) -> tuple[Sequence[Any], Any]:
    pairs = [i for i in range(1, len(layers)) if _can_fold(layers[i - 1], layers[i])]
    if not pairs:
        return layers, states
    new_layers, states = list(layers), list(states)
    for i in pairs:
        new_layers[i - 1 : i + 1], states[i] = _folded(layers[i - 1], layers[i], states[i]), None
    return new_layers if isinstance(layers, list) else tuple(new_layers), tuple(states)


def _can_fold(linear: Any, norm: Any) -> bool:
    is_linear = type(linear) in _LINEAR and getattr(linear, "activation", None) is None
    return is_linear and type(norm) is BatchNorm


def _folded(linear: Any, norm: Any, stats: Any) -> tuple[Layer, FoldedNorm]:
    stats = checked_stats(_OP, stats, norm.scale.shape)
    scaled: Any = _scaled
    for _ in norm.scale.shape[:-1]:  # The layers of a scan are stacked.
        scaled = jax.vmap(scaled)
    return scaled(linear, norm, stats), FoldedNorm(norm.activation)


@jax.jit
def _scaled(linear: Any, norm: BatchNorm, stats: Any) -> Any:
    gain = widen(norm.scale) / jnp.sqrt(stats.var + norm.eps)
    offset = -stats.mean if linear.bias is None else widen(linear.bias) - stats.mean
    weight = linear.weight
    if isinstance(weight, Quantized):
        weight = Quantized(weight.values, weight.scale * _by_output(linear, weight.values, gain))
    else:
        weight = widen(weight) * _by_output(linear, weight, gain)
    return linear.replace(weight=weight, bias=widen(norm.bias) + offset * gain)


def _by_output(linear: Any, weight: Array, vector: Array) -> Array:
    """Shape one value per output channel so that it broadcasts against the weight."""
    transposed = isinstance(linear, ConvTranspose2d)
    channels = weight.shape[-2] * linear.groups if transposed else weight.shape[-1]
    _checks.has_shape(
        _OP, f"the scale of the norm after a {type(linear).__name__}", vector, (channels,)
    )
    if transposed:
        vector = vector.reshape(linear.groups, -1).T
        if linear.groups > 1:
            vector = jnp.repeat(vector, weight.shape[-1] // linear.groups, axis=1)
    return jnp.expand_dims(vector, range(weight.ndim - vector.ndim))
