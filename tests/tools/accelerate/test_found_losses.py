"""Cross-entropy as people write it, with labels of every kind."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, nn

from jaxops import accelerate, default_implementation
from jaxops._kernels.kernel import kernels_in
from tests.support.accelerating import outcome
from tests.support.basics import needs_kernels, normal
from tests.support.losses import in_chunks, products_in

pytestmark = pytest.mark.usefixtures("quick_compiles")

CLASSES = 11
X, W, BIAS = normal("x", (2, 11, 2)), normal("w", (2, CLASSES)), normal("bias", (1, 1, CLASSES))
LABELS = np.resize(np.int32([3, -1, 0, 10, 7, -100, 11, 400, -11, 5, 2, 8, 1]), (2, 11))
WHOLE, CHUNKED = "cross-entropy", "product + cross-entropy in 2 chunks"
by_optax = optax.softmax_cross_entropy_with_integer_labels


def picked(z, labels, **options):
    return jnp.take_along_axis(z, labels[..., None], -1, **options)[..., 0]


def masked_mean(losses, labels):
    mask = (labels >= 0) & (labels < CLASSES)
    return jnp.where(mask, losses, 0).sum() / mask.sum()


def smoothed(z, labels):
    targets = optax.smooth_labels(nn.one_hot(labels, CLASSES), 0.1)
    return optax.softmax_cross_entropy(z, targets).mean()


def gemmas(z, labels):
    z, labels = (jnp.tanh(z / 3.0) * 3.0)[:, :-1], labels[:, 1:]
    targets = nn.one_hot(labels, CLASSES) * (labels != 0).astype(z.dtype)[..., None]
    return -jnp.sum(nn.log_softmax(z) * targets) / 7


def with_metrics(z, labels):
    losses = -picked(nn.log_softmax(z), labels)
    z_loss = 0.01 * masked_mean(nn.logsumexp(z, -1) ** 2, labels)
    return masked_mean(losses, labels) + z_loss, (z.argmax(-1), losses, z_loss)


def indexed(z, labels):
    z, labels = z.reshape(-1, CLASSES), labels.ravel() % (2 * CLASSES) - CLASSES
    return -(z - nn.logsumexp(z, -1, keepdims=True))[jnp.arange(len(z)), labels].mean()


def selected(z, labels):
    log_p = nn.log_softmax(z)
    losses = jnp.where(labels[..., None] == jnp.arange(CLASSES)[None, None], -log_p, 0).sum(-1)
    return jnp.exp((0.9 * losses - 0.1 * log_p.mean(-1)).mean())


SCALARS = {
    "optax": lambda z, labels: masked_mean(by_optax(z, labels), labels),
    "optax, unmasked": lambda z, labels: by_optax(z, labels).sum(),
    "mapped": lambda z, labels: jax.vmap(by_optax)(z, labels % CLASSES).mean(),
    "clipped": lambda z, labels: -picked(nn.log_softmax(z), labels, mode="clip").mean(),
    "one_hot": lambda z, labels: jnp.mean(-nn.one_hot(labels, CLASSES) * nn.log_softmax(z)),
} | {f.__name__: f for f in (smoothed, gemmas, with_metrics, indexed, selected)}


def on_a_head(loss):
    return lambda x, w, bias, labels: loss(x @ w + bias, labels)


def assert_unchanged(function, *args, tolerance=2e-5):
    """Compare the results, and the gradient of the first of them."""

    def first_and_all(f):
        return lambda *a: (jax.tree.leaves(y := f(*a))[0].sum(), y)

    both = [
        jax.grad(first_and_all(f), (0, 1, 2), has_aux=True)
        for f in (accelerate(function), function)
    ]
    got, want = (jax.tree.leaves(jax.jit(f)(*args)) for f in both)
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


SAMPLE = {
    "with_metrics": [pytest.mark.every_jax, pytest.mark.next_jax],
    "optax": [pytest.mark.every_jax, pytest.mark.next_jax],
}


@pytest.mark.parametrize(
    ("name", "chunk_bytes", "op"),
    [pytest.param(name, 500, CHUNKED, marks=SAMPLE.get(name, ())) for name in SCALARS]
    + [pytest.param(n, 2**30, WHOLE, marks=SAMPLE.get(n, ())) for n in ("optax", "gemmas")],
)
def test_a_loss_keeps_its_results_for_any_label(name, chunk_bytes, op):
    function, args = on_a_head(SCALARS[name]), (X, W, BIAS, LABELS)
    with in_chunks(chunk_bytes):
        assert outcome(function, *args) == ({op: 1}, [])
        assert_unchanged(function, *args)


def test_a_jitted_model_with_a_tied_table_in_half_precision():
    def loss(x, table, scale, labels):
        z = jax.jit(lambda x: jnp.einsum("btd,vd->btv", jnp.cos(x), table))(x).astype("float32")
        return scale * SCALARS["optax"](z, labels)

    args = X.astype("bfloat16"), W.T.astype("bfloat16"), 2.0, LABELS
    with in_chunks(200):
        assert outcome(loss, *args) == ({"product + cross-entropy in 3 chunks": 1}, [])
        assert_unchanged(loss, *args, tolerance=2e-2)


@pytest.mark.every_jax
@pytest.mark.next_jax
def test_metrics_cost_no_product_and_keep_their_gradients():
    function = on_a_head(with_metrics)
    with in_chunks(500):
        fast = accelerate(function)
        assert products_in(jax.grad(fast, (0, 1), has_aux=True), X, W, BIAS, LABELS) == 2 * 3
        got, want = (
            jax.jit(jax.grad(lambda w, f=f: f(X, w, BIAS, LABELS)[1][2]))(W)
            for f in (fast, function)
        )
    np.testing.assert_allclose(got, want, 1e-5, 1e-6)


def self_weighted(z, labels):
    losses = smoothed_rows(z, labels)
    return (losses * losses).mean()


def smoothed_rows(z, labels):
    return optax.softmax_cross_entropy(z, nn.one_hot(labels, CLASSES))


NO_CHUNKS = {
    "each row's loss": smoothed_rows,
    "the logits are returned": lambda z, labels: (smoothed(z, labels), z),
    "the total is not linear": self_weighted,
    "the labels come from the logits": lambda z, labels: by_optax(z, z.argmax(-1)).mean(),
    "so do the weights": lambda z, labels: (smoothed_rows(z, labels) * (z.argmax(-1) > 4)).sum(),
}


@pytest.mark.parametrize("name", NO_CHUNKS)
def test_no_chunks_where_they_would_need_another_product(name):
    function, args = on_a_head(NO_CHUNKS[name]), (X, W, BIAS, LABELS)
    with in_chunks(500):
        assert outcome(function, *args) == ({WHOLE: 1}, [])
        assert_unchanged(function, *args)


def with_entropy(z, labels):
    log_p = nn.log_softmax(z)
    return -picked(log_p, labels).mean() + (jnp.exp(log_p) * log_p).mean()


def other_rows_maximum(z, labels):
    z = z[0] - jax.lax.stop_gradient(z[0].max(-1))[None]
    return (jnp.log(jnp.exp(z).sum(-1)) - picked(z, labels[0])).mean()


NEAR_MISSES = {
    "soft targets": lambda z, labels: optax.softmax_cross_entropy(z, nn.softmax(BIAS)),
    "an entropy": with_entropy,
    "two classes of each row": lambda z, labels: jnp.take_along_axis(
        nn.log_softmax(z), jnp.stack([labels] * 2, -1), -1
    ),
    "one row's labels for all": lambda z, labels: picked(nn.log_softmax(z), labels[:1]),
    "a row of each class": lambda z, labels: jnp.take_along_axis(
        nn.log_softmax(z), labels[:, None], 1
    ),
    "one_hot along the rows": lambda z, labels: (
        nn.one_hot(labels, CLASSES, axis=1) * nn.log_softmax(z)
    ).sum(),
    "rows in reverse": lambda z, labels: nn.log_softmax(z[0])[10 - jnp.arange(11), labels[0]],
    "other logits": lambda z, labels: nn.logsumexp(z, -1) - picked(2 * z, labels),
    "another row's maximum": other_rows_maximum,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_looks_like_a_loss_is_left_with_a_reason(name):
    replaced, reasons = outcome(on_a_head(NEAR_MISSES[name]), X, W, BIAS, LABELS)
    assert not replaced and reasons


@pytest.mark.usefixtures("rank_promotion")
@pytest.mark.parametrize(("ignored", "op"), [(None, CHUNKED), (-1, WHOLE)])
def test_keras_loss(keras, ignored, op):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored)
    function = on_a_head(lambda z, labels: loss(labels, z))
    with in_chunks(500):
        assert outcome(function, X, W, BIAS, LABELS) == ({op: 1}, [])
        assert_unchanged(function, X, W, BIAS, LABELS)


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize("chunk_bytes", [2**30, 500])
def test_the_kernel_gives_the_metrics_too(chunk_bytes):
    function, args = on_a_head(with_metrics), (X, W, BIAS, LABELS)
    with in_chunks(chunk_bytes), default_implementation("interpret"):
        assert kernels_in(jax.make_jaxpr(jax.grad(accelerate(function), has_aux=True))(*args))
        assert_unchanged(function, *args)


def test_a_logsumexp_with_another_gradient_is_left():
    detached = jax.custom_jvp(lambda z: nn.logsumexp(z, -1))
    detached.defjvp(lambda z, t: (detached(*z), t[0].mean(-1)))
    loss = on_a_head(lambda z, labels: detached(z) - picked(z, labels))
    assert not outcome(loss, X, W, BIAS, LABELS)[0]


def test_no_chunks_where_the_weights_gradient_is_as_large_as_the_logits():
    with in_chunks(500):
        found = outcome(on_a_head(smoothed), np.tile(X, 6), np.tile(W, (6, 1)), BIAS, LABELS)
    assert found == ({WHOLE: 1}, [])


def test_two_heads_are_each_taken_in_chunks():
    def loss(x, w, bias, labels):
        return smoothed(x @ w, labels) + 0.3 * smoothed(jnp.sin(x) @ w + bias, labels[::-1])

    with in_chunks(500):
        assert outcome(loss, X, W, BIAS, LABELS) == ({CHUNKED: 2}, [])
        assert_unchanged(loss, X, W, BIAS, LABELS)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["Explicit", "Manual"])
def test_chunks_on_two_devices(mode):
    mesh = jax.make_mesh(
        (2,), ("batch",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    specs, loss = (P("batch"), P(), P(), P("batch")), on_a_head(SCALARS["optax"])
    if mode == "Manual":
        loss = jax.shard_map(
            lambda *a, f=loss: jax.lax.pmean(f(*a), "batch"),
            mesh=mesh,
            in_specs=specs,
            out_specs=P(),
        )
    with jax.set_mesh(mesh), in_chunks(500):
        x, labels = np.concatenate([X, -X]), np.concatenate([LABELS, LABELS - 1])
        args = [*map(jax.device_put, (x, W, BIAS, labels), specs)]
        assert outcome(loss, *args) == ({CHUNKED: 1}, [])
        assert_unchanged(loss, *args)
