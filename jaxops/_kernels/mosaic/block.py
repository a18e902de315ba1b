"""What one block of a sweep does on the GPU."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._kernels.mosaic import layouts
from jaxops._kernels.mosaic.tile_formula import TileFormula
from jaxops._kernels.mosaic.tiling import ALIGNMENT, TILE, Tiling, ceil_div

Ref = Any


class Inputs(NamedTuple):
    """A sweep's operands by name, as arrays outside the kernel and as flat refs inside."""

    elements: dict[str, Ref]
    bits: dict[str, Ref]
    tables: Ref | None
    """The values in `Launch.tables`, end to end, each repeated to `Tiling.table_size`."""
    rows: dict[str, Ref]
    """One value for each run of `Launch.row_length` elements."""


class Outputs(NamedTuple):
    elements: dict[str, Ref]
    bits: dict[str, Ref]
    sums: Ref | None
    """For each term, one tile of lane sums from each block."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """The `Plan` of a sweep over the whole tiles of flat arrays. It leaves their tails alone."""

    formula: TileFormula
    name: str
    tiling: Tiling
    tables: tuple[str, ...]
    groups_per_block: int
    rows_per_step: int
    holds_tables: bool
    """Whether they stay in registers. Otherwise each tile reads them again, from the cache."""
    row_length: int
    reverse: bool
    interpret: bool

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiling.groups, self.groups_per_block) * self.tiling.columns

    def output_types(self) -> Outputs:
        tiling, results, terms = self.tiling, self.formula.results, len(self.formula.terms)
        return Outputs(
            elements={n: _flat(tiling.size, dtype) for n, dtype in results if dtype != jnp.bool_},
            bits={n: _flat(tiling.words, tiling.word_dtype) for n, d in results if d == jnp.bool_},
            sums=_flat(self.blocks * terms * TILE, jnp.float32) if terms else None,
        )

    def run_block(self, examples: int, inputs: Inputs, outputs: Outputs) -> None:
        Block(self, examples, inputs, outputs).run()


class Block:
    """One block's walk down part of a column of tiles. Runs while the kernel is traced."""

    def __init__(self, plan: Launch, examples: int, inputs: Inputs, outputs: Outputs) -> None:
        self.plan, self.examples, self.inputs, self.outputs = plan, examples, inputs, outputs
        large = jax.tree.leaves([inputs.elements, inputs.bits, outputs.elements, outputs.bits])
        self.vector = min(16 // min(ref.dtype.itemsize for ref in large), ALIGNMENT)
        self.layout = plgpu.Layout.WG_STRIDED((TILE,), vec_size=self.vector)

        block = lax.axis_index("block")
        if plan.reverse:
            block = examples * plan.blocks - 1 - block
        self.example, self.index = divmod_index(block, plan.blocks)
        self.part, self.column = divmod_index(self.index, plan.tiling.columns)
        self.held_tables = self.load_tables() if plan.holds_tables else {}

    def load_tables(self) -> dict[str, Array]:
        tiling, ref = self.plan.tiling, self.inputs.tables
        _, offset = divmod_index(self.column * TILE, tiling.period)
        return {
            name: self.load_at(ref, _aligned(self.start_of(ref) + i * tiling.table_size + offset))
            for i, name in enumerate(self.plan.tables)
        }

    def run(self) -> None:
        first = self.part * self.plan.groups_per_block
        stop = at_most(first + self.plan.groups_per_block, self.plan.tiling.groups)
        zeros = [self.zeros(jnp.float32) for _ in self.plan.formula.terms]
        for i, total in enumerate(lax.fori_loop(first, stop, self.sweep_group, zeros)):
            self.store(self.outputs.sums, (i * self.plan.blocks + self.index) * TILE, total)

    def sweep_group(self, group: Array, sums: list[Array]) -> list[Array]:
        tiling, per_step = self.plan.tiling, self.plan.rows_per_step
        word_offset = (group * tiling.columns + self.column) * TILE
        words = {
            name: self.load(ref, word_offset).astype(jnp.uint16)
            for name, ref in self.inputs.bits.items()
        }

        def step(index: Array, carry: Any) -> Any:
            rows = [index * per_step + i for i in range(per_step)]
            tiles = [(group * tiling.group + row) * tiling.columns + self.column for row in rows]
            # All loads come before the first store, so that they are in flight together.
            loaded = [self.load_operands(tile) for tile in tiles]
            for row, tile, operands in zip(rows, tiles, loaded, strict=True):
                bit = (1 << row).astype(jnp.uint16)
                flags = {name: word & bit != 0 for name, word in words.items()}
                apply = functools.partial(self.apply_formula, tile, bit, operands | flags)
                # The barrier keeps the branch even where it is always taken. Without one, ptxas
                # interleaves the rows, each in registers of its own.
                tiles_left = tiling.tiles - lax.optimization_barrier(tile)
                # Not `cond`, since Mosaic starts ptxas for each boolean that it converts.
                carry = lax.switch(tiles_left, [lambda *same: same, apply], *carry)
            return carry

        per_group = tiling.group // per_step
        steps = at_most(ceil_div(tiling.rows, per_step) - group * per_group, per_group)
        carry = (sums, {name: self.zeros(jnp.uint16) for name in self.outputs.bits})
        sums, written = lax.fori_loop(jnp.int32(0), steps, step, carry)
        for name, ref in self.outputs.bits.items():
            self.store(ref, word_offset, written[name].astype(ref.dtype))
        return sums

    @property
    def overshoots(self) -> bool:
        """Whether a last step can reach past the last tile. Accesses have no bounds check."""
        tiling = self.plan.tiling
        return tiling.tiles % (tiling.columns * self.plan.rows_per_step) != 0

    def load_operands(self, tile: Array) -> dict[str, Array]:
        offset = (at_most(tile, self.plan.tiling.tiles - 1) if self.overshoots else tile) * TILE
        return {name: self.load(ref, offset) for name, ref in self.inputs.elements.items()} | {
            name: self.spread_rows(ref, offset) for name, ref in self.inputs.rows.items()
        }

    def apply_formula(
        self,
        tile: Array,
        bit: Array,
        operands: dict[str, Array],
        sums: list[Array],
        words: dict[str, Array],
    ) -> tuple[list[Array], dict[str, Array]]:
        results, terms = self.plan.formula(operands | (self.held_tables or self.load_tables()))
        for name, ref in self.outputs.elements.items():
            self.store(ref, tile * TILE, results[name])
        return (
            [total + term for total, term in zip(sums, terms, strict=True)],
            {name: jnp.where(results[name], word | bit, word) for name, word in words.items()},
        )

    def spread_rows(self, ref: Ref, offset: Array) -> Array:
        """Give each lane its row's value. There is no gather, so select among the tile's rows."""
        length = self.plan.row_length
        first, position = divmod_index(offset, length)
        start, last = self.start_of(ref), ref.shape[0] // self.examples - 1
        # Lanes that cannot straddle a row get equal indices, and the compiler merges their selects.
        lane = self.in_layout(lax.iota(jnp.int32, TILE)) & -math.gcd(length, self.vector)

        def value_of(row: Array) -> Array:
            return jnp.full(TILE, ref[start + at_most(row, last)].astype(jnp.float32))

        def take_row(i: Array, values: Array) -> Array:
            return jnp.where(lane >= i * length - position, value_of(first + i), values)

        others = ceil_div(TILE - 1, length)
        return lax.fori_loop(
            jnp.int32(1),
            jnp.int32(others + 1),
            take_row,
            self.in_layout(value_of(first)),
            unroll=others <= 16,
        )

    def start_of(self, ref: Ref) -> Array:
        return self.example * (ref.shape[0] // self.examples)

    def load(self, ref: Ref, offset: Array) -> Array:
        return self.load_at(ref, self.start_of(ref) + offset)

    def load_at(self, ref: Ref, start: Array) -> Array:
        tile = ref.at[pl.ds(pl.multiple_of(start, ALIGNMENT), TILE)]
        return layouts.load(tile, self.layout, self.plan.interpret)

    def store(self, ref: Ref, offset: Array, values: Array) -> None:
        ref[pl.ds(self.start_of(ref) + offset, TILE)] = self.in_layout(values)

    def zeros(self, dtype: Any) -> Array:
        return self.in_layout(jnp.zeros(TILE, dtype))

    def in_layout(self, values: Array) -> Array:
        return layouts.cast(values, self.layout, self.plan.interpret)


def divmod_index(a: Array, b: int) -> tuple[Array, Array]:
    """Divide a non-negative index, without the sign corrections of `//` and `%`."""
    return lax.div(a, jnp.int32(b)), lax.rem(a, jnp.int32(b))


def _aligned(start: Array) -> Array:
    """Restate an aligned index so that LLVM sees it is, and does not split up the load."""
    return lax.optimization_barrier(lax.div(start, jnp.int32(ALIGNMENT))) * ALIGNMENT


def at_most(a: Array, limit: int) -> Array:
    return lax.min(a, jnp.int32(limit))


def _flat(size: int, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), dtype)
