"""With symbolic sizes, the ops give the values and gradients that they give with fixed ones."""

import jax
import jax.numpy as jnp
import pytest
from jax import export

import jaxops
from tests.support.basics import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    "function",
    [
        lambda x: jaxops.resize(x, (5, 2 * x.shape[1]), method="nearest"),
        lambda x: jaxops.resize(x, (x.shape[2], 3)),
        lambda x: jaxops.resize(x, (1, 2 * x.shape[2]), method="bicubic", align_corners=True),
        lambda x: jaxops.adaptive_avg_pool(x, (1, 3)),
        lambda x: jaxops.conv2d(x, normal("w", (3, 3, 2, 2)), stride=2, padding="SAME"),
    ],
)
def test_values_and_gradients(function):
    both, x = (
        jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(x)).sum())),
        normal("x", (2, 7, 4, 2)),
    )
    free = jax.ShapeDtypeStruct(export.symbolic_shape("b, h, w, 2"), x.dtype)
    assert_close(export.export(both)(free).call(x), both(x))


def test_a_long_sequence_does_not_overflow():
    resized, x = jax.jit(lambda x: jaxops.resize(x, 70_001)), normal("x", (1, 50_000, 1))
    free = jax.ShapeDtypeStruct(export.symbolic_shape("1, n, 1"), x.dtype)
    assert_close(export.export(resized)(free).call(x), resized(x))
