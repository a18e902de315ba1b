"""`jaxops.testing` passes what is right, and says what is wrong with the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_batching import custom_vmap

import jaxops
from jaxops._kernels.mosaic.primitives import SUBSTITUTES
from jaxops.testing import assert_op, assert_same
from tests.support.basics import needs_kernels

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, GAIN = np.float32([[0.5, 1.0], [2.0, 0.7]]), np.float32([1.5, -0.5])


def layer(params, x, power=2):
    return {"y": params["gain"][None] * x**power, "count": jnp.int32(3), "name": "layer"}


def changed(**parts):
    return lambda *args: layer(*args) | {key: f(layer(*args)[key]) for key, f in parts.items()}


def test_equal_functions_pass_with_static_arguments():
    def other(params, x, power):
        return layer(params, x) | {"y": params["gain"][None] * x * x * x}

    assert_same(other, layer, {"gain": GAIN}, X, power=3)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (changed(y=lambda y: y * 1.001), r"the call: result\['y'\] is off by 0\.006"),
        (changed(y=lambda y: y.at[0, 0].set(np.nan)), r"result\['y'\] is off by nan"),
        (changed(count=lambda n: n + 1), r"result\['count'\] is off by 1,"),
        (changed(y=jnp.bfloat16), r"(?s)types.*bfloat16\[2, 2\].*float32\[2, 2\]"),
        (changed(name=str.upper), "(?s)types.*LAYER"),
        (
            lambda params, x: layer(jax.lax.stop_gradient(params), x),
            r"grad: the gradient for args\[0\]\['gain'\] is off by \d",
        ),
    ],
)
def test_a_difference_is_named_and_sized(wrong, message):
    with pytest.raises(AssertionError, match=message):
        assert_same(wrong, layer, {"gain": GAIN}, X)


def test_the_tolerance_follows_the_narrowest_type():
    def scaled(dtype, factor):
        return lambda x: (x.astype(dtype) * factor).astype(x.dtype)

    assert_same(scaled(jnp.bfloat16, 1.01), scaled(jnp.bfloat16, 1), X)
    for dtype, factor in [(jnp.bfloat16, 1.1), (jnp.float16, 1.01), (jnp.float32, 1.0001)]:
        with pytest.raises(AssertionError, match="is off by"):
            assert_same(scaled(dtype, factor), scaled(dtype, 1), X)


def test_a_gpus_default_products_get_their_tolerance(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision("default"):
        assert_same(lambda x: x * 1.001, lambda x: x, X)
    with jax.default_matmul_precision("highest"), pytest.raises(AssertionError, match="is off by"):
        assert_same(lambda x: x * 1.001, lambda x: x, X)


@pytest.mark.parametrize(
    "inner",
    [
        pytest.param(None, marks=pytest.mark.oldest_jax),
        pytest.param("float32", marks=pytest.mark.slow),
    ],
)
def test_a_right_op_passes_within_its_domain(inner):
    def value(x, gain):
        return gain[None] * jnp.log(x.astype(inner or x.dtype))

    def backward(saved, g):
        return g * saved[1][None] / saved[0], g * jnp.log(saved[0])

    op = jaxops.differentiable(value, backward)
    assert_op(lambda x, gain, scale: {"y": op(x, gain) * scale}, X, gain=GAIN, scale=1000)


def product(wrong_gradient=1.0):
    return jaxops.differentiable(
        jnp.multiply, lambda saved, g: (g * saved[1], g * saved[0] * wrong_gradient)
    )


def only_reverse_mode():
    op = jax.custom_vjp(lambda a, b: a * b)
    op.defvjp(lambda a, b: (a * b, (a, b)), lambda saved, g: (g * saved[1], g * saved[0]))
    return op


def wrong_second_order():
    return jaxops.differentiable(
        jnp.multiply, lambda saved, g: (g * saved[1], g * jax.lax.stop_gradient(saved[0]))
    )


def wrong_vmap():
    same = custom_vmap(lambda b: b)
    same.def_vmap(lambda size, mapped, b: (b[::-1], True))
    return lambda a, b: a * (b + same(held := jax.lax.stop_gradient(b)) - held)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (product(1.001), r"finite differences: the gradient for args\[1\] is off by 0\.00"),
        (only_reverse_mode(), "jacfwd failed with"),
        (wrong_second_order(), r"jvp of grad: the second derivative for args\[1\] is off by \d"),
        (wrong_vmap(), r"vmap.*: the result is off by \d"),
    ],
    ids=["gradient", "forward mode", "second order", "vmap"],
)
def test_a_wrong_op_is_caught(op, message):
    with pytest.raises(AssertionError, match=message):
        assert_op(op, X[0], GAIN)


@pytest.mark.parametrize(
    "rule", [lambda g: g, pytest.param(lambda g: jnp.clip(g, -0.01, 0.01), marks=pytest.mark.slow)]
)
def test_a_rule_that_is_not_the_true_gradient_must_say_so(rule):
    op = jaxops.differentiable(jnp.round, lambda _, g: (rule(g),))
    with pytest.raises(AssertionError, match="finite differences"):
        assert_op(op, X[1])
    assert_op(op, X[1], finite_differences=False)


def test_the_transformations_are_checked_without_finite_differences():
    with pytest.raises(AssertionError, match=r"vmap.*: the result is off by \d"):
        assert_op(wrong_vmap(), X[0], GAIN, finite_differences=False)


@needs_kernels
@pytest.mark.slow
def test_a_kernel_passes_and_a_wrong_one_is_caught(monkeypatch):
    assert_op(jaxops.fuse(lambda x: x / x.sum(-1, keepdims=True), implementation="interpret"), X)
    monkeypatch.setitem(SUBSTITUTES, "max", jnp.minimum)
    with pytest.raises(AssertionError, match="a call without jit: the result is off by"):
        assert_op(jaxops.fuse(lambda x: jnp.maximum(x, 0.8), implementation="interpret"), X)


def test_a_tiny_argument_does_not_hide_anothers_wrong_gradient():
    with pytest.raises(AssertionError, match=r"finite differences: the gradient for args\[1\]"):
        assert_op(product(2.0), X[0] * 1e-9, GAIN)


def test_a_large_argument_is_checked_along_random_directions():
    x = np.linspace(0.5, 1.5, 300, dtype=np.float32)
    with pytest.raises(AssertionError, match=r"the gradient for args\[1\]"):
        assert_op(product(1.01), x, x)


def test_nothing_passes_for_lack_of_numbers():
    with pytest.raises(ValueError, match="at least one float array"):
        assert_op(jnp.sin, 1)
    with pytest.raises(ValueError, match="must be finite"):
        assert_op(jnp.log, -X)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_python_floats_gradient_is_checked(by_name):
    args, kwargs = ((), {"b": 1.5}) if by_name else ((1.5,), {})
    with pytest.raises(AssertionError, match=r"the gradient for (args\[1\]|kwargs\['b'\])"):
        assert_op(lambda a, b: product(2.0)(a, b), X[0], *args, **kwargs)


def test_floats_that_are_settings_need_no_gradient():
    def op(x, power, most, gain):
        assert isinstance(gain, float)
        return gain * jnp.minimum(x**power, most)

    assert_op(op, np.float32([-0.5]), 2.0, np.inf, 3.0)


def test_an_overflow_in_half_precision_is_caught():
    def length(x, dtype):
        wide = x.astype(jnp.promote_types(x.dtype, dtype))
        return jnp.sqrt((wide * wide).sum()).astype(x.dtype)

    x = np.float16([300, 400])
    with pytest.raises(AssertionError, match="a call in float16: the result is off by inf"):
        assert_op(lambda x: length(x, x.dtype), x)
    # A float that the op cannot trace is a setting.
    assert_op(lambda x, p, gain: length(x, jnp.float32) * gain if p > 0 else x, x, 0.5, 2.0)


def test_a_message_has_the_gradients_true_size():
    cube = jaxops.differentiable(lambda x: x**3, lambda saved, g: (2 * g * saved[0] ** 2,))
    with pytest.raises(AssertionError, match=r"off by 5\.4e-09, where its values reach 1\.62e-08"):
        assert_op(cube, np.float32([1e-4]))
