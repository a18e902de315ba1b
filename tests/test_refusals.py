"""Bad arguments raise while tracing, with a message that names the op and the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as j

M, V, IMAGE, W = jnp.ones((4, 3)), jnp.ones(3), jnp.ones((2, 5, 5, 3)), jnp.ones((3, 3, 3, 4))
ACC, STATS, KEY = jnp.ones((4, 3), jnp.int32), j.RunningStats.init(3), jax.random.key(0)
INT8 = ACC.astype(jnp.int8)


def norm(x=M, scale=V, stats=STATS, training=True, **options):
    return j.batch_norm(x, scale, V, stats, training=training, **options)


def saved():
    return j.batch_norm_forward(M, V, V, STATS, training=True)[2]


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
    "batch_norm: decay must be between 0 and 1, got 1.25": lambda: norm(decay=np.float32(1.25)),
    "batch_norm: axis_name must name an axis of a vmap": lambda: norm(axis_name="b"),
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
    "bias_activation: activation must be one of relu, sigmoid, tanh, hard_tanh, softplus, abs, got 'gelu'": lambda: (
        j.bias_activation(M, V, "gelu")
    ),
    "relu: implementation must be None or one of ('xla', 'pallas', 'interpret'), got 'triton'": lambda: (
        j.relu(M, implementation="triton")
    ),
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
    "batch_norm: x must have rank 2 or more, got shape (3,)": lambda: norm(V),
    "batch_norm: x must have a float dtype, got int32": lambda: norm(ACC),
    "batch_norm: scale must have shape (3,)": lambda: norm(scale=V[:2]),
    "batch_norm: stats must be a RunningStats, got NoneType": lambda: norm(stats=None),
    "batch_norm: stats.mean must have shape (3,), got (2,)": lambda: norm(
        stats=j.RunningStats.init(2)
    ),
    "batch_norm: training must be a Python bool": lambda: norm(training=jnp.array(True)),
    "batch_norm: training needs more than one value per channel in x, got shape (1, 3)": lambda: (
        norm(M[:1])
    ),
    "batch_norm: training needs more than one value per channel in x, got shape (0, 3)": lambda: (
        norm(M[:0])
    ),
    "batch_norm: mask must be boolean, got float32": lambda: norm(mask=M),
    "batch_norm: mask must broadcast to shape (4, 3), got (4,)": lambda: norm(mask=M[:, 0] > 0),
    "batch_norm: residual must broadcast to shape (4, 3)": lambda: norm(residual=IMAGE),
    "batch_norm: decay must be between 0 and 1, got 9": lambda: norm(decay=9),
    "batch_norm: eps must be at least 0, got -1": lambda: norm(eps=-1),
    "batch_norm: activation must be one of relu": lambda: norm(activation=jax.nn.relu),
    "batch_norm_backward: saved must be the third result of batch_norm_forward": lambda: (
        j.batch_norm_backward(M, M, V, STATS)
    ),
    "batch_norm_backward: g must have shape (4, 3)": lambda: j.batch_norm_backward(
        M, V, V, saved()
    ),
    "multiply_scale_factor: acc must be int32, got int8": lambda: j.multiply_scale_factor(
        INT8, M[:, 0]
    ),
    "multiply_scale_factor: acc must have rank 1 or more": lambda: j.multiply_scale_factor(1, 1.0),
    "multiply_scale_factor: scale must have shape (4,) or (4, 1), one value for each row": lambda: (
        j.multiply_scale_factor(ACC, V)
    ),
    "multiply_scale_factor: multiplier must broadcast to shape (3,)": lambda: (
        j.multiply_scale_factor(ACC, M[:, 0], M[:, 0])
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
    "Dense: x must have a float dtype, got int32": lambda: j.nn.Dense.init(KEY, 3, 2)(ACC),
    "Dense: weight must be an array, got a scalar; make the layer with Dense.init": lambda: (
        j.nn.Dense(3, 2)(M)
    ),
    "Dense: implementation must be None or one of": lambda: j.nn.Dense.init(
        KEY, 3, 2, implementation="palas"
    )(M),
    "Conv2d: groups must divide 5 input and 4 output channels, got 2": lambda: j.nn.Conv2d.init(
        KEY, 5, 4, 3, groups=2
    ),
    "GlobalAvgPool: x must have rank 4, got shape (5, 5, 3)": lambda: j.nn.GlobalAvgPool()(
        IMAGE[0]
    ),
    "Activation: activation must be one of relu": lambda: j.nn.Activation("gelu")(M),
    "Sequential: layers must be Layers, got function": lambda: j.nn.Sequential(
        [j.relu]
    ).init_state(),
    "ResNet: state must come from this model's init_state()": lambda: j.nn.ResNet(
        j.nn.Flatten(), (), None
    )(IMAGE, None, training=True),
    "Sequential: state must come from init_state()": lambda: j.nn.Sequential([j.nn.Flatten()])(
        M, None, training=True
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError)) as refusal:
        jax.eval_shape(REFUSALS[message])
    assert str(refusal.value).startswith(message)
