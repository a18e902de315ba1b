"""Choosing an implementation: the checks, the verdict, the cache, and what is left untouched."""

import functools
import json
import shutil
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _kernels
from jaxops._core.settings import current_default
from jaxops._kernels.kernel import kernels_in
from jaxops._tools.autotune import contest, timing, verdict
from jaxops._tools.autotune import tuning as entry
from jaxops._tools.autotune.checking import fault_in
from tests.support.basics import (
    ROOT,
    assert_close,
    needs_kernels,
    normal,
    output_of,
    python_process,
)
from tests.support.recorded_runs import runs_in, write_run

pytestmark = pytest.mark.usefixtures("quick_compiles")

BOTH = ["xla", "xla-unfolded"]
X = np.linspace(-1, 1, 1024, dtype=np.float32)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "autotune"


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Replace the clock by one under which kernels and unfolded programs win. List each run."""
    seen = []

    def seconds_for(call):
        jax.block_until_ready(call())
        seen.append(default := current_default.value)
        return 1.0 - 0.2 * (default.folding == "never") - 0.5 * (default.implementation != "xla")

    monkeypatch.setattr(timing, "seconds_for", seconds_for)
    return seen


def shows_folding(x):
    """A step whose program, and here its result, depend on the candidate."""
    return x + (2.0 if current_default.value.folding == "never" else 1.0)


def relu(x):
    return jaxops.relu(x)


@pytest.mark.oldest_jax
def test_one_candidate_traces_and_measures_nothing(runs, cache):
    traces = []
    x = jax.device_put(X, jax.devices("cpu")[0])
    step = jaxops.autotune(lambda x: traces.append(x) or relu(x), x)
    assert (step.implementation, step.seconds, step.rejected) == ("xla", {}, {})
    assert not traces and not runs and not cache.exists()
    np.testing.assert_array_equal(step(x), np.maximum(X, 0))


@pytest.mark.oldest_jax
def test_the_fastest_is_what_runs_from_then_on():
    step = jaxops.autotune(shows_folding, X, candidates=BOTH)
    assert (step.implementation, step.seconds) == ("xla-unfolded", {"xla": 1, "xla-unfolded": 0.8})
    assert str(step) == "xla            1000.000 ms\nxla-unfolded    800.000 ms  chosen"
    with jaxops.default_implementation("xla"):
        assert step(np.float32(0)) == jax.jit(step)(0.0) == step.lower(0.0).compile()(0.0) == 2


def test_a_tuned_step_is_tuned_afresh():
    first = jaxops.autotune(shows_folding, X, candidates=["xla"])
    assert jaxops.autotune(first, X, candidates=BOTH)(0.0) == 2


def test_a_lead_must_exceed_the_noise():
    rng = np.random.default_rng(0)

    def share_of_wins(speed, noise, rounds):
        times = rng.lognormal(0, noise, (400, 2, rounds))
        return np.mean([timing.winner({"a": a, "b": b / speed}) == "b" for a, b in times])

    assert share_of_wins(1, 0.1, 11) < 0.02 and share_of_wins(1, 0.1, 101) < 0.02
    assert share_of_wins(1.005, 0, 11) == 0
    assert share_of_wins(1.05, 0.01, 11) > 0.98 and share_of_wins(1.1, 0.1, 101) > 0.98


def test_candidates_with_one_program_are_one(runs):
    step = jaxops.autotune(relu, X, candidates=[*BOTH, "xla-folded"])
    assert step.same_as == {"xla-unfolded": "xla", "xla-folded": "xla"}
    assert step.implementation == "xla" and not step.seconds and not runs


def test_plain_may_be_a_candidate():
    assert jaxops.autotune(shows_folding, X, candidates=["xla", "plain"]).implementation == "plain"
    assert jaxops.autotune(relu, X, candidates=["plain"]).implementation == "plain"


@pytest.mark.oldest_jax
def test_static_keyword_and_donated_arguments():
    @functools.partial(
        jax.jit, static_argnums=0, static_argnames="power", donate_argnames=("state", "step")
    )
    def update(mode, state, *, step, power):
        assert mode == "train"
        return (shows_folding(state[0]) ** power, jax.random.fold_in(state[1], 1)), step + 1

    state, options = (jnp.ones(3), jax.random.key(0)), {"step": jnp.int32(7), "power": 2}
    step = jaxops.autotune(update, "train", state, candidates=BOTH, **options)
    assert not step.rejected
    (values, _), count = step("train", state, **options)
    assert values.tolist() == [9, 9, 9] and count == 8 and state[0].is_deleted()


def test_refs_keep_their_values():
    def count(ref):
        ref[...] = shows_folding(ref[...])

    ref = jax.new_ref(jnp.zeros(()))
    assert len(jaxops.autotune(count, ref, candidates=BOTH).seconds) == 2
    with pytest.raises(ValueError, match=r"autotune: step closes over a jax\.Ref"):
        jaxops.autotune(lambda: count(ref), candidates=BOTH)
    assert ref[...] == 0


def test_the_clock_waits_for_a_step_that_only_writes_to_refs(monkeypatch):
    def count(ref):
        ref[...] = shows_folding(ref[...])

    awaited = set()
    monkeypatch.setattr(timing, "seconds_for", lambda call: awaited.update(map(int, call())) or 1)
    jaxops.autotune(count, jax.new_ref(jnp.zeros(())), candidates=BOTH)
    assert awaited == {1, 2}


def test_a_jit_that_updates_objects_in_place_is_refused():
    class LikeNnxJit:
        __call__ = trace = lower = lambda self, x: self

    with pytest.raises(TypeError, match=r"autotune: step must be pure.*nnx\.split"):
        jaxops.autotune(LikeNnxJit(), X, candidates=BOTH)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arguments_are_timed_as_they_lie_and_compiled_once(kind, caplog):
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("batch")))
    with jax.log_compiles():
        donating = jax.jit(lambda x: shows_folding(x), donate_argnums=0)
        step = jaxops.autotune(donating, x, candidates=BOTH)
        y = step(x)
    assert caplog.text.count("Finished XLA compilation of jit(<lambda>)") == 2
    assert y.sharding.spec == jax.P("batch")
    np.testing.assert_array_equal(y, X + 2)


def test_bad_arguments_are_refused():
    for candidates in ("xla", [], 3):
        with pytest.raises(ValueError, match="autotune: candidates must be a list of one or more"):
            jaxops.autotune(relu, X, candidates=candidates)
    with pytest.raises(ValueError, match=r"autotune: each of candidates .*'pallas'.*got 'cuda'"):
        jaxops.autotune(relu, X, candidates=["xla", "cuda"])
    with pytest.raises(TypeError, match="autotune: step must be a function, got ndarray"):
        jaxops.autotune(X, relu)
    with pytest.raises(TypeError, match="autotune: args must be real arrays"):
        jaxops.autotune(relu, jax.ShapeDtypeStruct((3,), jnp.float32))
    with pytest.raises(TypeError, match="call autotune outside jit"):
        jax.jit(lambda x: jaxops.autotune(relu, x)(x))(X)
    with pytest.raises(ValueError, match=r"^add: "):  # The step's own error is not a rejection.
        jaxops.autotune(jaxops.add, X, X[:3], candidates=BOTH)


class TestRejection:
    @pytest.mark.oldest_jax
    @pytest.mark.parametrize("candidates", [["pallas"], ["pallas", "xla"]])
    def test_without_a_gpu_the_step_still_runs(self, candidates):
        x = jax.device_put(X, jax.devices("cpu")[0])
        step = jaxops.autotune(relu, x, candidates=candidates)
        assert step.implementation == "xla" and step.rejected["pallas"].startswith("needs ")
        assert "pallas  rejected: needs" in str(step)
        np.testing.assert_array_equal(step(x), np.maximum(X, 0))

    @needs_kernels
    def test_a_step_without_any_kernel(self):
        step = jaxops.autotune(relu, np.arange(3), candidates=["xla", "interpret"])
        assert step.rejected["interpret"].startswith("no op in the step can be a kernel")

    @pytest.mark.parametrize("failing", [["never"], ["never", "where it pays"]])
    def test_running_out_of_memory(self, monkeypatch, cache, failing):
        def seconds_for(call):
            if current_default.value.folding in failing:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nBuffers: ...")
            return 1.0

        monkeypatch.setattr(timing, "seconds_for", seconds_for)
        step = jaxops.autotune(shows_folding, X, candidates=BOTH)
        assert step.rejected["xla-unfolded"].endswith("RESOURCE_EXHAUSTED: Out of memory")
        assert step(0.0) == 1 and cache.exists() == (len(failing) == 1)

    def test_running_out_of_memory_halfway_through(self, monkeypatch):
        left = iter(range(5))

        def seconds_for(call):
            if current_default.value.folding == "never" and next(left, None) is None:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            return 1.0 if current_default.value.folding == "never" else 2.0

        monkeypatch.setattr(timing, "seconds_for", seconds_for)
        step = jaxops.autotune(shows_folding, X, candidates=BOTH)
        assert (step.seconds, list(step.rejected)) == ({"xla": 2}, ["xla-unfolded"])

    @needs_kernels
    @pytest.mark.skipif(jax.default_backend() == "gpu", reason="the kernels compile here")
    def test_a_card_for_which_no_kernel_compiles(self, monkeypatch):
        for module in (entry, contest):
            monkeypatch.setattr(module, "is_cuda", lambda device: True)
        step = jaxops.autotune(relu, X)
        assert step.implementation == "xla" and list(step.seconds) == ["xla"]
        assert "large array" in step.rejected["pallas-large"]
        assert "activation_forward on (1024,) float32 failed" in step.rejected["pallas"]
        assert step.same_as["xla-unfolded"] == "xla"
        assert step.same_as["pallas-unfolded"] == "pallas"
        monkeypatch.setattr(entry, "has_kernels", lambda: False)
        assert jaxops.autotune(relu, X).same_as == {"xla-unfolded": "xla"}


def plant(monkeypatch, kernel_name, place, spoil):
    """Make one kernel, and not XLA's version of it, give `spoil(output)` for one of its outputs."""
    from jaxops._kernels.mosaic import arranging

    run = arranging.run_on_gpu

    def planted(kernel, *operands):
        outputs = run(kernel, *operands)
        if kernel.name == kernel_name:
            outputs[place] = spoil(outputs[place].ravel()).reshape(outputs[place].shape)
        return outputs

    monkeypatch.setattr(arranging, "run_on_gpu", planted)
    jax.clear_caches()


class TestKernels:
    @pytest.fixture(autouse=True)
    def _forget_planted_kernels(self):
        yield
        jax.clear_caches()

    @needs_kernels
    @pytest.mark.every_jax
    def test_a_right_kernel_wins_and_is_checked_once(self, monkeypatch):
        checked = []
        monkeypatch.setattr(contest, "fault_in", lambda *a: checked.append(a[0]) or fault_in(*a))
        for _ in range(2):
            step = jaxops.autotune(lambda x: relu(-relu(x) + 1), X, candidates=["interpret", "xla"])
            assert step.implementation == "interpret" and not step.rejected
        assert step.cached and checked == kernels_in(step.trace(X).jaxpr) and len(checked) == 1
        assert_close(step(X), 1 - np.maximum(X, 0))

    @needs_kernels
    def test_a_tie_goes_to_xla_whatever_the_order(self, monkeypatch):
        monkeypatch.setattr(contest, "fault_in", lambda *_: None)
        monkeypatch.setattr(contest.Contest, "_compile", lambda *_: None)
        monkeypatch.setattr(timing, "seconds_for", lambda call: 1.0)
        step = jaxops.autotune(relu, X, candidates=["interpret", "xla"])
        assert step.implementation == "xla" and len(step.seconds) == 2

    @needs_kernels
    @pytest.mark.every_jax
    def test_a_wrong_backward_kernel_is_never_run_in_the_step(self, monkeypatch, runs, caplog):
        plant(monkeypatch, "activation_backward", 0, lambda dx: dx.at[700].add(0.01))
        gradient = jax.grad(lambda x: relu(x).sum())
        step = jaxops.autotune(gradient, X, candidates=["xla", "interpret"])
        assert step.rejected == {
            "interpret": "the kernel activation_backward on (128, 8) float32 failed its check: "
            "result 0 differs from XLA's in 1 of its values"
        }
        assert "not using the kernel activation_backward" in caplog.text
        assert {default.implementation for default in runs} == {"xla"}
        np.testing.assert_array_equal(step(X), X > 0)

    @needs_kernels
    def test_a_wrong_kernel_that_the_step_insists_on(self, monkeypatch):
        plant(monkeypatch, "activation_forward", 0, lambda y: y * np.nan)
        insisting = functools.partial(jaxops.relu, implementation="interpret")
        with pytest.raises(ValueError, match=r"autotune: the kernel .* asks for it"):
            jaxops.autotune(insisting, X, candidates=BOTH)

    @needs_kernels
    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("name", "is_spoilt", "spoil", "fault"),
        [
            ("forward", lambda spec: spec.dtype == "uint8", jnp.invert, "result"),
            ("backward", lambda spec: spec.summed, lambda sums: sums.at[3].add(0.1), "sum"),
        ],
    )
    def test_wrong_bits_and_sums_are_seen(self, monkeypatch, name, is_spoilt, spoil, fault):
        x = jax.ShapeDtypeStruct((128, 8), jnp.bfloat16)
        loss = jax.grad(lambda x, b: jaxops.bias_activation(x, b, "relu").sum(), (0, 1))
        with jaxops.default_implementation("interpret"):
            launches = kernels_in(jax.jit(loss).trace(x, np.ones(8, np.float32)).jaxpr)
        (launch,) = (each for each in launches if each.name.endswith(name))
        (place,) = (i for i, spec in enumerate(launch.outputs) if is_spoilt(spec))
        plant(monkeypatch, f"activation_{name}", place, spoil)
        assert fault_in(launch, jax.devices()[0]).startswith(f"{fault} {place} differs")

    @needs_kernels
    @pytest.mark.slow
    def test_no_right_kernel_is_rejected(self):
        def loss(x, residual, scale):
            stats, options = jaxops.RunningStats.init(12), {"activation": "relu", "training": True}
            y, _ = jaxops.batch_norm(x, scale, scale, stats, residual=residual, **options)
            rescale = functools.partial(jaxops.multiply_scale_factor, multiplier=scale)
            mapped = jax.vmap(rescale)(jnp.ones((2, 99, 12), jnp.int32), jnp.ones((2, 99), x.dtype))
            return (y * mapped[0]).sum()

        x = normal("x", (99, 12), "bfloat16")
        with jaxops.default_implementation("interpret"), jax.numpy_dtype_promotion("strict"):
            traced = jax.jit(jax.grad(loss, (0, 1, 2))).trace(x, x, np.ones(12, np.float32))
            launches = kernels_in(traced.jaxpr)
            assert sorted(launch.shape for launch in launches) == [(2, 99, 12), *[(99, 12)] * 4]
            assert [fault_in(launch, jax.devices()[0]) for launch in launches] == [None] * 5

    @needs_kernels
    @pytest.mark.slow
    def test_a_fused_formula_is_checked_and_timed(self, monkeypatch):
        @jaxops.fuse
        def rectified(x, gain):
            return jaxops.relu(jaxops.layer_norm(x, gain, None))

        gradient = jax.grad(lambda *args: rectified(*args).sum(), (0, 1))
        args, names = (X.reshape(32, 32), X[:32]), ["xla", "interpret"]
        step = jaxops.autotune(gradient, *args, candidates=names)
        assert step.implementation == "interpret" and list(step.seconds) == names
        assert_close(step(*args), gradient(*args), 1e-3)

        plant(monkeypatch, "rectified_backward", 0, lambda sums: sums.at[3].add(0.1))
        step = jaxops.autotune(gradient, *args, candidates=names[::-1])
        assert step.rejected == {
            "interpret": "the kernel rectified_backward on (32, 32) float32 failed its check: "
            "sum 0 differs from XLA's in 1 of its values"
        }

    @needs_kernels
    def test_kernels_are_one_program_under_names_that_change_nothing(self):
        def normalize(x):
            return jaxops.batch_norm(x, X[:8], X[:8], jaxops.RunningStats.init(8), training=True)

        x = jax.ShapeDtypeStruct((1024, 8), jnp.bfloat16)
        fingerprint = contest.Contest(jax.jit(normalize), (x,), {}, jax.devices()[:1]).fingerprint
        first, second, third = map(fingerprint, ["pallas", "pallas-unfolded", "xla"])
        assert first == second != third


class TestCache:
    def tune(self, x=X, candidates=BOTH):
        return jaxops.autotune(lambda x: shows_folding(x), x, candidates=candidates)

    def test_a_rerun_measures_nothing(self, runs):
        first = self.tune()
        runs.clear()
        again = self.tune()
        assert not runs and again.cached and not first.cached and again(0.0) == 2
        assert str(again) == f"{first} (from the cache)"

    def test_what_calls_for_a_new_measurement(self, monkeypatch):
        self.tune()
        assert not self.tune(X[:5]).cached
        assert not self.tune(candidates=[*BOTH, "xla-folded"]).cached
        monkeypatch.setattr(jax, "__version__", "99")
        assert not self.tune().cached
        monkeypatch.setattr(jax.Device, "device_kind", "another card")
        assert not self.tune().cached and self.tune().cached

    @pytest.mark.parametrize(
        "damage",
        [
            lambda data: data[:40],
            lambda data: b"\xff\xfe\x00",
            lambda data: b"null",
            lambda data: data.replace(b'n": "xla-unfolded"', b'n": "xla"'),
        ],
    )
    def test_a_damaged_file_is_replaced(self, cache, damage):
        self.tune()
        (path,) = cache.iterdir()
        path.write_bytes(damage(path.read_bytes()))
        step = self.tune()
        assert step.implementation == "xla-unfolded" and not step.cached and self.tune().cached

    def test_a_kernel_that_is_edited_without_a_new_version(self, monkeypatch, tmp_path):
        copy = shutil.copytree(ROOT / "jaxops/_kernels", tmp_path / "jaxops/_kernels")
        monkeypatch.setattr(verdict.resources, "files", lambda package: tmp_path / package)
        assert not self.tune().cached and self.tune().cached
        engine = copy / "mosaic" / "block.py"
        engine.write_text(engine.read_text().replace("+= term", "-= term"))
        assert not self.tune().cached and self.tune().cached
        with _kernels.tuned(_kernels.Tuning(multiprocessors=1)):
            assert not self.tune().cached

    def test_a_folder_that_cannot_be_written(self, cache):
        cache.parent.write_text("A file is in the way, which stops root too.")
        assert self.tune().implementation == "xla-unfolded" and not self.tune().cached

    def test_the_default_folder(self, monkeypatch, tmp_path):
        monkeypatch.delenv("JAXOPS_CACHE_DIR")
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        self.tune()
        assert len(list(tmp_path.glob(".cache/jaxops/autotune/*.json"))) == 1

    @needs_kernels
    def test_a_kernel_that_was_never_checked_is_not_taken_on_trust(self, monkeypatch):
        def tune(second):
            def step(x):
                return jaxops.tanh(relu(x), implementation=second)

            return jaxops.autotune(step, X, candidates=["xla", "interpret"])

        monkeypatch.setattr(contest, "fault_in", lambda *_: None)
        monkeypatch.setattr(contest.Contest, "_compile", lambda *_: None)
        monkeypatch.setattr(timing, "seconds_for", lambda call: 1.0)
        monkeypatch.setattr(timing, "winner", lambda samples: "interpret")
        assert not tune("xla").cached and not tune(None).cached and tune(None).cached


TWO_PROCESSES = """
import json, os, sys, jax, numpy as np, jaxops
from jaxops._core.settings import current_default
from jaxops._tools.autotune import timing

address, me, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, me)
x = jax.device_put(np.ones(4, np.float32), jax.NamedSharding(
    jax.sharding.Mesh(jax.devices(), ("batch",)), jax.P("batch")))

def step(x):
    folding = current_default.value.folding
    if me == 1 and folding == "always":
        raise ValueError("only here")
    return x * len(folding) + x.sum()

def seconds_for(call):
    jax.block_until_ready(call())
    # Alone, each would choose differently, and would take another number of rounds.
    return [(0.01, 0.02), (3.0, 1.0)][me][current_default.value.folding == "never"]

timing.seconds_for = seconds_for
for cache in (f"{me}", "1" if me else "empty"):
    os.environ["JAXOPS_CACHE_DIR"] = f"{folder}/{cache}"
    tuned = jaxops.autotune(jax.jit(step, donate_argnums=0), x,
                            candidates=["xla", "xla-unfolded", "xla-folded"])
    print("verdict", json.dumps([tuned.implementation, tuned.rejected, tuned.cached]))
"""


@pytest.mark.slow
def test_processes_take_one_choice(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    pair = [
        python_process("-c", TWO_PROCESSES, address, i, tmp_path, JAX_PLATFORMS="cpu")
        for i in (0, 1)
    ]
    for output in list(map(output_of, pair)):
        lines = [line[8:] for line in output.splitlines() if line.startswith("verdict")]
        assert list(map(json.loads, lines)) == [
            ["xla-unfolded", {"xla-folded": "ValueError: only here"}, cached]
            for cached in (False, True)
        ]


@needs_kernels
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_step_gets_kernels_that_are_checked_at_one_devices_size(kind, monkeypatch):
    """Off a card, the kernels of a "pallas" default are traced, split and then run through XLA."""
    checked = []
    for module in (entry, contest):
        monkeypatch.setattr(module, "is_cuda", lambda device: True)
    monkeypatch.setattr(contest, "fault_in", lambda kernel, _: checked.append(kernel.shape))
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    x = jax.device_put(normal("x", (32, 16)), jax.NamedSharding(mesh, jax.P("batch")))
    for _ in range(2):
        jax.clear_caches()
        step = jaxops.autotune(lambda x: jaxops.rms_norm(x, None, eps=0.0), x)
    assert step.implementation == "pallas" and step.cached, step
    assert step.same_as["pallas-unfolded"] == "pallas" and checked == [(8, 16)]
    assert step(x).sharding.spec[0] == "batch"
    assert_close(step(x), np.asarray(x) / np.sqrt(np.square(np.asarray(x)).mean(1, keepdims=True)))


def test_a_card_with_a_recorded_run_also_tries_its_default(monkeypatch, tmp_path):
    monkeypatch.setattr(entry, "is_cuda", lambda device: True)
    assert "auto" not in str(jaxops.autotune(relu, X))
    write_run(tmp_path / "run.jsonl", [])
    with runs_in(tmp_path):
        assert jaxops.autotune(relu, X).same_as["auto"] == "xla"
