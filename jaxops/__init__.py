"""Pure, differentiable JAX ops with written-out gradients and Pallas GPU kernels."""

from jaxops import nn
from jaxops._sweep.default import default_implementation
from jaxops.activations import (
    abs,
    bias_activation,
    hard_tanh,
    relu,
    relu_backward,
    sigmoid,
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
from jaxops.checkpoint import load, save
from jaxops.convolution import conv2d, conv2d_backward_data, conv2d_backward_filter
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
from jaxops.normalization.running_stats import RunningStats
from jaxops.pooling import (
    avg_pool,
    avg_pool_backward,
    max_pool,
    max_pool_backward,
    relu_max_pool,
    relu_max_pool_backward,
)
from jaxops.reductions import equals, max, min, sum
from jaxops.scale_factor import multiply_scale_factor

__version__ = "0.1.0"

__all__ = [
    "BatchNormSaved",
    "Quantized",
    "RunningStats",
    "abs",
    "add",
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
    "conv2d",
    "conv2d_backward_data",
    "conv2d_backward_filter",
    "default_implementation",
    "dequantize",
    "divide",
    "equals",
    "fill",
    "hadamard",
    "hard_tanh",
    "hybrid_dense",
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
    "relu_backward",
    "relu_max_pool",
    "relu_max_pool_backward",
    "save",
    "scalar_mul",
    "sigmoid",
    "softplus",
    "subtract",
    "sum",
    "tanh",
    "transform",
    "transpose",
]
