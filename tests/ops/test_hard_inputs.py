"""Inputs that other libraries get wrong. The right values come from float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops import RunningStats
from tests.support import reference
from tests.support.basics import assert_close, normal, value_and_pullback

pytestmark = pytest.mark.oldest_jax

Z = [-1.341635, -0.447212, 0.447212, 1.341635]
ONE, ZERO, FRESH = np.ones(1, np.float32), np.zeros(1, np.float32), RunningStats.init(1)


def column(values, dtype="float32"):
    return jnp.asarray(np.asarray(values).astype(jnp.dtype(dtype))[:, None])


@pytest.fixture
def norm(implementation):
    def call(x, stats=FRESH, scale=ONE, bias=ZERO, training=True, **options):
        options["implementation"] = implementation
        return jaxops.batch_norm(x, scale, bias, stats, training=training, **options)

    return call


def test_batch_norm_ignores_the_offset_and_earlier_batches(norm):
    stats = FRESH
    for offset in (0, 10, 9999, 1e7):
        y, stats = norm(column([1, 2, 3, 4]) + offset, stats)
        assert_allclose(y.ravel(), Z, rtol=1e-6)


def test_unit_noise_on_a_large_mean_with_an_outlier_anywhere(norm):
    shape = (8, 16, 16, 2)
    g, scale, bias = normal("g", shape), jnp.array([1.0, -2.0]), jnp.zeros(2)

    @jax.jit
    def run(x):
        y, pullback, stats = jax.vjp(
            lambda *args: norm(args[0], RunningStats.init(2), *args[1:], decay=0.0),
            *(x, scale, bias),
            has_aux=True,
        )
        return (y, pullback(g)), stats

    # (0, 1, 8) is among the values that the shift is estimated from.
    for where in [None, (0, 0, 0), (0, 1, 8), (3, 8, 8), (7, 15, 15)]:
        x = 1e4 + normal("x", shape)
        x = x if where is None else x.at[where].add(1e3)
        assert_close(run(x), (reference.batch_norm(g, x, scale, bias), reference.moments(x)))


@pytest.mark.parametrize("shape", [(1 << 20, 1), (64, 56, 56, 2), (4, 100_000, 2)])
@pytest.mark.parametrize("pattern", ["noise", "outlier", "drift", "stripes"])
def test_large_batches_stay_accurate(shape, pattern):
    x = 1e4 + np.array(normal("x", shape))
    flat = x.reshape(-1, shape[-1])
    if pattern == "outlier":
        flat[32] += 1e3
    elif pattern == "drift":
        flat += np.linspace(0, 100, len(flat), dtype=np.float32)[:, None]
    elif pattern == "stripes":
        flat[::4] += 100
    g, ones = normal("g", shape), jnp.ones(shape[-1])

    def op(x, scale, bias):
        return jaxops.batch_norm(x, scale, bias, RunningStats.init(shape[-1]), training=True)[0]

    y, (dx, *_) = value_and_pullback(op, g, x, ones, 0 * ones)
    want_y, (want_dx, *_) = reference.batch_norm(g, x, 1, 0)
    assert_close((y, dx), (want_y, want_dx))


def test_a_constant_channel_gives_exactly_zero(norm):
    values = jnp.array([100.1, -3e-7, 1e7 + 1, 3e38])
    y, stats = norm(jnp.tile(values, (7, 111, 1)), RunningStats.init(4), jnp.ones(4), jnp.zeros(4))
    assert not y.any()
    assert_allclose(stats.var, 0.9)


def test_a_variance_past_float32_is_not_hidden(norm):
    assert np.isnan(norm(column([-1e30, 1e30, 0, 0]))[0]).all()


@pytest.mark.parametrize(("unbiased", "variance"), [(False, 1.025), (True, 1.066667)])
def test_running_statistics_conventions(norm, unbiased, variance):
    _, stats = norm(column([1, 2, 3, 4]), unbiased=unbiased)
    assert_allclose(np.ravel(stats), [0.25, variance], rtol=1e-6)


def test_evaluating_before_any_training(norm):
    y, stats = norm(column([1, 2]), training=False)
    assert_allclose(y.ravel(), [0.999995, 1.99999], rtol=1e-6)
    chex.assert_trees_all_equal(stats, FRESH)


def test_masked_values_are_ignored_whatever_they_hold(norm):
    g = column([1, -2, 5, np.nan])

    @jax.jit
    def run(x, mask):
        op = functools.partial(norm, mask=mask, decay=0.0, activation="tanh")
        y, pullback, stats = jax.vjp(
            lambda x, s, b, r: op(x, FRESH, s, b, residual=r), x, ONE, ZERO, 0 * x, has_aux=True
        )
        return (y, pullback(g)), stats

    for junk in (np.nan, np.inf, 1e30):
        got, stats = run(column([1, 2, 3, junk]), column([1, 1, 1, 0], bool))
        assert_allclose(np.ravel(stats), [2, 2 / 3], rtol=1e-6)
        y, grads = reference.batch_norm(g[:3], column([1, 2, 3]), 1, 0, 0, activation="tanh")
        y, dx, dresidual = (np.pad(a, ((0, 1), (0, 0))) for a in (y, grads[0], grads[3]))
        assert_close(got, (y, (dx, *grads[1:3], dresidual)))

    got, stats = run(column([1, 2, 3, np.nan]), column([0, 0, 0, 0], bool))
    chex.assert_trees_all_equal(stats, FRESH)
    assert not any(a.any() for a in jax.tree.leaves(got))


def test_one_unmasked_value_has_no_unbiased_variance():
    x, mask = column([5, 7]), column([1, 0], bool)
    _, stats = jaxops.batch_norm(x, ONE, ZERO, FRESH, training=True, mask=mask, unbiased=True)
    assert_allclose(np.ravel(stats), [0.5, 1])


def test_parts_are_weighted_by_their_counts(norm):
    x = jnp.array([[1, 2, 3], [10, np.nan, np.nan]])[..., None]
    pooled = functools.partial(norm, axis_name="parts", decay=0.0)
    _, stats = jax.jit(jax.vmap(lambda x: pooled(x, mask=x == x), axis_name="parts"))(x)
    assert_allclose(np.ravel(stats), [4, 4, 12.5, 12.5], rtol=1e-6)


def test_float16_statistics_do_not_overflow(norm):
    y, stats = norm(column([-300, 300], "float16"), decay=0.0)
    chex.assert_type([y, stats.var], [jnp.float16, jnp.float32])
    assert_array_equal(y.ravel(), [-1, 1])
    assert stats.var == 90000


def test_running_mean_of_bfloat16_does_not_stick(norm, implementation):
    # The interpreter is slow, so it starts where a bfloat16 average would already be stuck.
    start, steps = (0.8, 20) if implementation == "interpret" else (0.0, 2000)
    x = jnp.ones((4, 1), jnp.bfloat16)
    stats = RunningStats(jnp.full(1, start, jnp.float32), ONE)
    stats, _ = jax.lax.scan(lambda s, _: (norm(x, s, decay=0.99)[1], None), stats, length=steps)
    assert_allclose(stats.mean, 1 - (1 - start) * 0.99**steps, rtol=1e-5)


def test_gradients_in_evaluation_mode(norm, implementation):
    x, g, stats = column([1, 2, 3, 4]), jnp.ones((4, 1)), RunningStats(ONE, 4 * ONE)
    _, grads = value_and_pullback(
        lambda x, s, b: norm(x, stats, s, b, False)[0], g, x, 3 * ONE, ZERO
    )
    want = (np.full((4, 1), 1.5), np.full(1, 3), np.full(1, 4))
    assert_close(grads, want)
    saved = jaxops.batch_norm_forward(x, 3 * ONE, ZERO, stats, training=False)[2]
    assert_close(
        jaxops.batch_norm_backward(x, g, 3 * ONE, saved, implementation=implementation), want
    )


def test_explicit_backward_keeps_the_digits_and_the_mask(implementation):
    x, g, mask = 1e4 + normal("x", (300, 4)), normal("g", (300, 4)), normal("mask", (300, 1)) > 0
    scale, options = normal("scale", 4), {"implementation": implementation}

    @jax.jit
    def run(x):
        stats = RunningStats.init(4)
        y, _, saved = jaxops.batch_norm_forward(
            x, scale, scale, stats, training=True, mask=mask, **options
        )
        return y, jaxops.batch_norm_backward(x, g, scale, saved, **options)

    assert_close(run(x), reference.batch_norm(g, x, scale, scale, mask=mask))


def test_fused_relu_with_zero_and_negative_scales(norm):
    x, g = normal("x", (32, 4)), normal("g", (32, 4))
    args = (x, jnp.array([0.0, 0.0, -1.5, 2.0]), jnp.array([0.5, -0.5, 0.2, 0.0]))
    got = value_and_pullback(
        lambda x, s, b: norm(x, RunningStats.init(4), s, b, activation="relu")[0], g, *args
    )
    assert_close(got, reference.batch_norm(g, *args, activation="relu"))


def test_nan_reaches_its_whole_channel_and_no_other(norm):
    x = normal("x", (600, 2)).at[77, 0].set(np.nan)
    y, _ = norm(x, RunningStats.init(2), jnp.ones(2), jnp.zeros(2), activation="relu")
    assert_array_equal(np.isnan(y), np.tile([True, False], (600, 1)))


@pytest.mark.parametrize(("name", "x", "slope"), [("sigmoid", 7, 9.1e-4), ("tanh", 4, 1.34e-3)])
def test_saturated_slopes_in_bfloat16(implementation, name, x, slope):
    op = functools.partial(getattr(jaxops, name), implementation=implementation)
    assert_allclose(float(jax.grad(op)(jnp.bfloat16(x))), slope, rtol=5e-3)


def test_softplus_neither_overflows_nor_flushes(implementation):
    y = jaxops.softplus(jnp.array([20.0, 50.0, 100.0, -30.0]), implementation=implementation)
    assert_allclose(y, [20, 50, 100, 9.357623e-14], rtol=1e-6)


@pytest.mark.parametrize("value", [1e-25, 1e20])
def test_divide_never_squares_the_divisor(value):
    for differentiate in (jax.grad, jax.jacfwd):
        slope = jax.jit(differentiate(jaxops.divide, argnums=1))(value, value)
        assert_allclose(slope, -1 / value, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_accumulates_in_float32(dtype):
    image, row = jnp.ones((1, 64, 64, 1), dtype), jnp.ones(4096, dtype)
    assert jaxops.avg_pool(image, 32).mean() == 1
    assert jaxops.sum(row) == jaxops.matmul(row, row) == 4096
    assert jaxops.reduce(jnp.add, row, init=0.0) == 4096
    assert jaxops.conv2d(image, image.reshape(64, 64, 1, 1)).item() == 4096
    assert jaxops.conv2d_backward_filter(image, image, (1, 1, 1, 1)).item() == 4096
    assert jax.grad(lambda b: jaxops.add(row, b).sum())(row[0]) == 4096


@pytest.mark.parametrize(
    ("x", "dx"),
    [
        ([1, 3, 2], [0, 11, 0]),
        ([5, 5, 5], [10, 1, 0]),
        ([0, 0, 0], [10, 1, 0]),
        ([-np.inf] * 3, [10, 1, 0]),
    ],
)
def test_max_pool_adds_overlaps_and_gives_ties_to_the_first(x, dx):
    x, g = jnp.array(x, float).reshape(1, 1, 3, 1), jnp.array([10.0, 1.0]).reshape(1, 1, 2, 1)
    _, (got,) = value_and_pullback(lambda x: jaxops.max_pool(x, (1, 2), stride=1), g, x)
    assert_array_equal(got.ravel(), dx)


def test_padding_never_wins_a_max_pool():
    x = jnp.full((1, 1, 1, 1), -np.inf)
    assert jaxops.max_pool_backward(x, jnp.ones_like(x), 3, padding=1).item() == 1
    y = jaxops.max_pool(jnp.ones_like(x), 1, padding=(0, 1))
    assert_array_equal(y.ravel(), [np.finfo("float32").min, 1, np.finfo("float32").min])


@pytest.mark.parametrize("where", [0, 1, 3])
def test_nan_goes_through_pools_and_reductions(where):
    x = jnp.arange(4.0).at[where].set(np.nan).reshape(1, 2, 2, 1)
    for pool in (jaxops.max_pool, jaxops.relu_max_pool, jaxops.avg_pool):
        assert np.isnan(pool(x, 2)).all() and np.isnan(pool(x, 3, padding=1)).all()
    assert np.isnan([jaxops.min(x), jaxops.max(x), jaxops.sum(x)]).all()
    assert np.isnan(jaxops.hybrid_dense(x.reshape(1, 4), jnp.ones((4, 2)), activation="relu")).all()
    assert np.isnan(jaxops.dequantize(jaxops.quantize(x.ravel()))).all()


@pytest.mark.parametrize(
    "op", [jaxops.add, jaxops.bias_add, functools.partial(jaxops.bias_activation, activation="abs")]
)
def test_a_narrow_bias_keeps_its_shape_and_dtype(op):
    x, bias = jnp.ones((8, 3)), jnp.ones((1, 3), jnp.bfloat16)
    y, (_, dbias) = value_and_pullback(op, x, x, bias)
    assert y.dtype == jnp.float32
    assert dbias.tolist() == [[8, 8, 8]]


def test_an_unperturbed_argument_adds_no_nan():
    x = jnp.array([1, -np.inf])
    assert_array_equal(jax.jvp(lambda x: jaxops.scalar_mul(x, 2.0), [x], [jnp.ones(2)])[1], [2, 2])


def test_chex_gradient_check_leaves_no_trace_behind(norm):
    x, step = column([1, 2, 3, 4, 6]), jax.jit(norm)
    chex.assert_numerical_grads(lambda x: step(x)[0], [x], order=1)
    assert_allclose(np.ravel(step(x)[1]), [0.32, 1.196], rtol=1e-6)


@pytest.mark.parametrize("stats", [FRESH, RunningStats(jnp.full(1, 0.0), jnp.full(1, 1.0))])
def test_training_steps_trace_once(norm, stats):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(stats):
        return norm(column([1, 2, 3, 4]), stats)[1]

    for _ in range(3):
        stats = step(stats)
    assert_allclose(stats.mean, 2.5 * (1 - 0.9**3), rtol=1e-6)


def test_float16_scale_factor_does_not_overflow_early(implementation):
    acc, scale = jnp.full((1, 8), 100_000, jnp.int32), jnp.array([0.001], jnp.float16)
    y = jaxops.multiply_scale_factor(acc, scale, implementation=implementation)
    assert y.dtype == jnp.float16
    assert_array_equal(y, 100.0625)


def test_int8_products_do_not_wrap():
    hundred = jnp.full((1, 1), 100, jnp.int8)
    assert jaxops.matmul(hundred, hundred).item() == 10000


def test_hybrid_dense_rows_are_independent(implementation):
    row, w, bias = normal("x", (1, 64)), normal("w", (64, 16)), normal("b", 16)
    layer = functools.partial(jaxops.hybrid_dense, implementation=implementation)
    x = jnp.concatenate([row, 1000 * row[:, ::-1], 0 * row])
    y, grads = value_and_pullback(layer, jnp.ones((3, 16)), x, w, bias)
    assert_array_equal(y[2], bias)
    assert_allclose(y[:1], layer(row, w, bias), rtol=1e-6, atol=1e-6)
    chex.assert_tree_all_finite(grads)


def test_hybrid_dense_trains_like_the_float_layer(implementation):
    x, w, bias, g = (
        normal("x", (32, 64)),
        normal("w", (64, 16)) / 8,
        normal("b", 16),
        normal("g", (32, 16)),
    )
    layer = functools.partial(
        jaxops.hybrid_dense, activation="sigmoid", implementation=implementation
    )
    y, (dz, dbias) = reference.bias_activation(
        g, reference.f64(x) @ reference.f64(w), bias, "sigmoid"
    )
    want = (y, (dz @ reference.f64(w).T, reference.f64(x).T @ dz, dbias))
    assert_close(value_and_pullback(layer, g, x, w, bias), want, 0.01)
