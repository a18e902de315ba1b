"""Global memory that notices stray, misaligned and racing accesses."""

import dataclasses
from typing import Any

import numpy as np

from tests.support.ptx.arithmetic import Values
from tests.support.ptx.errors import Fault, Unsupported

BUFFER_BITS = 40  # Buffer i starts at address (i + 1) << 40.


@dataclasses.dataclass(frozen=True)
class Buffer:
    array: Values
    writers: Values | None
    """For each element of an output, 1 + the thread that wrote it, or 0."""

    @classmethod
    def input(cls, array: Any) -> "Buffer":
        return cls(np.ascontiguousarray(array), None)

    @classmethod
    def output(cls, shape: tuple[int, ...], dtype: Any) -> "Buffer":
        array = np.zeros(shape, dtype)
        return cls(array, np.zeros(array.size, np.uint32))

    def poisoned(self) -> Values:
        """Return the array, with all bits of its unwritten elements set."""
        unwritten = np.asarray(self.writers) == 0
        _rows(self.array.reshape(-1).view(np.uint8), self.array.itemsize)[unwritten] = 0xFF
        return self.array

    def access(self, offsets: Values, size: int, threads: Values, data: Values | None) -> Values:
        """Load `size` bytes for each thread, after storing `data` if there is any."""
        _require(offsets >= 0, threads, offsets, "is before its buffer")
        _require(offsets + size <= self.array.nbytes, threads, offsets, "is past its buffer")
        _require(offsets % size == 0, threads, offsets, f"is not aligned to {size}")
        memory, index = _rows(self.array.reshape(-1).view(np.uint8), size), offsets // size
        if self.writers is None:
            if data is not None:
                raise Fault("stores to an input")
            return memory[index]
        if size % self.array.itemsize:
            raise Unsupported("accesses part of an output element")
        writers, me = _rows(self.writers, size // self.array.itemsize), threads[:, None] + 1
        if data is None:
            _require((writers[index] != 0).all(1), threads, offsets, "was never written")
        else:
            writers[index] = np.where(writers[index] == 0, me, writers[index])
            memory[index] = data
        _require((writers[index] == me).all(1), threads, offsets, "was written by another thread")
        return memory[index]


def _rows(flat: Values, length: int) -> Values:
    return flat[: flat.size // length * length].reshape(-1, length)


def _require(good: Values, threads: Values, offsets: Values, problem: str) -> None:
    if not good.all():
        first = np.argmin(good)
        raise Fault(f"thread {threads[first]}: byte {offsets[first]} {problem}")
