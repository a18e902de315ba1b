"""How rows are laid over a block's threads, and how they are dealt out to blocks.

A tile is a few whole rows. Short rows share a warp, so a row's sum needs only shuffles, and a long
one is spread over the block. Accesses have no mask. So where the rows or the channels do not come
out even, the last access steps back to end with the array, and repeats some of the one before.
"""

import dataclasses
import math
from typing import NamedTuple

from jaxops._kernels.mosaic.tiling import MULTIPROCESSORS, TILE, Tuning, ceil_div
from jaxops._kernels.row_formula import RowFormula, Shape

THREADS = 128
MAX_ROW_REGISTERS = 255  # For each thread: the most that a card gives.
_ELEMENT_REGISTERS = 176  # Of those, what a tile may take. The rest is for addresses and working.
_VECTOR = 4  # Mosaic sums at most four float32 across warps at once.
_ELEMENTS = 16  # What a thread takes of short rows, so that enough loads are in flight.
_ROWS_PER_TERM = 40  # A block's sum costs what four half-precision rows do, so this keeps it to 2%.


class Span(NamedTuple):
    """`stretches` of `width` channels, the first of which begins at `start`."""

    start: int
    width: int
    stretches: int = 1
    repeated: int = 0
    """How many of its first channels the span before it has covered."""


@dataclasses.dataclass(frozen=True)
class RowTiling:
    examples: int
    rows: int
    """In one example. If they do not fill a tile, they are padded to `height`."""
    channels: int
    lanes: int
    """The threads that share a row."""
    vector: int
    height: int
    """The rows of a tile."""
    width: int
    """The most channels that a block holds at once."""
    parts: int
    """The blocks for one example."""

    @classmethod
    def of(cls, formula: RowFormula, shape: Shape, tuning: Tuning) -> "RowTiling":
        examples, rows, channels = shape
        most = min(max(int(_ELEMENT_REGISTERS / formula.registers_per_element), _VECTOR), 64)
        # Mosaic reduces integers over a whole warp with an instruction that a T4 lacks.
        counts = (2, 4, 8, 16, *((32, 128) if formula.only_sums_floats else (64,)))

        def vector_for(lanes: int) -> int:
            return next(n for n in (_VECTOR, 2, 1) if channels % n == 0 and n * lanes <= channels)

        def share(lanes: int) -> int:
            return ceil_div(channels, lanes * vector_for(lanes)) * vector_for(lanes)

        def cost(lanes: int) -> float:
            """Roughly the work for each element, with repeats, shuffles and narrow accesses."""
            repeats = share(lanes) * lanes / channels * max(1, THREADS / lanes / rows)
            shuffles = (math.log2(lanes) + (8 if lanes > 32 else 0)) / share(lanes)
            narrow = 1 / vector_for(lanes) + 16 / (lanes * vector_for(lanes))
            return repeats * (4 + shuffles + narrow + share(lanes) / most)

        if fitting := [n for n in counts if n <= channels and share(n) <= most]:
            lanes = min(fitting, key=cost)
            width = share(lanes) * lanes
        else:
            lanes = max(n for n in counts if n <= channels)
            width = min(most // _VECTOR, 2) * _VECTOR * lanes
        at_once = THREADS // lanes
        stacked = max(1, min(min(most, _ELEMENTS) * lanes // width, rows // at_once))
        height = at_once << stacked.bit_length() - 1

        wanted = tuning.tiles_per_block * TILE // channels
        least = tuning.min_blocks
        if terms := sum(term.by_channel for term in formula.terms):
            wanted = max(tuning.tiles_per_summing_block * TILE // channels, terms * _ROWS_PER_TERM)
            least = min(least, MULTIPROCESSORS)
        parts = max(rows // max(wanted, 1), ceil_div(least, examples))
        parts = max(1, min(parts, rows // height))
        return cls(examples, rows, channels, lanes, vector_for(lanes), height, width, parts)

    @property
    def stored_rows(self) -> int:
        return max(self.rows, self.height)

    @property
    def spans(self) -> list[Span]:
        step = self.lanes * self.vector
        width = min(self.width, self.channels // step * step)
        count, left = divmod(self.channels, width)
        last = ceil_div(left, step) * step
        return [Span(0, width, count), Span(self.channels - last, last, 1, last - left)][
            : 1 + bool(left)
        ]

    @property
    def holds_rows(self) -> bool:
        """Whether a whole tile stays in registers. If not, each phase reads it from the cache."""
        return self.channels <= self.width

    @property
    def repeats(self) -> bool:
        return bool(self.spans[-1].repeated or self.stored_rows % self.height)
