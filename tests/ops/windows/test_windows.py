"""Conventions and hard cases of convolution and pooling. `test_properties.py` has random ones."""

import functools
import json
import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxops
from tests.support.basics import DATA, assert_close, normal, value_and_pullback
from tests.support.reference import f64

TORCH = dict(np.load(DATA / "torch_ops.npz"))
CALLS = json.loads(TORCH["calls"].item())

OUR_WORDS = {"kernel_size": "window", "output_size": "size", "mode": "method"}


@pytest.mark.oldest_jax
@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize("index", range(len(CALLS)), ids=[name for name, _ in CALLS])
def test_ops_match_pytorch(index, channel_axis):
    name, options = CALLS[index]
    options = {OUR_WORDS.get(key, key): value for key, value in options.items()}
    if options.get("method") == "trilinear":
        options["method"] = "bilinear"
    op = getattr(jaxops, re.sub(r"pool\dd", "pool", name).replace("interpolate", "resize"))

    def as_in_pytorch(x, *rest):
        if rest and channel_axis == -1:
            rest = (rest[0].transpose(*range(2, x.ndim), 1, 0), rest[1])
        y = op(jnp.moveaxis(x, 1, channel_axis), *rest, channel_axis=channel_axis, **options)
        return jnp.moveaxis(y, channel_axis, 1)

    def recorded(prefix):
        return [a for key, a in TORCH.items() if key.startswith(f"{index}/{prefix}")]

    def both_ways(*args):
        with jaxops.default_implementation("plain"):
            plain = as_in_pytorch(*args[: len(args) // 2])
        return plain, as_in_pytorch(*args[len(args) // 2 :])

    got = value_and_pullback(both_ways, (TORCH[f"{index}/g"],) * 2, *recorded("arg") * 2)
    assert_close(got, ([TORCH[f"{index}/y"]] * 2, recorded("grad") * 2))


@pytest.mark.parametrize("padding", ["CAUSAL", (4, 0), [(4, 0)]])
def test_causal_padding_reads_no_later_input(padding):
    x, w = normal("x", (1, 9, 1)), np.float32([3, 5, 7]).reshape(3, 1, 1)
    y = jaxops.conv1d(x, w, padding=padding, dilation=2)
    assert_close(y.ravel(), np.convolve(f64(x).ravel(), [7, 0, 5, 0, 3])[:9])


@pytest.mark.parametrize("window", [1, 4, 5])
def test_a_transposed_convolution_with_same_padding_multiplies_the_size_by_the_stride(window):
    x, w = normal("x", (1, 3, 2, 2)), normal("w", (window, window, 3, 2))
    y = jaxops.conv_transpose2d(x, w, stride=(2, 3), padding="SAME")
    assert y.shape == (1, 6, 6, 3)
    assert_close(y, jax.lax.conv_transpose(x, w, (2, 3), "SAME", transpose_kernel=True))


def test_ceil_mode_keeps_the_last_partial_window():
    x = np.arange(7.0).reshape(1, 1, 7, 1)
    assert jaxops.max_pool(x, (1, 3), ceil_mode=True).ravel().tolist() == [2, 5, 6]
    assert jaxops.avg_pool(x, (1, 3), ceil_mode=True).ravel().tolist() == [1, 4, 6]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_max_pool_of_types_with_and_without_infinity(dtype):
    x = -np.arange(1.0, 10).reshape(1, 3, 3, 1).astype(jnp.dtype(dtype))
    assert jaxops.max_pool(-x, 2).item() == 5
    pool = functools.partial(jaxops.max_pool, window=2, padding=(0, (1, 2)))
    y, (dx,) = value_and_pullback(pool, np.ones((1, 1, 3, 1), x.dtype), x)
    assert f64(y).ravel().tolist() == [-1, -2, float(jnp.finfo(dtype).min)]
    assert f64(dx).ravel().tolist() == [1, 1, *[0] * 7]


@pytest.mark.parametrize("lowest", [np.float32(-np.inf), np.int32(-(2**31))])
def test_padding_never_takes_a_gradient_from_cells_as_low_as_itself(lowest):
    x, g = np.full((1, 2, 3, 1), lowest), np.float32([1, 10]).reshape(1, 1, 2, 1)
    dx = jaxops.max_pool_backward(x, g, 3, stride=2, padding=1)
    assert dx.ravel().tolist() == [1, 10, 0, 0, 0, 0]


@pytest.mark.oldest_jax
def test_export_with_a_symbolic_height_and_width():
    def network(x):
        x = jaxops.conv2d(x, normal("w", (3, 3, 2, 4)), padding=1)
        x = jaxops.conv2d(x, normal("depthwise", (3, 3, 1, 4)), padding=1, groups=4)
        return (
            jnp.sin(jaxops.avg_pool(x, 3, stride=2)).sum()
            + jaxops.max_pool(x, 3, stride=2, padding=1).sum()
        )

    both, x = jax.jit(jax.value_and_grad(network)), normal("x", (2, 9, 8, 2))
    shape = export.symbolic_shape("b, h, w, 2", constraints=["h >= 8", "w >= 8"])
    assert_close(export.export(both)(jax.ShapeDtypeStruct(shape, x.dtype)).call(x), both(x))


@pytest.mark.oldest_jax
@pytest.mark.parametrize("stride", [1, 2])
def test_avg_pool_with_same_padding_on_a_symbolic_size(stride):
    def loss(x):
        return jnp.sin(jaxops.avg_pool(x, 3, stride=stride, padding="SAME")).sum()

    gradient, x = jax.jit(jax.grad(loss)), normal("x", (1, 9, 8, 2))
    shape = export.symbolic_shape("1, h, w, 2", constraints=["h >= 8", "w >= 8"])
    assert_close(export.export(gradient)(jax.ShapeDtypeStruct(shape, x.dtype)).call(x), gradient(x))


@pytest.mark.oldest_jax
def test_conv2d_with_symbolic_channels():
    c, k = export.symbolic_shape("c, k")
    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(1, 8, 8, c), (3, 3, c, k)])
    gradients = jax.eval_shape(jax.grad(lambda x, w: jaxops.conv2d(x, w).sum(), (0, 1)), x, w)
    assert [g.shape for g in gradients] == [x.shape, w.shape]


def elements_computed(jaxpr):
    """Count the elements that a program's equations produce, or read in the case of windows."""
    total = 0
    for eqn in jaxpr.eqns:
        inner = sum(map(elements_computed, jax.extend.core.jaxprs_in_params(eqn.params)))
        own = sum(v.aval.size for v in eqn.outvars) * np.prod(
            eqn.params.get("window_dimensions", 1)
        )
        total += inner * eqn.params.get("length", 1) + own
    return total


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(
    "geometry",
    [lambda n: (n, 1), lambda n: (n - 1, 1), lambda n: (n // 2, n // 2), lambda n: (n, n * n)],
    ids=["global", "nearly global", "to 2 x 2", "a stride past the image"],
)
def test_the_gradient_of_a_few_large_windows_is_linear_in_the_pixels(name, geometry):
    def work(side):
        window, stride = geometry(side)
        grad = jax.grad(lambda x: getattr(jaxops, name)(x, window, stride=stride).sum())
        return elements_computed(jax.make_jaxpr(grad)(np.ones((2, side, side, 32), "f")).jaxpr)

    assert work(160) < 4.5 * work(80)


@pytest.mark.oldest_jax
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_gradients_keep_the_default_precision_of_the_call(name):
    def loss(x, w):
        with jax.default_matmul_precision("highest"):
            return jnp.sin(getattr(jaxops, name)(x, w)).sum()

    with jax.default_matmul_precision("default"):
        gradients = jax.jit(jax.grad(jax.jit(loss), (0, 1)))
        traced = gradients.trace(*[np.ones((2, 2, 2, 2), "float32")] * 2)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo.(?:convolution|dot_general).*", text)
    assert len(products) == 3 and all("HIGHEST" in line for line in products)
