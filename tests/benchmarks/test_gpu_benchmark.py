"""The GPU benchmark must be ready whenever a card is."""

import json
import os

import jax
import pytest

from benchmarks import workloads
from benchmarks.card import job, ops, report, worker
from benchmarks.card.row import JaxProgram, Row, Setup, TorchProgram, rows_of
from benchmarks.card.supervisor import Supervisor
from benchmarks.measuring import sweeps
from benchmarks.suites import gpu, timings
from jaxops._kernels import recorded
from tests.support import reference
from tests.support.basics import assert_close, needs_kernels
from tests.support.recorded_runs import header, result, runs_in, write_run

pytestmark = pytest.mark.usefixtures("quick_compiles")

TOY, H100 = Setup("toy", "bfloat16", 63e9), gpu.setup_for(9.0, 63e9)
MISHAPS = "tests.support.benchmark_rows:mishaps"


@pytest.fixture(autouse=True)
def _only_jax(monkeypatch):
    monkeypatch.setattr(job, "libraries", lambda setup: ["jax"])


def results_of(title, row):
    """Run one toy row in this process."""
    (only,), results = job.jobs_of(title, gpu.SECTIONS[title], [row], TOY), []
    worker.Worker(only).run(results.append, lambda: None)
    return results


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize("title", gpu.SECTIONS)
def test_a_row_of_each_section_runs_at_toy_size(title):
    rows = rows_of(gpu.SECTIONS[title], TOY)
    row = {"networks": rows[1:], "errors": rows[-1:], "switches": rows[-1:]}.get(title, rows)[0]
    row = row._replace(rivals=dict(list(row.rivals.items())[: 2 if title == "tune" else None]))
    (found,) = results_of(title, row)
    assert not found["failed"]
    assert list(found["errors" if row.check else "seconds"]) == found["rivals"]


@needs_kernels
@pytest.mark.slow
def test_a_run_writes_its_file_and_carries_on_from_it(tmp_path, capsys):
    path, command = tmp_path / "run.jsonl", ["errors", "--toy", "--rows", "scale factor"]
    for _ in range(2):
        gpu.main([*command, "--output", str(path)])
    first, only = map(json.loads, path.read_text().splitlines())
    assert first["mode"] == "toy" and 0 < only["errors"]["pallas"] < 5e-3
    capsys.readouterr()
    gpu.main(["--report", str(path)])
    assert "| scale factor | 1." in capsys.readouterr().out

    write_run(path, [], card="another")
    with pytest.raises(SystemExit):
        gpu.main([*command, "--output", str(path)])
    assert "is of a run whose mode was card, and not toy" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_survives_wrong_broken_crashing_and_hanging_rows():
    found = {}

    def record(line):
        found[line["row"]] = line
        if line["row"] == "mixed":
            (hanging,) = (each for each in supervisor.running if "hangs" in each.job.rows)
            state = os.waitid(os.P_PID, hanging.popen.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            assert state.si_code == os.CLD_STOPPED, "others must pause while a row is timed"
        if found.keys() == {"mixed", "crashes"}:
            supervisor.deadline = 0

    supervisor = Supervisor(job.jobs_of("t", MISHAPS, rows_of(MISHAPS, TOY), TOY), 2, record)
    supervisor.run(300)
    assert list(found["mixed"]["seconds"]) == ["xla", "right"]
    assert found["mixed"]["failed"]["wrong"].endswith("differ from those of xla by 5.0e-02")
    assert found["mixed"]["failed"]["broken"].startswith("TypeError")
    assert found["crashes"]["failed"] == {"xla": "its process crashed or hung"}
    assert found["hangs"]["failed"] == {"xla": "the run's time was up"}
    assert all(process.popen.poll() is not None for process in supervisor.running)


def test_a_result_that_is_wrong_in_float64_fails_its_row(monkeypatch):
    doubled = ops.Op(workloads.scale_factor, lambda *args: 2 * reference.scale_factor(*args))
    monkeypatch.setattr(ops, "OPS", {"doubled": doubled})
    monkeypatch.setattr(Setup, "kernels", "xla")
    (found,) = results_of("errors", next(ops.errors(TOY)))
    assert found["failed"]["pallas"] == "ValueError: a result is off by 5.0e-01"


def test_the_head_start_is_not_counted(monkeypatch):
    now = [0.0]

    def taking(seconds):
        return lambda: now.append(now[-1] + seconds)

    monkeypatch.setattr(worker.timing.time, "perf_counter", lambda: now[-1])
    samples = worker._samples({"a": taking(2), "b": taking(3)}, taking(100), id, 2, 5)
    assert samples == {"a": [2, 2], "b": [3, 3]}


def test_jobs_keep_the_order_and_heavy_rows_and_libraries_apart(monkeypatch):
    monkeypatch.setattr(job, "libraries", lambda setup: ["jax", "torch"])
    five = dict.fromkeys("abcde", JaxProgram(None))
    rows = [Row("big", five | {"t": TorchProgram(None)}, heavy=True)]
    rows += [Row(name, five) for name in "wxyz"]
    jobs = job.jobs_of("s", "", rows, H100, done={("s", "x", "jax")})
    assert [(each.library, *each.rows, each.heavy) for each in jobs] == [
        ("jax", "big", True),
        ("torch", "big", True),
        ("jax", "w", "y", False),
        ("jax", "z", False),
    ]


@pytest.mark.parametrize(
    ("capability", "gigabytes", "dtype", "batch"),
    [(7.5, 16, "float16", 64), (8.9, 24, "bfloat16", 128), (9.0, 80, "bfloat16", 256)],
)
def test_the_setup_suits_the_card_and_its_rows_are_sound(capability, gigabytes, dtype, batch):
    setup = gpu.setup_for(capability, 0.75e9 * gigabytes)  # JAX takes three quarters of it.
    assert (setup.dtype, setup.batch) == (dtype, batch)
    for section in gpu.SECTIONS.values():
        rows = rows_of(section, setup)
        assert len({row.name for row in rows}) == len(rows) > 0
        for row in rows:
            named = [name for target in row.targets for name in target.ours + target.peers]
            named += [row.decides.ours, row.decides.baseline] if row.decides else []
            assert {*named, *row.agree} <= row.rivals.keys(), row.name


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("layer norm", [2, 3]),
        ("add + layer norm", [4, 4]),
        ("batch norm + ReLU", [1, 2, 2, 3]),
        ("batch norm + add + ReLU", [1, 3 + 1 / 16, 3 + 1 / 16, 3]),
        ("glu", [3, 5]),
        ("scale factor", [3]),
        ("bias + relu", [2 + 1 / 16] * 2),
        ("bias + gelu", [2, 3]),
    ],
)
def test_an_op_comes_apart_into_its_kernels_at_real_size(name, passes):
    kernels = ops._kernels_of(name, (32, 32, 32, 1024), H100).values()
    assert [sweeps.bytes_of(work) / 2**26 for work in kernels] == pytest.approx(passes, abs=0.01)


@pytest.mark.parametrize("name", [*workloads.ROW_NORMS, "glu"])
def test_the_float64_answers_of_the_formulas(name):
    work = ops.OPS[name].make((2, 3, 16), "float32", "xla")
    args = workloads.random_arguments(work.args)
    assert_close(jax.jit(work.function)(*args), ops.OPS[name].truth(*args))


def test_a_target_is_judged_against_the_fastest_peer_of_any_library():
    target = {"targets": [{"ours": ["pallas"], "peers": ["xla", "torch"], "speed": 1.2}]}
    lines = [result(name, {"xla": 3e-3, "pallas": 2e-3}) | target for name in "abc"]
    for name, seconds in ("a", 2.5e-3), ("b", 2.2e-3):
        lines.append(result(name, {"torch": seconds}) | target | {"library": "torch"})
    text = "\n".join(report.markdown(recorded.RecordedRun(header(), lines)))
    assert "| a | 3 | 2 | 2.5 | pallas is 1.25x torch (target 1.2: met) |" in text
    assert "| b | 3 | 2 | 2.2 | pallas is 1.10x torch (target 1.2: missed) |" in text
    assert "| c | 3 | 2 |  | pallas is 1.50x xla (target 1.2: open, without torch) |" in text
    assert text.endswith("Targets: 1 met, 1 missed, 1 open.")


def test_the_manual_is_made_from_the_recorded_runs(tmp_path, monkeypatch):
    target = {"targets": [{"ours": ["pallas"], "peers": ["xla"], "speed": 1.2}]}
    write_run(tmp_path / "a.jsonl", [result("a row", {"xla": 3e-3, "pallas": 2e-3}) | target])
    page = tmp_path / "timings.md"
    page.write_text(timings.PAGE.read_text(encoding="utf-8"), encoding="utf-8")
    monkeypatch.setattr(timings, "PAGE", page)
    with runs_in(tmp_path):
        timings.main()
    assert "| a row | 3 | 2 | pallas is 1.50x xla" in page.read_text(encoding="utf-8")
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_the_manual_is_current():
    text = timings.PAGE.read_text(encoding="utf-8")
    assert text == timings.page_text(), "run `python -m benchmarks timings`"


@needs_kernels
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="it would run the whole benchmark")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "JAX sees no GPU"), (["nrms"], "got nrms"), (["--toy", "--rows", "zz"], "no row")],
)
def test_a_run_that_cannot_start_says_why(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(gpu, "share_one_card", lambda: None)
    with pytest.raises(SystemExit):
        gpu.main(arguments)
    assert message in capsys.readouterr().err
