"""The settings that a benchmark may vary, and the limits of a card."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

THREADS = 128  # In a block.
MOST_INDEX = 2**31 - 2**20  # Indices are int32. The rest is room to step past the end.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """They change a kernel's speed and the order of its sums, and nothing else."""

    multiprocessors: int = 132
    """An H100's."""
    kb_per_block: int = 16
    """What a block loads before it computes on any of it, where its registers allow."""
    kb_per_multiprocessor: int = 64
    """What all of its blocks should have in flight. Half will do where blocks write large sums."""
    reverse_second_sweeps: bool = True
    """Let a kernel start where the one before it ended, which may still be in the L2 cache."""
    flat: bool = True
    """Run an elementwise formula over the flat array, and not row by row."""


# Part of jit's cache key, so a change of tuning traces again.
current_tuning = jax.make_user_context(Tuning())


@contextlib.contextmanager
def tuned(tuning: Tuning) -> Iterator[None]:
    """Use `tuning` for the kernels that are traced inside the block."""
    with current_tuning(tuning):
        yield
