"""Seeded random shapes, options and dtypes, against NumPy in float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

import jaxops
from tests.support.basics import assert_close, normal, value_and_pullback
from tests.support.reference import f64

pytestmark = pytest.mark.oldest_jax
dtypes = st.sampled_from(["float32", "bfloat16", "float16"])
two_shapes = mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=4, max_dims=3)

BINARY = {
    "add": (jaxops.add, lambda a, b: (a + b, 1, 1)),
    "subtract": (jaxops.subtract, lambda a, b: (a - b, 1, -1)),
    "hadamard": (jaxops.hadamard, lambda a, b: (a * b, b, a)),
    "divide": (jaxops.divide, lambda a, b: (a / b, 1 / b, -a / b**2)),
    "axpy": (lambda x, y: jaxops.axpy(0.5, x, y), lambda x, y: (x / 2 + y, 0.5, 1)),
    "axpby": (lambda x, y: jaxops.axpby(0.5, x, -3, y), lambda x, y: (x / 2 - 3 * y, 0.5, -3)),
}


def summed_to(shape, full):
    full = full.sum(tuple(range(full.ndim - len(shape))))
    return full.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


@pytest.mark.parametrize("name", BINARY)
@settings(max_examples=8)
@given(shapes=two_shapes, a_dtype=dtypes, b_dtype=dtypes)
def test_elementwise_ops_broadcast_and_promote(name, shapes, a_dtype, b_dtype):
    op, truth = BINARY[name]
    a, b = (
        normal("a", shapes.input_shapes[0], a_dtype),
        normal("b", shapes.input_shapes[1], b_dtype),
    )
    g = normal("g", shapes.result_shape, jnp.result_type(a, b))
    y, da, db = truth(f64(a), f64(b))
    want = (y, summed_to(a.shape, f64(g) * da), summed_to(b.shape, f64(g) * db))
    got = value_and_pullback(op, g, a, b)
    chex.assert_trees_all_equal_shapes_and_dtypes(got[0], g)
    assert_close(got, want)


def test_python_scalars_promote_as_in_jax():
    half = jnp.ones(2, jnp.bfloat16)
    chex.assert_type([jaxops.scalar_mul(half, 2.0), jaxops.add(2.0, 3.0) * half], jnp.bfloat16)
    chex.assert_type([jaxops.add(np.arange(2), 1), jaxops.relu(np.arange(2))], jnp.int32)
    chex.assert_type([jaxops.divide(1, 2), jaxops.log(np.arange(2)), jaxops.tanh(1)], jnp.float32)
    assert jaxops.divide(1, 2) == 0.5


def test_an_input_used_twice_gets_both_gradients():
    assert (
        jax.grad(lambda x: jaxops.add(jaxops.scalar_mul(x, 2.0), jaxops.scalar_mul(x, 5.0)))(1.0)
        == 7
    )


@pytest.mark.parametrize("name", ["sum", "min", "max"])
@given(shape=array_shapes(min_dims=0, max_side=5), dtype=dtypes, data=st.data())
def test_reductions(name, shape, dtype, data):
    some_axes = st.sets(st.sampled_from(range(-len(shape), 0))).map(tuple) if shape else st.just(())
    axis = data.draw(st.none() | some_axes)
    x = jnp.round(normal("x", shape, dtype))  # Rounded, so that there are ties.
    want = getattr(np, name)(f64(x), axis, keepdims=True)
    share = (
        np.ones(shape)
        if name == "sum"
        else (f64(x) == want) / np.sum(f64(x) == want, axis, keepdims=True)
    )
    g = normal("g", np.sum(f64(x), axis).shape, dtype)
    got = value_and_pullback(lambda x: getattr(jaxops, name)(x, axis), g, x)
    assert_close(got, (np.reshape(want, g.shape), share * f64(g).reshape(np.shape(want))))


@settings(max_examples=25)
@given(mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4), dtypes)
def test_matmul(shapes, dtype):
    a, b = (
        normal(name, shape, dtype) for name, shape in zip("ab", shapes.input_shapes, strict=True)
    )
    assume(
        (a.ndim == 1) + (b.ndim == 1) == 0 or np.matmul(f64(a), f64(b)).shape == shapes.result_shape
    )
    g = normal("g", shapes.result_shape, dtype)
    want = by_probing(np.matmul, g, a, b)
    assert_close(value_and_pullback(jaxops.matmul, g, a, b), want)


def by_probing(multilinear, g, *args):
    """Return the value and gradients of a function that is linear in each argument."""
    args = [f64(a) for a in args]

    def gradient(i):
        units = np.eye(args[i].size).reshape(args[i].size, *args[i].shape)
        probes = [np.sum(f64(g) * multilinear(*args[:i], unit, *args[i + 1 :])) for unit in units]
        return np.reshape(probes, args[i].shape)

    return multilinear(*args), [gradient(i) for i in range(len(args))]


def windows_of(x, window, stride, padding, dilation=(1, 1), fill=0.0):
    """Return NHWC images as (N, P, Q, C, R, S)."""
    reach = [(w - 1) * d + 1 for w, d in zip(window, dilation, strict=True)]
    if padding == "SAME":
        sizes = zip(x.shape[1:3], stride, reach, strict=True)
        totals = [max((-(-n // s) - 1) * s + r - n, 0) for n, s, r in sizes]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = [np.broadcast_to(p, 2) for p in ((0, 0) if padding == "VALID" else padding)]
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    assume(all(r <= n for r, n in zip(reach, padded.shape[1:3], strict=True)))
    views = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(1, 2))
    return views[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


paddings = pairs(0, 3) | st.tuples(pairs(0, 3), pairs(0, 3)) | st.sampled_from(["SAME", "VALID"])


def in_layout(op, first):
    """Wrap an op so that it takes and gives channels-last arrays but runs channels-first."""
    if not first:
        return op

    def wrapped(x, *w):
        args = [x.transpose(0, 3, 1, 2), *(a.transpose(3, 2, 0, 1) for a in w)]
        return op(*args, channel_axis=1).transpose(0, 2, 3, 1)

    return wrapped


@settings(max_examples=25)
@given(
    pairs(1, 6),
    pairs(1, 3),
    pairs(1, 3),
    paddings,
    pairs(1, 2),
    st.integers(1, 2),
    st.integers(1, 2),
    st.booleans(),
    dtypes,
)
def test_conv2d(size, window, stride, padding, dilation, groups, inputs, first, dtype):
    def truth(x, w):
        views = windows_of(x, window, stride, padding, dilation)
        parts = zip(np.split(views, groups, 3), np.split(w, groups, 3), strict=True)
        return np.concatenate([np.einsum("npqcrs,rsck->npqk", *part) for part in parts], 3)

    x = normal("x", (2, *size, inputs * groups), dtype)
    w = normal("w", (*window, inputs, 3 * groups), dtype)
    g = normal("g", truth(f64(x), f64(w)).shape, dtype)
    op = functools.partial(
        jaxops.conv2d, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    assert_close(value_and_pullback(in_layout(op, first), g, x, w), by_probing(truth, g, x, w))


@pytest.mark.parametrize("name", ["max_pool", "relu_max_pool", "avg_pool"])
@settings(max_examples=15)
@given(pairs(1, 8), pairs(1, 4), pairs(1, 4), paddings, st.booleans(), dtypes)
@example((20, 19), (16, 17), (1, 2), (1, 2), False, "float32")  # Too many cells to unroll.
@example((5, 6), (2, 2), (2, 2), "VALID", True, "bfloat16")
def test_pools(name, size, window, stride, padding, first, dtype):
    x = jnp.round(2 * normal("x", (2, *size, 2), dtype))
    views = windows_of(f64(x), window, stride, padding, fill=0 if name == "avg_pool" else -np.inf)
    sources = windows_of(np.arange(x.size).reshape(x.shape), window, stride, padding, fill=-1)
    g = normal("g", views.shape[:4], dtype)
    y, dx = np.zeros(g.shape), np.zeros(x.size + 1)
    for at, weight in np.ndenumerate(f64(g)):
        if name == "avg_pool":
            y[at] = views[at].mean()
            np.add.at(dx, sources[at], weight / views[at].size)
        else:
            floor = 0 if name == "relu_max_pool" else float(jnp.finfo(dtype).min)
            y[at] = max(views[at].max(), floor)
            dx[sources[at].flat[views[at].argmax()]] += weight * (y[at] > floor)
    op = functools.partial(getattr(jaxops, name), window=window, stride=stride, padding=padding)
    got = value_and_pullback(in_layout(op, first), g, x)
    np.testing.assert_allclose(f64(got[0]), y, rtol=float(jnp.finfo(dtype).eps))
    assert_close(got[1], dx[:-1].reshape(x.shape))


@given(array_shapes(max_side=40, max_dims=2), st.sampled_from([-1, 0, None]), dtypes)
def test_quantize_matches_numpy_bit_for_bit(shape, axis, dtype):
    x = normal("x", shape, dtype)
    exact = np.asarray(x).astype(np.float32)
    scale = np.abs(exact).max(axis, keepdims=True) / np.float32(127)
    want = jaxops.Quantized(np.rint(exact / scale).astype(np.int8), scale)
    chex.assert_trees_all_equal(jaxops.quantize(x, axis), want, strict=True)


def test_quantize_rounds_ties_to_even_and_zeros_to_zero():
    halves = np.arange(-126.5, 127, dtype=np.float32)
    steps = np.array([[1], [3], [7], [41], [0]], np.float32)
    q = jaxops.quantize(steps * np.float32([*halves, 127]))
    np.testing.assert_array_equal(q.values[:, :-1], np.rint(halves) * (steps > 0))
    np.testing.assert_array_equal(q.scale, steps)


def test_stored_int8_weights_pass_gradients_to_the_input_and_the_scale():
    x, g, q = (
        normal("x", (2, 5, 8)),
        normal("g", (2, 5, 3)),
        jaxops.quantize(normal("w", (8, 3)), 0),
    )
    got = value_and_pullback(
        lambda x, s: jaxops.hybrid_dense(x, q._replace(scale=s)), g, x, q.scale
    )
    assert_close(got, by_probing(lambda x, s: x @ (f64(q.values) * s), g, x, q.scale), 0.01)


@given(two_shapes, dtypes)
def test_transform_and_reduce_follow_python(shapes, dtype):
    a, b = (
        normal(name, shape, dtype) for name, shape in zip("ab", shapes.input_shapes, strict=True)
    )
    wide = np.broadcast_arrays(f64(a), f64(b))
    y = jaxops.transform(lambda a, b: jax.lax.cond(a > b, lambda: a * a - b, lambda: b), a, b)
    assert_close(y, np.where(wide[0] > wide[1], wide[0] ** 2 - wide[1], wide[1]))
    want = 1.0
    for p, q in zip(*map(np.ravel, wide), strict=True):
        want = want / 2 + p * q
    total = jaxops.reduce(lambda p, q, acc: acc / 2 + p * q, a, b, init=1)
    chex.assert_type([y, total], jnp.dtype(dtype))
    assert_close(total, want)


@pytest.mark.parametrize(
    ("a", "b", "tol", "equal"),
    [
        ([1.0, 2.0], [1.5, 2.0], 0.5, True),
        ([1.0, 2.0], [1.5, 2.0], 0.49, False),
        ([np.inf], [np.inf], 0, True),
        ([np.nan], [np.nan], np.inf, False),
        ([], [], 0, True),
        (np.uint8([3]), np.uint8([5]), 2, True),
        (np.int8([-128]), np.int8([127]), 254, False),
        (np.int32([2**31 - 1]), np.int32([-(2**31)]), 1, False),
        (np.uint32([2**32 - 1]), np.int32([-1]), 2**31 - 1, False),
        (np.uint8([44]), 300, 0, False),
        (np.uint8([2]), np.int8([-3]), 5, True),
        (np.int32([2**30]), np.int32([2**30 + 1]), 0.5, False),
    ],
)
def test_equals(a, b, tol, equal):
    assert jaxops.equals(np.asarray(a), b if np.isscalar(b) else np.asarray(b), tol) == equal


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("bfloat16", 0, 1), ("int8", -128, 128), ("uint32", 0, 2**32)]
)
def test_rand_is_uniform_over_its_range(dtype, low, high):
    x = jaxops.rand(jax.random.key(0), (100, 200), dtype)
    assert x.dtype == dtype and f64(x).max() < high
    counts, _ = np.histogram(f64(x), bins=4, range=(low, high))
    np.testing.assert_allclose(counts, 5000, rtol=0.05)


def test_empty_batches_work():
    image, w, stats = jnp.zeros((0, 4, 4, 2)), jnp.ones((3, 3, 2, 2)), jaxops.RunningStats.init(2)

    def network(image, w):
        y = jaxops.conv2d(image, w, padding=1)
        y, _ = jaxops.batch_norm(
            y, w[0, 0, 0], w[0, 0, 1], stats, training=False, activation="relu"
        )
        y = jaxops.avg_pool(jaxops.max_pool(y, 2), 2)
        return jaxops.sum(jaxops.hybrid_dense(y, w[0, 0], activation="tanh"))

    total, grads = value_and_pullback(network, 1.0, image, w)
    assert total == 0 and not grads[1].any()


def saved_by(function, *args):
    return sorted(
        (a.dtype.name, a.size) for a in jax.tree.leaves(jax.vjp(function, *args)[1]) if a.size > 16
    )


def test_rules_save_only_what_they_need():
    x, stats = normal("x", (2, 8, 8, 4)), jaxops.RunningStats.init(4)
    for linear in (
        lambda x: jaxops.scalar_mul(x, 2.0),
        jaxops.sum,
        lambda x: jaxops.avg_pool(x, 2),
    ):
        assert saved_by(linear, x) == []
    assert saved_by(lambda a: jaxops.conv2d(a, x[:1, :1, :4]), x) == []
    assert saved_by(jaxops.relu, x) == [("bool", 512)]
    assert saved_by(lambda x: jaxops.max_pool(x, 2), x) == [("uint8", 128)]
    assert saved_by(jaxops.tanh, x) == [("float32", 512)]
    norm = functools.partial(jaxops.batch_norm, stats=stats, training=True, activation="relu")
    assert saved_by(lambda *args: norm(*args)[0], x, *stats) == [("float32", 512)]
