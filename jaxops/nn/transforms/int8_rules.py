"""Choosing int8 layers without examples. No value decides, so this can be traced."""

from collections.abc import Container
from typing import Any

from jaxops._ops.int8 import MAX_INPUTS, Int8Weight
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import ConvLayer
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm
from jaxops.nn.layers.parts import parts, walk
from jaxops.nn.layers.plan import follows_plan, links
from jaxops.nn.layers.residual import Block
from jaxops.nn.layers.squeeze_excite import SqueezeExcite
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.norm_folding import can_fold
from jaxops.nn.transforms.rounding import LINEAR, in_int8, is_pointwise, mean_after, weight_shape

_RAW = "it reads the model's raw input; pass examples= to measure whether int8 suits that"


def by_rule(model: Layer, left: Container[str], input_means: dict[str, Any]) -> Any:
    floats = candidates(model, left)
    return surgery.replaced(model, {p: in_int8(c, input_means.get(p)) for p, c in floats.items()})


def candidates(model: Layer, left: Container[str]) -> dict[str, Any]:
    linear = {path: layer for path, layer in walk(model) if type(layer) in LINEAR}
    return {
        p: c for p, c in linear.items() if p not in left and not isinstance(c.weight, Int8Weight)
    }


def unfit(model: Layer) -> dict[str, str]:
    """Give the reason for each convolution or dense layer that can have no int8 form."""
    reasons = {}
    for path, layer in walk(model):
        if isinstance(layer, ConvLayer | Dense) and type(layer) not in LINEAR:
            reasons[path] = f"{type(layer).__name__} is a subclass, which may need floats"
        elif type(layer) is Dense and weight_shape(layer)[-2] > MAX_INPUTS:
            reasons[path] = f"it has over {MAX_INPUTS:,} inputs, so int32 could overflow"
    return reasons


def raw_readers(model: Layer) -> dict[str, str]:
    """Give the reason for each layer that may get the model's input as it is.

    Raw features may be in units thousands of times apart, and one step of int8 then wipes out the
    small ones. That lasts until a batch norm, or a convolution that mixes all channels.
    """
    readers: dict[Layer, str] = {}

    def follow(layer: Any, why: str | None) -> str | None:
        """`why` is the reason that the input may be raw. Return that for the result."""
        if why is None or isinstance(layer, BatchNorm | FoldedNorm):
            return None
        if isinstance(layer, ConvLayer | Dense):
            readers[layer] = why
            return None if getattr(layer, "groups", None) == 1 else why
        if follows_plan(layer):
            plan = layer._plan()
            shortcut = along(links(plan.shortcut), why) if plan.add else None
            return along(plan.path, why) or shortcut
        if parts(layer):
            why = (
                f"it may read the model's raw input, since {type(layer).__name__} does not say in "
                "which order it runs its parts; pass examples= to measure whether int8 suits it"
            )
        for _, part in parts(layer):
            follow(part, why)
        return why

    def along(chain: Any, why: str | None) -> str | None:
        for link in chain:
            why = follow(link, why)
        return why

    follow(model, _RAW)
    return {path: readers[layer] for path, layer in walk(model) if layer in readers}


def input_means(model: Layer, state: Any) -> dict[str, Any]:
    """Predict the mean input of each 1 x 1 `ConvNorm` that follows another in a block.

    Rounding these causes most of the error in the MobileNets and EfficientNets.
    """
    paths = {layer: path for path, layer in walk(model, enters=surgery.only_calls_parts)}
    state_of = {layer: read for _, layer, read in surgery.located("for_inference", model, state)}
    means = {}
    for block in (layer for layer in paths if isinstance(layer, Block)):
        before = excite = None
        for layer in block._plan().path:
            gates = (layer.reduce, layer.expand) if type(layer) is SqueezeExcite else ()
            if gates and not excite and all(map(is_pointwise, gates)):
                excite = layer
                continue
            is_conv_norm = (
                layer in paths and type(layer) is ConvNorm and can_fold(layer.conv, layer.norm)
            )
            if before and is_conv_norm and is_pointwise(layer.conv):
                means[paths[layer.conv]] = mean_after(before.norm, state_of[before](), excite)
            before, excite = layer if is_conv_norm else None, None
    return means
