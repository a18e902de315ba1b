"""The GPU benchmark must be ready whenever a card is."""

import dataclasses
import re
from types import SimpleNamespace

import jax
import pytest

from benchmarks import workloads
from benchmarks.measuring import sweeps, timing
from benchmarks.suites import gpu
from jaxops import _kernels
from tests.support import reference
from tests.support.basics import assert_close, needs_kernels

pytestmark = pytest.mark.usefixtures("quick_compiles")

H100 = gpu.for_card(9.0, 60e9)
NUMBER = r"\d+\.\d+"
TARGET = r"\(target {}: (met|missed)\)"
LAST_LINES = {
    "errors": r"\| bias_activation relu \| \S+e-0[3-9] \|.*\n\| fold .*variances[\s\S]*fixed stat",
    "sweeps": rf"folded_gradient \| {NUMBER} \| {NUMBER} \| \d+% {TARGET.format('90%')}",
    "defaults": rf"\| bias_activation relu \| {NUMBER}x \|",
    "resnet": rf"\| xla-folded .*{TARGET.format('1.25x')} \|\n\| xla-unfolded .*x \|",
    "peers": rf"speed over it .* {NUMBER}x {TARGET.format('1.30x')}",
    "norms": rf"\| RMS norm \| \(8, 32\) \| {NUMBER} .*x {TARGET.format('1.00x')}",
    "tune": r"\| best \| Tuning\(",
}


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize("section", gpu.SECTIONS)
def test_each_section_runs_at_toy_size(section, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "OPS", {"bias_activation relu": gpu.OPS["bias_activation relu"]})
    monkeypatch.setattr(workloads, "ROW_NORMS", ["RMS norm"])
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    gpu.main(["--toy", section])
    assert re.search(LAST_LINES[section], capsys.readouterr().out)


@needs_kernels
@pytest.mark.slow
def test_every_op_comes_apart_at_its_real_size():
    for name, op in gpu.OPS.items():
        kernels = sweeps.sweeps_of(op.make(H100.large, H100.dtype, "pallas"))
        passes = [sweeps.useful_bytes(k) / (2 * 256 * 56 * 56 * 256) for k in kernels]
        floors = {"multiply": [3], "batch_norm": [1, 2, 2, 3], "add": [4, 4], "glu": [3, 5]}
        want = floors.get(re.match("multiply|batch_norm|add|glu|", name)[0], [2, 3])
        if "residual" in name:
            want = [1, 3 + 1 / 16, 3 + 1 / 16, 3]
        elif "bias" in name and any("gate" in dict(k.operand_types[0]) for k in kernels):
            want = [2 + 1 / 16] * 2
        assert passes == pytest.approx(want, abs=0.01), name


@pytest.mark.parametrize("name", [*workloads.ROW_NORMS, "glu"])
def test_the_float64_answers_of_the_formulas(name):
    work = gpu.OPS[name].make((2, 3, 16), "float32", "xla")
    args = workloads.random_arguments(work.args)
    assert_close(jax.jit(work.function)(*args), gpu.OPS[name].truth(*args))


def test_the_real_run_names_settings_and_ops_that_exist():
    assert set(H100.alternatives) == {f.name for f in dataclasses.fields(_kernels.Tuning)}
    assert set(gpu.SAVE_PASSES) < set(gpu.OPS) and set(H100.steps) < set(gpu.DEFAULTS)


@pytest.mark.parametrize(
    ("capability", "gigabytes", "dtype", "batch"),
    [(7.5, 16, "float16", 64), (8.9, 24, "bfloat16", 128), (9.0, 80, "bfloat16", 256)],
)
def test_the_dtype_and_the_batch_suit_the_card(capability, gigabytes, dtype, batch):
    setup = gpu.for_card(capability, 0.75e9 * gigabytes)  # JAX takes three quarters of it.
    assert setup.dtype == dtype
    assert {shape[0] for shape in (setup.large, setup.images, *setup.norms)} == {batch}


def test_a_figure_is_judged_by_its_target():
    assert gpu.beside_target(1.31, 1.3) == "1.31x (target 1.30x: met)"
    assert gpu.beside_target(0.89, 0.9, "{:.0%}") == "89% (target 90%: missed)"


@needs_kernels
@pytest.mark.every_jax
def test_the_device_timer_adds_up_the_kernels_of_any_library(monkeypatch):
    """JAX's own `measure` runs, over a stand-in for the card that reports finished kernels."""
    from jax.experimental.mosaic.gpu import profiler

    queued, finished = [], []

    def wait(_):
        finished.extend(queued)
        queued.clear()

    card = SimpleNamespace(_cupti_init=finished.clear, _cupti_get_timings=lambda _: [*finished])
    monkeypatch.setattr(profiler, "mosaic_gpu_lib", SimpleNamespace(_mosaic_gpu_ext=card))
    calls = {
        "one": lambda: queued.append(("a", 2.0)),
        "two": lambda: queued.extend([("a", 2.0), ("b", 1.0)]),
    }
    seconds = timing.device_race(calls, repeats=3, burst=4, wait=wait)
    assert seconds == pytest.approx({"one": 2e-3, "two": 3e-3})
    with pytest.raises(RuntimeError, match="no kernel for idle"):
        timing.device_race({"idle": lambda: None}, repeats=1)


@needs_kernels
def test_a_wrong_kernel_stops_the_run(monkeypatch):
    doubled = gpu.Op(workloads.scale_factor, lambda *args: 2 * reference.scale_factor(*args))
    monkeypatch.setattr(gpu, "OPS", {"doubled": doubled})
    with pytest.raises(SystemExit, match="kernel for doubled is wrong"):
        list(gpu.errors(gpu.TOY))


@needs_kernels
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="it would run the whole benchmark")
def test_a_real_run_needs_a_gpu(capsys):
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "JAX sees no GPU" in capsys.readouterr().err
