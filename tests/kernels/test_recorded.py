"""What runs with no setting on a kind of card that has a recorded run."""

import pytest

from jaxops._kernels import recorded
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
