"""Where `conv_batch_norm` folds, and that its options then mean what they do for the two ops."""

import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ops.normalization.folding import conditions, products
from jaxops._ops.normalization.folding.site import sites_in
from tests.support.basics import KERNELS, assert_close, x64
from tests.support.forced_fold import forced_fold
from tests.support.recorded_runs import deciding, runs_in, write_run

RNG = np.random.default_rng(0)
X, W, SCALE = (np.float32(RNG.normal(size=shape)) for shape in [(4, 3, 3, 2), (1, 1, 2, 5), 5])
X += 3
STATS = jaxops.RunningStats(np.zeros(5, np.float32), np.ones(5, np.float32))


def folds(x="bfloat16", w="float32", shape=(64, 14, 14, 64), window=1, outputs=128, **options):
    one, options = np.ones(outputs, np.float32), {"training": True} | options
    filter_shape = (window, window, shape[-1] // options.get("groups", 1), outputs)

    def op(x, w):
        return jaxops.conv_batch_norm(x, w, one, one, (one, one), **options)[0]

    types = map(jax.ShapeDtypeStruct, (shape, filter_shape), (x, w))
    return bool(sites_in(jax.jit(op).trace(*types).jaxpr))


FIXED = {"training": False}


@pytest.mark.parametrize(
    ("call", "where"),
    [
        ({}, "asked h100"),
        ({"x": "float16"}, "asked h100 t4"),
        ({"x": "float32"}, ""),
        ({"w": "bfloat16"}, ""),
        ({"window": 3}, ""),
        ({"shape": (64, 14, 14, 3)}, ""),
        ({"outputs": 64}, "asked"),
        ({"shape": (2, 14, 14, 64)}, "asked"),
        ({"shape": (2, 53, 53, 64)}, "asked"),  # Its pieces would have 53 rows.
        (FIXED | {"window": 3, "activation": "relu"}, "asked h100"),
        (FIXED | {"activation": "relu6"}, "asked"),
        (FIXED | {"groups": 64}, "asked"),
        (FIXED | {"shape": (64, 14, 14, 32)}, ""),
        (FIXED | {"x": "float16"}, ""),
        (FIXED | {"x": "float32"}, ""),
    ],
)
def test_where_it_folds(call, where, monkeypatch):
    found = []
    for name, setting, capability in [
        ("asked", "xla-folded", 0),
        ("h100", "xla", 9.0),
        ("t4", "xla", 7.5),
        ("cpu", "xla", 0),
        ("refused", "xla-unfolded", 9.0),
        ("plain", "plain", 9.0),
    ]:
        monkeypatch.setattr(conditions, "_compute_capability", lambda known=capability: known)
        with jaxops.default_implementation(setting):
            found += [name] * folds(**call)
    assert found == where.split()


def test_a_recorded_run_turns_the_fold_off_where_it_was_slower(monkeypatch, tmp_path):
    monkeypatch.setattr(conditions, "_compute_capability", lambda: 9.0)
    small, large = ({"shape": (batch, 14, 14, 64), "outputs": 256} for batch in (64, 128))
    size = 2 * 64 * 14 * 14 * 256
    write_run(tmp_path / "run.jsonl", deciding("fold in training", {size: 0.99, 2 * size: 1.0}))
    assert folds(**small)
    with runs_in(tmp_path):
        assert not folds(**small) and folds(**large) and folds(**small, **FIXED)
        assert folds(**small, implementation="xla")


def test_the_ops_own_implementation_says_where_it_folds():
    assert folds(implementation="xla-folded")
    with jaxops.default_implementation("xla-folded"):
        assert folds(implementation="xla") and not folds(implementation="xla-unfolded")


def test_a_cpu_does_not_fold():
    with jax.default_device("cpu"):
        assert not folds()


def test_the_wide_output_is_not_kept():
    def op(x, w):
        return jaxops.conv_batch_norm(x, w, one, one, (one, one), training=True)[0]

    x, w = jnp.ones((4, 4, 4, 16), "bfloat16"), np.ones((1, 1, 16, 32), np.float32)
    one = w[0, 0, 0]
    with jaxops.default_implementation("xla-folded"):
        kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(op, *args)[1], x, w))
    assert max(a.size for a in kept) < 2 * x.size


def one_op_and_two(**options):
    def one(x, w, scale):
        with forced_fold():
            return jaxops.conv_batch_norm(x, w, scale, scale, STATS, **options)

    def two(x, w, scale):
        y = jaxops.conv2d(x, w.astype(x.dtype))
        return jaxops.batch_norm(y, scale, scale, STATS, **options | {"implementation": "xla"})

    return one, two


def assert_agree(functions, args=(X, W, SCALE)):
    def results(function):
        def loss(*args):
            y, stats = function(*args)
            return sum(jnp.sin(i * a).sum() for i, a in enumerate(jax.tree.leaves(y), 1)), stats

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True))(*args)

    assert_close(*map(results, functions), 2e-5)


@pytest.mark.every_jax
def test_the_products_for_a_gpu_under_vmap_and_second_derivatives(monkeypatch):
    def results(x, w):
        one, _ = one_op_and_two(training=True, activation="relu", residual=SCALE.astype(x.dtype))
        grad = jax.grad(lambda x, w: jnp.sin(one(x, w, SCALE)[0].astype("float32")).sum(), (0, 1))
        curvature = jax.jvp(functools.partial(grad, x[0]), (w,), (w[..., ::-1],))
        return curvature, jax.vmap(grad, (0, None))(x, w)

    x = np.stack([X, X[::-1] ** 2]).astype("float16")
    want = jax.jit(results)(np.float32(x), W)
    with_gpu_branch = SimpleNamespace(**vars(jax.lax))
    with_gpu_branch.platform_dependent = lambda *args, cuda, default: cuda(*args)
    monkeypatch.setattr(products, "lax", with_gpu_branch)
    jax.clear_caches()
    lowered = jax.jit(results).lower(x, W)
    jax.clear_caches()
    assert "stablehlo.convolution" in lowered.as_text()
    assert not re.search(r"(feature|batch)_group_count = 2", lowered.as_text())
    assert_close(lowered.compile()(x, W), want, 2e-2)


def test_a_mask():
    assert_agree(one_op_and_two(training=True, mask=X[..., :1] > 3))


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernel_with_a_fork_and_a_broadcast_residual(kernel):
    options = {"fork": True, "residual": SCALE[::-1], "activation": "leaky_relu", "unbiased": True}
    assert_agree(one_op_and_two(training=True, implementation=kernel, **options))


def test_pooled_parts_that_each_have_their_own_filter_and_scale():
    functions = one_op_and_two(training=True, axis_name="part", activation="tanh")
    args = [np.stack([a, 2 - a]) for a in (X, W, SCALE)]
    assert_agree([jax.vmap(f, axis_name="part") for f in functions], args)


@pytest.mark.parametrize("sharded", ["stats", "residual"])
@pytest.mark.parametrize("training", [True, False])
def test_explicitly_sharded_channels_beside_a_whole_filter(sharded, training):
    def loss(x, w, stats, residual):
        options = {"training": training, "residual": residual}
        y, stats = jaxops.conv_batch_norm(x, w, one, one, (stats, stats), **options)
        return y.sum(), stats

    explicit, one = (jax.sharding.AxisType.Explicit,), np.ones(4, np.float32)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("channels",), axis_types=explicit)
    vectors = {"stats": one, "residual": one.astype("bfloat16")}
    with jax.set_mesh(mesh), forced_fold():
        vectors[sharded] = jax.device_put(vectors[sharded], jax.P("channels"))
        gradient = jax.make_jaxpr(jax.grad(loss, (0, 1), has_aux=True))
        *_, variance = gradient(X.astype("bfloat16"), W[..., :4], **vectors).out_avals
    assert any(variance.sharding.spec) == (sharded == "stats")


def test_a_float64_filter_under_strict_promotion(strict_promotion):
    with x64():
        y, _ = jax.eval_shape(one_op_and_two(training=False)[0], X, np.float64(W), SCALE)
    assert y.dtype == X.dtype


def test_forward_mode_in_half_precision_cancels_before_it_rounds():
    x, tangent = X.astype("bfloat16"), (100 + X[::-1]).astype("bfloat16")
    one, two = (lambda x, f=f: f(x, W, SCALE)[0] for f in one_op_and_two(training=True))
    want = jax.jit(lambda *a: jax.jvp(two, *a))((np.float32(x),), (np.float32(tangent),))
    assert_close(jax.jit(lambda *a: jax.jvp(one, *a))((x,), (tangent,)), want, 1e-2)


@pytest.mark.kernel  # So that it runs on a GPU, where the ReLU is cuDNN's.
@pytest.mark.parametrize("training", [True, False])
def test_nan_passes_and_leaves_the_statistics_alone(training):
    x = X.astype("bfloat16")
    x[1, 2, 0, 1] = np.nan
    y, stats = jax.jit(one_op_and_two(training=training, activation="relu")[0])(x, W, SCALE)
    assert np.isnan(np.float32(y)).sum() == (y.size if training else 5)
    np.testing.assert_array_equal(stats, STATS)
