"""What runs with no setting on a kind of card that has a recorded run."""

import jax
import pytest

import jaxops
from benchmarks.card.row import rows_of
from benchmarks.suites import gpu
from jaxops._kernels import recorded
from jaxops._kernels.kernel import kernels_in
from tests.support.basics import needs_kernels
from tests.support.recorded_runs import deciding, runs_in, write_run

SIZES = [5, 10, 15, 20, 30, 1000]


@pytest.fixture
def record(tmp_path):
    with runs_in(tmp_path):
        yield lambda *args, name="run", **facts: write_run(
            tmp_path / f"{name}.jsonl", *args, **facts
        )


@pytest.mark.parametrize(
    ("speeds", "winning", "losing"),
    [
        ({10: 1.06, 20: 1.3}, [10, 15, 20, 30, 1000], [5]),
        ({10: 1.04, 20: 1.3}, [20, 30, 1000], [5]),
        ({10: 1.3, 20: 0.9, 30: 1.3}, [30, 1000], [5, 10, 15, 20]),
        ({10: 1.3, 20: None}, [], SIZES),
        ({}, [], []),
    ],
)
def test_a_lead_counts_from_the_size_above_which_it_always_held(record, speeds, winning, losing):
    record(deciding("op", speeds) + deciding("other", {1: 2.0}))
    assert [size for size in SIZES if recorded.won("op", "bfloat16", size)] == winning
    assert [size for size in SIZES if recorded.lost("op", "bfloat16", size)] == losing


@pytest.mark.parametrize("facts", [{"card": "another"}, {"dtype": "float16"}, {"mode": "toy"}])
def test_a_run_speaks_only_for_its_own_card_and_dtype(record, facts):
    record(deciding("fast", {10: 2.0}) + deciding("slow", {10: 0.5}), **facts)
    assert not recorded.won("fast", "bfloat16", 10) and not recorded.lost("slow", "bfloat16", 10)


def test_two_runs_must_agree_but_a_repeated_row_replaces_the_first(record):
    record(deciding("a", {10: 2.0}) + deciding("b", {10: None}) + deciding("b", {10: 2.0}))
    record(deciding("a", {10: 1.0}), name="second")
    assert not recorded.won("a", "bfloat16", 10) and recorded.won("b", "bfloat16", 10)


def test_every_shipped_run_is_from_a_real_card():
    files = list(recorded.RUNS.glob("*.jsonl"))
    assert recorded.RUNS.is_dir() and len(recorded.recorded_runs()) == len(files)


def kernels_of(function, *shapes):
    args = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    return kernels_in(jax.jit(lambda *a: function(*a)).trace(*args).jaxpr)


@needs_kernels
@pytest.mark.parametrize("wrap", [lambda f: f, jaxops.accelerate])
def test_with_no_setting_only_the_kernels_that_won_run(record, wrap):
    def by_hand(x):
        wide = x.astype("float32")
        return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)

    norm = wrap(by_hand if wrap is jaxops.accelerate else lambda x: jaxops.rms_norm(x, None))
    record(deciding("rms_norm", {2**12: 1.0, 2**23: 1.1}) + deciding("layer_norm", {2**12: 1.04}))
    assert kernels_of(norm, (2**14, 256)) and not kernels_of(norm, (2**13, 256))
    assert not kernels_of(lambda x: jaxops.layer_norm(x, None, None), (2**14, 256))
    with jaxops.default_implementation("xla"):
        assert not kernels_of(norm, (2**14, 256))


@needs_kernels
def test_the_benchmarks_rows_decide_the_ops_that_they_time(record):
    setup = gpu.setup_for(9.0, 63e9)
    rows = [row for title in ("norms", "defaults") for row in rows_of(gpu.SECTIONS[title], setup)]
    rows = {row.decides.op: row for row in rows if row.decides and row.decides.ours == "pallas"}
    record([line for op, row in rows.items() for line in deciding(op, {row.decides.size: 1.1})])
    assert len(rows) == 4
    for op, row in rows.items():
        make = row.rivals["xla"].make
        function, args = make.func(*make.args[:-1], "auto", **make.keywords)
        assert kernels_in(jax.jit(function).trace(*args).jaxpr), op
