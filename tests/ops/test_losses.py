"""The losses, against optax in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxops
from tests.support.basics import KERNELS, assert_close, normal, x64
from tests.support.losses import in_chunks, products_in
from tests.support.reference import relative_error

OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-2, "soft_cap": 5.0}
LABELS = np.array([[3, -1, 0, 36, 7, 7, -100], [1, 2, 30, -1, 5, 0, 9]], np.int32)


def optax_loss(logits, labels, label_smoothing=0.0, z_loss=0.0, soft_cap=None):
    logits = soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, label_smoothing))
    return jnp.where(labels < 0, 0, losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2)


def optax_head(x, w, labels, bias=None, weights=1.0, reduction="mean", **options):
    logits = x @ w if bias is None else x @ w + jnp.expand_dims(bias, range(labels.ndim))
    losses = weights * optax_loss(logits, labels, **options)
    totals = {"none": losses, "sum": losses.sum()}
    return totals.get(reduction, losses.sum() / (weights * (labels >= 0)).sum())


def with_grads(function, scale=1.0):
    def both(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(
            scale * (2 + jnp.cos(jnp.arange(y.size, dtype=y.dtype))).reshape(y.shape)
        )

    return jax.jit(both)


def in_float64(function, *args):
    with x64():
        return jax.device_get(function(*(np.asarray(a, np.float64) for a in args)))


def head_arguments(dtype="float32"):
    x, w = normal("x", (*LABELS.shape, 16), dtype), normal("w", (16, 37), dtype) / 2
    return x, w, normal("bias", 37), 1 + abs(normal("weights", LABELS.shape))


def head(loss, **options):
    return lambda x, w, bias, weights: loss(x, w, LABELS, bias, weights=weights, **options)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        pytest.param("bfloat16", OPTIONS, marks=[pytest.mark.every_jax, pytest.mark.next_jax]),
        ("float16", {"label_smoothing": 0.2}),
    ],
)
def test_a_loss_has_float32s_accuracy_and_its_gradient_one_rounding(dtype, options):
    logits = 3 * normal("logits", (*LABELS.shape, 37), dtype)
    got = with_grads(lambda z: jaxops.cross_entropy(z, LABELS, **options))(logits)
    assert (got[0].dtype, got[1][0].dtype) == ("float32", dtype)
    assert_close(got, in_float64(with_grads(lambda z: optax_loss(z, LABELS, **options)), logits))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("reduction", ["mean", pytest.param("none", marks=pytest.mark.slow)])
def test_the_kernels_give_the_same(kernel, reduction):
    """A mean in chunks runs one kernel for both passes, and whole logits run one for each."""
    args, options = head_arguments(), OPTIONS | {"reduction": reduction}
    with in_chunks(1100 if reduction == "mean" else 2**30):
        ours = with_grads(head(jaxops.linear_cross_entropy, implementation=kernel, **options))
        got = ours(*args)
    assert_close(got, in_float64(with_grads(head(optax_head, **options)), *args))


def test_large_logits_lose_no_digits():
    logits, options = 1e6 + normal("logits", (*LABELS.shape, 37)), {"label_smoothing": 0.1}
    got = with_grads(lambda z: jaxops.cross_entropy(z, LABELS, **options))(logits)
    assert_close(got, in_float64(with_grads(lambda z: optax_loss(z, LABELS, **options)), logits))


def test_ignored_rows_forbidden_classes_and_labels_beyond_the_last(implementation):
    inf, nan = np.inf, np.nan
    logits = np.float32([[nan, inf, 0], [-inf, -inf, -inf], [0, -inf, 0], [0, -inf, 0], [1, 2, 3]])

    @jax.jit
    def results(z, smoothing):
        def loss(z):
            options = {"label_smoothing": smoothing, "implementation": implementation}
            return jaxops.cross_entropy(z, np.int8([-1, -7, 0, 1, 3]), **options)

        gradient = jax.grad(lambda z: loss(z).sum())
        return loss(z), gradient(z), jax.grad(lambda z: jnp.sin(gradient(z)).sum())(z)

    losses, gradient, curvature = results(logits, 0.0)
    np.testing.assert_allclose(losses, [0, 0, np.log(2), inf, nan], rtol=1e-6)
    want = [[0, 0, 0], [0, 0, 0], [-0.5, 0, 0.5], [0.5, -1, 0.5], [nan] * 3]
    np.testing.assert_allclose(gradient, want, rtol=1e-6)
    assert not curvature[:2].any()


def test_no_label_wraps_around():
    logits, loss = np.zeros((2, 300), np.float32), jax.jit(jaxops.cross_entropy)
    np.testing.assert_allclose(loss(logits, np.uint8([255, 0])), [np.log(300)] * 2, rtol=1e-6)
    assert np.isnan(loss(logits, np.uint32([2**32 - 1, 300]))).all()
    with x64():
        np.testing.assert_array_equal(loss(logits, np.int64([2**32, -(2**32)])), [np.nan, 0])


@pytest.mark.parametrize(
    ("reduction", "chunk_bytes"),
    [
        ("mean", 2**30),
        ("sum", 800),
        pytest.param("mean", 1100, marks=[pytest.mark.every_jax, pytest.mark.next_jax]),
        pytest.param("none", 1100, marks=[pytest.mark.every_jax, pytest.mark.next_jax]),
    ],
)
def test_a_head_gives_the_loss_of_its_logits(reduction, chunk_bytes):
    args, options = head_arguments(), OPTIONS | {"reduction": reduction}
    with in_chunks(chunk_bytes):
        got = with_grads(head(jaxops.linear_cross_entropy, **options))(*args)
    assert_close(got, in_float64(with_grads(head(optax_head, **options)), *args))


@pytest.mark.slow
def test_each_rows_loss_has_second_derivatives_in_chunks():
    def curvature(loss):
        def total(*args):
            return jnp.sin(head(loss, reduction="none")(*args)).sum()

        return jax.jit(lambda *args: jax.jvp(jax.grad(total, (0, 1, 2, 3)), args, args))

    with in_chunks(1100):
        got = curvature(jaxops.linear_cross_entropy)(*head_arguments())
    assert_close(got, in_float64(curvature(optax_head), *head_arguments()), 1e-4)


@pytest.mark.parametrize("chunk_bytes", [2**30, 1100])
def test_an_ignored_row_may_hold_anything_and_no_rows_give_zero(chunk_bytes):
    x, w, _, weights = head_arguments()

    @jax.jit
    def both(x, weights, labels):
        loss = functools.partial(jaxops.linear_cross_entropy, weights=weights)
        return jax.value_and_grad(loss, (0, 1))(x, w, labels)

    spoilt = jnp.where(LABELS[..., None] < 0, np.nan, x), jnp.where(LABELS < 0, np.inf, weights)
    with in_chunks(chunk_bytes):
        assert_close(both(*spoilt, LABELS), both(x, weights, LABELS))
    for nothing in both(x, weights, 0 * LABELS - 1), both(x, 0 * weights, LABELS):
        assert not any(a.any() for a in jax.tree.leaves(nothing))


@pytest.mark.parametrize("chunk_bytes", [2**30, 1100])
def test_a_row_of_no_weight_may_have_a_forbidden_class(chunk_bytes):
    x, w, bias, _ = head_arguments()
    both = jax.value_and_grad(jaxops.linear_cross_entropy, (0, 1, 3))
    bias = jnp.asarray(bias).at[7].set(-np.inf)
    with in_chunks(chunk_bytes):
        got = jax.jit(both)(x, w, LABELS, bias, weights=LABELS != 7)
        want = jax.jit(both)(x, w, np.where(LABELS == 7, -1, LABELS), bias, weights=LABELS != 7)
    assert np.isfinite(got[0])
    assert_close(got, want)


@pytest.mark.parametrize(("dtype", "scale"), [("float16", 2.0**14), ("bfloat16", 1.0)])
def test_a_half_precision_head_is_as_accurate_as_optax_in_float32(dtype, scale):
    """Divided by the rows, most of the logits' gradient is below float16's smallest number."""
    x, w = normal("x", (2048, 8), dtype), normal("w", (8, 2048), dtype) / 2
    labels = np.arange(2048) % 4

    def plain(x, w, wide="float32"):
        return optax_loss((x @ w).astype(wide), labels, z_loss=1e-4).mean()

    ours = functools.partial(jaxops.linear_cross_entropy, labels=labels, z_loss=1e-4)
    with in_chunks(2**21):
        got = with_grads(ours, scale)(x, w)
    want = in_float64(with_grads(functools.partial(plain, wide="float64"), scale), x, w)
    # The classes that are never a label have only the small gradients.
    errors = [
        [
            *map(
                relative_error,
                (dx, dw[:, :4], dw[:, 4:]),
                (want[1][0], *np.split(want[1][1], [4], 1)),
            )
        ]
        for _, (dx, dw) in (got, with_grads(plain, scale)(x, w))
    ]
    assert relative_error(got[0], want[0]) < 1e-4
    assert all(ours < 1.2 * theirs for ours, theirs in zip(*errors, strict=True)), errors


@pytest.mark.every_jax
def test_a_mean_needs_three_products_and_a_frozen_head_two():
    x, w, *_ = head_arguments()

    def count(wanted, reduction):
        def loss(x, w):
            return jaxops.linear_cross_entropy(x, w, LABELS, reduction=reduction).sum()

        return products_in(jax.value_and_grad(loss, wanted), x, w) / 2

    with in_chunks(1100):
        assert [count((0, 1), "mean"), count(0, "mean")] == [3, 2]
        assert count((0, 1), "none") <= 4


@pytest.mark.parametrize("mode", ["Auto", "Explicit"])
@pytest.mark.parametrize("chunk_bytes", [2**30, 2**13])
def test_sharded_logits_are_never_gathered(mode, chunk_bytes):
    kinds = (getattr(jax.sharding.AxisType, mode),) * 2
    mesh = jax.make_mesh((2, 2), ("rows", "classes"), kinds, devices=jax.devices("cpu"))
    x, w = normal("x", (4, 32, 8)), normal("w", (8, 122))
    labels = np.arange(-3, 125).reshape(4, 32) % 123 - 1

    def loss(x, w, labels):
        if chunk_bytes == 2**30:
            return jaxops.cross_entropy(x @ w, labels, **OPTIONS).sum()
        return jaxops.linear_cross_entropy(x, w, labels, reduction="sum", **OPTIONS)

    want = in_float64(
        jax.value_and_grad(lambda x, w: optax_loss(x @ w, labels, **OPTIONS).sum(), (0, 1)), x, w
    )
    specs = P("rows"), P(None, "classes"), P("rows")
    args = [
        jax.device_put(a, jax.NamedSharding(mesh, s))
        for a, s in zip((x, w, labels), specs, strict=True)
    ]
    with jax.set_mesh(mesh), in_chunks(chunk_bytes):
        compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*args).compile()
        assert_close(jax.device_get(compiled(*args)), want)
    assert set(re.findall(r" (all-\w+|collective-\w+)[-a-z]*\(", compiled.as_text())) == {
        "all-reduce"
    }
