"""Timing rivals against each other, and printing the results."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from benchmarks.workloads import Work, random_arguments


def runner(work: Work, args: Any = None) -> Callable[[], Any]:
    """Compile `work`, and return a call that starts it, on random arguments by default."""
    args = random_arguments(work.args) if args is None else args
    compiled = jax.jit(work.function).lower(*args).compile()
    return lambda: compiled(*args)


def race(
    calls: dict[str, Callable[[], Any]],
    repeats: int,
    burst: int = 1,
    wait: Callable[[Any], Any] = jax.block_until_ready,
) -> dict[str, float]:
    """Return each call's median seconds. They take turns, so that all meet the same conditions.

    A sample is `burst` calls queued back to back, which hides a GPU's launch latency.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(burst - 1):
                call()
            wait(call())
            samples[name].append((time.perf_counter() - start) / burst)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown, each row as soon as it is ready."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
