"""Users' own `jax.numpy` code, on arrays in their own order and on channels-first images."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import jaxops
from tests.support.exporting import as_model, exported, normal, run

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, MIX, TABLE = normal(3, 4, 5, 6), normal(1, 1, 6, 6) / 2, normal(7, 2)
GAINS = normal(1, 1, 1, 6)


def arithmetic(x):
    small, positive, whole = jnp.tanh(x) * 0.9, jnp.abs(x) + 0.1, (3 * x).astype(jnp.int32)
    unary = "sin cos sinh cosh arctan arcsinh exp exp2 expm1 cbrt sign floor ceil round square"
    return [
        [getattr(jnp, name)(x) for name in unary.split()],
        [f(small) for f in (jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh, lax.erf, lax.erfc)],
        [f(positive) for f in (jnp.log, jnp.log2, jnp.log10, jnp.log1p, jnp.sqrt, lax.rsqrt)],
        [jnp.log1p(x * 1e-6), jnp.expm1(x * 1e-6), lax.round(jnp.floor(x) + 0.5)],
        [x**3, positive**-2, positive**x, 2 / positive, 1 - x, x % 0.7, x // 0.7, -x],
        [jnp.arctan2(x, x[::-1]), jnp.hypot(x, 1), jnp.logaddexp(x, 0.3), jnp.clip(x, -1, GAINS)],
        [whole // 2, whole % 3, whole & 5, ~whole, whole.astype(jnp.int8) * 2, whole != 1],
        [(x > 0) & ~(x >= 1) | (x <= -1) ^ (x < 2), jnp.where(x > 0, x > 1, x < -1)],
        [jnp.nan_to_num(jnp.log(x), neginf=0), jnp.isfinite(1 / jnp.floor(x))],
        [jax.nn.softmax(x), jax.nn.log_softmax(x, 1), jax.nn.selu(x), jax.nn.glu(x)],
        [jnp.log(jax.nn.sigmoid(15 * x))],
        [x * jnp.sin(jnp.arange(6.0))[None, None, None], x + jax.scipy.special.gammaln(4.0)],
    ]


def reductions(x):
    return [
        [f(x, axis) for f in (jnp.sum, jnp.max, jnp.mean) for axis in (None, 0, -1, (1, 2))],
        [x.min(1), x.prod(2), x.std((1, 3)), x.argmax(-1), x.argmin(1), (x > 0).sum(1)],
        [(x > 1).any(-1), (x > -1).all((1, 2)), jnp.linalg.norm(x, axis=(1, 2), keepdims=True)],
        [x.cumsum(2), lax.cumsum(x, 3, reverse=True), x - x.mean(-1, keepdims=True)],
        [jnp.sort(x), jnp.argsort(jnp.round(x), 1), lax.top_k(x, 2), jnp.median(x, 2)],
    ]


def shapes(x):
    n = x.shape[0]
    return [
        [x.reshape(n, -1), x.reshape(-1, 6), x.reshape(n, 2, 10, 3, 2), x.reshape(2 * n, 60)],
        [x.transpose(3, 0, 2, 1), x[:, None, ..., None], x[:, :1].squeeze(1), x.T.ravel()],
        [jnp.concatenate([x, 2 * x, jnp.ones_like(x)], axis) for axis in (0, 1, 3)],
        [jnp.stack([x, -x], 2), jnp.unstack(x, axis=1), jnp.split(x, [2], -1)],
        [jnp.tile(x, (2, 1, 2, 1)), jnp.repeat(x, 2, 1), jnp.roll(x, 2, 2), jnp.flip(x)],
        [jnp.broadcast_to(x[:, :1, :1], x.shape), jnp.zeros((n, 2)), jnp.arange(n) / n],
        [x[::2], x[1:], x[:2], jnp.ones(n * n), jnp.ones(n % 2)],
        [x[:, :, None] * x[:, None], x.reshape(-1)[:, None] * x[:, 0, 0, 0][None], jnp.tril(x)],
        [jnp.pad(x, ((0, 0), (1, 2), (3, 0), (0, 0)), m) for m in ("edge", "reflect", "wrap")],
        [jnp.pad(x, 1, constant_values=2), lax.pad(x, 1.0, [(0, 0, 0), *[(-1, 2, 1)] * 3])],
        [jax.image.resize(x, (n, 8, 7, 6), method) for method in ("nearest", "linear")],
    ]


def indexing(x):
    best, rows = x.argmax(-1), jnp.arange(x.shape[0])
    start = best[0, 0, 0]
    return [
        [x[:, 1], x[..., -1], x[:, ::2, 1::2], x[..., ::-1], x[:, 1:3, None, :, 2], x[0], x[-1]],
        [x[:, np.array([3, 0, 0])], x[:, np.array([0, 1]), np.array([4, 2])], x[:, :0]],
        [jnp.asarray(TABLE)[best], jnp.take(TABLE, 2 * best - 9, 0), jax.nn.one_hot(best, 6)],
        [jnp.take_along_axis(x, best[..., None], -1), x[rows, 0, best[:, 0, 0] % 5]],
        [lax.dynamic_slice_in_dim(x, start, 3, 2), jnp.diagonal(x, 0, 1, 2)],
        [lax.dynamic_update_slice_in_dim(x, x[:, :, :2] + 1, start, 2)],
        [x.at[:, 0].set(1), x.at[:, 1:3, 2].add(x[:, :2, 0]), x.at[..., ::2].multiply(3)],
        [x.at[:, np.array([1, 1])].add(1), x.at[:, start].max(0, mode="clip")],
    ]


def products(x):
    tokens = x.reshape(x.shape[0], 20, 6)
    return [
        [x @ normal(6, 3), x @ normal(6), jnp.tensordot(x, normal(5, 4, 2), ((1, 2), (1, 0)))],
        [jnp.einsum("oh,nhwc->nowc", normal(2, 4), x), jnp.einsum("nhwc,nhwd->ncd", x, x)],
        [jnp.einsum("nhwc,mhwc->nm", x, x), jnp.einsum("nhwc,hwc->nc", x, normal(4, 5, 6))],
        [jax.nn.dot_product_attention(x, x, x, is_causal=True), tokens @ tokens.mT],
        [(x > 0).astype(jnp.int32) @ np.arange(12).reshape(6, 2), (x @ normal(6, 6) + 1) * GAINS],
    ]


def windows(x):
    def convolved(window, strides, padding, spread, dilation, groups=1):
        w, layouts = normal(*window, 6 // groups, 4), ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, w, strides, padding, spread, dilation, layouts, groups)
        return (y - 1) * normal(1, 1, 1, 4)

    def pooled(start, add, window, padding="VALID", **options):
        return lax.reduce_window(x, start, add, window, (1, 1, 2, 1), padding, **options)

    return [
        convolved((2, 3), (2, 1), ((-1, 2), (0, 3)), (1, 1), (2, 1)),
        convolved((2, 3), (2, 1), ((3, 5), (-1, 0)), (2, 3), (1, 2), groups=2),
        pooled(-np.inf, lax.max, (1, 2, 3, 1), "SAME"),
        pooled(np.inf, lax.min, (1, 1, 2, 3), window_dilation=(1, 1, 2, 1)),
        pooled(0.0, lax.add, (1, 2, 2, 1), [(0, 0), (3, 1), (-1, 0), (0, 1)]),
        pooled(0.0, lax.add, (1, 2, 2, 2), base_dilation=(1, 2, 1, 1)),
    ]


def control(x):
    def step(carry, row):
        carry = jnp.tanh(carry @ MIX[0, 0] + row)
        return carry, carry.sum(-1)

    return [
        [lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=r) for r in (False, True)],
        [lax.fori_loop(0, 3, lambda i, y: y * i + x[:, i], x[:, 0]), jax.checkpoint(jnp.sin)(x)],
        [lax.cond(x.sum() > s, jnp.sin, jnp.cos, x) for s in (-1e3, 1e3)],
        [lax.switch(x[0, 0, 0].argmax() % 3, [jnp.sin, jnp.cos, jnp.exp], x)],
        [jax.vmap(lambda image: image / image.max())(x), lax.stop_gradient(x)],
        [x + jax.random.normal(jax.random.key(0), (1, 1, 1, 6))],
    ]


@pytest.mark.parametrize(
    "function",
    [arithmetic, reductions, shapes, products, windows]
    + [pytest.param(f, marks=pytest.mark.every_jax) for f in (indexing, control)],
)
def test_onnx_runtime_computes_what_jax_does(tmp_path, function):
    def both(x):
        return function(x), function(jaxops.conv2d(x, np.eye(6, dtype=np.float32)[None, None]))

    exported(tmp_path, as_model(both), None, X, 1e-5)


@pytest.mark.next_jax
def test_calls_of_every_kind_are_opened(tmp_path):
    """The scan runs forward, since JAX 0.12.2 ignores `reverse` under `jax_scan3`."""
    dense = jaxops.nn.Dense(MIX[0, 0], MIX[0, 0, 0], "relu")

    def step(carry, row):
        y = jax.checkpoint(dense.apply)(carry[0] + jax.nn.softplus(row))
        return (y, lax.cond(y.sum() > 0, jnp.sin, jnp.cos, carry[1])), y

    def function(x):
        return lax.scan(step, (x[:, 0], x[:, 1]), x.swapaxes(0, 1))

    assert exported(tmp_path, as_model(function), None, X)["Relu"] == X.shape[1]


def test_integers_at_their_limits_are_jaxs(tmp_path):
    def limits(x):
        whole, wild = (3 * x).astype(jnp.int32), [200 * x, 1e10 * x, jnp.log(x)]
        return [
            [y.astype(dtype) for y in wild[1:] for dtype in (jnp.int8, jnp.int32, jnp.uint32)],
            [wild[0].astype(jnp.uint8), jnp.array([-1.0, 300.0]).astype(jnp.uint8)],
            [7 // whole, 7 % whole, lax.rem(whole[::-1], whole), 7 // whole.astype(jnp.uint8)],
            [-(pixels := whole.astype(jnp.uint8)), pixels @ pixels.mT, (x > 0) > (x > 1)],
            [jnp.clip(whole.astype(jnp.int16), -1, 2), whole.astype(jnp.int8) ** 3, ~pixels],
        ]

    exported(tmp_path, as_model(limits), None, X, 0)


def test_the_similarities_within_a_batch_can_be_scaled(tmp_path):
    exported(tmp_path, as_model(lambda x: x @ x.T / 2 + 1), None, normal(3, 4))


def test_threads_lose_no_update_of_a_histogram(tmp_path):
    counted = as_model(lambda x: jnp.zeros((3, 64)).at[x].add(1, mode="clip"))
    x = np.arange(90_000, dtype=np.int32) % 3
    jaxops.nn.export_onnx(path := tmp_path / "model.onnx", counted, None, x)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(path, options)
    for _ in range(5):
        np.testing.assert_array_equal(session.run(None, {"input": x})[0], 30_000)


def test_a_layer_gets_the_half_precision_that_it_was_written_for(tmp_path):
    w = normal(2, 4, 1, 1).astype(jnp.bfloat16)
    model = as_model(lambda x: lax.conv(x, w, (1, 1), "VALID"))
    jaxops.nn.export_onnx(path := tmp_path / "model.onnx", model, None, X.astype(jnp.bfloat16))
    want = np.einsum("nchw,oc->nohw", X, w[..., 0, 0].astype(np.float32))
    np.testing.assert_allclose(run(path, X)[0], want, atol=1e-5, strict=True)


def test_small_values_keep_their_digits(tmp_path):
    def tails(x):
        s, gated = jax.nn.sigmoid(x - 20), jaxops.silu(x - 30)
        return [
            [s, s / s.sum(-1, keepdims=True), s / (s.max() + 1e-9), jnp.log(s), 1e9 * s + 1],
            [gated / gated.mean(), jaxops.sigmoid(x - 60), jnp.tanh(1e-8 * x), lax.erf(1e-8 * x)],
            [lax.erfc(x + 4), jax.nn.softplus(x - 30), jax.nn.mish(x - 30)],
            [jax.nn.gelu(x - 7, approximate=False), jaxops.gelu(x - 7, approximate=False)],
            [jax.nn.elu(1e-6 * x), jax.nn.log_sigmoid(x + 30), jnp.sinh(1e-8 * x)],
        ]

    jaxops.nn.export_onnx(path := tmp_path / "model.onnx", as_model(tails), None, X)
    wanted = jax.tree.leaves_with_path(jax.jit(tails)(X))
    for got, (name, want) in zip(run(path, X), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=5e-5, err_msg=str(name))


def test_whole_numbers_stay_whole(tmp_path):
    def counts(x):
        sums = [
            lax.reduce_window(x, 0.0, lax.add, w, (1,) * 4, "SAME")
            for w in [(1, 7, 7, 1), (1, 1, 3, 3), (3, 1, 1, 1)]
        ]
        return [*sums, jnp.round(sums[0] / 2), x**5, x.astype(jnp.int32) ** 9, x.cumsum(1)]

    exported(tmp_path, as_model(counts), None, np.round(6 * normal(3, 9, 9, 4)).clip(-20, 20), 0)


def test_a_filter_that_counts_is_divided_after_it_has_counted(tmp_path):
    share = as_model(lambda x: jaxops.conv2d(x, np.ones((7, 7, 1, 1), np.float32)) / 49)
    jaxops.nn.export_onnx(path := tmp_path / "model.onnx", share, None, np.ones((1, 9, 9, 1), "f"))
    np.testing.assert_array_equal(run(path, np.ones((2, 9, 9, 1), "f"))[0], 1)
