"""What the recorded runs of `python -m benchmarks gpu` say should run on a kind of card.

A run is a file of JSON lines: a header, and then the result of each row. A row that `decides` an
op's default names the op, the size of its array, and the two rivals to compare.
"""

import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

RUNS = Path(__file__).with_name("runs")
SMALLEST_LEAD = 1.05


class RecordedRun(NamedTuple):
    header: dict[str, Any]
    results: list[dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> "RecordedRun":
        """A row that was run again replaces its earlier result."""
        header, *lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        latest = {(line["section"], line["row"], line["library"]): line for line in lines}
        return cls(header, list(latest.values()))


@functools.cache
def recorded_runs() -> list[RecordedRun]:
    runs = map(RecordedRun.read, sorted(RUNS.glob("*.jsonl")))
    return [run for run in runs if run.header["mode"] == "card"]


def default_device() -> Any:
    """Return the device that will probably run the program. Tracing cannot know for sure."""
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def is_recorded(card: str) -> bool:
    return any(run.header["card"] == card for run in recorded_runs())


def won(op: str, dtype: Any, size: int) -> bool:
    """Whether `op`'s kernel led XLA by 5% on this kind of card, on `size` bytes and on more."""
    smallest = _smallest_size(op, dtype, SMALLEST_LEAD)
    return smallest is not None and size >= smallest


def lost(op: str, dtype: Any, size: int) -> bool:
    """Whether `op` was timed on this kind of card, and may be slower than its rival at `size`."""
    smallest = _smallest_size(op, dtype, 1.0)
    return smallest is not None and size < smallest


def _smallest_size(op: str, dtype: Any, lead: float) -> float | None:
    """Return the size from which every row of `op` has that lead, or `None` if it has no row."""
    speeds = [
        (result["decides"]["size"], _speed(result))
        for run in recorded_runs()
        if run.header["dtype"] == np.dtype(dtype).name
        and run.header["card"] == default_device().device_kind
        for result in run.results
        if result["decides"] and result["decides"]["op"] == op
    ]
    if not speeds:
        return None
    largest_miss = max((size for size, speed in speeds if speed < lead), default=0)
    return min((size for size, _ in speeds if size > largest_miss), default=math.inf)


def _speed(result: dict[str, Any]) -> float:
    """A rival that failed, was wrong or was not reached has no time, and proves nothing."""
    ours, baseline = (result["seconds"].get(result["decides"][k]) for k in ("ours", "baseline"))
    return baseline / ours if ours and baseline else 0.0
