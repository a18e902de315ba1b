"""What one block does on the GPU, for a formula that works along rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._kernels.mosaic import layouts
from jaxops._kernels.mosaic.block import Ref, at_most, divmod_index
from jaxops._kernels.mosaic.primitives import SUBSTITUTES
from jaxops._kernels.mosaic.row_reductions import Reduction
from jaxops._kernels.mosaic.row_tiling import RowTiling, Span
from jaxops._kernels.program import Constant, Input, Step
from jaxops._kernels.row_formula import Part, Phase, RowFormula

Known = dict[int, Array]
"""The values of a program's nodes, by position."""


def in_memory(dtype: Any) -> Any:
    return jnp.uint8 if dtype == jnp.bool_ else dtype


@dataclasses.dataclass(frozen=True)
class RowLaunch:
    """The `Plan` of a sweep along rows. Arrays that do not vary by channel are flat."""

    formula: RowFormula
    tiling: RowTiling
    interpret: bool

    @property
    def name(self) -> str:
        return self.formula.name

    @property
    def blocks(self) -> int:
        return self.tiling.examples * self.tiling.parts

    @property
    def orders_stores(self) -> bool:
        """Whether a thread may touch what another of its block has written."""
        return self.tiling.repeats or (bool(self.formula.terms) and not self.tiling.holds_rows)

    def output_types(self) -> tuple[list[Any], list[Any]]:
        """Return the results, and each block's sums, in which no two spans overlap."""
        tiling = self.tiling
        rows, width = tiling.examples * tiling.stored_rows, tiling.channels
        results = [
            jax.ShapeDtypeStruct((rows, width) if by_channel else (rows,), in_memory(dtype))
            for dtype, by_channel, *_ in self.formula.results
        ]
        by_channel = (self.blocks, width + tiling.spans[-1].repeated)
        shapes = (
            by_channel if term.by_channel else (self.blocks * tiling.height,)
            for term in self.formula.terms
        )
        return results, [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]

    def run_block(self, examples: int, inputs: list[Ref], outputs: Any) -> None:
        RowBlock(self, examples, inputs, *outputs).run()


class RowBlock:
    """One block's walk down part of an example's rows. Runs while the kernel is traced."""

    def __init__(
        self, plan: RowLaunch, mapped: int, inputs: list[Ref], results: list[Ref], sums: list[Ref]
    ) -> None:
        self.plan, self.formula, self.tiling = plan, plan.formula, plan.tiling
        self.mapped, self.inputs, self.results, self.sums = mapped, inputs, results, sums
        self.layout = layouts.of_rows(self.tiling.lanes, self.tiling.vector)
        self.row_layout, self.channel_layout = self.layout.reduce(1), self.layout.reduce(0)
        self.call, self.index = divmod_index(lax.axis_index("block"), plan.blocks)
        self.example, self.part = divmod_index(self.index, self.tiling.parts)

    def run(self) -> None:
        tiling = self.tiling
        tiles, left = divmod(tiling.stored_rows, tiling.height)
        share, extra = divmod(tiles, tiling.parts)
        first, stop = (i * share + at_most(i, extra) for i in (self.part, self.part + 1))
        if left:  # The block that has the last whole tile also takes the one that overlaps it.
            stop += divmod_index(self.part + 1, tiling.parts)[0]

        # Sums stay in registers where the rows do. Otherwise they grow in the block's own output.
        totals: dict[tuple[int, int], Array] = {}
        for i, term in enumerate(self.formula.terms):
            if not term.by_channel:
                totals[i, 0] = self.filled(0.0, jnp.float32)
                continue
            for j, span in enumerate(tiling.spans):
                if tiling.holds_rows:
                    totals[i, j] = self.filled(0.0, jnp.float32, span.width)
                else:
                    self.each_stretch(span, functools.partial(self.clear_sum, i, span), None)
        for (i, j), total in lax.fori_loop(first, stop, self.sweep_tile, totals).items():
            ref, span = self.sums[i], tiling.spans[j]
            if self.formula.terms[i].by_channel:
                self.write(self.sum_at(i, span, span.start), total.sum(0), self.channel_layout)
            else:
                rows = pl.ds(self.start_of(ref) + self.index * tiling.height, tiling.height)
                self.write(ref.at[rows], total, self.row_layout)

    def sweep_tile(self, tile: Array, totals: dict[Any, Array]) -> dict[Any, Array]:
        tiling, totals = self.tiling, dict(totals)
        row = at_most(tile * tiling.height, tiling.stored_rows - tiling.height)
        is_new = None
        if self.formula.terms and tiling.rows % tiling.height:
            rows = self.cast(lax.iota(jnp.int32, tiling.height), self.row_layout) + row
            is_new = (rows >= tile * tiling.height) & (rows < tiling.rows)

        # All loads come first, so that they are in flight together.
        held = [self.loaded(row, s, s.start) if tiling.holds_rows else {} for s in tiling.spans]
        of_rows: Known = {}
        *reducing, last = self.formula.phases
        for phase in reducing:
            self.evaluate(phase.row_nodes, of_rows, row)
            self.reduce(phase, of_rows, held, row)
        self.evaluate(last.row_nodes, of_rows, row)

        def emit(j: int, channel: Any, _: None = None) -> None:
            """Store one stretch's outputs, or with `channel=None` those of whole rows."""
            span, count = tiling.spans[j], len(self.results)
            parts = enumerate(self.formula.results + self.formula.terms)
            chosen = {i: last.roots[i] for i, part in parts if part.by_channel != (channel is None)}
            values = [of_rows[node] for node in chosen.values()] if channel is None else []
            if channel is not None:
                values = self.stretch(list(chosen.values()), of_rows, held[j], row, span, channel)
            for i, value in zip(chosen, values, strict=True):
                if i < count:
                    self.store(i, value, row, span, channel)
                    continue
                term = value.astype(jnp.float32)
                if is_new is not None:
                    mask = is_new if channel is None else self.spread(is_new, span.width)
                    term = jnp.where(mask, term, 0)
                if (i - count, j) in totals:
                    totals[i - count, j] += term
                else:
                    ref = self.sum_at(i - count, span, channel)
                    total = self.load(ref, self.channel_layout) + self.in_tile(term).sum(0)
                    self.write(ref, total, self.channel_layout)

        emit(0, None)
        for j, span in enumerate(tiling.spans):
            self.each_stretch(span, functools.partial(emit, j), None)
        return totals

    def reduce(self, phase: Phase, of_rows: Known, held: list[Known], row: Array) -> None:
        """Walk along the rows once, and put the phase's reductions into `of_rows`."""
        reductions = [Reduction.of(self.formula.program.nodes[i]) for i in phase.reductions]

        def entered(span: Span, known: Known, channel: Any) -> list[Array]:
            values = self.stretch(phase.roots, of_rows, known, row, span, channel)
            return [r.enter(value) for r, value in zip(reductions, values, strict=True)]

        def joined(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
            return [r.join(*pair) for r, *pair in zip(reductions, a, b, strict=True)]

        def of_span(span: Span, known: Known) -> list[Array]:
            if span.stretches == 1:
                tiles = entered(span, known, span.start)
            else:
                tiles = self.each_stretch(
                    span,
                    lambda channel, so_far: joined(so_far, entered(span, known, channel)),
                    [self.filled(r.neutral, r.neutral.dtype, span.width) for r in reductions],
                )
            if span.repeated:
                channels = lax.broadcasted_iota(jnp.int32, (self.tiling.height, span.width), 1)
                is_new = self.in_tile(channels) >= span.repeated
                pairs = zip(reductions, tiles, strict=True)
                tiles = [jnp.where(is_new, tile, r.neutral) for r, tile in pairs]
            return [r.along_rows(self.in_tile(a)) for r, a in zip(reductions, tiles, strict=True)]

        totals = functools.reduce(joined, map(of_span, self.tiling.spans, held))
        for node, reduction, total in zip(phase.reductions, reductions, totals, strict=True):
            of_rows[node] = reduction.leave(total)

    def each_stretch(self, span: Span, visit: Callable[[Any, Any], Any], carry: Any) -> Any:
        if span.stretches == 1:
            return visit(span.start, carry)
        return lax.fori_loop(
            jnp.int32(0), jnp.int32(span.stretches), lambda i, c: visit(i * span.width, c), carry
        )

    def stretch(
        self, roots: list[int], of_rows: Known, held: Known, row: Array, span: Span, channel: Any
    ) -> list[Array]:
        """Return the values of `roots` for the channels from `channel` on, as tiles."""
        known = held if self.tiling.holds_rows else {}
        row_nodes = self.formula.row_nodes
        needed = self.formula.program.needed_for(roots, row_nodes | set(known)) - set(known)
        known |= {i: self.spread(of_rows[i], span.width) for i in sorted(needed & row_nodes)}
        self.evaluate(sorted(needed - row_nodes), known, row, span, channel)
        return [known[i] for i in roots]

    def loaded(self, row: Array, span: Span, channel: int) -> Known:
        return {
            position: self.read(node.position, row, span, channel)
            for position, node in enumerate(self.formula.program.nodes)
            if isinstance(node, Input)
            and (part := self.formula.operands[node.position]).by_row
            and part.by_channel
        }

    def evaluate(self, positions: Sequence[int], known: Known, row: Array, *where: Any) -> None:
        for position in positions:
            match node := self.formula.program.nodes[position]:
                case Input():
                    known[position] = self.read(node.position, row, *where)
                case Constant():
                    known[position] = self.filled(node.value, node.dtype)
                case Step():
                    known[position] = node.apply([known[i] for i in node.operands], SUBSTITUTES)

    def read(self, position: int, row: Array, span: Any = None, channel: Any = None) -> Array:
        part, ref = self.formula.operands[position], self.inputs[position]
        view = self.view(ref, part, row, span, channel)
        if part.by_row:
            values = self.load(view, self.layout if part.by_channel else self.row_layout)
        elif part.by_channel:
            shape = (self.tiling.height, span.width)
            values = self.load(view, self.channel_layout)
            values = self.in_tile(lax.broadcast_in_dim(values, shape, (1,)))
        else:
            values = self.filled(view[...], ref.dtype)
        return values.astype(jnp.int32) != 0 if part.dtype == jnp.bool_ else values

    def store(self, position: int, values: Array, row: Array, span: Span, channel: Any) -> None:
        part, ref = self.formula.results[position], self.results[position]
        if part.dtype == jnp.bool_:
            values = values.astype(jnp.int32).astype(ref.dtype)
        layout = self.layout if part.by_channel else self.row_layout
        self.write(self.view(ref, part, row, span, channel), values, layout)

    def view(self, ref: Ref, part: Part, row: Array, span: Span, channel: Any) -> Ref:
        start: Any = self.start_of(ref)
        if part.by_example:
            start += self.example * (self.tiling.stored_rows if part.by_row else 1)
        rows = pl.ds(start + row, self.tiling.height) if part.by_row else start
        return ref.at[rows, pl.ds(channel, span.width)] if part.by_channel else ref.at[rows]

    def sum_at(self, term: int, span: Span, channel: Any) -> Ref:
        ref = self.sums[term]
        return ref.at[self.start_of(ref) + self.index, pl.ds(channel + span.repeated, span.width)]

    def clear_sum(self, term: int, span: Span, channel: Any, _: None) -> None:
        zeros = jnp.zeros(span.width, jnp.float32)
        self.write(self.sum_at(term, span, channel), zeros, self.channel_layout)

    def start_of(self, ref: Ref) -> Array:
        return self.call * (ref.shape[0] // self.mapped)

    def filled(self, value: Any, dtype: Any, width: int | None = None) -> Array:
        """Return a tile that holds `value`, or without a width one such value for each row."""
        if width is None:
            return self.cast(jnp.full(self.tiling.height, value, dtype), self.row_layout)
        return self.in_tile(jnp.full((self.tiling.height, width), value, dtype))

    def spread(self, of_rows: Array, width: int) -> Array:
        of_rows = self.cast(of_rows, self.row_layout)
        return self.in_tile(lax.broadcast_in_dim(of_rows, (self.tiling.height, width), (0,)))

    def in_tile(self, values: Array) -> Array:
        return self.cast(values, self.layout)

    def cast(self, values: Array, layout: Any) -> Array:
        return layouts.cast(values, layout, self.plan.interpret)

    def load(self, ref: Ref, layout: Any) -> Array:
        return layouts.load(ref, layout, self.plan.interpret)

    def write(self, ref: Ref, values: Array, layout: Any) -> None:
        layouts.store(ref, values, layout, self.plan.interpret, ordered=self.plan.orders_stores)
