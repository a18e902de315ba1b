"""The ops that have kernels, in every implementation, against float64.

The interpreter is slow, and `tests/ptx` runs the compiled kernels on far more cases. So it gets one
case of each kind here, for its race detection.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _kernels
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from tests.support import reference
from tests.support.basics import (
    KERNELS,
    assert_close,
    needs_kernels,
    normal,
    python_process,
    value_and_pullback,
)
from tests.support.elementwise_checks import FUSED, HARD, MISH, alone, expect, sensitivity


@pytest.fixture(params=["xla", *KERNELS[1:]])
def compiled(request):
    """Every implementation but the interpreter."""
    return request.param


def bias_activation_case(implementation, name, shape, dtype):
    activation, pair = (FUSED | {"mish": MISH})[name]
    x, g, bias = normal("x", shape, dtype), normal("g", shape, dtype), normal("b", shape[-1], dtype)
    op = functools.partial(
        jaxops.bias_activation, activation=activation, implementation=implementation
    )
    got = value_and_pullback(op, g, 3 * x, bias)
    assert got[0].dtype == dtype
    assert_close(got, reference.bias_activation(g, 3 * x, bias, pair))


@pytest.mark.parametrize(("turn", "name"), list(enumerate(FUSED)))
def test_bias_activation(compiled, turn, name):
    shape = [(7, 111, 3), (5, 1000), (130, 96), (5, 3)][turn % 4]
    bias_activation_case(compiled, name, shape, ["float32", "bfloat16", "float16"][turn % 3])


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("leaky_relu", (19, 67, 8), "bfloat16"),  # Packed gates.
        ("mish", (5, 3), "float32"),
    ],
)
@pytest.mark.every_jax
def test_bias_activation_without_races(implementation, name, shape, dtype):
    bias_activation_case(implementation, name, shape, dtype)


@pytest.mark.parametrize("name", FUSED)
def test_activations_hold_elementwise_over_their_whole_range(compiled, name):
    activation, (value, slope) = FUSED[name]
    magnitudes = np.concatenate([np.logspace(-30, 2.1, 600), np.linspace(0, 15, 600)])
    x = np.concatenate([HARD, magnitudes, -magnitudes]).astype("float32")

    def op(x):
        if alone(activation):
            return alone(activation)(x, implementation=compiled)
        return jaxops.bias_activation(x[:, None], np.zeros(1), name, implementation=compiled)[:, 0]

    y, (dx,) = value_and_pullback(op, np.ones_like(x), x)
    z = reference.f64(x)
    with np.errstate(invalid="ignore"):
        expect("y", y, value(z), sensitivity(value, z))
    expect("dx", dx[1:], slope(z[1:]), sensitivity(slope, z[1:]))  # The first is NaN.


@pytest.mark.parametrize("size", [0, 1])
def test_fewer_elements_than_a_tile(implementation, size):
    x, g = normal("x", (size, 1)), normal("g", (size, 1))
    op = functools.partial(jaxops.bias_activation, activation="relu", implementation=implementation)
    assert_close(
        value_and_pullback(op, g, x, jnp.ones(1)), reference.bias_activation(g, x, 1, "relu")
    )
    acc = (1000 * x.T).astype(jnp.int32)
    y = jaxops.multiply_scale_factor(acc, jnp.full(1, 0.5), implementation=implementation)
    np.testing.assert_array_equal(y, np.asarray(acc) / 2)


def scale_factor_case(implementation, shape, dtype):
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


@pytest.mark.parametrize(
    ("shape", "dtype"), [((333, 10), "float32"), ((3, 1500), "float16"), ((2048,), "float32")]
)
def test_multiply_scale_factor(compiled, shape, dtype):
    scale_factor_case(compiled, shape, dtype)


@pytest.mark.every_jax
def test_multiply_scale_factor_without_races(implementation):
    scale_factor_case(implementation, (7, 5, 96), "bfloat16")


def test_the_scale_factor_may_leave_the_range_that_its_result_is_in(implementation):
    acc = np.repeat(np.int32([0, 1, -(2**31)]), 16)[:, None] * np.ones((1, 5), np.int32)
    scale = np.resize(np.float32([1e-22, 1e-15, 0, 1e25, 3e38]), 48)
    multiplier = np.float32([1e-22, 1e-30, 0, 1e25, 1])
    y = jaxops.multiply_scale_factor(acc, scale, multiplier, implementation=implementation)
    want = reference.scale_factor(acc, scale, multiplier)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(y, want.astype("float32"), rtol=1e-6, atol=2e-38)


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
def test_batch_norm(compiled, shape, dtype, activation, residual):
    batch_norm_case(compiled, shape, dtype, activation, residual)


@pytest.mark.every_jax
def test_masked_batch_norm_without_races(implementation):
    mask = normal("mask", (40, 9, 1)) > -0.5
    batch_norm_case(implementation, (40, 9, 6), "float32", "relu", True, mask)


def test_masked_batch_norm_in_evaluation(compiled):
    mask = normal("mask", (9, 6)) > -0.5
    batch_norm_case(compiled, (40, 9, 6), "float32", "relu", True, mask, training=False)


@pytest.mark.parametrize(("turn", "name"), list(enumerate([None, *ACTIVATIONS])))
def test_batch_norm_with_every_activation(turn, name):
    batch_norm_case("xla", (6, 5, 4), "bfloat16", name, True, training=turn % 3 > 0)


def test_forked_batch_norm_adds_both_gradients(compiled):
    x, residual, g, h = (normal(name, (50, 3, 8)) for name in "xrgh")
    args = (x, normal("scale", 8), normal("bias", 8), residual)

    def op(x, scale, bias, residual):
        options = {"activation": "relu", "fork": True, "implementation": compiled}
        stats = jaxops.RunningStats.init(8)
        return jaxops.batch_norm(
            x, scale, bias, stats, training=True, residual=residual, **options
        )[0]

    y, grads = reference.batch_norm(g + h, *args, activation="relu")
    assert_close(value_and_pullback(op, (g, h), *args), ((y, y), grads))


def test_channels_first(implementation):
    x, g, bias = normal("x", (4, 9, 11, 5)), normal("g", (4, 9, 11, 5)), normal("bias", 5)
    options = {"channel_axis": 1, "implementation": implementation}

    def op(x, bias):
        y = jaxops.bias_activation(jnp.moveaxis(x, -1, 1), bias, "relu", **options)
        return jnp.moveaxis(y, 1, -1)

    assert_close(value_and_pullback(op, g, x, bias), reference.bias_activation(g, x, bias, "relu"))


def test_channels_first_batch_norm(compiled):
    x, g = normal("x", (4, 9, 11, 5)), normal("g", (4, 9, 11, 5))
    args, options = (x, normal("scale", 5), normal("bias", 5)), {"implementation": compiled}

    def op(x, scale, bias):
        x, stats = jnp.moveaxis(x, -1, 1), jaxops.RunningStats.init(5)
        y, _ = jaxops.batch_norm(x, scale, bias, stats, training=True, channel_axis=1, **options)
        return jnp.moveaxis(y, 1, -1)

    assert_close(value_and_pullback(op, g, *args), reference.batch_norm(g, *args))


def test_same_input_gives_the_same_bits(compiled):
    x, stats = normal("x", (90, 40)), jaxops.RunningStats.init(40)

    def op(x, scale):
        return jaxops.batch_norm(x, scale, scale, stats, training=True, implementation=compiled)[0]

    run = jax.jit(lambda x: jax.vjp(op, x, x[0])[1](x * x))
    first, second = (b"".join(np.asarray(a).tobytes() for a in run(x)) for _ in range(2))
    assert first == second


@needs_kernels
def test_blocks_that_take_several_turns_cover_each_element_once():
    tuning = _kernels.Tuning(multiprocessors=1, kb_per_block=8)
    with _kernels.tuned(tuning):
        bias_activation_case("interpret", "relu", (2_100, 24), "bfloat16")  # Three columns, a tail.


@needs_kernels
@pytest.mark.every_jax
def test_the_interpreter_reports_overlapping_stores():
    script = """
import jax.numpy as jnp, jaxops
from jaxops._kernels.mosaic.block import ThreadBlock
ThreadBlock.moved = lambda self, at, *_: at._replace(leading=(0,) * len(at.leading))
try:
    x = jnp.ones((1024, 3))
    jaxops.bias_activation(x, x[0], "tanh", implementation="interpret").block_until_ready()
except Exception as error:
    print(error)
"""
    assert "RACE DETECTED" in "".join(python_process("-c", script).communicate(timeout=120))


@needs_kernels
def test_sums_over_many_channels_under_vmap_and_shard_map():
    """With a tile of channels or more, the blocks' sums are added up in another way."""
    x, bias = normal("x", (1, 2, 3, 1024)), normal("b", 1024)
    op = functools.partial(jaxops.bias_activation, activation="tanh", implementation="interpret")
    dbias = jax.grad(lambda bias, x: op(x, bias).sum())
    sharded = jax.shard_map(
        jax.vmap(lambda x: dbias(0 * x[0, 0] + bias, x[0])[None], in_axes=1, out_axes=1),
        mesh=jax.sharding.Mesh(np.array(jax.devices()[:1]), ("batch",)),
        in_specs=jax.P("batch"),
        out_specs=jax.P("batch"),
    )
    _, (dx, _) = reference.bias_activation(1, x, bias, "tanh")
    assert_close(jax.jit(sharded)(x), dx.sum(axis=2))
