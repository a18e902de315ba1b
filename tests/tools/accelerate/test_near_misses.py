"""What is almost one of jaxops' ops keeps its meaning, in values and in gradients."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import stop_gradient

from jaxops import accelerate
from jaxops.testing import assert_same
from tests.support.accelerating import check, conv, drawn, max_pool, norm, outcome

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Equal sizes, so that no mix-up of axes shows in a shape.
X, W, SCALE, BIAS = drawn([(3, 3, 3, 3), (1, 1, 3, 3), (3,), (3,)])
AXES = (0, 1, 2)


def average(a, axes=AXES):
    return a.mean(axes, keepdims=True)


def along(vector, axis=3):
    return jnp.expand_dims(vector, [i for i in range(4) if i != axis])


def mixed(x):
    return x.transpose(0, 1, 3, 2)


# For each part of a norm: the ways to write it, and then things that only look like it.
MEANS = (
    {
        "mean": average,
        "sum": lambda x: along(x.sum(AXES) * (1 / 27)),
        "in steps": lambda x: along(x.mean(0).mean((0, 1))),
        "transposed": lambda x: along(mixed(x).mean((0, 1, 3))),
    },
    {
        "stopped": lambda x: stop_gradient(average(x)),
        "miscounted": lambda x: along(x.sum(AXES) / 26),
        "per example": lambda x: average(x, (1, 2)),
        "of another axis": lambda x: along(x.mean((0, 1, 3))),
        "on another axis": lambda x: along(x.mean(AXES), 2),
        "of a part": lambda x: average(x[:1]),
        "of a repeated part": lambda x: average(jnp.broadcast_to(x[:1], x.shape)),
        "reversed": lambda x: average(x)[..., ::-1],
        "of one channel": lambda x: average(x)[..., 1:2],
        "rounded": lambda x: average(x).astype(jnp.bfloat16).astype(x.dtype),
        "reshaped": lambda x: along(x.reshape(3, 27).mean(1)),
    },
)
VARIANCES = (
    {
        "centred": lambda x: average(jnp.square(x - average(x))),
        "var": lambda x: x.var(AXES, keepdims=True),
        "raw": lambda x: average(x * x) - average(x) ** 2,
        "clipped": lambda x: jnp.maximum(average(x**2) - jnp.square(average(x)), 0),
    },
    {
        "unbiased": lambda x: x.var(AXES, keepdims=True, ddof=1),
        "stopped": lambda x: stop_gradient(x.var(AXES, keepdims=True)),
        "stopped mean": lambda x: average(x * x) - stop_gradient(average(x)) ** 2,
        "stopped factor": lambda x: average(x * stop_gradient(x)) - average(x) ** 2,
        "uncentred": lambda x: average(x * x),
        "added": lambda x: average(x * x) + average(x) ** 2,
        "floored": lambda x: jnp.maximum(x.var(AXES, keepdims=True), 0.5),
        "absolute": lambda x: average(jnp.abs(x - average(x))),
        "fourth power": lambda x: average((x - average(x)) ** 4),
        "per example": lambda x: average((x - average(x, (1, 2))) ** 2),
        "about a row's mean": lambda x: average((x - along(x.mean((0, 1, 3)), 2)) ** 2),
        "covariance": lambda x: 9 + average(x * x.swapaxes(1, 2)) - average(x) ** 2,
        "mixed product": lambda x: jnp.maximum(average(x * x.swapaxes(0, 1)) - average(x) ** 2, 0),
        "of another axis": lambda x: along(x.var((0, 1, 3))),
        "of another array": lambda x: (2 * x).var(AXES, keepdims=True),
    },
)
FORMS = (
    {
        "flax": lambda x, m, v, s, b: (x - m) * (lax.rsqrt(v + 0.1) * s) + b,
        "textbook": lambda x, m, v, s, b: b + s * (x - m) / jnp.sqrt(0.1 + v),
        "reciprocal": lambda x, m, v, s, b: (x - m) * (1 / jnp.sqrt(v)) * s,
        "keras": lambda x, m, v, s, b: x * (g := lax.rsqrt(v + 0.1) * s) + (-m * g + b),
        "offset": lambda x, m, v, s, b: x * (g := s / jnp.sqrt(v + 0.1)) + (b - m * g),
    },
    {
        "eps outside": lambda x, m, v, s, b: (x - m) / (jnp.sqrt(v) + 0.1) * s + b,
        "negative eps": lambda x, m, v, s, b: (x - m) * lax.rsqrt(v + -0.01) * s + b,
        "times the root": lambda x, m, v, s, b: (x - m) * jnp.sqrt(v + 0.1) * s + b,
        "over rsqrt": lambda x, m, v, s, b: (x - m) / lax.rsqrt(v + 0.1) * s + b,
        "negated": lambda x, m, v, s, b: (m - x) * lax.rsqrt(v + 0.1) * s + b,
        "stopped x": lambda x, m, v, s, b: (stop_gradient(x) - m) * lax.rsqrt(v + 0.1) * s + b,
        "stopped root": lambda x, m, v, s, b: (x - m) * stop_gradient(lax.rsqrt(v + 0.1)) * s,
        "mixed x": lambda x, m, v, s, b: (mixed(x) - m) * lax.rsqrt(v + 0.1) * s + b,
        "scaled rows": lambda x, m, v, s, b: (x - m) * (lax.rsqrt(v + 0.1) * mixed(s)) + b,
        "two gains": lambda x, m, v, s, b: x * ((r := lax.rsqrt(v + 0.1)) * s) + (-m * r + b),
        "mean added": lambda x, m, v, s, b: x * (g := lax.rsqrt(v + 0.1) * s) + (m * g + b),
    },
)
PARTS = (MEANS, VARIANCES, FORMS)


def written(mean, variance, form):
    def function(x, scale, bias):
        return form(x, mean(x), variance(x), along(scale), along(bias))

    return function


def all_of(functions):
    return lambda *args: [function(*args) for function in functions]


def test_every_way_to_write_a_norm_is_replaced():
    ways = [itertools.cycle(right.values()) for right, _ in PARTS]
    functions = [written(*map(next, ways)) for _ in FORMS[0]]
    together = all_of(functions)
    check(together, X, SCALE, BIAS, replaced={"batch_norm": len(functions)})


def near_misses(part):
    rng, functions = random.Random(part), {}
    for name, wrong in PARTS[part][1].items():
        parts = [rng.choice([*right.values()]) for right, _ in PARTS]
        functions[name] = written(*parts[:part], wrong, *parts[part + 1 :])
    return functions


@pytest.mark.parametrize("part", range(3), ids=["mean", "variance", "form"])
def test_one_wrong_part_leaves_the_norm(part):
    for name, function in near_misses(part).items():
        assert not outcome(function, X, SCALE, BIAS)[0], name


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3), ids=["mean", "variance", "form"])
def test_one_wrong_part_keeps_its_values_and_gradients(part):
    together = all_of(near_misses(part).values())
    assert_same(accelerate(together), together, X, SCALE, BIAS)


def custom(function, slope):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda x, t: (function(*x), slope(*x) * t[0]))
    return wrapped


def relu(x):
    """The name and the value of JAX's, for another gradient."""
    return jnp.maximum(x, 0)


ENDINGS = {
    "relu": jax.nn.relu,
    "relu6": lambda z: jax.nn.relu6(z),
    "silu": jax.nn.silu,
    "hard_swish": jax.nn.hard_swish,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "gelu": jax.nn.gelu,
    "gelu_exact": lambda z: jax.nn.gelu(z, approximate=False),
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "leaky_relu": lambda z: jax.nn.leaky_relu(z, 0.3),
}
OTHER_ENDINGS = [
    relu,  # Its gradient at 0 is a half.
    custom(jax.jit(relu), jnp.ones_like),
    custom(jax.nn.relu, jnp.ones_like),
    jax.nn.hard_tanh,
    lambda z: z * jax.nn.sigmoid(stop_gradient(z)),
    lambda z: jnp.where(z > 0, z, 0.3 * z),
    lambda z: jax.nn.relu(z) + z,
    lambda z: (jax.nn.relu(z), z),
]


@pytest.mark.parametrize("endings", [ENDINGS, OTHER_ENDINGS], ids=["known", "others"])
def test_activations_at_their_kinks(endings):
    def function(x, scale, bias):
        # With these statistics the norm is exact, so whole numbers land on the kinks.
        return jax.tree.map(lambda f: f((x - bias) * lax.rsqrt(scale) + bias), endings)

    x, ones = np.arange(-7, 9, dtype=np.float32).reshape(8, 2), np.ones((1, 2), np.float32)
    names = [f" + {name}" for name in endings] if endings is ENDINGS else [""] * len(endings)
    replaced = [f"batch_norm{name}, fixed statistics" for name in names]
    assert outcome(function, x, ones, ones)[0] == {name: replaced.count(name) for name in replaced}

    def slopes(function):
        return jax.jit(lambda x: jax.jvp(lambda x: function(x, ones, ones), (x,), (x * 0 + 1,)))(x)

    for got, want in zip(
        *map(jax.tree.leaves, map(slopes, (accelerate(function), function))), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-5)


def with_readers(rng):
    """A random residual block, in which any value may be changed, or be read by something else."""
    choices = [rng.random() for _ in range(20)]

    def function(x, w, scale, bias):
        draws, extras = iter(choices), []

        def tap(value):
            draw = next(draws)
            extras.extend([value] * (draw < 0.15))
            if 0.15 <= draw < 0.3:
                return [stop_gradient, jnp.negative, mixed][int(draw * 1000) % 3](value)
            return value

        def unit(x):
            y, mean, var = norm(tap(conv(x, tap(w))), scale, bias)
            extras.extend([mean, var] * (next(draws) < 0.5))
            return tap(y), mean

        y, mean = unit(x)
        residual = [lambda: x, lambda: unit(x * x)[0], lambda: x + mean, lambda: None]
        residual = residual[int(4 * next(draws))]()
        y = tap(jax.nn.relu(y if residual is None else tap(y + residual)))
        return max_pool(y), extras

    return function


@pytest.mark.parametrize(("seed", "count"), [(0, 3), pytest.param(1, 5, marks=pytest.mark.slow)])
def test_random_blocks_keep_their_meaning(seed, count):
    rng = random.Random(seed)
    functions = [with_readers(rng) for _ in range(count)]
    together = all_of(functions)
    assert sum(outcome(together, X, W, SCALE, BIAS)[0].values()) >= 2 * len(functions)
    assert_same(accelerate(together), together, X, W, SCALE, BIAS)


@pytest.mark.slow
def test_operands_made_from_the_statistics():
    def function(x, scale, bias):
        a, mean_a, _ = norm(x, scale, bias)
        b, mean_b, _ = norm(x * x, scale, bias)
        mean, var = average(x), x.var(AXES, keepdims=True)
        renormalised = (x - mean) * lax.rsqrt(var + 0.1) * jnp.tanh(var)
        return a + (x + mean_b), b + (x * mean_a), renormalised

    check(function, X, SCALE, BIAS, replaced={"batch_norm + residual": 2, "batch_norm": 1})


def test_a_bias_that_differs_along_the_named_axis_stays_in():
    def function(x, embedding):
        return norm(conv(x, W) + embedding[None, None, None], SCALE, BIAS, "b")

    fast, plain = (jax.vmap(f, axis_name="b") for f in (accelerate(function), function))
    assert_same(fast, plain, X[:, None], W[0, 0])


def test_a_norm_whose_inside_is_read_is_left():
    def function(x):
        centred = x - average(x)
        return centred * lax.rsqrt(average(centred**2) + 0.1), centred

    assert outcome(function, X) == ({}, ["a value inside it has another reader"])


@pytest.mark.parametrize(
    "pool",
    [
        lambda a: lax.pmean(a, "b", axis_index_groups=[[0, 1], [2, 3]]),
        lambda a: lax.psum(a, "b"),
        lambda a: a,
    ],
    ids=["groups", "sum", "only the mean"],
)
def test_statistics_pooled_in_another_way_are_left(pool):
    def function(x):
        mean = lax.pmean(average(x), "b")
        return (x - mean) * lax.rsqrt(pool(average((x - mean) ** 2)) + 0.1)

    mesh, specs = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("b",)), jax.P("b")
    sharded = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    replaced, (why,) = outcome(sharded, drawn((4, 3, 3, 3)))
    assert not replaced and "plain variance" in why


def window(x, init, combine, *options):
    return lax.reduce_window(x, init, combine, (1, 2, 2, 1), (1, 1, 1, 1), *(options or ["VALID"]))


def own_rule(x, w):
    clipped = jax.custom_vjp(lambda x, w: conv(x, w))
    clipped.defvjp(lambda x, w: (conv(x, w), None), lambda _, g: (g.clip(-1, 1), None))
    return clipped(x, w)


LEFT = {
    "states its own precision": lambda x, w: conv(x, w, precision="default"),
    "another dtype": lambda x, w: conv(
        *map(jnp.bfloat16, (x, w)), preferred_element_type="float32"
    ),
    "computes in int32": lambda x, w: conv(x.astype(int), w.astype(int)),
    "computes in complex64": lambda x, w: conv(x + 0j, w + 0j),
    "groups its batch": lambda x, w: conv(x, w, batch_group_count=3),
    "padding is negative": lambda x, w: conv(x, w, padding=[(-1, 0), (0, 0)]),
    "is empty": lambda x, w: conv(x[:0], w),
    "pads further": lambda x, w: lax.conv_transpose(x, w, (2, 2), [(3, 3), (0, 0)]),
    "its own gradient rule": own_rule,
    "neither a maximum": lambda x, w: window(x, 0.0, lax.max),
    "is dilated": lambda x, w: window(x, -np.inf, lax.max, "VALID", None, (1, 2, 2, 1)),
    "as wide as its window": lambda x, w: window(x, -np.inf, lax.max, [(0, 0), (2, 0)] * 2),
    "not divided": lambda x, w: window(x, 0.0, lax.add),
    "part of a gradient": lambda x, w: jax.grad(lambda w: conv(x, w).sum())(w),
}


@pytest.mark.parametrize("why", LEFT)
def test_the_report_says_why(why):
    report = accelerate(LEFT[why]).report(X, W)
    assert not report.replaced and len(report.left) == 1 and why in str(report)


def test_a_users_gradient_rule_still_runs():
    assert_same(accelerate(own_rule), own_rule, X, W)
