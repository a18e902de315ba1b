"""A model as PyTorch's tensors, and back. How a layer is stored follows from its type alone.

timm has no folded or int8 layers, so they are stored as plain ones that compute the same, and the
file's metadata says what they were:

- A folded convolution's bias goes into a batch norm that does nothing else.
- If it is int8, the values are stored as they are, and the scales are that batch norm's weight.
- An int8 layer with no norm after it is multiplied out, in float16 where that tells its values.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from jaxops._core.dtypes import is_float
from jaxops._core.tensor_files import TensorFile, Tensors
from jaxops._ops.int8 import Balanced, Calibrated, Int8Weight, Quantized
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm, GroupNorm, LayerNorm
from jaxops.nn.models import VARIANTS
from jaxops.nn.models.family import Options, Place, ShapeMaker
from jaxops.nn.transforms.surgery import carry_state

Name = Callable[..., str]
"""Gives timm's name for a layer, or with the name of a field for that part of it."""

_FOLDED, _SCALES = "jaxops_folded:", "jaxops_int8_scales:"
_RANGES, _INPUT_SCALES = "jaxops_int8_ranges:", "jaxops_int8_input_scales:"
_LINEAR, _NORMS = Conv2d | Dense, BatchNorm | GroupNorm | LayerNorm
_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
# The axes of PyTorch's array that make ours, by rank: OIHW to HWIO, and (out, in) to (in, out).
_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


@functools.lru_cache(maxsize=128)
def template(variant: str, options: Options) -> Any:
    """Return the model with shapes for leaves."""
    return VARIANTS[variant].build(ShapeMaker(options))


def weighted_layers(model: Any) -> dict[Place, Any]:
    """Return what is stored by itself: a layer of a type known here, or any other one's array."""
    return {
        tuple(jax.tree_util.keystr(path, simple=True, separator=" ").split()): layer
        for path, layer in jax.tree.leaves_with_path(model, is_leaf=_is_weighted)
    }


def _is_weighted(node: Any) -> bool:
    is_foldable = isinstance(node, ConvNorm) and isinstance(node.norm, BatchNorm | FoldedNorm)
    return is_foldable or isinstance(node, _LINEAR | _NORMS)


def first_conv(model: Any) -> Any:
    return jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, _LINEAR))[0]


def name_at(variant: str, place: Place) -> Name:
    return lambda *part: VARIANTS[variant].timm_name((*place, *part))


def end_names(variant: str, like: Any) -> tuple[str, str]:
    """Return timm's names for the first convolution and for the head."""
    place, first = next(iter(weighted_layers(like).items()))
    part = ["conv"] if isinstance(first, ConvNorm) else []
    return name_at(variant, place)(*part), name_at(variant, ("head",))()


def stored_shapes(variant: str, like: Any) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that timm has for a model."""
    shapes = {}
    for place, layer in weighted_layers(like).items():
        as_conv = VARIANTS[variant].dense_as_conv and place != ("head",)
        for key, shape in _shapes(layer, name_at(variant, place)).items():
            shapes[key] = (*shape, 1, 1) if as_conv and len(shape) == 2 else shape
    return shapes


def _shapes(like: Any, name: Name) -> dict[str, tuple[int, ...]]:
    if isinstance(like, ConvNorm):
        conv, norm = (functools.partial(name, part) for part in ("conv", "norm"))
        return _shapes(like.conv, conv) | _shapes(like.norm, norm)
    if isinstance(like, _NORMS):
        names = _NORM_PARTS if isinstance(like, BatchNorm) else _NORM_PARTS[:2]
        return {f"{name()}.{part}": like.scale.shape for part in names}
    if isinstance(like, _LINEAR):
        shape = cast(Array, like.weight).shape
        weight = {f"{name()}.weight": tuple(shape[i] for i in np.argsort(_AXES[len(shape)]))}
        return weight | ({} if like.bias is None else {f"{name()}.bias": like.bias.shape})
    return {name(): like.shape}


def is_usable(file: TensorFile, name: str) -> bool:
    """Integers mean nothing without their scales."""
    is_folded = _FOLDED + name.removesuffix(".weight") in file.metadata
    dtype = file.tensors[name].dtype
    return is_float(dtype) or (is_folded and dtype == np.int8)


def read_model(file: TensorFile, variant: str, like: Any) -> tuple[Any, Any]:
    """Return the model and its state, from a file that has the `stored_shapes` of `like`."""
    statistics: list[tuple[Any, RunningStats]] = []

    def floats(name: str, *parts: str) -> list[Any]:
        return [_floats(file.tensors[f"{name}.{part}"]) for part in parts]

    def with_ranges(weight: Any, module: str) -> Any:
        ranges = json.loads(file.metadata.get(_RANGES + module, "[]"))
        return Calibrated.of(weight, *map(_floats, ranges)) if ranges else weight

    def read(like: Any, name: Name) -> Any:
        if isinstance(like, ConvNorm):
            conv = read(like.conv, functools.partial(name, "conv"))
            if _FOLDED + name("conv") not in file.metadata:
                return ConvNorm(conv, read(like.norm, functools.partial(name, "norm")))
            scale, bias, mean, var = floats(name("norm"), *_NORM_PARTS)
            gain, weight = scale / np.sqrt(var + np.float32(like.norm.eps)), conv.weight
            scale = _by_output(weight, gain)
            weight = Quantized(weight, scale) if weight.dtype == np.int8 else weight * scale
            conv = conv.replace(weight=with_ranges(weight, name("conv")), bias=bias - mean * gain)
            return ConvNorm(conv, FoldedNorm(like.norm.activation))
        if isinstance(like, _NORMS):
            scale, bias = floats(name(), "weight", "bias")
            norm = like.replace(scale=scale, bias=bias)
            if isinstance(norm, BatchNorm):
                norm = norm.replace(pretrained=True)
                statistics.append((norm, RunningStats(*floats(name(), *_NORM_PARTS[2:]))))
            return norm
        if isinstance(like, _LINEAR):
            weight = file.tensors[f"{name()}.weight"]
            rank = cast(Array, like.weight).ndim
            weight = weight.reshape(weight.shape[:rank]).transpose(_AXES[rank])
            if scales := file.metadata.get(_SCALES + name()):
                scale = _by_output(weight, json.loads(scales))
                if of_rows := file.metadata.get(_INPUT_SCALES + name()):
                    rows = _floats(json.loads(of_rows))
                    weight = Balanced(_whole_steps(weight, scale * rows), scale, rows)
                else:
                    weight = with_ranges(Quantized(_whole_steps(weight, scale), scale), name())
            elif weight.dtype != np.int8:
                weight = _floats(weight)
            bias = None if like.bias is None else floats(name(), "bias")[0]
            return like.replace(weight=weight, bias=bias)
        return _floats(file.tensors[name()])

    layers = [
        read(layer, name_at(variant, place)) for place, layer in weighted_layers(like).items()
    ]
    model = jax.tree.unflatten(jax.tree.structure(like, is_leaf=_is_weighted), layers)
    return jax.device_put((model, carry_state(model, *statistics)))


def write_layer(layer: Any, stats: Any, like: Any, name: Name) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors and the metadata. `stats` are those of a batch norm in the layer."""
    layer, stats = jax.device_get((layer, stats))
    if isinstance(layer, _NORMS):
        return _norm_tensors(name(), layer.scale, layer.bias, *(stats or ())), {}
    if not _is_weighted(layer):
        return {name(): _floats(layer)}, {}
    has_norm = isinstance(layer, ConvNorm)
    linear, module = (layer.conv, name("conv")) if has_norm else (layer, name())
    weight: Any = linear.weight
    scale, tensors, metadata = None, {}, {}
    if isinstance(weight, Calibrated):
        ranges = jax.tree.leaves((weight.input_range, weight.output_range))
        metadata[_RANGES + module] = json.dumps([ends.tolist() for ends in ranges])
    if isinstance(weight, Int8Weight):
        weight, scale = weight.values, _by_output(weight.values, weight.scale)
    else:
        weight = _floats(weight)
    zeros = np.zeros(weight.shape[-1], np.float32)
    bias = zeros if linear.bias is None else _floats(linear.bias)
    has_bias = (like.conv if has_norm else like).bias is not None

    if has_norm and isinstance(layer.norm, FoldedNorm):
        metadata[_FOLDED + module] = "true"
        gain, var = zeros + 1 if scale is None else scale.ravel(), zeros + 1 - like.norm.eps
        tensors, bias = _norm_tensors(name("norm"), gain, bias, zeros, var), zeros
    elif has_norm:
        mean, bias = (stats.mean, bias) if has_bias else (stats.mean - bias, zeros)
        tensors = _norm_tensors(name("norm"), layer.norm.scale, layer.norm.bias, mean, stats.var)
        weight = weight if scale is None else weight * scale
    elif scale is not None:
        metadata[_SCALES + module] = json.dumps(scale.ravel().tolist())
        if isinstance(linear.weight, Balanced):
            metadata[_INPUT_SCALES + module] = json.dumps(linear.weight.input_scale.tolist())
            scale = scale * _floats(linear.weight.input_scale)
        weight = _multiplied_out(weight, scale)
    tensors[f"{module}.weight"] = weight.transpose(np.argsort(_AXES[weight.ndim])).copy()
    return tensors | ({f"{module}.bias": bias} if has_bias or bias.any() else {}), metadata


def _norm_tensors(module: str, *vectors: Any) -> Tensors:
    tensors = {f"{module}.{p}": _floats(v) for p, v in zip(_NORM_PARTS, vectors, strict=False)}
    counter = {f"{module}.num_batches_tracked": np.zeros((), np.int64)}
    return tensors | counter if len(vectors) == len(_NORM_PARTS) else tensors


def _floats(array: Any) -> Any:
    return np.ascontiguousarray(array, np.float32)


def _by_output(weight: np.ndarray, scales: Any) -> Any:
    return _floats(np.broadcast_to(scales, (1,) * (weight.ndim - 1) + weight.shape[-1:]))


def _whole_steps(weight: np.ndarray, scale: np.ndarray) -> Any:
    return np.round(weight / np.where(scale == 0, 1, scale)).astype(np.int8)


def _multiplied_out(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    exact = values * scale
    with np.errstate(all="ignore"):
        half = exact.astype(np.float16)
        return half if np.array_equal(_whole_steps(half, scale), values) else exact
