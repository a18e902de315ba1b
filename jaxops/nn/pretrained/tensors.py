"""One layer as PyTorch's tensors, and back.

timm has no folded or int8 layers, so they are stored as plain ones that compute the same, and the
file's metadata says what they were:

- A folded convolution's bias goes into a batch norm that does nothing else.
- If it is int8, the values are stored as they are, and the scales are that batch norm's weight.
- An int8 layer with no norm after it is multiplied out, in float16 where that tells its values.
"""

import json
from typing import Any

import jax
import numpy as np

from jaxops._dtypes import is_float
from jaxops._tensor_files import TensorFile, Tensors
from jaxops.int8 import Quantized
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.normalization import FoldedNorm
from jaxops.nn.pretrained.architectures import Modules
from jaxops.normalization.running_stats import RunningStats

_FOLDED, _SCALES = "jaxops_folded:", "jaxops_int8_scales:"
_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_EPS = np.float32(1e-5)
# The axes of PyTorch's array that make ours, by rank: OIHW to HWIO, and (out, in) to (in, out).
_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def stored_shapes(unit: Any, modules: Modules) -> dict[str, tuple[int, ...]]:
    shape = (unit.conv if modules.norm else unit).weight.shape
    vectors = [f"{modules.norm}.{part}" for part in _NORM_PARTS]
    return {
        f"{modules.linear}.weight": tuple(shape[i] for i in np.argsort(_AXES[len(shape)])),
        **dict.fromkeys(vectors if modules.norm else [f"{modules.linear}.bias"], shape[-1:]),
    }


def is_usable(file: TensorFile, name: str) -> bool:
    """Integers mean nothing without their scales."""
    is_folded = _FOLDED + name.removesuffix(".weight") in file.metadata
    dtype = file.tensors[name].dtype
    return is_float(dtype) or (is_folded and dtype == np.int8)


def read_unit(file: TensorFile, like: Any, modules: Modules) -> Any:
    weight: Any = file.tensors[f"{modules.linear}.weight"]
    weight = weight.transpose(_AXES[weight.ndim])
    if not modules.norm:
        bias = _floats(file.tensors[f"{modules.linear}.bias"])
        if scales := file.metadata.get(_SCALES + modules.linear):
            scale = _by_output(weight, json.loads(scales))
            return like.replace(weight=Quantized(_whole_steps(weight, scale), scale), bias=bias)
        return like.replace(weight=_floats(weight), bias=bias)
    scale, bias, mean, var = (_floats(file.tensors[f"{modules.norm}.{p}"]) for p in _NORM_PARTS)
    if _FOLDED + modules.linear not in file.metadata:
        conv = like.conv.replace(weight=_floats(weight))
        return ConvNorm(conv, like.norm.replace(scale=scale, bias=bias))
    gain = scale / np.sqrt(var + _EPS)
    scale = _by_output(weight, gain)
    folded = Quantized(weight, scale) if weight.dtype == np.int8 else _floats(weight) * scale
    conv = like.conv.replace(weight=folded, bias=bias - mean * gain)
    return ConvNorm(conv, FoldedNorm(like.norm.activation))


def read_stats(file: TensorFile, modules: Modules) -> RunningStats:
    return RunningStats(*(_floats(file.tensors[f"{modules.norm}.{p}"]) for p in _NORM_PARTS[2:]))


def write_unit(unit: Any, stats: Any, modules: Modules) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors and the metadata."""
    unit, stats = jax.device_get((unit, stats))
    linear = unit.conv if modules.norm else unit
    weight, scale, metadata = linear.weight, None, {}
    if isinstance(weight, Quantized):
        weight, scale = linear.weight.values, _by_output(*linear.weight)
    zeros = np.zeros(weight.shape[-1], np.float32)
    bias = zeros if linear.bias is None else linear.bias

    if modules.norm and isinstance(unit.norm, FoldedNorm):
        metadata[_FOLDED + modules.linear] = "true"
        gain = zeros + 1 if scale is None else scale.ravel()
        vectors = (gain, bias, zeros, zeros + 1 - _EPS)
        weight = _floats(weight) if scale is None else weight
    elif modules.norm:
        vectors = (unit.norm.scale, unit.norm.bias, stats.mean - _floats(bias), stats.var)
        weight = _floats(weight) if scale is None else weight * scale
    elif scale is None:
        weight = _floats(weight)
    else:
        metadata[_SCALES + modules.linear] = json.dumps(scale.ravel().tolist())
        weight = _multiplied_out(weight, scale)

    tensors = {f"{modules.linear}.weight": weight.transpose(np.argsort(_AXES[weight.ndim])).copy()}
    if not modules.norm:
        return tensors | {f"{modules.linear}.bias": _floats(bias)}, metadata
    tensors |= {
        f"{modules.norm}.{p}": _floats(v) for p, v in zip(_NORM_PARTS, vectors, strict=True)
    }
    return tensors | {f"{modules.norm}.num_batches_tracked": np.zeros((), np.int64)}, metadata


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
