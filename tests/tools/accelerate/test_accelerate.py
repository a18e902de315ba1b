"""An accelerated function is called, transformed and nested as the original was."""

import collections
import cProfile
import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import io_callback
from jax.extend import backend

import jaxops
from jaxops import accelerate
from jaxops._core.jaxprs import calls_in
from jaxops.testing import assert_op, assert_same
from tests.support.accelerating import check, conv, drawn, max_pool, norm, outcome
from tests.support.basics import KERNELS, assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

ARGS = X, W, SCALE, BIAS = drawn([(4, 3, 3, 2), (1, 1, 2, 2), (2,), (2,)])
UNIT = "conv_batch_norm + relu"


def unit(x, w, scale, bias):
    return jax.nn.relu(norm(conv(x, w), scale, bias)[0])


INSIDE = {
    "scan of jit": lambda f, x: lax.scan(lambda x, _: (jax.jit(f)(x), x.sum()), x, length=2),
    "cond": lambda f, x: lax.cond(x.sum() < 1e3, f, jnp.sin, x),
    "checkpoint": lambda f, x: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)(x),
}


@pytest.mark.oldest_jax
@pytest.mark.parametrize("name", INSIDE)
def test_it_looks_inside(name):
    def function(x, *rest):
        return INSIDE[name](lambda x: unit(x, *rest), x)

    check(function, *ARGS, replaced=[UNIT])


@pytest.mark.next_jax
def test_it_looks_inside_a_checkpoint_and_a_scan_of_any_jax():
    def block(x, w):
        return jax.checkpoint(lambda x: jax.nn.standardize(unit(x, w, SCALE, BIAS)))(x)

    def stack(x, w):
        return lax.scan(lambda x, w: (block(x, w), None), x, jnp.stack([w, -w]))[0]

    check(block, X, W, replaced=[UNIT, "layer_norm"])
    assert outcome(stack, X, W) == ({UNIT: 1, "layer_norm": 1}, [])
    assert "batch_norm" in {call.name for call in calls_in(jax.make_jaxpr(accelerate(stack))(X, W))}
    assert_close(jax.jit(accelerate(stack))(X, W), jax.jit(stack)(X, W), 1e-3)


def test_alike_layers_share_one_program_even_under_their_own_checkpoints():
    def stack(x):
        for eps in (1e-3, 1e-3, 1e-3, 0.5):
            x = jax.checkpoint(lambda x, eps=eps: jax.nn.standardize(x, epsilon=eps))(jnp.sin(x))
        return x

    calls = [c for c in calls_in(jax.make_jaxpr(accelerate(stack))(X)) if c.name == "accelerated"]
    assert len(calls) == 4 and len({id(call.body) for call in calls}) == 2
    assert_same(accelerate(stack), stack, X)


@pytest.mark.every_jax
def test_it_looks_inside_a_while_loop():
    def function(n, x, w):
        return lax.fori_loop(0, n, lambda _, x: conv(x, w), x)

    assert outcome(function, np.array(2), X, W) == ({"conv2d": 1}, [])
    assert_close(jax.jit(accelerate(function))(2, X, W), X @ W[0, 0] @ W[0, 0])


@pytest.mark.slow
def test_every_transformation_holds_for_the_statistics_too():
    def function(x, w, scale, bias):
        return norm(conv(x, w), scale, bias)

    fast = accelerate(lambda x: function(x, x[:1, :1, :2], x[1, 0, 0], x[1, 0, 1]))
    assert_op(fast, X[:2, :2])


def test_the_ops_are_in_the_program_and_the_originals_are_not():
    text = jax.jit(accelerate(unit)).lower(*ARGS).as_text()
    assert "call @conv_batch_norm" in text or "call @batch_norm" in text
    assert "rsqrt" not in text


def test_the_default_implementation_reaches_inside_a_jit():
    @accelerate
    @jax.jit
    def fast(x, w, scale, bias):
        return norm(conv(x, w.astype(x.dtype)).astype(w.dtype), scale, bias)[0].astype(x.dtype)

    x, *rest = drawn([(2, 3, 3, 16), (1, 1, 16, 2), (2,), (2,)])

    def folds(default):
        with jaxops.default_implementation(default):
            return "name=conv_batch_norm" in str(jax.make_jaxpr(fast)(jnp.bfloat16(x), *rest))

    assert [folds("xla-unfolded"), folds("xla-folded")] == [False, True]


def test_two_readers_get_a_copy_each():
    def function(x, *rest):
        x = unit(x, *rest)
        return jax.nn.relu(x + norm(conv(x, rest[0]), *rest[1:])[0])

    check(function, *ARGS, replaced=[UNIT, "conv_batch_norm + residual + relu"])


@pytest.mark.every_jax
def test_a_jitted_function_is_compiled_once(caplog):
    fast = accelerate(jax.jit(conv))
    fast(X, W)
    with jax.log_compiles():
        assert_close(fast(X, W), X @ W[0, 0])
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_what_is_not_an_array_stays_as_it_is():
    def function(x, w, mode, *, repeats):
        """Its docstring."""
        for _ in range(repeats if mode == "on" else 0):
            x = conv(x, w)
        return {"y": x, "mode": mode, "count": repeats, "nothing": None}

    fast = accelerate(function)
    result = fast(X, W, "on", repeats=2)
    assert_close(result.pop("y"), X @ W[0, 0] @ W[0, 0])
    assert result == {"mode": "on", "count": 2, "nothing": None} and type(result["count"]) is int
    assert (fast.__name__, fast.__doc__) == ("function", "Its docstring.")
    assert len(fast.report(X, W, "on", repeats=2).replaced) == 2
    assert not fast.report(X, W, "off", repeats=2).replaced


def test_constants_keep_their_types_and_no_tracer_leaks():
    def function(x):
        return jnp.asarray(1.0), jnp.bfloat16(2), jnp.int8(3), conv(x, W)

    with jax.checking_leaks():
        got = accelerate(function)(jnp.asarray(X))
    assert all(isinstance(array, jax.Array) for array in got)
    assert [*map(jax.typeof, got)] == [*map(jax.typeof, function(jnp.asarray(X)))]


def test_closed_over_tracers_get_their_gradients():
    assert_same(lambda w: accelerate(lambda x: conv(x, w))(X), lambda w: conv(X, w), W)


def test_effects_keep_their_order():
    log = []

    def note(name, value):
        return io_callback(lambda a: log.append(name) or a, value, value, ordered=True)

    def function(x, scale, bias):
        y, mean, _ = norm(x, scale, bias)
        note("mean", mean)
        return y + note("residual", x)

    assert outcome(function, X, SCALE, BIAS)[0] == {"batch_norm + residual": 1}
    jax.block_until_ready(jax.jit(accelerate(function))(X, SCALE, BIAS))
    jax.effects_barrier()
    assert log == ["mean", "residual"]


def test_a_change_to_a_reference_is_kept_and_differentiated():
    def function(x, w):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += conv(x, w).sum()
        return total[...]

    check(function, X, W, replaced=["conv2d"])


def test_tracing_grows_in_proportion():
    def calls(norms):
        def function(x, scale, bias):
            for _ in range(norms):
                y, mean, _ = norm(x, scale, bias)
                x = jax.nn.relu(y + x)
                x += jax.nn.standardize(x)
                statistics.append(mean)
            return x, statistics

        statistics, profile = [], cProfile.Profile()
        profile.runcall(accelerate(function).report, X, SCALE, BIAS)
        return sum(e.callcount for e in profile.getstats() if "accelerate/" in str(e.code))

    calls(1)
    assert calls(40) < 4.2 * calls(10)


def stablehlo_counts(function, platform):
    def loss(x, *rest):
        return max_pool(function(x, *rest)).sum()

    lowered = (
        jax.jit(jax.grad(loss, (0, 1, 2, 3))).trace(*ARGS).lower(lowering_platforms=(platform,))
    )
    counts = collections.Counter(re.findall(r"stablehlo\.(\w+)", lowered.as_text()))
    # A branch leaves zeros, which nothing reads, in place of what the other one would save.
    return {name: n for name, n in counts.items() if name not in ("constant", "broadcast_in_dim")}


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_a_program_that_is_lowered_for_another_platform_is_the_original(platform):
    def function(*args):
        return max_pool(unit(*args))

    assert stablehlo_counts(accelerate(function), platform) == stablehlo_counts(function, platform)
    assert stablehlo_counts(accelerate(function), "cuda") != stablehlo_counts(function, "cuda")


def test_on_another_platform_the_function_itself_runs(monkeypatch):
    monkeypatch.setattr(backend, "backends", lambda: {"tpu": backend.get_backend()})
    assert str(jax.make_jaxpr(accelerate(unit))(*ARGS)) == str(jax.make_jaxpr(unit)(*ARGS))
    assert outcome(unit, *ARGS) == ({}, ["jaxops is not known to be as fast as plain JAX on tpu"])


def test_a_mask_counted_by_a_window_sum_stays_exact():
    def is_full(mask):
        def window_sum(a):
            return lax.reduce_window(a, 0.0, lax.add, (1, 7, 7, 1), (1, 1, 1, 1), "SAME")

        return window_sum(mask) / window_sum(jnp.ones_like(mask)) == 1

    mask = jnp.ones((1, 20, 20, 1))
    assert outcome(is_full, mask) == ({"avg_pool": 1}, [])
    assert jax.jit(accelerate(is_full))(mask).sum() == accelerate(is_full)(mask).sum() == 400


LINEAR = {
    "avg_pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1,) * 4, "SAME") / 4,
    "conv2d": lambda x: conv(x, np.full((3, 3, 1, 2), 1 / 9, np.float32), feature_group_count=2),
    "conv_transpose2d": lambda x: lax.conv_transpose(x, W, (2, 2), "SAME")[:, ::2, ::2],
    "resize, bilinear": lambda x: jax.image.resize(x, (4, 6, 6, 2), "bilinear")[:, ::2, ::2],
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_solver_can_transpose_what_was_replaced(name):
    def blur(x):
        return 4 * x + LINEAR[name](x)

    assert outcome(blur, X) == ({name: 1}, [])
    solution = jax.jit(lambda b: jax.scipy.sparse.linalg.bicgstab(accelerate(blur), b, tol=1e-7)[0])
    assert_close(blur(solution(X)), X, 1e-5)
    transposes = (jax.linear_transpose(f, X) for f in (accelerate(blur), blur))
    assert_close(*(jax.jit(transpose)(X) for transpose in transposes))


@accelerate
def decorated(x, w):
    return conv(x, w)


class Filter:
    def __init__(self, w):
        self.w = w

    @accelerate
    def apply(self, x):
        return conv(x, self.w)


def test_it_binds_and_pickles_as_its_function_does():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for fast in (Filter(W).apply, accelerate(functools.partial(conv, w=W))):
        fast = pickle.loads(pickle.dumps(fast))
        assert_close(fast(X), X @ W[0, 0])
        assert len(fast.report(X).replaced) == 1


@pytest.mark.oldest_jax
def test_a_report_outside_the_mapping_that_names_an_axis():
    def function(x, scale, bias):
        return norm(x, scale, bias, ("devices", "hosts"))

    assert outcome(function, X, SCALE, BIAS) == ({"batch_norm": 1}, [])
    with pytest.raises(NameError, match="name 'missing' is not defined"):
        outcome(lambda x: missing, X)  # noqa: F821


def test_only_a_function_is_taken():
    with pytest.raises(TypeError, match="accelerate: function must be callable, got dict"):
        accelerate({})


def test_the_report_names_the_layer_inside_a_call():
    def function(x, w):
        with jax.named_scope("stem"):
            return jax.jit(jax.named_call(functools.partial(conv, precision="high"), name="a"))(
                x, w
            )

    assert str(accelerate(function).report(X, W)).splitlines() == [
        "replaced 0",
        "left 1",
        "  convolution at stem/a f32[4,3,3,2]: it states its own precision",
    ]


def several_ops(x, w):
    for _ in range(2):
        x = jax.nn.standardize(jax.nn.relu(x @ w[0, 0] + BIAS[None, None, None]))
    return jax.checkpoint(unit)(x, w, SCALE, BIAS)


@pytest.mark.skipif(not KERNELS, reason="needs a JAX with kernels")
def test_the_report_says_where_no_kernel_runs():
    def report(default):
        with jaxops.default_implementation(default):
            return accelerate(several_ops).report(X, W)

    assert not report("interpret").without_kernel and not report("xla").without_kernel
    small = report("pallas-large")
    assert sorted(f[:2] for f in small.without_kernel) == sorted(f[:2] for f in small.replaced)
    assert "layer_norm at f32[4,3,3,2] and 1 more: the array has under 4 MiB" in str(small)


def test_a_gpu_without_kernels_keeps_what_xla_does_as_well(monkeypatch):
    monkeypatch.setattr(backend, "backends", lambda: {"cuda": backend.get_backend()})
    replaced, reasons = outcome(several_ops, X, W)
    assert replaced == {UNIT: 1} and len(reasons) == 4
    assert all(why.startswith("on a GPU it gains only as a kernel, and ") for why in reasons)
    assert outcome(lambda x: lax.map(jax.nn.standardize, x), X) == ({"layer_norm": 1}, [])


@pytest.mark.every_jax
def test_an_explicitly_sharded_batch():
    def loss(w, x):
        return jnp.sin(unit(x, w, SCALE, BIAS)).sum()

    mesh = jax.make_mesh((2,), ("b",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("b"))
        assert outcome(unit, x, *ARGS[1:])[0] == {UNIT: 1}
        got = jax.jit(accelerate(unit))(x, *ARGS[1:])
        assert jax.typeof(got) == jax.typeof(x)
        slope = jax.jit(jax.grad(accelerate(loss)))(W, x)
    assert_close((got, slope), (jax.jit(unit)(*ARGS), jax.jit(jax.grad(loss))(W, X)), 1e-4)


def test_export_with_a_symbolic_batch():
    def function(x, w, scale):
        stats = scale.reshape(1, 1, 1, 2)
        return max_pool((conv(x, w) - stats) * lax.rsqrt(stats)), unit(x, w, scale, scale)

    x = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3, 3, 2"), X.dtype)
    exported = export.export(jax.jit(accelerate(function)))(x, W, SCALE)
    assert_close(exported.call(X, W, SCALE), jax.jit(function)(X, W, SCALE))
