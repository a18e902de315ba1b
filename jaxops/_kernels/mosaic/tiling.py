"""How a flat array is cut into tiles, and how the tiles are dealt out to blocks.

Tiles are laid out in `rows` of `columns` tiles. One row spans a multiple of the channel count, so
a block that walks down a column sees the same channel in each lane at every step. It loads the
per-channel values once and keeps its sums in registers.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np

PER_THREAD = 8
TILE = 128 * PER_THREAD
MAX_REGISTERS = 128  # For each thread, so that four blocks fit on a multiprocessor.
ALIGNMENT = 8  # Elements in 16 bytes of the narrowest array.
MULTIPROCESSORS = 132  # An H100's.
MAX_ELEMENTS = 2**31 - 2**20  # Offsets are int32; the rest is room to round up to a tile.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Settings that change a sweep's speed and the order of its sums, and nothing else."""

    loads_in_flight: int = 8
    """The most 16-bit tiles, over all inputs, that a block loads before it computes on the first.

    A 32-bit tile counts twice. A block loads fewer if they would take too many registers.
    """
    tiles_per_block: int = 16
    """The work of one block in a sweep without sums."""
    tiles_per_summing_block: int = 128
    """More, because each such block writes 4 KB for every sum, which XLA then reads."""
    min_blocks: int = 224
    """Blocks get fewer tiles if there would be fewer blocks than this."""
    reverse_second_sweeps: bool = True
    """Start where the previous sweep ended, since that data may still be in L2."""


# Part of jit's cache key, so a change of tuning traces again.
current_tuning = jax.make_user_context(Tuning())


@contextlib.contextmanager
def tuned(tuning: Tuning) -> Iterator[None]:
    """Use `tuning` for the kernels that are traced inside the block."""
    with current_tuning(tuning):
        yield


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The whole tiles of one flat array. An array shorter than a tile is padded to one."""

    size: int
    columns: int
    period: int
    """Elements after which the channels repeat at an aligned offset."""

    @classmethod
    def of(cls, size: int, channels: int) -> "Tiling":
        size = max(size, TILE)
        columns = min(math.lcm(TILE, channels) // TILE, size // TILE)
        # All channel counts that divide a tile get one tiling, and so share compiled kernels.
        return cls(size, columns, TILE if columns == 1 else math.lcm(ALIGNMENT, channels))

    @property
    def tiles(self) -> int:
        return self.size // TILE

    @property
    def rows(self) -> int:
        return ceil_div(self.tiles, self.columns)

    @property
    def group(self) -> int:
        """The rows whose booleans share one word per lane. A block takes whole groups.

        It is the most that gives every multiprocessor a block. Four leave half of a word empty, so
        they are used only where that fills the card, or where eight would make a single group.
        ptxas unrolls that, and would load all of its rows into registers at once.
        """
        filling = (n for n in (16, 8, 4) if self.tiles >= n * MULTIPROCESSORS)
        return next(filling, 8 if self.rows > 8 else 4)

    @property
    def word_dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.group == 16 else np.uint8)

    @property
    def groups(self) -> int:
        return ceil_div(self.rows, self.group)

    @property
    def words(self) -> int:
        """The length of a packed boolean array."""
        return self.groups * self.columns * TILE

    @property
    def table_size(self) -> int:
        """The length to which per-channel values are repeated, so that any tile can be loaded."""
        return min(self.columns * TILE, self.period + TILE)

    def groups_per_block(self, tuning: Tuning, summing: bool) -> int:
        tiles = tuning.tiles_per_summing_block if summing else tuning.tiles_per_block
        blocks = max(ceil_div(self.tiles, tiles), tuning.min_blocks)
        filling = ceil_div(min(tuning.min_blocks, MULTIPROCESSORS), self.columns)
        share = ceil_div(self.groups, max(blocks // self.columns, filling))
        # Rounding up can halve the number of blocks, which must not leave part of the card idle.
        return share if ceil_div(self.groups, share) >= filling else max(share - 1, 1)

    def rows_per_step(self, tuning: Tuning, element_bytes: int, affordable: int) -> int:
        """Return a power of two, so that steps fill a group exactly.

        `element_bytes` is summed over the inputs, and there are registers for `affordable` rows.
        """
        wanted = 2 * tuning.loads_in_flight // element_bytes
        # A single step would have constant indices, from which ptxas removes the rows' branches.
        most = min(wanted, affordable, self.group, self.rows - 1)
        return 1 << max(most, 1).bit_length() - 1
