"""Memory that notices stray, misaligned and racing accesses."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from tests.support.ptx.arithmetic import Values
from tests.support.ptx.errors import Fault, Unsupported

BUFFER_BITS = 40  # Buffer i starts at address (i + 1) << 40.


_THREADS, _WARP = 128, 32


class Visit(NamedTuple):
    """Who accesses memory, and after how many of its block's barriers. Thread 0 is nobody."""

    thread: Values
    barriers: Values

    def follows(self, other: "Visit", together: int = 1) -> Values:
        """Whether this surely comes after `other`. So many neighbouring threads run in step."""

        def share(size: int) -> Values:
            return (self.thread - 1) // size == (other.thread - 1) // size

        ordered = share(_THREADS) & (self.barriers > other.barriers)
        return (other.thread == 0) | share(together) | ordered


@dataclasses.dataclass(frozen=True)
class Buffer:
    array: Values
    log: Values | None
    """For each element of an output, the `Visit` of its last write and that of its last read."""
    has_values: bool = False

    @classmethod
    def input(cls, array: Any) -> "Buffer":
        return cls(np.ascontiguousarray(array), None)

    @classmethod
    def output(cls, shape: tuple[int, ...], dtype: Any) -> "Buffer":
        array = np.zeros(shape, dtype)
        return cls(array, np.zeros((2, 2, array.size), np.int32))

    @classmethod
    def overwritten(cls, array: Values) -> "Buffer":
        """An input that is also an output, and so may be read before it is written."""
        return cls(array.copy(), np.zeros((2, 2, array.size), np.int32), has_values=True)

    def poisoned(self) -> Values:
        """Return the array, with all bits of its unwritten elements set."""
        unwritten = np.asarray(self.log)[0, 0] == 0
        _rows(self.array.reshape(-1).view(np.uint8), self.array.itemsize)[unwritten] = 0xFF
        return self.array

    def access(self, offsets: Values, size: int, who: Visit, data: Values | None) -> Values:
        """Load `size` bytes for each thread, after storing `data` if there is any."""
        threads = who.thread - 1
        _require(offsets >= 0, threads, offsets, "is before its buffer")
        _require(offsets + size <= self.array.nbytes, threads, offsets, "is past its buffer")
        _require(offsets % size == 0, threads, offsets, f"is not aligned to {size}")
        memory, index = _rows(self.array.reshape(-1).view(np.uint8), size), offsets // size
        if self.log is None:
            if data is not None:
                raise Fault("stores to an input")
            return memory[index]
        if size % self.array.itemsize:
            raise Unsupported("accesses part of an output element")
        elements = index[:, None] * (size // self.array.itemsize) + np.arange(
            size // self.array.itemsize
        )
        me = Visit(*(a[:, None] for a in who))
        written, read = (Visit(*log[:, elements]) for log in self.log)
        _require(me.follows(written).all(1), threads, offsets, "was written by another thread")
        if data is None:
            is_fresh = (written.thread == 0) == self.has_values
            problem = "was overwritten" if self.has_values else "was never written"
            _require(is_fresh.all(1), threads, offsets, problem)
        else:
            _require(me.follows(read, _WARP).all(1), threads, offsets, "is read by another thread")
            memory[index] = data
        for log, values in zip(self.log[int(data is None)], me, strict=True):
            log[elements] = values
        if data is not None:
            # Threads of one block that all hold a value may all store it.
            same_block = (self.log[0, 0][elements] - 1) // _THREADS == threads[:, None] // _THREADS
            agree = same_block.all(1) & (memory[index] == data).all(1)
            _require(agree, threads, offsets, "was written by another thread")
        return memory[index]


@dataclasses.dataclass
class Probe:
    """Stands for a buffer that is too large to hold. It reads as zeros, and notes how far."""

    size: int
    reach: int = 0

    def access(self, offsets: Values, size: int, who: Visit, data: Values | None) -> Values:
        _require((offsets >= 0) & (offsets < self.size), who.thread - 1, offsets, "is outside")
        self.reach = max(self.reach, int(offsets.max()) + size)
        return np.zeros((offsets.size, size), np.uint8)


def _rows(flat: Values, length: int) -> Values:
    return flat[: flat.size // length * length].reshape(-1, length)


def _require(good: Values, threads: Values, offsets: Values, problem: str) -> None:
    if not good.all():
        first = np.argmin(good)
        raise Fault(f"thread {threads[first]}: byte {offsets[first]} {problem}")
