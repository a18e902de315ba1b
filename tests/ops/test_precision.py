"""Derivatives whose terms cancel or leave the range of their type, and types that must be kept."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from tests.support import reference
from tests.support.basics import assert_close, normal, value_and_pullback

pytestmark = pytest.mark.oldest_jax

ONE, STATS = np.ones(1, np.float32), jaxops.RunningStats.init(1)
CANCELLING = jnp.bfloat16([256, 1, 1, 1, 1, -256])


@pytest.mark.parametrize(("dtype", "residual"), [("bfloat16", True), ("float16", False)])
def test_batch_norm_tangents_cancel_before_they_are_rounded(implementation, dtype, residual):
    x, tangent = normal("x", (40, 1), dtype) / 128, 1000 + 30 * normal("t", (40, 1), dtype)
    options = {"implementation": implementation, "activation": "relu", "fork": residual}

    def norm(x):
        extra = {"residual": jnp.zeros_like(x)} if residual else {}
        y, _ = jaxops.batch_norm(x, ONE, 9 * ONE, STATS, training=True, **options, **extra)
        return y[1] if residual else y

    def mapped(x, tangent):
        return jax.jvp(jax.vmap(norm), [x[None]], [tangent[None]])[1][0]

    # Normalisation has a symmetric Jacobian, and the bias keeps the ReLU open.
    want = reference.batch_norm(tangent, x, 1, 9)[1][0]
    assert_close(jax.jit(mapped)(x, tangent), want)


def test_a_tangent_is_summed_in_float32():
    assert jax.jvp(jaxops.sum, [CANCELLING], [CANCELLING]) == (4, 4)


@pytest.mark.parametrize(
    "op",
    [
        functools.partial(jaxops.transform, jnp.multiply),
        jaxops.relu_backward,
        jaxops.hadamard,
        lambda x, b: jaxops.batch_norm(
            0 * x[:, None], ONE, 0 * ONE, STATS, training=False, activation="abs", residual=b
        )[0].ravel(),
    ],
)
def test_a_broadcast_gradient_is_summed_in_float32(op):
    _, pullback = jax.vjp(functools.partial(op, jnp.ones_like(CANCELLING)), jnp.bfloat16(1))
    assert pullback(CANCELLING) == (4,)


def test_a_broadcast_residual_is_summed_before_it_is_rounded(implementation):
    def norm(residual):
        options = {"activation": "sigmoid", "residual": residual, "implementation": implementation}
        return jaxops.batch_norm(jnp.zeros((2, 1)), ONE, 0 * ONE, STATS, training=False, **options)[
            0
        ]

    assert jax.vjp(norm, jnp.bfloat16(0))[1](jnp.array([[1001.0], [-1000.0]])) == (0.25,)


@pytest.mark.parametrize(("b", "g"), [(1e-20, 1e-20), (1e-20, 0.0), (1e25, 1e30)])
def test_the_gradient_of_divide_is_finite_where_the_true_one_is(b, g):
    pull_back = jax.jit(lambda b, g: jax.vjp(functools.partial(jaxops.divide, 1.0), b)[1](g)[0])
    assert_allclose(pull_back(b, g), -g / b**2, rtol=1e-6)


def test_a_value_keeps_its_slope_under_a_second_derivative():
    slope = jax.grad(lambda x: jax.value_and_grad(jaxops.tanh)(x)[0])(10.0)
    assert_allclose(slope, np.cosh(10) ** -2, rtol=1e-5)


@pytest.mark.parametrize(("name", "kink"), [("abs", 0.0), ("relu", 0.0), ("hard_tanh", 1.0)])
def test_a_kink_has_no_curvature(name, kink):
    assert jax.hessian(getattr(jaxops, name))(kink) == 0


@pytest.mark.parametrize("geometry", [{"window": 2}, {"window": 3, "padding": "SAME"}])
def test_max_pool_sends_the_gradient_to_the_first_nan(geometry):
    x = jnp.array([1, np.nan, 5, np.nan]).reshape(1, 2, 2, 1)
    dx = jaxops.max_pool_backward(x, jnp.ones((1, 1, 1, 1)), **geometry)
    assert_array_equal(dx.ravel(), [0, 1, 0, 0])


def test_a_fully_masked_channel_needs_no_eps():
    def total(scale):
        options = {"training": True, "eps": 0.0, "mask": False}
        return jaxops.batch_norm(jnp.ones((2, 1)), scale, ONE, STATS, **options)[0].sum()

    assert jax.grad(total)(ONE) == 0


def test_filling_an_integer_array_has_no_gradient():
    assert jax.grad(lambda v: (jaxops.fill(v, jnp.ones(2, int)) * v).sum())(3.0) == 6


def test_python_numbers_promote_as_in_jax():
    for ours, theirs, args in [
        (jaxops.divide, jnp.divide, (1, 2)),
        (jaxops.divide, jnp.divide, (jnp.arange(2), 2)),
        (jaxops.add, jnp.add, (1, 2.0)),
        (jaxops.scalar_mul, jnp.multiply, (jnp.arange(2), 0.5)),
        (jaxops.tanh, jnp.tanh, (1,)),
    ]:
        assert jax.typeof(ours(*args)) == jax.typeof(theirs(*args))
    assert jaxops.equals(jnp.bfloat16([0.1]), 0.1, 0)


@pytest.mark.every_jax
@pytest.mark.parametrize("batched", ["a", "b"])
def test_a_bfloat16_product_that_a_cpu_has_instructions_for(batched):
    a = normal("a", (4, 128, 256) if batched == "a" else (128, 256), "bfloat16")
    b = normal("b", (4, 256, 96) if batched == "b" else (256, 96), "bfloat16")
    g = normal("g", (4, 128, 96), "bfloat16")
    got = jax.jit(functools.partial(value_and_pullback, jaxops.matmul))(g, a, b)
    a, b, g = map(reference.f64, (a, b, g))
    da, db = g @ b.mT, a.mT @ g
    assert_close(got, (a @ b, (da, db.sum(0)) if batched == "a" else (da.sum(0), db)))
