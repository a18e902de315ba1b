"""Turning a trained model into one that only predicts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import jax

from jaxops._core import checks
from jaxops._core.dtypes import compute_dtype
from jaxops._ops.int8 import Quantized
from jaxops._ops.normalization.running_stats import checked_stats
from jaxops._ops.normalization.stand_ins import is_missing
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Transposed
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm
from jaxops.nn.layers.parts import walk
from jaxops.nn.layers.residual import Block, ResidualBlock
from jaxops.nn.layers.sequential import Sequential
from jaxops.nn.layers.squeeze_excite import SqueezeExcite
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.freezing import thaw_all
from jaxops.nn.transforms.int8 import Int8Report, by_measure, by_rule
from jaxops.nn.transforms.rounding import LINEAR, is_pointwise, library_for, mean_after

Model = TypeVar("Model", bound=Layer)

_OP = "for_inference"


@overload
def for_inference(
    model: Model, state: Any, int8: bool = False, *, leave_out: Callable[[Model], Any] | None = None
) -> tuple[Model, Any]: ...
@overload
def for_inference(
    model: Model,
    state: Any,
    int8: bool,
    *,
    leave_out: Callable[[Model], Any] | None = None,
    examples: Any,
    tolerance: float = 0.02,
) -> tuple[Model, Any, Int8Report]: ...
def for_inference(
    model: Model,
    state: Any,
    int8: bool = False,
    *,
    leave_out: Callable[[Model], Any] | None = None,
    examples: Any = None,
    tolerance: float | None = None,
) -> Any:
    """Fold each batch norm into the convolution or dense layer before it, and unfreeze the rest.

    That covers a `ConvNorm`, and neighbours in a `Sequential` or in a `ResidualBlock`'s path. A
    `FoldedNorm` takes the norm's place. Other norms stay, with their statistics. Nothing is folded
    or rounded inside a layer of yours that does not set `only_calls_parts`.

    Args:
        model: It is left as it is, and the result is a new pair of a model and its state.
        state: The model's state.
        int8: Store the weights of convolutions and dense layers as `Quantized`, with one scale for
            each output channel. Convolutions still compute in x's dtype, and dense layers round
            their input. Layers that may read the model's input before it has passed a convolution
            or a batch norm stay in floats.
        leave_out: Returns more layers to keep in floats, as `freeze`'s `where` does.
        examples: A batch of inputs, or a function `(model, state) -> results`. The errors measured
            on them then decide which layers stay in floats, and an `Int8Report` is a third result.
        tolerance: The largest error to accept on `examples`, 0.02 by default.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 1)
    >>> layer = jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(8, activation="relu"))
    >>> print(*jaxops.nn.for_inference(layer, layer.init_state()))
    ConvNorm(conv=Conv2d(weight=f32[1,1,3,8], bias=f32[8]), norm=FoldedNorm(activation='relu')) None
    """
    surgery.check_model(_OP, model)
    _check_options(checks.flag(_OP, "int8", int8), leave_out, examples, tolerance)
    thawed, state = thaw_all(_OP, model, state)
    thawed, chosen = surgery.selection(_OP, thawed, leave_out or (lambda _: ()), "leave_out")
    folded, folded_state = _fold_all(thawed, state)
    if not int8:
        return folded, folded_state
    left_out = {path for layer, start in chosen.items() for path, _ in walk(layer, start)}
    means = _input_means(thawed, state)
    if examples is None:
        return by_rule(folded, left_out, means), folded_state
    results_of = _results_on(examples, folded, folded_state)
    tolerance = 0.02 if tolerance is None else tolerance
    small, report = by_measure(folded, left_out, means, results_of, tolerance)
    return small, folded_state, report


def _check_options(int8: bool, leave_out: Any, examples: Any, tolerance: Any) -> None:
    if not int8 and not (leave_out is None and examples is None):
        raise ValueError(f"{_OP}: int8 must be True with leave_out or examples, got False")
    if tolerance is not None and (examples is None or not tolerance >= 0):
        raise ValueError(
            f"{_OP}: tolerance must be at least 0 and come with examples, got {tolerance}"
        )


def _results_on(examples: Any, model: Layer, state: Any) -> Callable[[Layer], Any]:
    if callable(examples):
        return functools.partial(jax.jit(lambda state, model: examples(model, state)), state)
    predict = jax.jit(lambda state, x, model: model(x[0], state, *x[1:], training=False)[0])
    return functools.partial(predict, state, jax.device_put(surgery.inputs_of(model, examples)))


def _input_means(model: Layer, state: Any) -> dict[str, Any]:
    """Predict the mean input of each 1 x 1 unit that follows another unit in a block.

    Rounding these causes most of the error in the MobileNets and EfficientNets.
    """
    paths = {layer: path for path, layer in walk(model, enters=surgery.only_calls_parts)}
    state_of = {layer: read for _, layer, read in surgery.located(_OP, model, state)}
    means = {}
    for block in (layer for layer in paths if isinstance(layer, Block)):
        before = excite = None
        for layer in block._plan().path:
            gates = (layer.reduce, layer.expand) if type(layer) is SqueezeExcite else ()
            if gates and not excite and all(map(is_pointwise, gates)):
                excite = layer
                continue
            is_unit = (
                layer in paths and type(layer) is ConvNorm and _can_fold(layer.conv, layer.norm)
            )
            if before and is_unit and is_pointwise(layer.conv):
                means[paths[layer.conv]] = mean_after(before.norm, state_of[before](), excite)
            before, excite = layer if is_unit else None, None
    return means


def _fold_all(layer: Any, state: Any) -> tuple[Any, Any]:
    if not surgery.only_calls_parts(layer) or not surgery.contains(layer, BatchNorm):
        return layer, state
    layer, state = surgery.map_parts(_OP, layer, state, _fold_all)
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
    if is_missing(stats):
        raise stats.refusal(_OP)
    stats = checked_stats(_OP, stats, norm.scale.shape)
    xp = library_for(linear, norm, stats, norm.eps)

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
    return jax.device_put(folded), FoldedNorm(norm.activation)


def _by_output(linear: Any, weight: Any, gain: Any) -> Any:
    """Shape one value per output channel to fit the weight. A scan stacks both in front."""
    stack, transposed = gain.shape[:-1], isinstance(linear, Transposed)
    channels = weight.shape[-2] * linear.groups if transposed else weight.shape[-1]
    checks.has_shape(
        _OP, f"the scale of the norm after a {type(linear).__name__}", gain, (*stack, channels)
    )
    if transposed:
        gain = gain.reshape(*stack, linear.groups, -1).swapaxes(-1, -2)
        if linear.groups > 1:
            gain = gain.repeat(weight.shape[-1] // linear.groups, axis=-1)
    return gain.reshape(*stack, *[1] * (weight.ndim - gain.ndim), *gain.shape[len(stack) :])
