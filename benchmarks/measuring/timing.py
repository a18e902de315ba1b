"""Timing rivals against each other, and printing the results."""

import dataclasses
import itertools
import math
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from benchmarks.workloads import Work, random_arguments

_PAST_CACHE = 400 * 10**6  # Three times the largest L2, a B200's.
_MOST_COPIES = 256
STEPS_TO_SETTLE = 4  # So long does the heap of a training loop on a CPU keep growing.

Key = TypeVar("Key")


def runner(work: Work, args: Any = None, cold: bool = False) -> Callable[[], Any]:
    """Compile `work`, and return a call that starts it, on random arguments by default.

    With `cold`, calls take turns over enough copies of the arguments that none stays in a cache.
    """
    args = random_arguments(work.args) if args is None else args
    more = copies_to_defeat_cache(sum(a.nbytes for a in jax.tree.leaves(args))) - 1 if cold else 0
    copies = [args, *(jax.tree.map(jnp.copy, args) for _ in range(more))]
    return rotating(jax.jit(work.function).lower(*args).compile(), copies)


def copies_to_defeat_cache(size: int) -> int:
    return min(math.ceil(_PAST_CACHE / size), _MOST_COPIES)


def rotating(function: Callable[..., Any], arguments: Iterable[Any]) -> Callable[[], Any]:
    turns = itertools.cycle(arguments)
    return lambda: function(*next(turns))


def race(
    calls: dict[str, Callable[[], Any]],
    repeats: int,
    burst: int = 1,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    untimed: int = 1,
) -> dict[str, float]:
    """Return each call's median seconds. They take turns, so that all meet the same conditions.

    A sample is `burst` calls queued back to back, which hides a GPU's launch latency.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(untimed + repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            _Burst(call, burst, wait)()
            samples[name].append((time.perf_counter() - start) / burst)
    return {name: statistics.median(times[untimed:]) for name, times in samples.items()}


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


def device_race(
    calls: dict[str, Callable[[], Any]],
    repeats: int,
    burst: int = 1,
    wait: Callable[[Any], Any] = jax.block_until_ready,
) -> dict[str, float]:
    """Like `race`, but add up the times that an NVIDIA GPU itself reports for each kernel.

    That leaves out dispatch, and also the gaps between launches and copies that are not kernels.
    The timer, CUPTI, sees every kernel of the process, so it serves JAX and PyTorch alike.
    """
    from jax.experimental.mosaic.gpu import profiler

    timer = profiler.Cupti(finalize=False)  # Its teardown has crashed beside CUDA graphs.
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            _, milliseconds = timer.measure(_Burst(call, burst, wait))()
            if milliseconds is None:
                raise RuntimeError(f"the GPU reported no kernel for {name}")
            samples[name].append(milliseconds / 1e3 / burst)
    return {name: statistics.median(times) for name, times in samples.items()}


@dataclasses.dataclass
class _Burst:
    """Calls queued back to back. `measure` would jit it if it had no `trace` and `lower`."""

    call: Callable[[], Any]
    count: int
    wait: Callable[[Any], Any]
    trace = lower = NotImplemented

    def __call__(self) -> None:
        for _ in range(self.count - 1):
            self.call()
        self.wait(self.call())


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def print_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown, each row as soon as it is ready."""
    print("\n| " + " | ".join(map(str, header)) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
