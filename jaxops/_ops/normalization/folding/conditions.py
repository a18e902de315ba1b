"""Where a norm is folded: only where that is possible, as accurate as two ops, and cheaper."""

import math

import jax
import jax.numpy as jnp
from jax import Array, export

from jaxops._core.dtypes import compute_dtype, is_float
from jaxops._kernels import recorded
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from jaxops._ops.normalization.clips import CLIPS
from jaxops._ops.normalization.folding.conv_bn import ConvBN
from jaxops._ops.normalization.folding.pixel_sums import MOST_ROWS, PixelPieces

# Fewer channels may be raw pixels, which are exact, so that the filter's rounding would stand out.
_MIN_INPUTS_IN_TRAINING = 16
_MIN_INPUTS_IN_EVALUATION = 64
# With fewer rows for each input channel, the small matrices cost what the fold saves.
_MIN_ROWS_PER_INPUT = 8
_MIN_PIECE_ROWS_PER_INPUT = 2
# The first compute capability whose tensor cores take each type.
_TENSOR_CORES = {"float16": 7.0, "bfloat16": 8.0}


def folds(*layers: ConvBN, residual: Array | None = None) -> bool:
    """Tell whether to fold one layer, or to make one product of several that are added up."""
    first, settings = layers[0], {layer.default.folding for layer in layers}
    if "never" in settings or not all(_is_possible(one) and _is_accurate(one) for one in layers):
        return False
    if residual is not None and (residual.dtype != first.x.dtype or _splits_examples(residual)):
        return False
    return settings == {"always"} or (_pays(layers) and not _was_slower(first))


def fold_name(training: bool) -> str:
    """Return what the recorded runs call the fold."""
    return "fold in training" if training else "fold with fixed statistics"


def pools_first(layer: ConvBN) -> bool:
    """Tell whether to put a max pool before the norm that precedes it."""
    activation = layer.norm.mode.activation
    is_rising = activation is None or activation in CLIPS
    return is_rising and layer.default.folding != "never"


def _is_possible(layer: ConvBN) -> bool:
    x, small = layer.x, (layer.w, layer.norm.scale, layer.norm.bias, *layer.norm.stats)
    if 0 in x.shape or _splits_examples(x) or any(any(jax.typeof(a).sharding.spec) for a in small):
        return False
    if any(map(export.is_symbolic_dim, layer.conv.y_shape[1:] + x.shape[1:])):
        return False
    return layer.is_pointwise or not layer.norm.mode.training


def _splits_examples(images: Array) -> bool:
    """Tell whether an axis other than the batch is explicitly sharded."""
    return any(jax.typeof(images).sharding.spec[-3:])


def _is_accurate(layer: ConvBN) -> bool:
    x, w = layer.x, layer.w
    # A filter in half precision is exact as it is, and would be rounded with the gain in it.
    if not is_float(w.dtype) or w.dtype != compute_dtype(w.dtype):
        return False
    if layer.norm.mode.training:
        # The covariance is float32, and needs twice as many digits as x has.
        return x.dtype.itemsize == 2 and layer.inputs >= _MIN_INPUTS_IN_TRAINING
    # A float16 filter could underflow, and a float32 dscale lose digits to a large mean.
    return x.dtype == jnp.bfloat16 and layer.inputs >= _MIN_INPUTS_IN_EVALUATION


def _pays(layers: tuple[ConvBN, ...]) -> bool:
    first, inputs = layers[0], sum(layer.inputs for layer in layers)
    if _compute_capability() < _TENSOR_CORES[first.x.dtype.name]:
        return False
    if not first.norm.mode.training:
        # For anything else XLA makes a second pass, which may as well apply the gain.
        is_depthwise = first.conv.groups == inputs
        return first.norm.mode.activation in (None, ACTIVATIONS["relu"]) and not is_depthwise
    batch, pixels = first.x.shape[0], math.prod(s.steps for s in first.conv.windows.slides)
    rows = pixels * (1 if export.is_symbolic_dim(batch) else batch)
    return (
        first.norm.scale.size > first.inputs
        and rows >= _MIN_ROWS_PER_INPUT * inputs
        and PixelPieces.of(first.x, pixels, MOST_ROWS).rows >= _MIN_PIECE_ROWS_PER_INPUT * inputs
    )


def _was_slower(layer: ConvBN) -> bool:
    """Tell whether a recorded run speaks against the fold. A symbolic size counts as small."""
    y = layer.output_type
    size = 0 if export.is_symbolic_dim(y.size) else y.size * y.dtype.itemsize
    name = fold_name(layer.norm.mode.training)
    return layer.default.recorded and recorded.lost(name, y.dtype, size)


def _compute_capability() -> float:
    """Return that of the NVIDIA GPU which will probably run the program, or else 0."""
    device = recorded.default_device()
    capability = device.compute_capability if device.platform == "gpu" else "0"
    return float(capability) if capability[0].isdigit() else 0  # AMD's cards give a name.
