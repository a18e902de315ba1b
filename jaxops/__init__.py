"""Pure, differentiable JAX ops with written-out gradients and Pallas GPU kernels."""

from jaxops import nn, testing
from jaxops._core.allocator import keep_freed_memory
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.settings import Implementation, default_implementation, fast_math
from jaxops._core.version import VERSION
from jaxops._ops.activation_lookup import ActivationLike
from jaxops._ops.activations import (
    abs,
    bias_activation,
    gelu,
    glu,
    hard_sigmoid,
    hard_swish,
    hard_tanh,
    leaky_relu,
    relu,
    relu6,
    relu_backward,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from jaxops._ops.arithmetic import (
    add,
    axpby,
    axpy,
    bias_add,
    bias_multiply,
    divide,
    hadamard,
    log,
    scalar_mul,
    subtract,
)
from jaxops._ops.attention.dot_product import attention
from jaxops._ops.attention.rotary import rotary
from jaxops._ops.convolution import (
    conv1d,
    conv2d,
    conv2d_backward_data,
    conv2d_backward_filter,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from jaxops._ops.creation import fill, rand
from jaxops._ops.functional import fuse, no_grad, reduce, transform
from jaxops._ops.int8 import (
    Balanced,
    Calibrated,
    Quantized,
    dequantize,
    fake_quantize,
    hybrid_dense,
    quantize,
)
from jaxops._ops.int8_convolution import hybrid_conv2d
from jaxops._ops.linalg import matmul, transpose
from jaxops._ops.losses.cross_entropy import cross_entropy, linear_cross_entropy
from jaxops._ops.normalization.batch import (
    BatchNormSaved,
    batch_norm,
    batch_norm_backward,
    batch_norm_forward,
)
from jaxops._ops.normalization.convolved import conv_batch_norm
from jaxops._ops.normalization.per_example import group_norm, layer_norm, rms_norm
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._ops.pooling import (
    avg_pool,
    avg_pool_backward,
    max_pool,
    max_pool_backward,
    relu_max_pool,
    relu_max_pool_backward,
)
from jaxops._ops.reductions import Axis, equals, max, min, sum
from jaxops._ops.resampling import ResizeMethod, adaptive_avg_pool, resize
from jaxops._ops.scale_factor import multiply_scale_factor
from jaxops._ops.windows.borders import PaddingMode
from jaxops._ops.windows.geometry import Padding, Pair
from jaxops._tools.accelerate.function import accelerate
from jaxops._tools.accelerate.report import Report
from jaxops._tools.autotune.step import TunedStep
from jaxops._tools.autotune.tuning import autotune
from jaxops._tools.checkpoint import LeftOut, load, save

__version__ = VERSION

__all__ = [
    "ActivationLike",
    "Axis",
    "Balanced",
    "BatchNormSaved",
    "Calibrated",
    "Implementation",
    "LeftOut",
    "Padding",
    "PaddingMode",
    "Pair",
    "Quantized",
    "Report",
    "ResizeMethod",
    "RunningStats",
    "TunedStep",
    "abs",
    "accelerate",
    "adaptive_avg_pool",
    "add",
    "attention",
    "autotune",
    "avg_pool",
    "avg_pool_backward",
    "axpby",
    "axpy",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_forward",
    "bias_activation",
    "bias_add",
    "bias_multiply",
    "conv1d",
    "conv2d",
    "conv2d_backward_data",
    "conv2d_backward_filter",
    "conv3d",
    "conv_batch_norm",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "default_implementation",
    "dequantize",
    "differentiable",
    "divide",
    "equals",
    "fake_quantize",
    "fast_math",
    "fill",
    "fuse",
    "gelu",
    "glu",
    "group_norm",
    "hadamard",
    "hard_sigmoid",
    "hard_swish",
    "hard_tanh",
    "hybrid_conv2d",
    "hybrid_dense",
    "keep_freed_memory",
    "layer_norm",
    "leaky_relu",
    "linear_cross_entropy",
    "load",
    "log",
    "matmul",
    "max",
    "max_pool",
    "max_pool_backward",
    "min",
    "multiply_scale_factor",
    "nn",
    "no_grad",
    "quantize",
    "rand",
    "reduce",
    "relu",
    "relu6",
    "relu_backward",
    "relu_max_pool",
    "relu_max_pool_backward",
    "resize",
    "rms_norm",
    "rotary",
    "save",
    "scalar_mul",
    "sigmoid",
    "silu",
    "softplus",
    "subtract",
    "sum",
    "tanh",
    "testing",
    "transform",
    "transpose",
]
