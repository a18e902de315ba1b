"""Convolutions and pools of any layout, against the `lax` calls that they replace."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops import accelerate
from jaxops.testing import assert_same
from tests.support.accelerating import check, conv, drawn, norm, outcome

pytestmark = pytest.mark.usefixtures("quick_compiles")


def random_convolution(rng, axes, transposed):
    """Return a convolution with its axes in any order, and its operands' shapes."""
    lhs, rhs, out = (tuple(rng.permutation(axes + 2).tolist()) for _ in range(3))
    groups, inputs, outputs = rng.integers(1, 3, 3).tolist()
    sizes, windows = rng.integers(5, 7, axes), rng.integers(1, 4, axes)
    steps, dilation = rng.integers(1, 3, (2, axes))
    steps[0], reach = 2, (windows - 1) * dilation + 1
    padding = [(int(rng.integers(n)), int(rng.integers(n + 1))) for n in reach]
    if transposed:
        padding = [
            (a, b - (step == 1 and b > 0)) for (a, b), step in zip(padding, steps, strict=True)
        ]
    ones, steps = (1,) * axes, tuple(steps.tolist())
    function = functools.partial(
        lax.conv_general_dilated,
        window_strides=ones if transposed else steps,
        padding=padding,
        lhs_dilation=steps if transposed else ones,
        rhs_dilation=tuple(dilation.tolist()),
        dimension_numbers=lax.ConvDimensionNumbers(lhs, rhs, out),
        feature_group_count=groups,
    )
    x, w = (2, groups * inputs, *sizes), (groups * outputs, inputs, *windows)
    return function, [tuple(int(s[i]) for i in np.argsort(o)) for s, o in ((x, lhs), (w, rhs))]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))])
def test_convolutions_with_their_axes_in_any_order(axes, transposed):
    rng = np.random.default_rng(axes)
    functions, shapes = zip(
        *(random_convolution(rng, axes, transposed) for _ in range(2)), strict=True
    )

    def together(operands):
        return [function(*pair) for function, pair in zip(functions, operands, strict=True)]

    check(together, drawn(list(shapes)), replaced={f"conv{'_transpose' * transposed}{axes}d": 2})


def test_a_norm_takes_in_a_convolution_of_any_layout():
    def function(x, w, scale, bias, residual):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("HCNW", "WOHI", "CWNH"))
        return jax.nn.relu(norm(y.transpose(2, 3, 1, 0), scale, bias)[0] + residual)

    args = drawn([(3, 2, 3, 3), (2, 3, 1, 2), (3,), (3,), (3, 3, 3, 3)])
    check(function, *args, replaced=["conv_batch_norm + residual + relu"])


def test_one_channel_and_one_example():
    def function(x, w, scale, bias):
        return norm(conv(x, w), scale, bias)

    check(function, *drawn([(1, 4, 1, 2), (1, 1, 2, 1), (1,), (1,)]), replaced=["conv_batch_norm"])


def test_only_zeros_around_the_image_become_padding():
    def function(x, w):
        sides = [(0, 0), (1, 2), (0, 1), (0, 0)]
        inputs = (
            jnp.pad(x, sides),
            jnp.pad(x, sides, constant_values=1),
            jnp.pad(x, [(1, 0)] * 3 + [(0, 0)]),
        )
        return [conv(padded, w) for padded in inputs]

    check(function, *drawn([(2, 3, 3, 2), (2, 2, 2, 2)]), replaced={"conv2d": 3})


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((7,), (3,)),
        ((2, 3, 5, 4), (1, 1, 3, 2)),
        ((2, 2, 5, 4, 3), (1, 1, 2, 3, 1)),
        pytest.param((2, 3, 4, 4, 2), (1, 2, 1, 2, 1), marks=pytest.mark.slow),
    ],
)
def test_pools_of_any_layout_with_ties(shape, window):
    def function(x):
        options = (window, [min(size, 2) for size in window], "SAME")
        maxima = lax.reduce_window(x, -np.inf, lax.max, *options)
        return maxima, lax.reduce_window(x, 0.0, lax.add, *options) / 5

    x = (2 * drawn(shape)).round()
    assert outcome(function, x) == ({"max_pool": 1, "avg_pool": 1}, [])

    def both(function):
        y, pullback = jax.vjp(function, x)
        return y, pullback(tuple(jnp.arange(a.size, dtype=a.dtype).reshape(a.shape) for a in y))

    got, want = (
        jax.tree.leaves(jax.jit(both, static_argnums=0)(f))
        for f in (accelerate(function), function)
    )
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("layout", ["NHWC", pytest.param("NCHW", marks=pytest.mark.slow)])
def test_a_scale_of_zero_before_a_max_pool_gets_the_originals_gradient(layout):
    def ordered(*nhwc):
        return tuple(nhwc["NHWC".index(axis)] for axis in layout)

    def function(x, w, scale, bias):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, (layout, "HWIO", layout))
        axes = [i for i, axis in enumerate(layout) if axis != "C"]
        y = (y - y.mean(axes, keepdims=True)) * lax.rsqrt(y.var(axes, keepdims=True) + 0.1)
        y = y * jnp.expand_dims(scale, axes) + jnp.expand_dims(bias, axes)
        padding = ordered((0, 0), (1, 1), (0, 1), (0, 0))
        return lax.reduce_window(
            y, -np.inf, lax.max, ordered(1, 3, 2, 1), ordered(1, 2, 2, 1), padding
        )

    x, w, bias = drawn([ordered(2, 4, 5, 2), (1, 1, 2, 3), (3,)])
    check(function, x, w, np.float32([0, 1, -1]), bias, replaced=["conv_batch_norm + max_pool"])


def test_vmap_over_the_filters():
    function = jax.vmap(conv, (None, 0))
    args = drawn([(2, 4, 4, 2), (3, 2, 2, 2, 2)])
    assert outcome(function, *args)[0] == {"conv2d": 1}
    assert_same(accelerate(function), function, *args)
