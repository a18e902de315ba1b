"""How rows are laid over a block's threads, and how they are dealt out to blocks.

A tile is a few rows. Short rows share a warp, so a row's sum needs only shuffles, and a long one is
spread over the block. Accesses have no mask. So where the rows or the channels do not come out
even, the last access steps back to end with the array, and repeats some of the one before.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._kernels.kernel import ArraySpec, Kernel
from jaxops._kernels.mosaic.phases import Schedule
from jaxops._kernels.mosaic.tuning import THREADS

_REGISTERS = 512  # A multiprocessor's, for each thread of one block.
_MOST_REGISTERS = 240  # For a thread, by our estimate. It can have 255, and then two blocks fit.
_BASE_REGISTERS = 40  # For addresses and for each row's values.
_MOST_CODE = 6000  # Instructions in a loop. Much more takes minutes to compile.
_MANY_WAVES = 32  # Blocks for each multiprocessor, from which the last wave matters little.
_CHEAP_SUMS = 0.015  # Of the bytes that a kernel reads, what its blocks may write as sums.
_LEAST_IN_FLIGHT = 32 << 10  # Bytes, on a multiprocessor.
_LONG_SUM = 32  # Rows. Over fewer, a block's float32 sums are not much smaller than its input.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def vector_length(kernel: Kernel) -> int:
    """Return the elements in 16 bytes of the narrowest large array, or at most 8."""
    specs = [spec for spec in kernel.operands + kernel.outputs if not spec.summed]
    most = max(len(spec.axes) for spec in specs)
    return min(8, 16 // min(spec.dtype.itemsize for spec in specs if len(spec.axes) == most))


class Stretches(NamedTuple):
    """A `number` of runs of `width` channels, the first of which begins at `start`."""

    start: int
    width: int
    number: int = 1
    repeated: int = 0
    """How many of the first channels the stretches before have covered."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    kernel: Kernel
    tile_axis: int
    """The axis along which a tile's rows lie. Blocks take turns at its tiles."""
    walk_axis: int | None
    """An axis that a block walks down for each of its tiles, to sum over it."""
    lanes: int
    """The threads that share a row."""
    vector: int
    holds_rows: bool
    """Whether a whole tile stays in registers. If not, each phase reads it from the cache."""
    period: int | None = None
    """The rows of a tile after which its sums belong to the same channels again."""

    @classmethod
    def of_rows(cls, kernel: Kernel) -> "Tiling":
        *shape, channels = kernel.shape
        sums = [spec.summed for spec in kernel.outputs if spec.summed]
        summed = [axis for axis in range(len(shape)) if sums and all(axis in s for s in sums)]
        tile_axis = max(
            range(len(shape)), key=lambda i: (i in summed and shape[i] >= _LONG_SUM, shape[i], i)
        )
        walk_axis = None
        if tile_axis not in summed:
            walk_axis = max(summed, key=shape.__getitem__, default=None)
        vector = math.gcd(vector_length(kernel), channels)
        lanes = [1 << i for i in range(8) if vector << i <= channels]
        held = [cls(kernel, tile_axis, walk_axis, count, vector, True) for count in lanes]
        fitting = [tiling for tiling in held if tiling._fits(1) or tiling.share == vector]
        streamed = dataclasses.replace(held[-1], holds_rows=False)
        return min(fitting, key=cls._cost, default=streamed)

    @functools.cached_property
    def schedule(self) -> Schedule:
        return _schedule(self.kernel)

    @property
    def height(self) -> int:
        return THREADS // self.lanes

    @property
    def rows(self) -> int:
        return self.kernel.shape[self.tile_axis]

    @property
    def shape(self) -> list[int]:
        """The kernel's, with rows that do not fill a tile padded to one."""
        sizes = enumerate(self.kernel.shape)
        return [max(n, self.height) if axis == self.tile_axis else n for axis, n in sizes]

    @property
    def inner_axis(self) -> int:
        """The axis of a block's innermost loop over tiles."""
        return self.tile_axis if self.walk_axis is None else self.walk_axis

    @property
    def stretches(self) -> list[Stretches]:
        channels, step = self.kernel.shape[-1], self.lanes * self.vector
        count, left = divmod(channels, step)
        whole = Stretches(0, count * step) if self.holds_rows else Stretches(0, step, count)
        return [whole, Stretches(channels - step, step, 1, step - left)] if left else [whole]

    @property
    def share(self) -> int:
        """The elements of a row that a thread works on at once."""
        steps = ceil_div(self.kernel.shape[-1], self.lanes * self.vector)
        return self.vector * (steps if self.holds_rows else 1)

    @property
    def overlaps(self) -> bool:
        """Whether a thread may touch what another of its block has written."""
        return len(self.stretches) > 1 or self.shape[self.tile_axis] % self.height > 0

    @property
    def holds_tables(self) -> bool:
        """Whether the operands that a block's loop does not move along stay in registers."""
        held = self.holds_rows and self.share == self.vector
        return held and self._registers(2, self._bytes(moving=False)) <= _REGISTERS // 4

    @functools.cached_property
    def unroll(self) -> int:
        """How many tiles, or else stretches, a block loads before it computes on the first."""
        steps = self.stretches[0].number
        if self.holds_rows:
            others = math.prod(self.steps) // self.steps[self.inner_axis]
            steps = self.steps[self.inner_axis] * others // (2 * self.kernel.tuning.multiprocessors)
            steps = min(steps, self.steps[self.inner_axis])
        wanted = ceil_div(self.kernel.tuning.kb_per_block << 10, self._bytes_in_a_step)
        return max(filter(self._fits, range(1, min(wanted, steps, 8) + 1)), default=1)

    @property
    def steps(self) -> list[int]:
        """For each axis before the channels: its tiles, or its size."""
        sizes = enumerate(self.shape[:-1])
        return [n // self.height if axis == self.tile_axis else n for axis, n in sizes]

    @functools.cached_property
    def grid(self) -> list[int]:
        """For each axis before the channels, the blocks that share it.

        Either all of them run at once, or there are so many that the last wave matters little.
        """
        steps, tuning = self.steps, self.kernel.tuning
        sums = [spec for spec in self.kernel.outputs if spec.summed]
        # A block that walks should see a whole sum, unless that leaves too few blocks.
        shared = self.tile_axis
        if self.walk_axis is not None:
            enough = math.prod(steps) // steps[self.walk_axis] >= 8 * tuning.multiprocessors
            shared = self.tile_axis if enough and steps[shared] > 1 else self.walk_axis
        grid = [1 if axis in (shared, self.walk_axis) else n for axis, n in enumerate(steps)]
        others, unroll = math.prod(grid), self.unroll if self.holds_rows else 1
        rounds = ceil_div(steps[shared], unroll if shared == self.inner_axis else 1)

        wanted = ceil_div(tuning.kb_per_multiprocessor << 10, self.unroll * self._bytes_in_a_step)
        written = sum(self._sum_bytes(spec) for spec in sums) * wanted * tuning.multiprocessors
        if (
            written
            > _CHEAP_SUMS * math.prod(steps) * self._bytes_in_a_step * self.stretches[0].number
        ):
            wanted = ceil_div(wanted, 2)
        room = max(2, _REGISTERS // self._registers(self.unroll)) * tuning.multiprocessors
        wave = min(room, max(2, min(wanted, 8)) * tuning.multiprocessors)
        one_wave = min(ceil_div(wave, others), room // others)
        few_waves = (n * room // others for n in (2, 3) if n * room % others <= n * room / 10)
        if not sums and others * rounds >= 2 * _MANY_WAVES * tuning.multiprocessors:
            parts = ceil_div(rounds, 2)
        elif others * one_wave >= max(0.9 * wave, 2 * tuning.multiprocessors):
            parts = one_wave
        else:
            parts = next(few_waves, ceil_div(4 * room, others))
        grid[shared] = min(parts, steps[shared])
        return grid

    def sum_rows(self, spec: ArraySpec, width: int) -> int:
        """Return the rows that a block's sums have, once it has added those that it can."""
        period = 1 if self.tile_axis in spec.summed else self.period
        if period is None or not self.holds_rows or len(self.kernel.shape) - 1 not in spec.axes:
            return self.height
        # What is left must give every thread an element.
        return min(self.height, math.lcm(period, THREADS // math.gcd(THREADS, width)))

    def _sum_bytes(self, spec: ArraySpec) -> int:
        channels = self.kernel.shape[-1] if len(self.kernel.shape) - 1 in spec.axes else 1
        return 4 * channels * self.sum_rows(spec, self.stretches[0].width)

    def buffer_types(self, spec: ArraySpec) -> list[jax.ShapeDtypeStruct]:
        """Return what the blocks write for an output. Sums have one for each `Stretches`."""
        if not spec.summed:
            return [spec.type_in(self.shape)]
        by_channel, types = len(self.kernel.shape) - 1 in spec.axes, []
        for _, width, count, _ in self.stretches if by_channel else [Stretches(0, 1)]:
            shape = [*self.shape[:-1], width * count]
            if self.walk_axis is not None:
                shape[self.walk_axis] = self.grid[self.walk_axis]
            if self.tile_axis in spec.summed or self.period:
                shape[self.tile_axis] = self.grid[self.tile_axis] * self.sum_rows(spec, width)
            is_final = self.holds_rows and all(shape[axis] == 1 for axis in spec.summed)
            types.append(jax.ShapeDtypeStruct(shape, spec.dtype if is_final else jnp.float32))
        return types

    def _bytes(self, *, moving: bool) -> int:
        """Count what an element has in the operands that a block's loop moves along, or not."""
        last = len(self.kernel.shape) - 1
        return sum(
            spec.dtype.itemsize
            for spec in self.kernel.operands
            if last in spec.axes and not spec.is_iota and (self.inner_axis in spec.axes) == moving
        )

    @property
    def _bytes_in_a_step(self) -> int:
        return THREADS * self.share * max(self._bytes(moving=True), 1)

    def _registers(self, unroll: int, table_bytes: int | None = None) -> int:
        if table_bytes is None:
            is_loaded = self.holds_tables or not self.holds_rows
            table_bytes = self._bytes(moving=False) if is_loaded else 0
        sums = sum(bool(spec.summed) for spec in self.kernel.outputs)
        loaded, kept = self._bytes(moving=True) / 4, sums + table_bytes / 4
        each = unroll * loaded + kept if self.holds_rows else unroll * (loaded + kept) + 1
        last = len(self.kernel.shape) - 1
        by_row = sum(last not in x.axes and self.inner_axis in x.axes for x in self.kernel.operands)
        return (
            _BASE_REGISTERS
            + (unroll if self.holds_rows else 1) * by_row
            + math.ceil(self.share * (each + self.schedule.live_values))
        )

    def _fits(self, unroll: int) -> bool:
        is_short = unroll * self.share * self.schedule.instructions <= _MOST_CODE
        spare = 16 * (unroll > 1)  # Further loads are not worth a risk of spilling.
        return is_short and self._registers(unroll) + spare <= _MOST_REGISTERS

    def _cost(self) -> float:
        """Estimate the work for each element, with repeats, shuffles and short runs of memory."""
        repeats = self.share * self.lanes / self.kernel.shape[-1] * max(1, self.height / self.rows)
        shuffles = (math.log2(self.lanes) + (8 if self.lanes > 32 else 0)) / self.share
        short_runs = 32 / (self.lanes * self.vector)
        crowding = 2 * self._registers(1) / _MOST_REGISTERS
        unroll = 2 if self._fits(2) else 1
        in_flight = _REGISTERS // self._registers(unroll) * unroll * self._bytes_in_a_step
        waits = 4 * (self.share > self.vector and in_flight < _LEAST_IN_FLIGHT)
        return repeats * (4 + shuffles * self.kernel.reduces + short_runs + crowding + waits)


_schedule = functools.lru_cache(maxsize=16)(Schedule)
