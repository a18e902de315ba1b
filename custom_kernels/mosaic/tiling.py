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

TILE = 1024  # 128 threads, 8 elements each.
ALIGNMENT = 8  # Elements in 16 bytes of the narrowest array.
GROUP = 16  # Rows whose booleans share one uint16 per lane.
MAX_ELEMENTS = 2**31 - 2**20  # Offsets are int32; the rest is room to round up to a tile.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Settings that change a sweep's speed and the order of its sums, and nothing else."""

    loads_in_flight: int = 8
    """Tiles that a block loads, over all of its inputs, before it computes on the first."""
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
    def groups(self) -> int:
        return ceil_div(self.rows, GROUP)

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
        return ceil_div(self.groups, max(blocks // self.columns, 1))

    def rows_per_step(self, tuning: Tuning, inputs: int) -> int:
        """Return a power of two, so that steps fill a group exactly."""
        wanted = min(ceil_div(tuning.loads_in_flight, inputs), self.rows, GROUP)
        return 1 << (wanted - 1).bit_length()
