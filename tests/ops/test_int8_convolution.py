"""`hybrid_conv2d` against whole numbers in NumPy, and `fake_quantize`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ops.int8_convolution import MAX_TERMS
from tests.support.basics import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.asarray(normal("x", (2, 6, 5, 6)))
GEOMETRIES = [
    ((3, 3, 6, 4), {"padding": 1}),
    ((1, 1, 6, 4), {"stride": 2, "padding": 1}),
    ((2, 3, 3, 4), {"groups": 2, "stride": 2, "dilation": 2, "padding": 2}),
    ((3, 3, 6, 4), {"padding": 1, "padding_mode": "reflect"}),
]


def convolved(x, w, stride=1, padding=0, dilation=1, groups=1, padding_mode="constant"):
    x = np.pad(x, [(0, 0), *[(padding, padding)] * 2, (0, 0)], padding_mode)
    reach = [(n - 1) * dilation + 1 for n in w.shape[:2]]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (1, 2))
    windows = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    pairs = zip(np.split(windows, groups, 3), np.split(w, groups, 3), strict=True)
    return np.concatenate([np.einsum("npqcrs,rsck->npqk", *pair) for pair in pairs], 3)


def rounded(a, axes):
    step = np.abs(np.float64(a)).max(axes, keepdims=True) / 127
    return np.round(a / step) * step


@pytest.mark.parametrize(("shape", "options"), GEOMETRIES)
def test_it_convolves_the_rounded_examples_with_the_rounded_filter(shape, options):
    x, w, bias = (
        X * np.float32([1, 1e3])[:, None, None, None],
        normal("w", shape),
        normal("b", (4,)),
    )
    got = jax.jit(lambda *arrays: jaxops.hybrid_conv2d(*arrays, **options))(x, w, bias)
    want = convolved(rounded(x, (1, 2, 3)), rounded(np.asarray(w), (0, 1, 2)), **options)
    assert_close(list(got), list(want + np.asarray(bias)))


@pytest.mark.oldest_jax
@pytest.mark.parametrize("setting", ["xla", "plain"])
@pytest.mark.parametrize(("shape", "options"), GEOMETRIES[:3])
def test_a_calibrated_filter_clips_and_pads_with_exact_zeros(shape, options, setting):
    q = jaxops.quantize(normal("w", shape), (0, 1, 2))
    w, step = jaxops.Calibrated.of(q, np.float32([-55, 200]) / 128), 1 / 128
    with jaxops.default_implementation(setting):
        op = jax.jit(lambda x: jaxops.hybrid_conv2d(x, w, **options))
        got, of_zeros = op(X), op(0 * X)
    x = np.round(np.float64(X) / step).clip(-55, 200) * step
    assert_close(got, convolved(x, q.values * np.float64(q.scale), **options))
    assert not np.any(of_zeros)


def test_channels_first_and_the_kernel_give_the_same(implementation):
    w = np.asarray(normal("w", (3, 3, 6, 4)))
    first = X.transpose(0, 3, 1, 2), jaxops.quantize(w.transpose(3, 2, 0, 1), (1, 2, 3))
    got = jaxops.hybrid_conv2d(*first, channel_axis=1, implementation=implementation)
    want = convolved(rounded(X, (1, 2, 3)), rounded(w, (0, 1, 2)))
    assert_close(got, want.transpose(0, 3, 1, 2))


def test_a_nan_stays_in_its_example():
    x = X.copy()
    x[0, 0, 0, 0] = np.nan
    op = jax.jit(lambda x: jaxops.hybrid_conv2d(x, normal("w", (3, 3, 6, 4))))
    assert np.isnan(op(x)[0]).all()
    np.testing.assert_array_equal(op(x)[1], op(X)[1])


def test_the_longest_sum_does_not_overflow_and_a_longer_one_is_refused():
    def total(terms):
        w = jaxops.Quantized(np.full((1, 1, terms, 1), -128, np.int8), np.float32(1))
        x = np.full((1, 1, 1, terms), 255, np.float32)
        return jaxops.hybrid_conv2d(x, jaxops.Calibrated.of(w, np.float32([0, 255]))).item()

    assert total(MAX_TERMS) == pytest.approx(-128 * 255 * MAX_TERMS)
    with pytest.raises(ValueError, match="int32 could overflow"):
        total(MAX_TERMS + 1)


def test_a_scale_for_each_input_is_refused():
    with pytest.raises(ValueError, match=r"one per output channel.*axis=\(0, 1, 2\)"):
        jaxops.hybrid_conv2d(X, jaxops.quantize(normal("w", (1, 1, 6, 6))))


def test_a_calibrated_filter_that_does_not_fit_is_refused():
    ends = np.float32([0, 1])
    w = jaxops.Calibrated.of(jaxops.Quantized(np.ones((6, 6, 1, 1), np.int8), ends[1]), ends)
    with pytest.raises(ValueError, match="is HWIO, so channel_axis must be -1"):
        jaxops.hybrid_conv2d(X, w, channel_axis=1)
    for field in "sums", "input_range", "output_range":
        with pytest.raises(ValueError, match=f"w.{field} must have shape"):
            jaxops.hybrid_conv2d(X[..., :1], w._replace(**{field: np.zeros(3, np.float32)}))


def test_every_weight_learns_through_fake_quantize():
    w, g = np.asarray(normal("w", (3, 3, 6, 4))), np.asarray(normal("g", (3, 3, 6, 4)))
    y, pullback = jax.vjp(lambda w: jaxops.fake_quantize(w, (0, 1, 2)), w)
    assert_close(y, rounded(w, (0, 1, 2)))
    np.testing.assert_array_equal(pullback(jnp.asarray(g))[0], g)


@pytest.mark.every_jax
@pytest.mark.parametrize("size", [(1, 1), (2, 2)])
def test_a_map_may_be_smaller_than_the_window(size):
    x, w = np.asarray(normal("x", (2, *size, 64))), np.asarray(normal("w", (3, 3, 64, 64)))
    got = jax.jit(lambda x, w: jaxops.hybrid_conv2d(x, w, padding=1))(x, w)
    assert_close(got, convolved(rounded(x, (1, 2, 3)), rounded(w, (0, 1, 2)), padding=1))
