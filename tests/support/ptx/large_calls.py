"""Calls on arrays of 8 MiB and more, whose kernels must fill an H100. They are only compiled."""

import functools

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.workloads import forward_and_backward
from tests.support.formula_checks import modulated


def _call(function, *shapes, dtype="bfloat16"):
    args = [
        jax.ShapeDtypeStruct(*s) if isinstance(s[0], tuple) else jax.ShapeDtypeStruct(s, dtype)
        for s in shapes
    ]
    return forward_and_backward(function), (jax.eval_shape(function, *args), *args)


def norm(name, *shape, dtype="bfloat16"):
    function = getattr(jaxops, name)
    return _call(function, shape, *[shape[-1:]] * (1 + (name == "layer_norm")), dtype=dtype)


def add_and_norm(*shape):
    function = jaxops.fuse(lambda x, skip, gain: (h := x + skip, jaxops.rms_norm(h, gain)))
    return _call(function, shape, shape, shape[-1:])


def modulate(*shape):
    return _call(modulated, shape, shape, *[(shape[0], 1, shape[-1])] * 2)


def batch_norm(activation, *shape, dtype="bfloat16"):
    def function(x, residual, scale):
        options = {"training": True, "activation": activation, "residual": residual}
        return jaxops.batch_norm(x, scale, scale, (scale, scale), **options)[0]

    return _call(function, shape, shape, (shape[-1:], "float32"), dtype=dtype)


def bias(activation, *shape):
    return _call(
        functools.partial(jaxops.bias_activation, activation=activation), shape, shape[-1:]
    )


def alone(name, *shape):
    return _call(getattr(jaxops, name), *[shape] * (1 + (name == "glu")))


def softmax(*shape):
    return _call(jaxops.fuse(jax.nn.softmax), shape)


def scale_factor(*shape):
    args = jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape[:-1], jnp.bfloat16)
    return jaxops.multiply_scale_factor, args


def cross_entropy(*shape):
    args = jax.ShapeDtypeStruct(shape, jnp.bfloat16), jax.ShapeDtypeStruct(shape[:-1], jnp.int32)
    return jax.grad(lambda *args: jaxops.cross_entropy(*args).mean()), args


LARGE_CALLS = [
    functools.partial(*row)
    for row in [
        (norm, "layer_norm", 65536, 64),
        (norm, "layer_norm", 64, 28, 28, 192),
        (norm, "layer_norm", 8, 1024, 768),
        (norm, "layer_norm", 4, 1024, 1024),
        (norm, "layer_norm", 32, 197, 1280),
        (norm, "layer_norm", 32, 1024, 4096),
        (norm, "rms_norm", 2048, 2048),
        (norm, "rms_norm", 4096, 5120),
        (norm, "rms_norm", 512, 8192),
        (functools.partial(norm, dtype="float32"), "layer_norm", 4096, 512),
        (add_and_norm, 4, 1024, 2048),
        (modulate, 32, 256, 1152),
        (batch_norm, "relu", 256, 7, 7, 512),
        (batch_norm, "relu", 256, 14, 14, 1024),
        (batch_norm, "silu", 250, 55, 55, 96),
        (bias, "relu", 65536, 64),
        (bias, "gelu", 8, 197, 3072),
        (bias, "tanh", 25001, 1000),
        (alone, "relu", 1 << 27),
        (alone, "glu", 1024, 11008),
        (softmax, 12, 1024, 1024),
        (scale_factor, 4096, 1000),
        (cross_entropy, 512, 32000),
    ]
]
