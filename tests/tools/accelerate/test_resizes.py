"""`jax.image.resize`, where jaxops' `resize` picks and blends the same pixels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.image import resize

from tests.support.accelerating import check, drawn, outcome

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = drawn((2, 3, 4, 2))


@pytest.mark.oldest_jax
def test_any_layout_keeps_its_values_and_gradients():
    def function(x):
        return [
            resize(x, (2, 6, 12, 2), "nearest"),
            resize(x, (2, 3, 8, 4), "nearest"),
            resize(x, (2, 7, 9, 2), "bilinear"),
            resize(x, (2, 3, 5, 6), "linear", antialias=False),
            # Equal sizes, so that no shape shows where the vmap's axis has gone.
            jax.vmap(functools.partial(resize, shape=(2, 2, 2), method="bilinear"))(x[:, :1, :2]),
        ]

    check(function, X, replaced={"resize, nearest": 2, "resize, bilinear": 3})


@jax.jit
def _resize(x):
    """It has the name of JAX's own."""
    return jnp.tile(x, (1, 2, 2, 1))


NEAR_MISSES = [
    ("shrinks", lambda x: resize(x, (2, 6, 2, 2), "bilinear")),
    ("factor is not whole", lambda x: resize(x, (2, 5, 6, 2), "nearest")),
    ("neither nearest nor bilinear", lambda x: resize(x, (2, 6, 8, 2), "cubic")),
    ("its own precision", lambda x: resize(x, (2, 6, 8, 2), "bilinear", precision="default")),
    ("neither nearest nor bilinear", _resize),
    ("neighbouring axes", lambda x: resize(x, (4, 3, 4, 4), "nearest")),
    ("computes in int32", lambda x: resize(x.astype(np.int32), (2, 6, 8, 2), "nearest")),
]


@pytest.mark.parametrize(("why", "function"), NEAR_MISSES)
def test_a_near_miss_is_left_with_the_reason(why, function):
    replaced, (reason,) = outcome(function, X)
    assert not replaced and why in reason
