"""`resize` and `adaptive_avg_pool`, against the matrices that PyTorch applies to an axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.basics import DATA, assert_close, normal, value_and_pullback, x64
from tests.support.reference import f64

pytestmark = pytest.mark.usefixtures("quick_compiles")

TORCH = {}
for key, recorded in np.load(DATA / "torch_resampling.npz").items():
    kind, n, m = key.split("/")
    TORCH.setdefault(kind, {})[int(n), int(m)] = recorded


def op_of(kind, size):
    if kind == "average":
        return functools.partial(jaxops.adaptive_avg_pool, size=size)
    method, *aligned = kind.split()
    return functools.partial(jaxops.resize, size=size, method=method, align_corners=bool(aligned))


def marked(size):
    """Return a sequence for each pixel, with 1, NaN and infinity there in its three channels."""
    return np.where(np.eye(size, dtype=bool)[..., None], [1, np.nan, np.inf], 0)


@pytest.mark.every_jax  # The inputs are constants, which an older XLA folds wrongly in some forms.
@pytest.mark.parametrize("kind", TORCH)
def test_both_passes_have_pytorchs_weights_in_float64_and_spread_nan_no_further(kind):
    def passes(n, m):
        op = op_of(kind, m)
        return op(marked(n)), jax.vjp(op, np.zeros((m, n, 3)))[1](marked(m))[0]

    with x64():
        results = jax.device_get(jax.jit(lambda: {s: passes(*s) for s in TORCH[kind]})())
    for sizes, (matrix, from_nan, from_infinity) in TORCH[kind].items():
        y, dx = results[sizes]
        for got in (y.transpose(2, 1, 0), dx.transpose(2, 0, 1)):
            np.testing.assert_allclose(got[0], matrix, 0, 1e-13, err_msg=str(sizes))
            np.testing.assert_array_equal(np.isnan(got[1]), abs(matrix) > 1e-13, str(sizes))
            assert (np.isnan(got[1:]) <= [from_nan, from_infinity]).all(), sizes


@pytest.mark.oldest_jax
@pytest.mark.parametrize("kind", ["nearest", "bicubic aligned", "average"])
def test_half_precision_is_rounded_once_over_three_axes(kind):
    sizes = [(7, 3), (3, 9), (4, 7)]
    old, new = zip(*sizes, strict=True)
    matrices = [TORCH[kind][pair][0] for pair in sizes]
    x, g = normal("x", (2, *old, 2), "bfloat16"), normal("g", (2, *new, 2), "bfloat16")
    y, (dx,) = value_and_pullback(op_of(kind, new), g, x)
    assert y.dtype == x.dtype
    for got, given, ends in ((y, x, "ndhwc->npqrc"), (dx, g, "npqrc->ndhwc")):
        want = np.einsum(f"pd,qh,rw,{ends}", *matrices, f64(given), optimize=True)
        np.testing.assert_allclose(f64(got), want, rtol=2.0**-8, atol=1e-6)


def test_nearest_copies_labels_exactly_and_the_others_give_floats():
    labels = np.int32([2**30 + 1, 7]).reshape(1, 2, 1)
    assert jaxops.resize(labels, 3, method="nearest").ravel().tolist() == [2**30 + 1] * 2 + [7]
    assert jaxops.resize(labels > 7, 3, method="nearest").dtype == bool
    pixels = np.uint8([255, 254]).reshape(1, 2, 1)
    assert jaxops.resize(pixels, 1).item() == jaxops.adaptive_avg_pool(pixels, 1).item() == 254.5


def test_long_windows_keep_their_digits():
    x = 1 + jnp.abs(normal("x", (1, 160_000, 1)))
    want = [f64(x)[0, a:b].mean() for a, b in [(0, 53_334), (53_333, 106_667), (106_666, None)]]
    assert_close(jaxops.adaptive_avg_pool(x, 3).ravel(), np.array(want), 1e-6)


@pytest.mark.parametrize("kind", ["bilinear", "average"])
def test_an_empty_batch_works(kind):
    x, g = jnp.zeros((0, 71, 3, 2)), jnp.zeros((0, 2, 2, 2))
    assert value_and_pullback(op_of(kind, 2), g, x)[0].shape == g.shape
