"""Layer, RMS, group and instance norms, as each library writes them and as they are not."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.lax import stop_gradient

import jaxops
from jaxops import accelerate
from jaxops._kernels.kernel import kernels_in
from jaxops.testing import assert_same
from tests.support.accelerating import check, drawn, norm, outcome
from tests.support.basics import KERNELS, assert_close, x64

pytestmark = pytest.mark.usefixtures("quick_compiles", "rank_promotion")

X = drawn((2, 3, 4, 6))


def check_together(cases, *args):
    """One program for all cases, since compiling takes the time. Each is a name and a function."""
    for name, function in cases:
        assert outcome(function, *args) == ({name: 1}, []), name

    def together(*args):
        return [function(*args) for _, function in cases]

    assert_same(accelerate(together), together, *args)


def linen_cases(dtype):
    layers = [
        ("layer_norm", nn.LayerNorm(dtype=dtype)),
        ("layer_norm", nn.LayerNorm(use_scale=False, use_bias=False, use_fast_variance=False)),
        ("layer_norm", nn.LayerNorm(reduction_axes=(2, 3), feature_axes=(2, 3), dtype=dtype)),
        ("rms_norm", nn.RMSNorm(dtype=dtype)),
        ("group_norm", nn.GroupNorm(2, dtype=dtype)),
        ("group_norm", nn.GroupNorm(1, use_bias=False, use_fast_variance=False, dtype=dtype)),
        ("group_norm", nn.GroupNorm(3, use_scale=False, use_bias=False, dtype=dtype)),
        ("group_norm", nn.InstanceNorm(dtype=dtype)),
        ("group_norm + silu", nn.Sequential([nn.GroupNorm(3), nn.silu, lambda y: y.astype(dtype)])),
        ("layer_norm + gelu", nn.Sequential([nn.LayerNorm(dtype=dtype), nn.gelu])),
    ]
    variables = drawn([jax.eval_shape(layer.init, jax.random.key(0), X) for _, layer in layers])
    cases = [
        (name, lambda variables, x, i=i, layer=layer: layer.apply(variables[i], x))
        for i, (name, layer) in enumerate(layers)
    ]
    return cases, variables


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(jnp.float32, marks=pytest.mark.oldest_jax),
        pytest.param(jnp.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_linen(dtype):
    check_together(*linen_cases(dtype), X.astype(dtype))


@pytest.mark.parametrize("shape", [(1, 3, 4, 6), (3, 1, 4, 6)])
def test_axes_of_size_one(shape):
    layers = nn.LayerNorm(), nn.GroupNorm(2), nn.GroupNorm(2, use_scale=False, use_bias=False)
    model, x = nn.Sequential(layers), drawn(shape)
    variables = drawn(jax.eval_shape(model.init, jax.random.key(0), x))
    check(model.apply, variables, x, replaced={"layer_norm": 1, "group_norm": 2})


@pytest.mark.newest_plugin
@pytest.mark.oldest_jax
def test_nnx(nnx):
    def make():
        rngs = nnx.Rngs(0)
        norms = nnx.LayerNorm(6, rngs=rngs), nnx.RMSNorm(6, rngs=rngs)
        return nnx.Sequential(*norms, nnx.GroupNorm(6, 2, rngs=rngs), nnx.silu)

    graph, state = nnx.split(nnx.eval_shape(make))
    replaced = ["layer_norm", "rms_norm", "group_norm + silu"]
    check(lambda state, x: nnx.merge(graph, state)(x), drawn(state), X, replaced=replaced)


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("mixed_bfloat16", marks=pytest.mark.slow)]
)
def test_keras(keras, dtype):
    layers = keras.layers
    parts = [
        layers.LayerNormalization(dtype=dtype),
        layers.RMSNormalization(dtype=dtype),
        layers.GroupNormalization(2, dtype=dtype),
        layers.Activation("silu", dtype=dtype),
        layers.GroupNormalization(-1, dtype=dtype),
        layers.GroupNormalization(3, axis=1, dtype=dtype),
        layers.Dense(6, "gelu", dtype=dtype),
    ]
    model = keras.Sequential([keras.Input(X.shape[1:]), *parts])
    weights = drawn([variable.value for variable in model.trainable_variables])
    replaced = {"layer_norm": 1, "rms_norm": 1, "group_norm + silu": 1, "group_norm": 2}
    check(model.stateless_call, weights, [], X, replaced=replaced | {"bias + gelu_exact": 1})


def test_equinox():
    def mapped(times, i, after=lambda y: y):
        def function(layers, x):
            layer = layers[i]
            for _ in range(times):
                layer = jax.vmap(layer)
            return after(layer(x))

        return function

    layers = [
        eqx.nn.LayerNorm(6),
        eqx.nn.RMSNorm(6),
        eqx.nn.GroupNorm(2, 4),
        eqx.nn.GroupNorm(4, 4),
    ]
    layers += [eqx.nn.LayerNorm((4, 3, 6)), eqx.nn.Linear(6, 5, key=jax.random.key(0))]
    cases = [
        ("layer_norm", mapped(3, 0)),
        ("rms_norm", mapped(3, 1)),
        ("group_norm + silu", mapped(1, 2, jax.nn.silu)),
        ("group_norm", mapped(1, 3)),
        ("layer_norm", mapped(1, 4)),
        ("bias + gelu", mapped(3, 5, jax.nn.gelu)),
    ]
    check_together(cases, drawn(layers), drawn((2, 4, 3, 6)))


# Equal sizes, so that no mix-up of axes shows in a shape.
CUBE, SKIP, SCALE, BIAS = drawn([(4, 4, 4), (4, 4, 4), (4,), (4,)])


def normalised(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + 0.1)


def rms(x, square, axis=-1):
    return x * lax.rsqrt(square.mean(axis, keepdims=True) + 0.1)


def grouped(x, repeat, variance=None):
    groups = x.reshape(4, 4, 2, 2)
    mean, var = groups.mean((1, 3)), (groups if variance is None else variance).var((1, 3))
    return (x - repeat(mean)[:, None]) * lax.rsqrt(jnp.repeat(var, 2, 1)[:, None] + 0.1)


def repeated(a):
    return jnp.repeat(a, 2, 1)


def with_the_sum(h, scale):
    return normalised(h) * scale, h


SUMS = [
    ("bias + layer_norm", lambda x, skip, s, b: normalised(x + b) * s),
    ("residual + layer_norm", lambda x, skip, s, b: normalised(x + skip) * s + b),
    ("bias + residual + layer_norm", lambda x, skip, s, b: with_the_sum(skip + (x + b), s)),
    ("residual + rms_norm + relu", lambda x, skip, s, b: nn.relu(rms(h := x + skip, h * h) * s)),
    # The inner sum is wanted too, the bias is not along the rows, or the scale needs the sum.
    ("residual + layer_norm", lambda x, skip, s, b: (normalised(skip + (h := x + b)), h)),
    ("layer_norm", lambda x, skip, s, b: normalised(x + b[:, None])),
    ("layer_norm", lambda x, skip, s, b: with_the_sum(h := x + skip, h[0, 0])),
    # The sum is laid out otherwise than the norm, and each example has its own scale.
    ("layer_norm", lambda x, skip, s, b: (normalised((h := x + skip).swapaxes(0, 2)), h)),
    ("layer_norm", lambda x, skip, s, b: normalised(x) * skip[:, :1] + b),
    ("group_norm", lambda x, skip, s, b: grouped(x, repeated) * s),
    ("rms_norm", lambda x, skip, s, b: x * jnp.reciprocal(jnp.sqrt((x * x).mean(-1)[..., None]))),
    ("rms_norm", lambda x, skip, s, b: x * ((x * x).mean(-1, keepdims=True) + 0.1) ** -0.5 * s),
    ("rms_norm", lambda x, skip, s, b: (rms(x, x * x) * s + b) * skip[..., :1] + skip[:1]),
]


def test_what_is_taken_in_before_and_after():
    check_together(SUMS, CUBE, SKIP, SCALE, BIAS)


@pytest.mark.skipif(not KERNELS, reason="needs a JAX with kernels")
def test_a_sum_and_its_norm_are_one_kernel_each_way():
    function = dict(SUMS)["bias + residual + layer_norm"]
    args = drawn([(8, 32), (8, 32), (32,), (32,)])
    with jaxops.default_implementation("interpret"):
        assert_same(accelerate(function), function, *args)
        program = jax.make_jaxpr(lambda *a: jax.vjp(accelerate(function), *a)[1](a[:2]))(*args)
    assert len(kernels_in(program)) == 2


NEAR_MISSES = {
    "not the plain mean": [
        lambda x: (
            (x - stop_gradient(x.mean(-1, keepdims=True))) / jnp.sqrt(x.var(-1, keepdims=True))
        ),
        lambda x: (x - x.mean(-1)[:, None]) / jnp.sqrt(x.var(-1, keepdims=True)),
        lambda x: grouped(x, lambda mean: jnp.tile(mean, (1, 2))),
        lambda x: grouped(x, lambda mean: repeated(mean).T),
    ],
    "plain variance": [
        lambda x: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True, ddof=1)),
        lambda x: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True)),
        lambda x: grouped(x, repeated, x.reshape(4, 2, 2, 4)),
        lambda x: grouped(x, repeated, x.reshape(4, 4, 2, 2).swapaxes(2, 3)),
    ],
    "neither the last axis nor groups": [lambda x: normalised(x.reshape(4, 2, 2, 4), (0, 2))],
    "an RMS norm over other axes": [lambda x: rms(x, x * x, 1)],
    "does not lie along its channels": [
        lambda x: (x - x.mean(-1, keepdims=True)) * (lax.rsqrt(x.var(-1, keepdims=True)) * x[:, :1])
    ],
    "another reader": [
        lambda x: ((x - (m := x.mean(-1, keepdims=True))) / jnp.sqrt(x.var(-1, keepdims=True)), m)
    ],
    "wider than its input": [lambda x: grouped(x.astype(jnp.bfloat16).astype(x.dtype), repeated)],
    "rounds its statistics to bfloat16": [
        lambda x: normalised(x.astype(jnp.bfloat16)),
        lambda x: normalised(x.astype(jnp.bfloat16), (0, 1)),  # As Haiku's batch norm does.
        lambda x: rms(h := x.astype(jnp.bfloat16), jnp.square(h)),  # As Gemma's does.
    ],
    "plain mean square": [
        lambda x: rms(x, x * stop_gradient(x)),
        lambda x: rms(x, x * x.swapaxes(0, 1)),
        lambda x: rms(x, jnp.abs(x)),
        lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True)),
        lambda x: x * lax.rsqrt((x * x).mean(-1)[:, None]),
    ],
    None: [lambda x: x / jnp.sqrt(x * x + 1), lambda x: x * lax.rsqrt(jnp.sin(SCALE))],
}


@pytest.mark.parametrize("why", NEAR_MISSES)
def test_near_misses_are_left_with_the_true_reason(why):
    for i, function in enumerate(NEAR_MISSES[why]):
        replaced, reasons = outcome(function, CUBE)
        assert not replaced and [why in reason for reason in reasons] == [True] * bool(why), i


def test_a_rounding_that_is_widened_again_is_kept():
    def function(x):
        return normalised(x).astype(jnp.bfloat16).astype(x.dtype)

    y, _ = jax.vjp(accelerate(function), CUBE)
    assert outcome(function, CUBE) == ({"layer_norm": 1}, [])
    np.testing.assert_array_equal(y, y.astype(jnp.bfloat16))


def test_a_scale_that_comes_from_a_batch_norm_which_needs_the_sum():
    def function(x, skip, scale, bias):
        y, mean, _ = norm(x, scale, bias)
        deep = functools.reduce(lambda a, _: jnp.sin(a), range(9), skip)
        z, total = with_the_sum(deep + x, mean.ravel())
        return z, y + total

    replaced = ["batch_norm + residual", "residual + layer_norm"]
    check(function, CUBE, SKIP, SCALE, BIAS, replaced=replaced)


def test_a_large_mean_costs_no_digits():
    model, x = nn.Sequential([nn.GroupNorm(2)]), X + np.float32(1e4)
    variables = drawn(jax.eval_shape(model.init, jax.random.key(0), X))
    with x64():
        want = jax.device_get(jax.jit(model.apply)(*jax.tree.map(np.float64, (variables, x))))
    assert_close(jax.jit(accelerate(model.apply))(variables, x), want)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: rms(x, x * x),
        normalised,
        lambda x: grouped(x, repeated),
        lambda x: norm(x, SCALE, BIAS)[0],
    ],
    ids=["rms", "layer", "group", "batch"],
)
def test_a_variance_that_overflows_gives_zeros_as_in_the_original(function):
    def both_passes(function):
        return jax.jit(jax.value_and_grad(lambda x: (function(x) * SKIP).sum()))(x)

    x = CUBE.copy()
    x[0, 0, 0] = 1e20
    assert outcome(function, x)[0]
    got, want = both_passes(accelerate(function)), both_passes(function)
    assert np.isfinite(got[1]).all()
    assert_close(got, want, 1e-5)


def test_a_scale_after_the_rounding_is_taken_into_the_op():
    def llama(x, scale):
        wide = x.astype(jnp.float32)
        return rms(wide, wide * wide).astype(x.dtype) * scale

    args = [a.astype(jnp.bfloat16) for a in (CUBE, SCALE)]
    check(llama, *args, replaced=["rms_norm"])
    assert "mul" not in [e.primitive.name for e in jax.make_jaxpr(accelerate(llama))(*args).eqns]


def test_a_norm_inside_a_gradient_rule_is_reported_but_not_one_of_our_own():
    function = jax.custom_vjp(lambda x: normalised(x))
    function.defvjp(lambda x: (normalised(x), None), lambda _, g: (g,))
    assert outcome(function, CUBE) == ({}, ["it is inside a function with its own gradient rule"])
    assert outcome(lambda x: jaxops.layer_norm(x, None, None), CUBE) == ({}, [])


def two_norms():
    model = nn.Sequential([nn.GroupNorm(2), nn.LayerNorm()])
    return model.apply, drawn(jax.eval_shape(model.init, jax.random.key(0), X))


def test_a_symbolic_batch():
    apply, variables = two_norms()
    x = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3, 4, 6"), X.dtype)
    assert outcome(apply, variables, x) == ({"group_norm": 1, "layer_norm": 1}, [])
    exported = export.export(jax.jit(accelerate(apply)))(variables, x)
    assert_close(exported.call(variables, X), jax.jit(apply)(variables, X), 1e-5)


@pytest.mark.parametrize("mapping", ["explicit", "shard_map"])
def test_a_sharded_batch(mapping):
    apply, variables = two_norms()

    def slopes(apply, x):
        return jax.jit(jax.grad(lambda v, x: jnp.sin(apply(v, x)).sum()))(variables, x)

    want, sharded = slopes(apply, X), apply
    with jax.set_mesh(jax.make_mesh((2,), ("b",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, jax.P("b"))
        if mapping == "shard_map":
            sharded = jax.shard_map(apply, in_specs=(jax.P(), jax.P("b")), out_specs=jax.P("b"))
        assert outcome(sharded, variables, x) == ({"group_norm": 1, "layer_norm": 1}, [])
        assert_close(slopes(accelerate(sharded), x), want, 1e-4)
