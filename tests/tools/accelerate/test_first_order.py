"""Norms, activations and resizing are jaxops' for one gradient, and as written beyond that."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxops import accelerate
from jaxops.testing import assert_op
from tests.support.accelerating import check, drawn, outcome
from tests.support.basics import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles", "rank_promotion")

X = drawn((2, 2, 3, 4))


def enlarged(x):
    return jax.image.resize(x, (len(x), 4, 3, 4), "bilinear")


MODEL = nn.Sequential([nn.GroupNorm(2), nn.silu, enlarged, nn.Dense(4), nn.gelu, nn.LayerNorm()])
OPS = {"group_norm + silu": 1, "resize, bilinear": 1, "bias + gelu": 1, "layer_norm": 1}


@pytest.fixture
def variables():
    return drawn(jax.eval_shape(MODEL.init, jax.random.key(0), X))


def penalty_gradient(apply):
    def penalty(variables, x):
        return jnp.square(jax.grad(lambda x: jnp.sin(apply(variables, x)).sum())(x)).sum()

    return jax.grad(penalty, (0, 1))


@pytest.mark.next_jax
def test_a_gradient_penalty_runs_the_steps_as_written(variables):
    def ops_in(compiled):
        return set(re.findall(r"jit\((\w+_norm|resize|bias_activation)\)", compiled.as_text()))

    fast = accelerate(MODEL.apply)
    once = jax.jit(jax.grad(lambda *args: jnp.sin(fast(*args)).sum())).lower(variables, X).compile()
    twice = jax.jit(penalty_gradient(fast)).lower(variables, X).compile()
    assert ops_in(once) == {"group_norm", "resize", "bias_activation", "layer_norm"}
    assert not ops_in(twice)
    assert_close(twice(variables, X), jax.jit(penalty_gradient(MODEL.apply))(variables, X), 1e-4)


@pytest.mark.slow
def test_a_gradient_penalty_under_shard_map(variables):
    mesh = jax.make_mesh((2,), ("b",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("b")), "out_specs": jax.P("b")}
    sharded = jax.shard_map(MODEL.apply, mesh=mesh, **specs)
    assert outcome(sharded, variables, X) == (OPS, [])
    got, want = (jax.jit(penalty_gradient(f))(variables, X) for f in (accelerate(sharded), sharded))
    assert_close(got, want, 1e-4)


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 0.1)


@pytest.mark.slow
def test_every_transformation_holds():
    def function(x, scale):
        total = x + jnp.sin(x)
        return normalised(total) * scale, total

    assert outcome(function, X[0, 0], X[0, 0, 0]) == ({"residual + layer_norm": 1}, [])
    assert_op(accelerate(function), X[0, 0], X[0, 0, 0])


def test_a_norm_with_an_unrelated_array_among_its_steps():
    def function(x, other):
        scale = lax.select(jnp.full(4, True), jnp.full(4, 2.0), other)
        return normalised(x) * scale

    check(function, X, X[0, 0, 0], replaced=["layer_norm"])
