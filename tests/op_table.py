"""One small call of every differentiable op, for the tests that go through them all.

Each row has a function and its arguments' shapes, where "b" is the batch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxops

IMAGE, MATRIX, VECTOR = ("b", 3, 4, 2), ("b", 3), (3,)
STATS = jaxops.RunningStats(np.float32([0.1, -0.2, 0.3]), np.float32([0.5, 1, 2]))
VALUES = np.int8([[3, -100, 27]])

NOT_DIFFERENTIABLE = {"equals", "rand", "no_grad", "save", "load"}
NOT_OPS = {"nn", "RunningStats", "BatchNormSaved", "Quantized"}


class Row(NamedTuple):
    function: Callable
    shapes: tuple
    stand_in: Callable | None = None
    """The smooth function whose derivatives this one's should be."""

    def arguments(self, seed=0, batch=4):
        """Values that are apart from each other and from the kinks, so that differences hold."""
        rng = np.random.default_rng(seed)
        arrays = []
        for shape in self.shapes:
            shape = tuple(batch if size == "b" else size for size in shape)
            size = int(np.prod(shape))
            magnitudes = 0.3 + 1.2 * (rng.permutation(size) + rng.uniform(0.3, 0.7)) / size
            arrays.append(
                (magnitudes * rng.choice([-1, 1], size)).reshape(shape).astype(np.float32)
            )
        return arrays


def like_rows(x, row, dtype):
    return jnp.broadcast_to(jnp.asarray(row, dtype), (x.shape[0], 3))


def batch_norm(x, scale, bias, residual, **options):
    options = {"training": True, "activation": "relu"} | options
    return jaxops.batch_norm(x, scale, bias, STATS, residual=residual, **options)[0]


def batch_norm_forward(x, scale, bias, **options):
    # Training ignores the statistics, however they are mapped or perturbed.
    return jaxops.batch_norm_forward(x, scale, bias, (bias, bias), training=True, **options)[0]


def both_batch_norm_passes(x, g, scale, axis_name=None, **options):
    _, _, saved = jaxops.batch_norm_forward(
        x, scale, scale, STATS, training=True, axis_name=axis_name, **options
    )
    dx, dscale, dbias = jaxops.batch_norm_backward(x, g, scale, saved, **options)
    return dx + (dscale * dbias)[None]


def scale_factor(scale, multiplier, **options):
    acc = like_rows(scale, VALUES, jnp.int32)
    return jaxops.multiply_scale_factor(acc, scale, multiplier / 50, **options)


def with_options(op, **options):
    return functools.partial(getattr(jaxops, op), **options)


CONV = {"stride": (1, 2), "padding": 1, "groups": 2}
FILTER, CONVOLVED = (2, 2, 1, 4), ("b", 4, 3, 4)
POOL, POOLED = {"window": (2, 3), "stride": (1, 2), "padding": (0, 1)}, ("b", 2, 2, 2)

WITH_KERNELS = {
    **{
        name: Row(getattr(jaxops, name), (MATRIX,))
        for name in ("relu", "sigmoid", "tanh", "hard_tanh", "softplus", "abs")
    },
    "bias_activation": Row(with_options("bias_activation", activation="tanh"), (MATRIX, VECTOR)),
    "multiply_scale_factor": Row(scale_factor, (("b",), VECTOR)),
    "batch_norm": Row(batch_norm, (("b", 2, 3), VECTOR, VECTOR, ("b", 2, 3))),
    "batch_norm:masked": Row(
        lambda x, scale, eps, **options: batch_norm(
            x,
            scale,
            scale,
            None,
            eps=eps * eps,
            activation="softplus",
            mask=np.array([[True], [False], [True]]),
            **options,
        ),
        (("b", 3, 3), VECTOR, ()),
    ),
    "batch_norm:evaluation": Row(
        functools.partial(batch_norm, training=False, activation="sigmoid"),
        (MATRIX, VECTOR, VECTOR, VECTOR),
    ),
    "batch_norm_forward": Row(batch_norm_forward, (MATRIX, VECTOR, VECTOR)),
    "batch_norm_backward": Row(both_batch_norm_passes, (MATRIX, MATRIX, VECTOR)),
    "hybrid_dense": Row(
        jaxops.hybrid_dense, (MATRIX, (3, 2), (2,)), stand_in=lambda x, w, bias: x @ w + bias[None]
    ),
}

TABLE = WITH_KERNELS | {
    **{
        name: Row(getattr(jaxops, name), (MATRIX, VECTOR))
        for name in ("add", "subtract", "hadamard", "divide", "bias_add", "bias_multiply")
    },
    **{name: Row(with_options(name, axis=0), (MATRIX,)) for name in ("sum", "min", "max")},
    **{
        name: Row(with_options(name, **POOL), (IMAGE,))
        for name in ("max_pool", "relu_max_pool", "avg_pool")
    },
    **{
        name: Row(with_options(name, **POOL), (IMAGE, POOLED))
        for name in ("max_pool_backward", "relu_max_pool_backward", "avg_pool_backward")
    },
    "max_pool:unpadded": Row(with_options("max_pool", window=2), (IMAGE,)),
    "scalar_mul": Row(jaxops.scalar_mul, (MATRIX, ())),
    "log": Row(lambda x: jaxops.log(x * x), (MATRIX,)),
    "transpose": Row(jaxops.transpose, (MATRIX,)),
    "matmul": Row(jaxops.matmul, (("b", 2, 3), (3, 2))),
    "axpy": Row(jaxops.axpy, ((), MATRIX, VECTOR)),
    "axpby": Row(jaxops.axpby, ((), MATRIX, (), VECTOR)),
    "fill": Row(jaxops.fill, ((), MATRIX)),
    "transform": Row(
        functools.partial(jaxops.transform, lambda a, b: jnp.sin(a) * b), (MATRIX, VECTOR)
    ),
    "reduce": Row(
        lambda x, y, init: jaxops.reduce(lambda a, b, acc: jnp.sin(acc) + a * b, x, y, init=init),
        (MATRIX, VECTOR, ()),
    ),
    "relu_backward": Row(jaxops.relu_backward, (MATRIX, MATRIX)),
    "conv2d": Row(with_options("conv2d", **CONV), (IMAGE, FILTER, (4,))),
    "conv2d_backward_data": Row(
        lambda w, g: jaxops.conv2d_backward_data(w, g, (g.shape[0], *IMAGE[1:]), **CONV),
        (FILTER, CONVOLVED),
    ),
    "conv2d_backward_filter": Row(
        with_options("conv2d_backward_filter", filter_shape=FILTER, **CONV), (IMAGE, CONVOLVED)
    ),
    "quantize": Row(lambda x: 127 * jaxops.quantize(x).scale, (MATRIX,)),
    "dequantize": Row(
        lambda scale: jaxops.dequantize(
            jaxops.Quantized(like_rows(scale, VALUES, jnp.int8), scale / 50)
        ),
        (("b", 1),),
    ),
}
