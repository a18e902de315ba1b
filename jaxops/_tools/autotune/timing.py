"""Timing rival programs, and telling a real lead from noise."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

_SECONDS_EACH = 0.5
_FEWEST_ROUNDS, _MOST_ROUNDS = 11, 101
_SMALLEST_LEAD = 1.01


def seconds_for(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def rounds_for(seconds: float) -> int:
    """Return how often to time a step that takes about `seconds`."""
    return min(max(round(_SECONDS_EACH / seconds), _FEWEST_ROUNDS), _MOST_ROUNDS)


def winner(samples: Mapping[str, Sequence[float]]) -> str:
    """Return the fastest name. To displace an earlier one it must lead by more than the noise."""
    best, *challengers = samples
    for name in challengers:
        lead = statistics.median(samples[best]) / statistics.median(samples[name])
        is_clear = _median_bounds(samples[name])[1] < _median_bounds(samples[best])[0]
        if is_clear and lead > _SMALLEST_LEAD:
            best = name
    return best


def _median_bounds(times: Sequence[float]) -> tuple[float, float]:
    """Return two times that enclose the true median with a confidence of about 95% or more."""
    ranked = sorted(times)
    outside = max(int(len(ranked) / 2 - math.sqrt(len(ranked))), 0)
    return ranked[outside], ranked[-1 - outside]
