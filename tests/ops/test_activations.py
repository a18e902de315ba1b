"""The activations' options, and the user's own functions. `test_kernels.py` holds their values."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._kernels.formulas.activation_table import ACTIVATIONS, ActivationRule
from jaxops._kernels.kernel import kernels_in
from jaxops._kernels.mosaic.primitives import SUBSTITUTES
from jaxops._ops.activation_lookup import lookup
from tests.support import reference
from tests.support.basics import assert_close, needs_kernels, normal, value_and_pullback, x64
from tests.support.elementwise_checks import FUSED, MISH, alone

X, BIAS = np.linspace(-7, 7, 42, dtype="float32").reshape(14, 3), np.zeros(3, "float32")


def slope_of(function):
    return jax.grad(lambda x: function(x).sum())


def fused(activation, **options):
    return lambda x: jaxops.bias_activation(x, BIAS, activation, **options)


@pytest.mark.oldest_jax
def test_values_slopes_and_defaults_are_those_of_jax_nn():
    calls = [(name, ()) for name in ACTIVATIONS if hasattr(jax.nn, name) and alone(name)]
    calls += [("gelu", (False,)), ("leaky_relu", (0.3,)), ("leaky_relu", (0,))]

    @functools.partial(jax.jit, static_argnums=0)
    def results(library, x):
        functions = [lambda x, n=name, a=args: getattr(library, n)(x, *a) for name, args in calls]
        return [(f(x), slope_of(f)(x)) for f in functions]

    for call, ours, theirs in zip(calls, results(jaxops, X), results(jax.nn, X), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, err_msg=str(call))


def test_float64_keeps_all_its_digits():
    cases, z = FUSED | {"mish": MISH}, np.linspace(-9, 9, 42).reshape(14, 3)
    with x64():
        functions = {name: fused(activation) for name, (activation, _) in cases.items()}
        got = jax.jit(lambda z: {n: (f(z), slope_of(f)(z)) for n, f in functions.items()})(z)
    for name, (_, (value, slope)) in cases.items():
        np.testing.assert_allclose(got[name], (value(z), slope(z)), 1e-11, 1e-300, err_msg=name)


def test_smooth_activations_have_their_curvature_at_zero_and_none_at_infinity():
    functions = [jaxops.silu, jaxops.gelu, functools.partial(jaxops.gelu, approximate=False)]
    curvatures = jax.jit(jax.vmap(lambda z: [jax.hessian(f)(z) for f in functions]))
    got = curvatures(np.float32([0, np.inf, -np.inf]))
    at_zero = [0.5, np.sqrt(2 / np.pi), np.sqrt(2 / np.pi)]
    np.testing.assert_allclose(got, np.outer(at_zero, [1, 0, 0]), rtol=1e-5)


def test_a_traced_negative_slope_gets_a_gradient():
    g, slope = normal("g", X.shape), np.float32([0.1, 0.2, -0.3])
    want = value_and_pullback(lambda x, a: jax.nn.leaky_relu(x, a[None]), g, X, slope)
    assert_close(value_and_pullback(jaxops.leaky_relu, g, X, slope), want)


@needs_kernels
@pytest.mark.parametrize("name", [n for n, (a, _) in FUSED.items() if lookup("", a).gate])
@pytest.mark.parametrize("rows", [1024, 65_536])
def test_two_slopes_keep_one_bit_an_element(name, rows):
    def pullback(x):
        bias = jnp.zeros(64)
        op = functools.partial(jaxops.bias_activation, implementation="interpret")
        return jax.vjp(lambda x: op(x, bias, FUSED[name][0]), x)[1]

    kept = jax.tree.leaves(jax.eval_shape(pullback, jax.ShapeDtypeStruct((rows, 64), "float32")))
    assert sum(a.size * a.dtype.itemsize for a in kept) == rows * 64 // 8


def test_one_row_adds_an_activation(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "cube", ActivationRule(lambda z: z**3, lambda z: 3 * z * z))
    assert_close(value_and_pullback(fused("cube"), np.ones_like(X), X), (X**3, (3 * X * X,)))


@dataclasses.dataclass
class Snake:
    """A callable that cannot be hashed."""

    frequency: float

    def __call__(self, z):
        return z + jnp.sin(self.frequency * z) ** 2 / self.frequency


@jax.custom_vjp
def rounded_straight_through(z):
    return jnp.round(z)


rounded_straight_through.defvjp(lambda z: (jnp.round(z), None), lambda _, g: (g,))


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    "function",
    [
        jax.nn.elu,
        Snake(0.7),
        rounded_straight_through,
        lambda z: jnp.asarray(1.5) * jaxops.silu(z) + jaxops.leaky_relu(z, 0.2),
    ],
)
def test_a_function_gives_its_own_value_and_gradient(function):
    g = normal("g", X.shape)
    assert_close(value_and_pullback(fused(function), g, X), value_and_pullback(function, g, X))


def test_a_function_keeps_its_custom_rules_at_every_order():
    def third(function):
        return jax.jit(slope_of(slope_of(slope_of(function))))(np.zeros((1, 3), "float32"))

    assert_close(third(fused(jax.nn.mish)), third(jax.nn.mish))


def test_a_function_in_a_hybrid_dense_layer():
    w = normal("w", (3, 2))
    got = jax.jit(functools.partial(jaxops.hybrid_dense, activation=jax.nn.mish))(X, w)
    assert_close(got, MISH[1][0](reference.f64(jax.jit(jaxops.hybrid_dense)(X, w))))


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    "rule",
    [
        lambda z, g: jnp.where((z > 0) & (g > 0), g, 0),
        lambda _, g: jnp.clip(g, -1, 1),
        lambda z, g: g + 0.1 * z,
        lambda _, g: g * g,
        lambda z, _: z,
    ],
)
def test_a_rule_that_is_not_linear_in_the_gradient_is_refused(rule):
    function = jax.custom_vjp(lambda z: z)
    function.defvjp(lambda z: (z, z), lambda z, g: (rule(z, g),))
    with pytest.raises(ValueError, match="custom_vjp rule that is not the gradient times a slope"):
        jax.eval_shape(fused(function), X)


def test_a_function_sees_what_it_closes_over_and_equal_ones_share_their_code():
    def scaled(z):
        return gain * z

    for gain in (2.0, 4.0):
        np.testing.assert_array_equal(fused(scaled)(X), gain * X)
    assert lookup("", jax.nn.mish) == lookup("", jax.nn.mish)
    rows = [lookup("", lambda z, a=a: a * z) for a in (2.0, 2.0, 3.0)]
    assert rows[0] == rows[1] != rows[2] and hash(rows[0]) == hash(rows[1])


def test_a_loop_variable_keeps_its_value_in_the_gradient():
    @jax.jit
    def layers(x):
        for gain in (2.0, 3.0):
            x = jaxops.bias_activation(x, BIAS, lambda z: gain * z)  # noqa: B023
        return x

    np.testing.assert_array_equal(jax.jit(slope_of(layers))(X), 6)


@needs_kernels
@pytest.mark.parametrize(
    ("function", "primitive"),
    [(jnp.sinh, "sinh"), (lambda z: z.astype("int8") * 2, "int8")],
)
def test_a_kernel_names_the_primitive_in_its_way(function, primitive):
    with pytest.raises(ValueError, match=f"^bias_activation: implementation='pallas'.*{primitive}"):
        jax.eval_shape(fused(function, implementation="pallas"), X)
    with jaxops.default_implementation("interpret"):
        assert not kernels_in(jax.make_jaxpr(fused(function))(X))
        assert kernels_in(jax.make_jaxpr(fused(jnp.sin))(X))


def test_the_kernels_substitutes_match_numpy():
    magnitudes = np.concatenate([np.logspace(-20, 1.9, 400), [0, 0.5, 1, np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype("float32")
    y = np.roll(x, 3)
    cases = {
        "max": ((x, y), np.maximum),
        "min": ((x, y), np.minimum),
        "clamp": ((-abs(y), x, abs(y)), lambda low, x, high: np.clip(x, low, high)),
        "sign": ((x,), np.sign),
        "add_any": ((x, y), np.add),
        "one_minus_square": ((x,), lambda x: 1 - x * x),
        "is_finite": ((x,), np.isfinite),
        "log1p": ((x,), np.log1p),
        "expm1": ((x,), np.expm1),
        "select_n": (
            (x > 1, np.full(810, -3, "i"), np.full(810, 2, "i")),
            lambda c, a, b: np.where(c, b, a),
        ),
        "shift_left": (
            (np.ones(5, "i"), np.int32([0, 7, 30, 32, -1])),
            lambda a, by: np.where((by < 0) | (by > 31), 0, a * 2**by),
        ),
        "log2": ((x,), np.log2),
        "polynomial": ((abs(x), *np.float32([1, 2, 3])), lambda x, a, b, c: a + b * x + c * x * x),
        "sqrt": ((x,), np.sqrt),
        "floor": ((x,), np.floor),
        "ceil": ((x,), np.ceil),
        "erfc": ((x,), np.vectorize(math.erfc)),
        "pow": (np.meshgrid(x, np.float32([0, 0.5, -0.5, 1, 2, -2, np.inf, np.nan])), np.power),
    }
    # These round an exponent of up to 87 before they take its exponential.
    tolerances = {"erfc": (2e-5, 1e-37), "pow": (2e-5, 1e-37)}
    assert {*cases, "integer_pow", "convert_element_type"} == set(SUBSTITUTES)
    with np.errstate(all="ignore"):
        for name, (args, want) in cases.items():
            got = jax.jit(SUBSTITUTES[name])(*args)
            wanted = want(*map(reference.f64, args)).astype(got.dtype)
            np.testing.assert_allclose(got, wanted, *tolerances.get(name, [5e-7]), err_msg=name)
    for power in (-2, 0, 1, 3):
        got = jax.jit(functools.partial(SUBSTITUTES["integer_pow"], y=power))(X)
        np.testing.assert_allclose(got, reference.f64(X) ** power, 5e-7)
