"""Pure, differentiable JAX ops with written-out gradients and Pallas GPU kernels."""

from jaxops import nn, testing
from jaxops._activation_lookup import ActivationLike
from jaxops._autodiff.rule import differentiable
from jaxops._sweep.default import Implementation, default_implementation
from jaxops._windows.borders import PaddingMode
from jaxops._windows.geometry import Padding, Pair
from jaxops.activations import (
    abs,
    bias_activation,
    gelu,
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
from jaxops.arithmetic import (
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
from jaxops.checkpoint import LeftOut, load, save
from jaxops.convolution import (
    conv1d,
    conv2d,
    conv2d_backward_data,
    conv2d_backward_filter,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from jaxops.creation import fill, rand
from jaxops.functional import no_grad, reduce, transform
from jaxops.int8 import Quantized, dequantize, hybrid_dense, quantize
from jaxops.linalg import matmul, transpose
from jaxops.normalization.batch import (
    BatchNormSaved,
    batch_norm,
    batch_norm_backward,
    batch_norm_forward,
)
from jaxops.normalization.convolved import conv_batch_norm
from jaxops.normalization.per_example import group_norm, layer_norm
from jaxops.normalization.running_stats import RunningStats
from jaxops.pooling import (
    avg_pool,
    avg_pool_backward,
    max_pool,
    max_pool_backward,
    relu_max_pool,
    relu_max_pool_backward,
)
from jaxops.reductions import Axis, equals, max, min, sum
from jaxops.resampling import ResizeMethod, adaptive_avg_pool, resize
from jaxops.rewriting.function import accelerate
from jaxops.rewriting.report import Report
from jaxops.scale_factor import multiply_scale_factor
from jaxops.tuning.autotune import autotune
from jaxops.tuning.step import TunedStep

__version__ = "0.3.0"

__all__ = [
    "ActivationLike",
    "Axis",
    "BatchNormSaved",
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
    "default_implementation",
    "dequantize",
    "differentiable",
    "divide",
    "equals",
    "fill",
    "gelu",
    "group_norm",
    "hadamard",
    "hard_sigmoid",
    "hard_swish",
    "hard_tanh",
    "hybrid_dense",
    "layer_norm",
    "leaky_relu",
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
