"""The ops that have kernels, in every implementation, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, needs_kernels, normal, python_process, value_and_pullback

import jaxops
from benchmarks import reference

ACTIVATIONS = ["relu", "sigmoid", "tanh", "hard_tanh", "softplus", "abs"]


@pytest.mark.parametrize(
    ("activation", "shape", "dtype"),
    [
        ("relu", (41, 67, 8), "bfloat16"),  # More than one group of bits, and a tail.
        ("relu", (5, 1000), "float32"),
        ("sigmoid", (7, 111, 3), "float16"),
        ("tanh", (16, 128), "bfloat16"),
        ("hard_tanh", (3, 1001), "float16"),
        ("softplus", (5, 3), "float32"),
        ("abs", (130, 96), "float32"),
    ],
)
def test_bias_activation(implementation, activation, shape, dtype):
    x, g, bias = normal("x", shape, dtype), normal("g", shape, dtype), normal("b", shape[-1], dtype)
    op = functools.partial(
        jaxops.bias_activation, activation=activation, implementation=implementation
    )
    got = value_and_pullback(op, g, x, bias)
    assert got[0].dtype == dtype
    assert_close(got, reference.bias_activation(g, x, bias, activation))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_elementwise_over_their_whole_range(implementation, activation):
    magnitudes = np.concatenate([np.logspace(-30, 1.6, 600), [0, 1, 1e30, np.inf]])
    x = jnp.asarray(np.concatenate([[np.nan], magnitudes, -magnitudes]), jnp.float32)
    op = functools.partial(getattr(jaxops, activation), implementation=implementation)
    y, (dx,) = value_and_pullback(op, jnp.ones_like(x), x)
    value, slope = reference.ACTIVATIONS[activation]
    assert np.isnan(y[0])
    x = reference.f64(x[1:])
    np.testing.assert_allclose(y[1:], value(x), rtol=1e-6, atol=1e-37)
    np.testing.assert_allclose(dx[1:], slope(x), rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("size", [0, 1, 8, 127, 129])
def test_fewer_elements_than_a_tile(implementation, size):
    x, g = normal("x", (size, 1)), normal("g", (size, 1))
    op = functools.partial(jaxops.bias_activation, activation="relu", implementation=implementation)
    assert_close(
        value_and_pullback(op, g, x, jnp.ones(1)), reference.bias_activation(g, x, 1, "relu")
    )
    acc = (1000 * x.T).astype(jnp.int32)
    y = jaxops.multiply_scale_factor(acc, jnp.full(1, 0.5), implementation=implementation)
    np.testing.assert_array_equal(y, np.asarray(acc) / 2)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((7, 11, 96), "bfloat16"),
        ((333, 10), "float32"),
        ((700, 3), "float16"),
        ((3, 1500), "float16"),
        ((2048,), "float32"),
    ],
)
def test_multiply_scale_factor(implementation, shape, dtype):
    acc = (1000 * normal("acc", shape)).astype(jnp.int32)
    scale, multiplier = normal("scale", shape[:-1], dtype), normal("m", shape[-1])
    g = normal("g", shape, dtype)
    op = functools.partial(jaxops.multiply_scale_factor, acc, implementation=implementation)
    y, grads = value_and_pullback(op, g, scale, multiplier / 8)
    assert y.dtype == dtype
    assert_close(y, reference.scale_factor(acc, scale, multiplier / 8))
    weighted = reference.f64(g) * np.asarray(acc)
    dscale = reference.scale_factor(weighted, np.ones(shape[:-1]), multiplier / 8).sum(-1)
    dmultiplier = reference.scale_factor(weighted, scale, 1).reshape(-1, shape[-1]).sum(0)
    assert_close(grads, (dscale, dmultiplier))


def batch_norm_case(implementation, shape, dtype, activation, residual, mask=None, training=True):
    channels = shape[-1]
    x, g = 3 * normal("x", shape, dtype) + 2, normal("g", shape, dtype)
    args = [x, normal("scale", channels), normal("bias", channels)]
    args += [normal("residual", shape, dtype)] * residual
    stats = jaxops.RunningStats(normal("mean", channels), 1 + normal("var", channels) ** 2)

    def op(x, scale, bias, residual=None):
        options = {"activation": activation, "mask": mask, "implementation": implementation}
        return jaxops.batch_norm(
            x, scale, bias, stats, training=training, residual=residual, **options
        )[0]

    got = value_and_pullback(op, g, *args)
    assert got[0].dtype == dtype
    options = {"mask": True if mask is None else mask, "running": None if training else stats}
    assert_close(got, reference.batch_norm(g, *args, activation=activation, **options))


@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "residual"),
    [
        ((9, 13, 11, 16), "bfloat16", "relu", True),
        ((5, 17, 13, 3), "float32", "relu", False),
        ((9, 1000), "float16", None, False),
        ((4, 3), "float32", "tanh", True),
        ((2, 3, 4, 8, 32), "float16", "hard_tanh", True),
        ((30, 5, 7), "bfloat16", "softplus", False),
    ],
)
def test_batch_norm(implementation, shape, dtype, activation, residual):
    batch_norm_case(implementation, shape, dtype, activation, residual)


@pytest.mark.parametrize(("training", "mask_shape"), [(True, (40, 9, 1)), (False, (9, 6))])
def test_masked_batch_norm(implementation, training, mask_shape):
    mask = normal("mask", mask_shape) > -0.5
    batch_norm_case(implementation, (40, 9, 6), "float32", "relu", True, mask, training)


@pytest.mark.parametrize("activation", [None, "sigmoid", "abs"])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_with_other_activations(activation, training):
    batch_norm_case("xla", (6, 5, 4), "bfloat16", activation, True, training=training)


def test_forked_batch_norm_adds_both_gradients(implementation):
    x, residual, g, h = (normal(name, (50, 3, 8)) for name in "xrgh")
    args = (x, normal("scale", 8), normal("bias", 8), residual)

    def op(x, scale, bias, residual):
        options = {"activation": "relu", "fork": True, "implementation": implementation}
        stats = jaxops.RunningStats.init(8)
        return jaxops.batch_norm(
            x, scale, bias, stats, training=True, residual=residual, **options
        )[0]

    y, grads = reference.batch_norm(g + h, *args, activation="relu")
    assert_close(value_and_pullback(op, (g, h), *args), ((y, y), grads))


def test_channels_first(implementation):
    x, g = normal("x", (4, 9, 11, 5)), normal("g", (4, 9, 11, 5))
    scale, bias = normal("scale", 5), normal("bias", 5)
    options = {"channel_axis": 1, "implementation": implementation}

    def op(x, scale, bias):
        x, stats = jnp.moveaxis(x, -1, 1), jaxops.RunningStats.init(5)
        y, _ = jaxops.batch_norm(x, scale, 0 * bias, stats, training=True, **options)
        return jnp.moveaxis(jaxops.bias_activation(y, bias, "relu", **options), 1, -1)

    want = reference.batch_norm(g, x, scale, bias, activation="relu")
    assert_close(value_and_pullback(op, g, x, scale, bias), want)


def test_same_input_gives_the_same_bits(implementation):
    x, stats = normal("x", (90, 40)), jaxops.RunningStats.init(40)

    def op(x, scale):
        return jaxops.batch_norm(
            x, scale, scale, stats, training=True, implementation=implementation
        )[0]

    run = jax.jit(lambda x: jax.vjp(op, x, x[0])[1](x * x))
    first, second = (b"".join(np.asarray(a).tobytes() for a in run(x)) for _ in range(2))
    assert first == second


@needs_kernels
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((12_000, 3), {"loads_in_flight": 1, "min_blocks": 1}),  # Long, ragged columns.
        ((1100, 32), {"loads_in_flight": 4, "min_blocks": 1, "tiles_per_block": 64}),
        ((263, 1000), {}),  # Three rows of 125 tiles, the last one short.
    ],
)
def test_any_tiling_covers_each_element_once(shape, settings):
    import custom_kernels

    x, g, bias = normal("x", shape), normal("g", shape), normal("b", shape[-1])
    op = functools.partial(jaxops.bias_activation, activation="relu", implementation="interpret")
    with custom_kernels.tuned(custom_kernels.Tuning(**settings)):
        got = value_and_pullback(op, g, x, bias)
    assert_close(got, reference.bias_activation(g, x, bias, "relu"))


@needs_kernels
def test_the_interpreter_reports_overlapping_stores():
    script = """
import jax.numpy as jnp, jaxops
from custom_kernels.mosaic.block import Block
store = Block.store
Block.store = lambda self, refs, offset, values: store(self, refs, 0 * offset, values)
try:
    x = jnp.ones((1024, 3))
    jaxops.bias_activation(x, x[0], "tanh", implementation="interpret").block_until_ready()
except Exception as error:
    print(error)
"""
    assert "RACE DETECTED" in "".join(python_process("-c", script).communicate(timeout=120))
