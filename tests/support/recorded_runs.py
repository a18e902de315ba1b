"""Made-up runs of the GPU benchmark."""

import contextlib
import json
from unittest import mock

import jax

from jaxops._kernels import recorded


def header(**changes):
    """The card is this machine's device, whatever that is."""
    facts = {"mode": "card", "card": jax.devices()[0].device_kind, "dtype": "bfloat16"}
    return facts | {"jax": "1", "jaxops": "1", "date": "today", "sections": {}} | changes


def result(name, seconds):
    line = {"section": "s", "row": name, "library": "jax", "place": 0, "rivals": list(seconds)}
    line |= {field: {} for field in ("spread", "errors", "compile_seconds", "failed")}
    return line | {"seconds": seconds, "targets": [], "decides": None}


def deciding(op, speeds):
    """Return a row for each size, with a speed over the baseline or `None` for a failure."""
    return [
        result(f"{op} {size}", {"xla": speed, "pallas": 1.0} if speed else {"xla": 1.0})
        | {"decides": {"op": op, "size": size, "ours": "pallas", "baseline": "xla"}}
        for size, speed in speeds.items()
    ]


def write_run(path, results, **changes):
    path.write_text("".join(json.dumps(line) + "\n" for line in [header(**changes), *results]))


@contextlib.contextmanager
def runs_in(folder):
    """Take the files in `folder` for the recorded runs."""

    def forget():
        recorded.recorded_runs.cache_clear()
        jax.clear_caches()

    forget()
    try:
        with mock.patch.object(recorded, "RUNS", folder):
            yield
    finally:
        forget()
