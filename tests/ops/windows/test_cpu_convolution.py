"""The forms that convolution takes on a CPU: shifted slices, matrix products and Winograd's."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export

import jaxops
from jaxops._ops.windows.geometry import Slide
from tests.support.basics import assert_close, normal, value_and_pullback
from tests.support.convolutions import passes_in_float64
from tests.support.reference import f64
from tests.support.sharded_steps import mesh_for


def truth(g, x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    axes = zip(x.shape[1:3], w.shape[:2], stride, dilation, padding, strict=True)
    want = passes_in_float64({"x": x, "w": w, "y": g}, [Slide(*a, *pads) for *a, pads in axes])
    return want["y"], (want["x"], want["w"])


def case(x_shape, w_shape, dtype="float32", fast_math=False, **options):
    x, w = normal("x", x_shape, dtype), normal("w", w_shape, dtype)

    def op(x, w, **more):
        with jaxops.fast_math() if fast_math else contextlib.nullcontext():
            return jaxops.conv2d(x, w, groups=x_shape[3] // w_shape[2], **options, **more)

    g = normal("g", jax.eval_shape(op, x, w).shape, dtype)
    return op, (g, x, w), truth(g, x, w, **options)


def convolutions_for(platform, op, *args):
    traced = jax.jit(functools.partial(value_and_pullback, op)).trace(*args)
    return traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.convolution")


DEPTHWISE = {
    "3 x 3": ((2, 16, 6, 3), (3, 3, 1, 3), {"padding": ((1, 1), (1, 1))}),
    "strided, two filters a channel, in bfloat16": (
        (2, 9, 8, 2),
        (5, 3, 1, 4),
        {"stride": (2, 3), "padding": ((2, 1), (0, 4)), "dtype": "bfloat16"},
    ),
    "dilated and strided": ((1, 11, 12, 2), (3, 2, 1, 2), {"stride": (2, 4), "dilation": (3, 2)}),
    "a stride past the image": ((2, 3, 2, 2), (2, 1, 1, 2), {"stride": (5, 2)}),
    "padding past the window": ((1, 2, 3, 2), (1, 2, 1, 2), {"padding": ((2, 1), (3, 4))}),
    "only padding": ((1, 1, 2, 2), (2, 2, 1, 2), {"dilation": (2, 1), "padding": ((1, 1), (0, 0))}),
    "a large window on a wide image": ((1, 5, 70, 2), (4, 4, 1, 2), {}),
    "too many taps to unroll": (
        (1, 12, 40, 2),
        (5, 27, 1, 2),
        {"stride": (1, 2), "padding": ((0, 3), (5, 0))},
    ),
}


@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise(name):
    x_shape, w_shape, options = DEPTHWISE[name]
    op, args, want = case(x_shape, w_shape, **options)
    assert_close(value_and_pullback(op, *args), want)


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 7, 9, 2), (3, 2, 1, 6), {"stride": (2, 1), "dilation": (1, 2)}),
        ((2, 9, 12, 3), (4, 4, 1, 3), {"stride": (2, 3), "dilation": (2, 2)}),
        ((2, 19, 22, 32), (3, 3, 32, 33), {"fast_math": True}),
    ],
)
def test_channels_first(x_shape, w_shape, options):
    op, args, want = case(x_shape, w_shape, **options)

    def first(x, w):
        y = op(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), channel_axis=1)
        return y.transpose(0, 2, 3, 1)

    assert_close(value_and_pullback(first, *args), want)


def test_an_infinite_gradient_reaches_only_its_own_window():
    g = np.zeros((1, 2, 2, 2), "f")
    g[0, 1, 1, 0] = np.inf
    dx = jaxops.conv2d_backward_data(np.ones((3, 3, 1, 2)), g, (1, 6, 6, 2), stride=2, groups=2)
    want = np.zeros(dx.shape)
    want[0, 2:5, 2:5, 0] = np.inf
    np.testing.assert_array_equal(dx, want)


PRODUCTS = {
    "1 x 1, in pieces": ((4, 32, 24, 16), (1, 1, 16, 12), {}),
    "1 x 1, whole": ((4, 3, 4, 100), (1, 1, 100, 120), {}),
    "a small image": (
        (4, 2, 5, 64),
        (3, 3, 64, 48),
        {"stride": (1, 2), "dilation": (1, 2), "padding": ((1, 1), (3, 1))},
    ),
    "patches": ((4, 29, 30, 3), (3, 4, 3, 20), {"stride": (2, 2), "padding": ((1, 0), (2, 1))}),
    "groups": ((4, 14, 12, 12), (3, 3, 4, 18), {"padding": ((1, 1), (0, 2))}),
    "rows and columns": (
        (4, 14, 25, 12),
        (3, 4, 12, 10),
        {"stride": (1, 2), "dilation": (2, 1), "padding": ((3, 0), (1, 2))},
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    x_shape, w_shape, options = PRODUCTS[name]
    op, args, want = case(x_shape, w_shape, **options)
    assert_close(value_and_pullback(op, *args), want)
    assert convolutions_for("cuda", op, *args) == 3


def test_many_strided_filters_for_each_channel_do_not_copy_the_input_for_each():
    op = functools.partial(jaxops.conv1d, stride=256, groups=2)
    x, w = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(8, 160_000, 2), (1024, 1, 512)])
    both = jax.jit(functools.partial(value_and_pullback, op))
    compiled = both.lower(jax.eval_shape(op, x, w), x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200e6


SAME = {"padding": ((1, 1), (1, 1)), "fast_math": True}
WINOGRAD = {
    "whole tiles": ((4, 16, 12, 32), (3, 3, 32, 40), SAME),
    "ragged tiles": ((4, 9, 15, 36), (3, 3, 36, 32), SAME | {"padding": ((0, 4), (3, 0))}),
    "many channels": ((10, 7, 7, 512), (3, 3, 512, 64), SAME),
    "bfloat16": ((4, 16, 12, 32), (3, 3, 32, 40), SAME | {"dtype": "bfloat16"}),
}


@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd(name):
    x_shape, w_shape, options = WINOGRAD[name]
    op, args, want = case(x_shape, w_shape, **options)
    assert_close(value_and_pullback(op, *args), want)
    assert [convolutions_for(platform, op, *args) for platform in ("cpu", "cuda")] == [0, 3]


def test_winograd_keeps_its_digits_over_many_positive_pixels():
    op, (g, x, w), _ = case((4, 56, 56, 32), (3, 3, 32, 32), **SAME)
    x = np.abs(x) + 1
    assert_close(value_and_pullback(op, g, x, w), truth(g, x, w, padding=SAME["padding"]))


@pytest.mark.parametrize(
    ("fast_math", "precision", "reached"),
    [(False, None, 9), (True, None, 16), (True, "highest", 9)],
)
def test_a_nan_stays_in_its_windows_or_under_fast_math_in_its_tile(fast_math, precision, reached):
    op, (_, x, w), _ = case(*WINOGRAD["whole tiles"][:2], **SAME | {"fast_math": fast_math})
    clean, x = op(x, w, precision=precision), np.array(x)
    x[1, 5, 5, 0] = np.nan
    y = np.asarray(op(x, w, precision=precision))
    assert np.isnan(y[1, 4:8, 4:8, 0]).sum() == reached == np.isnan(y[..., 0]).sum()
    np.testing.assert_array_equal(y[~np.isnan(y)], np.asarray(clean)[~np.isnan(y)])


def test_only_the_cpu_goes_without_a_depthwise_convolution():
    op, args, _ = case((2, 12, 12, 3), (3, 3, 1, 3))
    assert [convolutions_for(platform, op, *args) for platform in ("cpu", "cuda")] == [0, 3]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    "name",
    [*sorted(PRODUCTS.keys() - {"1 x 1, whole"}), "depthwise", "winograd"],
)
def test_transformations_at_sizes_that_the_op_table_does_not_reach(name):
    x_shape, w_shape, options = {
        "depthwise": ((4, 16, 2, 2), (7, 2, 1, 4), {}),
        "winograd": ((4, 26, 24, 32), (3, 3, 32, 32), SAME),
        **PRODUCTS,
    }[name]
    op, (g, x, w), (y, (dx, dw)) = case(x_shape, w_shape, **options)
    both = functools.partial(value_and_pullback, op)

    @jax.jit
    def transformed(g, x, w):
        each = jax.vmap(both, (0, 0, None))(g[:, None], x[:, None], w)[1][1]
        transposed = jax.linear_transpose(jax.vjp(op, x, w)[1], g)((x, w))
        return each.sum(0), jax.jvp(op, (x, w), (x, w))[1], transposed

    assert_close(transformed(g, x, w), (dw, 2 * y, 2 * y))

    (batch,) = export.symbolic_shape("b")
    types = [jax.ShapeDtypeStruct((batch, *a.shape[1:]), jnp.float32) for a in (g, x)]
    assert_close(export.export(jax.jit(both))(*types, w).call(g, x, w), (y, dx, dw))

    for mode in ("auto", "explicit"):
        with jax.set_mesh(mesh_for(mode, jax.devices("cpu"))):
            placed = map(jax.device_put, jax.device_get((g, x, w)), (P("batch"), P("batch"), P()))
            assert_close(jax.device_get(both(*placed)), (y, dx, dw))


@pytest.mark.parametrize(
    ("rows", "dtype"), [((4, 24, 24), "float32"), ((4, 521), "float32"), ((2048,), "bfloat16")]
)
def test_a_dense_layers_gradient_over_many_rows(rows, dtype):
    x, w, g = (
        normal("x", (*rows, 6), dtype),
        normal("w", (6, 5), dtype),
        normal("g", (*rows, 5), dtype),
    )
    y, dx = f64(x) @ f64(w), f64(g) @ f64(w).T
    dw = f64(x).reshape(-1, 6).T @ f64(g).reshape(-1, 5)
    both = functools.partial(value_and_pullback, jaxops.matmul)
    assert_close(both(g, x, w), (y, (dx, dw)))

    def filter_gradient(g, x):
        return both(g, x, w)[1][1]

    pairs = jnp.stack([g, -g]), jnp.stack([x, x])
    assert_close(jax.vmap(filter_gradient)(*pairs), np.stack([dw, -dw]))
    assert_close(jax.jvp(filter_gradient, (g, x), (g, x))[1], 2 * dw)

    for mode in ("auto", "explicit"):
        with jax.set_mesh(mesh_for(mode, jax.devices("cpu"))):
            placed = map(jax.device_put, jax.device_get((g, x, w)), (P("batch"), P("batch"), P()))
            assert_close(jax.device_get(both(*placed)), (y, (dx, dw)))

    mesh = mesh_for("auto", jax.devices("cpu"))
    specs = {"in_specs": (P("batch"), P("batch"), P()), "out_specs": P()}
    on_each = jax.shard_map(lambda *args: both(*args)[1][1], mesh=mesh, **specs)
    copies = [np.concatenate([a] * mesh.size) for a in (g, x)]
    assert_close(jax.jit(on_each)(*copies, np.asarray(w)), mesh.size * dw)
