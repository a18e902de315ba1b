"""The fold's variances on tensor cores, which cut each product toward zero as they add it."""

import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ops.normalization.folding import pixel_sums, training
from jaxops._ops.normalization.folding.pixel_sums import MOST_ROWS, PixelPieces
from tests.support import reference
from tests.support.basics import timm_weights
from tests.support.reference import f64, relative_error

BITS, STEP = 24, 8  # A T4's: the coarsest accumulator, and the products that it adds at once.


def truncating_sum(left, right):
    """Return `left.T @ right` for `(pieces, rows, channels)`, with one accumulator for each sum."""
    left, right = np.float32(left), np.float32(right)  # Their products are exact in float32.
    total = np.zeros((len(left), left.shape[-1], right.shape[-1]), np.float32)
    for start in range(0, left.shape[1], STEP):
        rows = slice(start, start + STEP)
        terms = np.concatenate([total[:, None], left[:, rows, :, None] * right[:, rows, None]], 1)
        grid = np.ldexp(np.float32(1), np.frexp(abs(terms).max(1))[1] - BITS)
        exact = np.trunc(terms / grid[:, None]).sum(1, dtype=np.float64) * grid
        digits, exponent = np.frexp(exact)
        total = np.float32(np.ldexp(np.trunc(digits * 2**24), exponent - 24))
    return total


def truncating_dot(left, right, dimension_numbers, **_):
    (summed, _), (kept, _) = dimension_numbers
    shape = tuple(left.shape[i] for i in kept)
    left, right = (a.transpose(*kept, *summed, a.ndim - 1) for a in (left, right))
    left, right = (a.reshape(np.prod(shape), -1, a.shape[-1]) for a in (left, right))
    result = jax.ShapeDtypeStruct((len(left), left.shape[-1], right.shape[-1]), jnp.float32)
    return jax.pure_callback(truncating_sum, result, left, right).reshape(*shape, *result.shape[1:])


@pytest.fixture(autouse=True)
def _on_tensor_cores(monkeypatch):
    with_tensor_cores = SimpleNamespace(**vars(jax.lax) | {"dot_general": truncating_dot})
    monkeypatch.setattr(pixel_sums, "lax", with_tensor_cores)
    yield
    jax.clear_caches()


def folded(x, w):
    one = np.ones(w.shape[-1], np.float32)
    with jaxops.default_implementation("xla-folded"):
        return jaxops.conv_batch_norm(x, w, one, one, (one, one), training=True, decay=0)


def variance_error(x, w):
    jax.clear_caches()
    _, stats = jax.jit(folded)(x, w)
    return abs((stats.var + 1e-5) / ((f64(x) @ w[0, 0]).var((0, 1, 2)) + 1e-5) - 1).max()


def test_the_filters_gradient_where_the_incoming_one_has_a_mean():
    rng = np.random.default_rng(0)
    x, g = (rng.normal(0.5, size=(16, 56, 56, n)) for n in (16, 24))
    x, g = np.maximum(x, 0).astype("bfloat16"), g.astype("bfloat16")
    w = np.float32(rng.normal(size=(1, 1, 16, 24)))
    (dw,) = jax.jit(lambda w: jax.vjp(lambda w: folded(x, w)[0], w)[1](g))(w)
    _, (dproduct, *_) = reference.batch_norm(g, f64(x) @ w[0, 0], 1, 1)
    assert relative_error(dw[0, 0], np.tensordot(f64(x), dproduct, [(0, 1, 2)] * 2)) < 5e-3


def test_pieces_keep_the_variances_that_one_long_sum_loses(monkeypatch):
    rng = np.random.default_rng(0)
    x, w = rng.normal(2.5, size=(128, 14, 14, 16)), rng.normal(size=(1, 1, 16, 32))
    args = x.astype("float16"), np.float32(w)
    assert variance_error(*args) < 0.0005
    monkeypatch.setattr(training, "MOST_ROWS", 10**9)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert variance_error(*args) > 0.0015


@pytest.mark.slow
def test_the_first_shortcut_of_resnet50():
    from safetensors.numpy import load_file
    from sklearn.datasets import load_sample_images

    weights = load_file(timm_weights("resnet50"))
    stem, shortcut = (
        weights[f"{name}.weight"].transpose(2, 3, 1, 0)
        for name in ("conv1", "layer1.0.downsample.0")
    )
    photos = np.stack(load_sample_images().images)[:, 100:324, 200:424] / np.float32(58) - 2

    @jax.jit
    def first_maps(x):
        scale, bias = weights["bn1.weight"], weights["bn1.bias"]
        options = {"training": True, "activation": "relu", "stride": 2, "padding": 3}
        y, _ = jaxops.conv_batch_norm(x, stem, scale, bias, (bias, bias), **options)
        return jaxops.max_pool(y, 3, stride=2, padding=1)

    for dtype in ("bfloat16", "float16"):
        assert variance_error(np.asarray(first_maps(photos)).astype(dtype), shortcut) < 0.002


def test_no_piece_is_long_or_lies_across_two_devices():
    for batch, side in itertools.product([1, 3, 50, 96, 256, 4099], [1, 7, 14, 53, 56, 64, 317]):
        x = jax.ShapeDtypeStruct((batch, side, side, 8), "bfloat16")
        split = jax.eval_shape(lambda x: PixelPieces.of(x, x.shape[1] ** 2, MOST_ROWS).split(x), x)
        groups, images, _, pixels, _ = split.shape
        assert images * pixels <= MOST_ROWS
        assert batch % jax.device_count() or groups % jax.device_count() == 0
