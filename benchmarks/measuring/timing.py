"""Timing rivals against each other, and printing the results."""

import functools
import math
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from benchmarks.workloads import Work, random_arguments

STEPS_TO_SETTLE = 4  # So long does the heap of a training loop on a CPU keep growing.

Key = TypeVar("Key")


def runner(work: Work, args: Any = None) -> Callable[[], Any]:
    """Compile `work`, and return a call that starts it, on random arguments by default."""
    args = random_arguments(work.args) if args is None else args
    return functools.partial(jax.jit(work.function).lower(*args).compile(), *args)


def in_turns(
    calls: Mapping[str, Callable[[], Any]],
    repeats: int,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    untimed: int = 1,
) -> dict[str, list[float]]:
    """Return each call's seconds. They take turns, so that all meet the same conditions."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(untimed + repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            wait(call())
            samples[name].append(time.perf_counter() - start)
    return {name: times[untimed:] for name, times in samples.items()}


def race(
    calls: Mapping[str, Callable[[], Any]], repeats: int, untimed: int = 1
) -> dict[str, float]:
    """Return each call's median seconds."""
    samples = in_turns(calls, repeats, untimed=untimed)
    return {name: statistics.median(times) for name, times in samples.items()}


def fastest_in_rounds(calls: dict[Key, Callable[[], Any]], rounds: int = 4) -> dict[Key, float]:
    """Return each short call's least seconds, which a busy host disturbs the least.

    A call's turn outlasts the spinning threads of the one before. One that takes over half a
    second is timed only once, so all must be compiled already.
    """
    least = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            if 0.5 < least[name] < math.inf:
                continue
            end = time.perf_counter() + 0.04
            while (start := time.perf_counter()) < end:
                jax.block_until_ready(call())
                least[name] = min(least[name], time.perf_counter() - start)
    return least


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def table_lines(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    yield "\n| " + " | ".join(map(str, header)) + " |\n|" + "---|" * len(header)
    for row in rows:
        yield "| " + " | ".join(map(str, row)) + " |"


def print_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown, each row as soon as it is ready."""
    for line in table_lines(header, rows):
        print(line, flush=True)
