import jax.numpy as jnp
import numpy as np

import jaxops as j
from tests.support.refusals.inputs import ACC, IMAGE, INT8, KEY, M, V, W

REFUSALS = {
    "add: a must be an array or a scalar, got list": lambda: j.add([1, 2], 1),
    "log: x must be real, got complex64": lambda: j.log(V + 1j),
    "hadamard: shapes must broadcast together, got a of shape (4, 3) and b of shape (3, 4)": lambda: (
        j.hadamard(M, M.T)
    ),
    "scalar_mul: scalar must be a scalar, got shape (3,)": lambda: j.scalar_mul(M, V),
    "axpby: beta must be a scalar": lambda: j.axpby(1, M, V, M),
    "sum: axis must be an axis of an array of shape (4, 3), got 2": lambda: j.sum(M, 2),
    "sum: axis must name each axis once": lambda: j.sum(M, (1, -1)),
    "sum: axis must be a Python int, got 1.0": lambda: j.sum(M, 1.0),
    "min: x must not be empty along axes (0, 1), got shape (0, 3)": lambda: j.min(M[:0]),
    "equals: tol must be at least 0, got -1": lambda: j.equals(M, M, -1),
    "fill: value must have one element, got shape (3,)": lambda: j.fill(V, M),
    "rand: key must come from jax.random.key, got int": lambda: j.rand(0, 3),
    "rand: shape must be at least 0, got -1": lambda: j.rand(KEY, np.array([2, -1])),
    "rand: shape must be a Python int, got None": lambda: j.rand(KEY, None),
    "rand: dtype must be a float or integer type, got complex64": lambda: j.rand(
        KEY, 3, "complex64"
    ),
    "matmul: a and b must have rank 1 or more": lambda: j.matmul(M, 2.0),
    "matmul: a must have as many columns as b has rows, got shapes (4, 3) and (4, 3)": lambda: (
        j.matmul(M, M)
    ),
    "matmul: the leading axes of a and b must broadcast": lambda: j.matmul(IMAGE, W),
    "transpose: x must have rank 2, got shape (3,)": lambda: j.transpose(V),
    "transform: arrays must be one or more arrays, got none": lambda: j.transform(jnp.sin),
    "transform: fn must be a function": lambda: j.transform(M, M),
    "reduce: fn must return one scalar": lambda: j.reduce(lambda a, acc: V, M, init=0),
    "no_grad: op must be a function": lambda: j.no_grad(M),
    "bias_add: bias must have shape (4,), one value for each channel on axis 0": lambda: j.bias_add(
        M, V, channel_axis=0
    ),
    "bias_multiply: bias must have shape (3,)": lambda: j.bias_multiply(M[:3], V[:, None]),
    "conv2d: x must have rank 4, got shape (5, 5, 3)": lambda: j.conv2d(IMAGE[0], W),
    "conv2d: w must be a non-empty OIHW filter for the 5 channels": lambda: j.conv2d(
        IMAGE, W, channel_axis=1
    ),
    "conv2d: bias must have shape (4,)": lambda: j.conv2d(IMAGE, W, V),
    "conv2d: channel_axis must be -1 (NHWC) or 1 (NCHW), got 2": lambda: j.conv2d(
        IMAGE, W, channel_axis=2
    ),
    "conv2d: stride must be at least 1, got 0": lambda: j.conv2d(IMAGE, W, stride=0),
    "conv2d: padding must be at least 0, got -1": lambda: j.conv2d(IMAGE, W, padding=(0, -1)),
    'conv2d: padding must be an int, a pair, "SAME" or "VALID", got \'full\'': lambda: j.conv2d(
        IMAGE, W, padding="full"
    ),
    "conv2d: the window must fit in the padded image of size (5, 5), got (7, 7)": lambda: j.conv2d(
        IMAGE, W, dilation=3
    ),
    "conv2d_backward_data: g must have shape (2, 3, 3, 4), got (2, 5, 5, 3)": lambda: (
        j.conv2d_backward_data(W, IMAGE, IMAGE.shape)
    ),
    "conv2d_backward_filter: filter_shape must have rank 4": lambda: j.conv2d_backward_filter(
        IMAGE, IMAGE, (3, 3)
    ),
    'conv2d: padding must be an int, a pair, "SAME" or "VALID", got (1, 0, 1, 0); a pair has': lambda: (
        j.conv2d(IMAGE, W, padding=(1, 0, 1, 0))
    ),
    "conv2d: padding must be at least 0, got -2": lambda: j.conv2d(IMAGE, W, padding=(0, (1, -2))),
    "conv1d: x must have rank 3, got shape (2, 5, 5, 3)": lambda: j.conv1d(IMAGE, W),
    "conv1d: w must be a non-empty OIW filter for the 5 channels": lambda: j.conv1d(
        IMAGE[0], W[0], channel_axis=1
    ),
    "conv1d: stride must be an int, got (1, 2)": lambda: j.conv1d(IMAGE[0], W[0], stride=(1, 2)),
    'conv1d: padding must be an int, (before, after), "SAME", "VALID" or "CAUSAL"': lambda: (
        j.conv1d(IMAGE[0], W[0], padding="causal")
    ),
    "conv1d: the window must fit in the padded sequence of size (5,), got (7,)": lambda: j.conv1d(
        IMAGE[0], W[0], dilation=3
    ),
    "conv_transpose2d: w must be a non-empty (R, S, K / groups, C) filter, where C is the 3 channels": lambda: (
        j.conv_transpose2d(IMAGE, W)
    ),
    "conv_transpose2d: output_padding must be less than the stride or the dilation": lambda: (
        j.conv_transpose2d(IMAGE, W[..., :3], output_padding=1)
    ),
    "conv_transpose2d: padding is cut from the result and must leave some of it": lambda: (
        j.conv_transpose2d(IMAGE, W[..., :3], padding=4)
    ),
    'conv2d: padding_mode must be "zeros", "reflect", "replicate" or "circular", got \'edge\'': lambda: (
        j.conv2d(IMAGE, W, padding_mode="edge")
    ),
    "conv2d: padding must be at most 4 with padding_mode='reflect' on an axis of size 5, got (5, 5)": lambda: (
        j.conv2d(IMAGE, W, padding=5, padding_mode="reflect")
    ),
    "conv1d: padding must be at most 5 with padding_mode='circular' on an axis of size 5, got (0, 6)": lambda: (
        j.conv1d(IMAGE[0], W[0], padding=(0, 6), padding_mode="circular")
    ),
    "conv3d: x must have rank 5, got shape (2, 5, 5, 3)": lambda: j.conv3d(IMAGE, W),
    "conv3d: w must be a non-empty OIDHW filter for the 2 channels": lambda: j.conv3d(
        IMAGE[None], W[None], channel_axis=1
    ),
    "conv3d: stride must be an int or a (depth, height, width) triple, got (1, 2)": lambda: (
        j.conv3d(IMAGE[None], W[None], stride=(1, 2))
    ),
    'conv3d: padding must be an int, a triple, "SAME" or "VALID", got (1, 1)': lambda: j.conv3d(
        IMAGE[None], W[None], padding=(1, 1)
    ),
    'conv_transpose1d: padding must be an int, (before, after), "SAME" or "VALID", got \'CAUSAL\'': lambda: (
        j.conv_transpose1d(IMAGE[0], W[0, ..., :3], padding="CAUSAL")
    ),
    "conv_transpose3d: w must be a non-empty (T, R, S, K / groups, C) filter": lambda: (
        j.conv_transpose3d(IMAGE[None], W[None])
    ),
    "max_pool: x must have rank 3, 4 or 5, for a batch, channels and one to three spatial axes, got shape (4, 3)": lambda: (
        j.max_pool(M, 2)
    ),
    "max_pool: window must be an int, got (2, 2)": lambda: j.max_pool(IMAGE[0], (2, 2)),
    "avg_pool: channel_axis must be -1 (NDHWC) or 1 (NCDHW), got 3": lambda: j.avg_pool(
        IMAGE[None], 1, channel_axis=3
    ),
    'resize: method must be "nearest", "bilinear" or "bicubic", got \'area\'': lambda: j.resize(
        IMAGE, 2, method="area"
    ),
    'resize: align_corners must be False with method="nearest"': lambda: j.resize(
        IMAGE, 2, method="nearest", align_corners=True
    ),
    "resize: align_corners must be a Python bool": lambda: j.resize(IMAGE, 2, align_corners=1),
    "resize: size must be an int or a (height, width) pair, got (2, 5, 5, 3)": lambda: j.resize(
        IMAGE, IMAGE.shape
    ),
    "resize: size must be a Python int, got 0.5": lambda: j.resize(IMAGE, 0.5),
    "adaptive_avg_pool: size must be at least 1, got 0": lambda: j.adaptive_avg_pool(IMAGE, (1, 0)),
    "adaptive_avg_pool: the image must not be empty": lambda: j.adaptive_avg_pool(IMAGE[:, :0], 1),
    "layer_norm: x must have rank 1 or more": lambda: j.layer_norm(1.0, None, None),
    "layer_norm: scale must have shape (4,)": lambda: j.layer_norm(M.T, V, V),
    "group_norm: groups must divide the 3 channels on axis 1 of shape (4, 3), got 2": lambda: (
        j.group_norm(M, V, V, groups=2)
    ),
    "group_norm: channel_axis must not be the first axis": lambda: j.group_norm(
        M.T, V, V, groups=1, channel_axis=0
    ),
    "group_norm: x must have rank 2 or more": lambda: j.group_norm(V, V, V, groups=1),
    "group_norm: eps must be at least 0": lambda: j.group_norm(M, V, V, groups=1, eps=-1),
    "fill: value must fit like's dtype int8, got 300": lambda: j.fill(300, INT8),
    "max_pool: ceil_mode must be a Python bool": lambda: j.max_pool(IMAGE, 2, ceil_mode="yes"),
    "max_pool: the window must fit in the padded image of size (7, 7), got (8, 8)": lambda: (
        j.max_pool(IMAGE, 8, padding=1)
    ),
    "max_pool: x must hold numbers, got bool": lambda: j.max_pool(IMAGE > 0, 2),
    "avg_pool: window must be an int or a (height, width) pair": lambda: j.avg_pool(
        IMAGE, (1, 2, 2, 1)
    ),
    "avg_pool: the image must not be empty": lambda: j.avg_pool(IMAGE[:, :0], 1, padding=1),
    "max_pool_backward: g must have shape (2, 2, 2, 3)": lambda: j.max_pool_backward(
        IMAGE, IMAGE, 2
    ),
    "quantize: x must have a float dtype": lambda: j.quantize(ACC),
    "dequantize: q must be a Quantized": lambda: j.dequantize(M),
    "dequantize: q.values must be int8, got int32": lambda: j.dequantize(j.Quantized(ACC, V)),
    "hybrid_dense: weights must have one scale or one per column, got one per row with shape (3, 1); use quantize(w, axis=0)": lambda: (
        j.hybrid_dense(M, j.quantize(M.T))
    ),
    "hybrid_dense: weights must be floats or Quantized(values, scale), got int8": lambda: (
        j.hybrid_dense(M, INT8.T)
    ),
    "hybrid_dense: x must have shape (..., 4)": lambda: j.hybrid_dense(M, M),
    "hybrid_dense: weights must have at most 132,104 rows": lambda: j.hybrid_dense(
        np.ones(140_000), np.ones((140_000, 1))
    ),
}
