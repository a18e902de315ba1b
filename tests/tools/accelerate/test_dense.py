"""The bias and the activation after a dense layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import accelerate
from tests.support.accelerating import check, drawn, outcome

pytestmark = pytest.mark.usefixtures("quick_compiles", "rank_promotion")

ARGS = X, W, BIAS = drawn([(4, 4, 4), (4, 4), (4,)])


@pytest.mark.oldest_jax
def test_values_and_gradients_stay():
    activations = {
        "gelu": jax.nn.gelu,
        "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
        "silu": jax.nn.silu,
    }

    def function(x, w, bias):
        return [activation(bias + x @ w) for activation in activations.values()]

    check(function, *ARGS, replaced=[f"bias + {name}" for name in activations])


def test_only_a_program_with_a_gradient_gets_the_op():
    fast = accelerate(lambda x, w, bias: jax.nn.gelu(x @ w + bias).sum())
    texts = (jax.jit(f).lower(*ARGS).as_text() for f in (fast, jax.value_and_grad(fast)))
    assert ["bias_activation" in text for text in texts] == [False, True]


NEAR_MISSES = {
    "a bias along the rows": lambda x, w, b: jax.nn.gelu(x @ w + b[:, None]),
    "a bias for each place": lambda x, w, b: jax.nn.gelu(x @ w + w),
    "a bias that is subtracted": lambda x, w, b: jax.nn.gelu(x @ w - b),
    "a bias that widens": lambda x, w, b: jax.nn.gelu(x @ w[:, :1] + b),
    "no product": lambda x, w, b: jax.nn.gelu(x + b),
    "a sum with another reader": lambda x, w, b: (jax.nn.gelu(z := x @ w + b), z),
    "a gate": lambda x, w, b: x * jax.nn.sigmoid(z := x @ w + b) * z,
    "another formula": lambda x, w, b: (z := x @ w + b) * jax.nn.sigmoid(1.702 * z),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left(name):
    assert outcome(NEAR_MISSES[name], *ARGS) == ({}, [])


@pytest.mark.parametrize("dtype", [np.int32, np.complex64, jnp.float8_e4m3fn])
def test_other_dtypes_are_left(dtype):
    def function(x, w, bias):
        return jax.nn.relu(x @ w + bias)

    assert outcome(function, *(a.astype(dtype) for a in ARGS)) == ({}, [])
