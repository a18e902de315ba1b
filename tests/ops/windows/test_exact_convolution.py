"""By default a convolution keeps zeros, signs and masks, at sizes where Winograd's form pays."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops._ops.windows.geometry import Slide
from tests.support.basics import normal, value_and_pullback
from tests.support.convolutions import passes_in_float64

X, W = (2, 24, 24, 32), (3, 3, 32, 32)
SLIDES = [Slide(24, 3, 1, 1, 1, 1)] * 2


def plain(x, w):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


WAYS = {"op": functools.partial(jaxops.conv2d, padding=1), "accelerate": jaxops.accelerate(plain)}


@pytest.fixture(params=WAYS, scope="module")
def both(request):
    return jax.jit(functools.partial(value_and_pullback, WAYS[request.param]))


def test_sums_of_squares_on_a_black_image_are_never_negative(both):
    x = np.zeros(X, "f")
    x[:, 9:12, 5:20] = normal("x", (2, 3, 15, 32)) ** 2
    y, (dx, _) = both(x, x, normal("w", W) ** 2)
    for result in (y, dx):
        assert (result >= 0).all()
        assert not result[:, :8].any() and not result[:, 13:].any()


def test_whole_numbers_stay_whole(both):
    rng = np.random.default_rng(0)
    arrays = {"x": rng.choice([-1, 1], X), "w": np.ones(W), "y": rng.integers(0, 2, X)}
    y, (dx, _) = both(*(arrays[role].astype("f") for role in "yxw"))
    want = passes_in_float64(arrays, SLIDES)
    np.testing.assert_array_equal(y, want["y"])
    np.testing.assert_array_equal(dx, want["x"])


def test_a_causal_filter_never_sees_later_rows(both):
    x, w, g = (np.array(normal(name, shape)) for name, shape in zip("xwg", (X, W, X), strict=True))
    w[2], g[:, 10:] = 0, 0
    before, (dx, _) = both(g, x, w)
    x[:, 10:] *= 100
    np.testing.assert_array_equal(both(g, x, w)[0][:, :10], before[:, :10])
    assert not dx[:, 10:].any()


def test_a_huge_value_for_no_data_affects_only_its_windows(both):
    x, w = np.array(normal("x", X)), normal("w", W)
    clean = np.asarray(both(x, x, w)[0])
    x[0, 5, 6] = 1e20
    changed = (np.asarray(both(x, x, w)[0]) != clean).any(-1)
    assert changed[0, 4:7, 5:8].all() and changed.sum() == 9


def scratch(function, *shapes):
    types = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return jax.jit(function).lower(*types).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("fast_math", [False, True])
def test_a_large_image_takes_little_more_scratch_than_in_lax(fast_math):
    shapes = [(1, 1024, 1024, 64)] * 2 + [(3, 3, 64, 64)]
    with jaxops.fast_math() if fast_math else contextlib.nullcontext():
        ours = scratch(functools.partial(value_and_pullback, WAYS["op"]), *shapes)
    assert ours <= 1.5 * scratch(functools.partial(value_and_pullback, plain), *shapes)


def test_a_gradient_penalty_takes_little_more_scratch_than_in_lax():
    def penalised(convolve):
        def critic(x, filters):
            return functools.reduce(lambda x, w: jnp.tanh(convolve(x, w)), filters, x).sum()

        return jax.grad(lambda filters, x: jnp.sum(jax.grad(critic)(x, filters) ** 2))

    shapes = (3, 3, 3, 64, 64), (8, 32, 32, 64)
    assert scratch(penalised(WAYS["op"]), *shapes) <= 1.5 * scratch(penalised(plain), *shapes)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_rounded_only_after_the_bias(dtype):
    x, w = np.full(X, 16, dtype), np.ones(W, dtype)
    x[..., 0] += 0.125
    y = jaxops.conv2d(x, w, np.full(32, -9 * 32 * 16, dtype))
    np.testing.assert_array_equal(y.astype("f"), 9 * 0.125)
