"""What one block of threads does on the GPU. All of this runs while the kernel is traced."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxops._kernels.kernel import ArraySpec
from jaxops._kernels.mosaic.layouts import Layouts
from jaxops._kernels.mosaic.phases import Phase
from jaxops._kernels.mosaic.primitives import SUBSTITUTES
from jaxops._kernels.mosaic.tiling import Tiling
from jaxops._kernels.program import Constant, Input, Step

Known = dict[int, Array]
"""The values of a program's nodes, by position. Under `~i`, what output i has summed so far."""
Totals = dict[tuple[int, int], Array]
"""Sums that are held in registers, by the place of their output and of their `Stretches`."""

_JOINS = {"reduce_sum": lax.add, "reduce_max": SUBSTITUTES["max"], "reduce_min": SUBSTITUTES["min"]}


class Position(NamedTuple):
    """Where a block is in the arrays."""

    leading: tuple[Any, ...]
    """Along each axis before the channels. On the tile's axis, it is the tile's first row."""
    first_new_row: Any = 0
    stretches: int | None = None
    """Which of the tiling's it is in. It is `None` for values that whole rows have."""
    channel: Any = 0


class ThreadBlock:
    def __init__(
        self, tiling: Tiling, operands: dict[int, Any], outputs: list[list[Any]], interpret: bool
    ) -> None:
        self.tiling, self.kernel, self.schedule = tiling, tiling.kernel, tiling.schedule
        self.operands, self.outputs = operands, outputs
        self.layouts = Layouts(tiling.lanes, tiling.vector, interpret)
        self.last = len(self.kernel.shape) - 1
        nodes = enumerate(self.kernel.program.nodes)
        self.inputs = {
            i: self.kernel.operands[x.position] for i, x in nodes if isinstance(x, Input)
        }
        self.origin: list[Array] = []
        """The block's place in the grid."""
        block = lax.axis_index("block")
        for count in reversed(tiling.grid):
            self.origin.insert(0, lax.rem(block, np.int32(count)))
            block = lax.div(block, np.int32(count))

    def run(self) -> None:
        tiling, start = self.tiling, Position(tuple(self.origin))
        sums = [i for i, spec in enumerate(self.kernel.outputs) if spec.summed]
        of_block = [i for i in sums if tiling.tile_axis in self.kernel.outputs[i].summed]
        of_tile = [i for i in sums if i not in of_block]

        def walk(turn: Array, totals: Totals) -> Totals:
            at = self.moved(start, tiling.tile_axis, turn)
            return self.summing(of_tile, at, lambda own: self.sweep(at, totals | own))

        def every_tile(totals: Totals) -> Totals:
            if tiling.walk_axis is None:
                return self.sweep(start, totals)
            return lax.fori_loop(np.int32(0), self.turns(tiling.tile_axis), walk, totals)

        self.summing(of_block, start, every_tile)

    def turns(self, axis: int) -> Array:
        """Count the block's steps along an axis, where it takes turns with others."""
        steps, parts, own = self.tiling.steps[axis], self.tiling.grid[axis], self.origin[axis]
        count = lax.div(steps + parts - 1 - own, np.int32(parts))
        if axis == self.tiling.tile_axis and self.tiling.shape[axis] % self.tiling.height:
            # The block that has the last whole tile also takes the one that overlaps it.
            count += 1 - lax.min(lax.abs(own - (steps - 1) % parts), np.int32(1))
        return count

    def moved(self, at: Position, axis: int, turn: Array) -> Position:
        tiling = self.tiling
        step = self.origin[axis] + turn * tiling.grid[axis]
        if axis == tiling.tile_axis:
            at = at._replace(first_new_row=_at_most(step, tiling.steps[axis]) * tiling.height)
            step = _at_most(at.first_new_row, tiling.shape[axis] - tiling.height)
        elif self.kernel.backwards and self.kernel.tuning.reverse_second_sweeps:
            step = tiling.steps[axis] - 1 - step
        return at._replace(leading=(*at.leading[:axis], step, *at.leading[axis + 1 :]))

    def summing(self, sums: list[int], at: Position, run: Callable[[Totals], Totals]) -> Totals:
        """Start these sums at zero, `run`, and store them. Return the other totals."""
        held: dict[tuple[int, int], Position] = {}
        for i in sums:
            if self.last not in self.kernel.outputs[i].axes:
                held[i, 0] = at
            elif self.tiling.holds_rows:
                held |= {(i, j): place for j, place in enumerate(self.across(at))}
            else:  # They grow in the block's own output.
                for place in self.across(at):
                    self.along(place, lambda _: {}, functools.partial(self.clear_sum, i), None)
        totals = run({key: self.filled(np.float32(0), place) for key, place in held.items()})
        if held and self.tiling.overlaps:
            self.layouts.barrier()
        for (i, j), place in held.items():
            ref, total = self.sum_at(i, place), totals.pop((i, j))
            if place.stretches is None:
                self.layouts.store(ref, total.astype(ref.dtype), self.layouts.rows)
            else:
                self.layouts.store_folded(ref, total)
        return totals

    def sweep(self, at: Position, totals: Totals) -> Totals:
        """Run the innermost loop over tiles."""
        tiling, axis = self.tiling, self.tiling.inner_axis
        moving = [i for i, spec in self.inputs.items() if axis in spec.axes]
        fixed = [i for i in self.inputs if i not in moving] if tiling.holds_tables else []
        tables = self.load_tile(fixed, at)

        def load(turn: Array) -> Any:
            here = self.moved(at, axis, turn)
            return here, self.load_tile(moving, here)

        def visit(loaded: Any, totals: Totals) -> Totals:
            of_rows, *held = (a | b for a, b in zip(tables, loaded[1], strict=True))
            return self.compute_tile(loaded[0], of_rows, held, dict(totals))

        unroll = tiling.unroll if tiling.holds_rows else 1
        return self.repeat(self.turns(axis), unroll, load, visit, totals)

    def repeat(
        self,
        count: Any,
        unroll: int,
        load: Callable[..., Any],
        visit: Callable[..., Any],
        carry: Any,
    ) -> Any:
        """Run `carry = visit(load(i), carry)` for each i, with `unroll` loads in flight at once."""

        def step(first: Array, carry: Any) -> Any:
            indices = [first * unroll + i for i in range(unroll)]
            loaded = [load(lax.min(i, count - 1) if unroll > 1 else i) for i in indices]
            self.layouts.keep_loads_above()
            for i, values in zip(indices, loaded, strict=True):
                # The barrier keeps the branch even where it is always taken. Without one, ptxas
                # interleaves the steps, each in registers of its own. It is not `cond`, since
                # Mosaic starts ptxas for each boolean that it converts.
                left = count - lax.optimization_barrier(i)
                carry = lax.switch(
                    left, [lambda same: same, functools.partial(visit, values)], carry
                )
            return carry

        return lax.fori_loop(
            np.int32(0), lax.div(count + unroll - 1, np.int32(unroll)), step, carry
        )

    def load_tile(self, nodes: list[int], at: Position) -> list[Known]:
        """Return the inputs that whole rows have, and then those of each of the `Stretches`."""
        of_rows = [i for i in nodes if i in self.schedule.row_nodes]
        others = [i for i in nodes if i not in of_rows and self.tiling.holds_rows]
        return [self.load(of_rows, at), *(self.load(others, place) for place in self.across(at))]

    def compute_tile(
        self, at: Position, of_rows: Known, held: list[Known], totals: Totals
    ) -> Totals:
        for phase in self.schedule.phases:
            self.evaluate(phase.row_nodes, of_rows, at)
            by_channel = self.schedule.by_channel(phase.outputs)
            self.order_stores([i for i in phase.outputs if i not in by_channel])
            for i in phase.outputs:
                if i not in by_channel:
                    self.emit(i, of_rows[self.kernel.program.outputs[i]], at, totals, {})
            if self.schedule.roots(phase):
                of_rows |= self.walk_rows(phase, at, of_rows, held, totals)
        return totals

    def walk_rows(
        self, phase: Phase, at: Position, of_rows: Known, held: list[Known], totals: Totals
    ) -> Known:
        """Go along the tile's rows once. Emit the phase's outputs, and return its reductions."""
        steps: list[Any] = [self.kernel.program.nodes[i] for i in phase.reductions]
        outputs, places = self.schedule.by_channel(phase.outputs), self.across(at)
        inputs = sorted(self.schedule.needed_for(phase).intersection(self.inputs))

        def load(place: Position) -> Known:
            sums = (i for i in outputs if self.kernel.outputs[i].summed)
            so_far = {~i: self.layouts.load(self.sum_at(i, place), self.layouts.tile) for i in sums}
            return self.load(inputs, place) | so_far

        def visit(place: Position, known: Known, so_far: list[Array] | None) -> list[Array]:
            values = self.for_each_channel(self.schedule.roots(phase), of_rows, known, place)
            for i, value in zip(outputs, values[len(steps) :], strict=True):
                self.emit(i, value, place, totals, known)
            new = [
                self.unrepeated(a, _neutral(s), place) for s, a in zip(steps, values, strict=False)
            ]
            return new if so_far is None else _joined(steps, so_far, new)

        if not self.tiling.holds_rows:  # The last stretch is read before any is overwritten.
            held = [{}, *map(load, places[1:])]
        found = []
        for place, known, stretches in zip(places, held, self.tiling.stretches, strict=True):
            self.order_stores(outputs)
            if self.tiling.holds_rows or stretches.repeated:
                tiles = visit(place, known, None)
            else:
                neutral = [self.filled(_neutral(step), place) for step in steps]
                # Every other phase goes back, and so starts with what the cache has seen last.
                is_odd = self.schedule.phases.index(phase) % 2 == 1
                tiles = self.along(place, load, visit, neutral, backwards=is_odd)
            pairs = zip(steps, tiles, strict=True)
            found.append([self.layouts.along_rows(step.primitive, tile) for step, tile in pairs])
        reduced = functools.reduce(functools.partial(_joined, steps), found)
        return dict(zip(phase.reductions, reduced, strict=True))

    def across(self, at: Position) -> list[Position]:
        stretches = enumerate(self.tiling.stretches)
        return [at._replace(stretches=j, channel=own.start) for j, own in stretches]

    def along(self, at: Any, load: Any, visit: Any, carry: Any, *, backwards: bool = False) -> Any:
        """Loop over the stretches that begin at a position, for a row that is not held."""
        start, width, count, _ = self.tiling.stretches[at.stretches]

        def located(i: Array) -> Any:
            place = at._replace(channel=start + (count - 1 - i if backwards else i) * width)
            return place, load(place)

        unroll = min(self.tiling.unroll, count)
        return self.repeat(np.int32(count), unroll, located, lambda own, c: visit(*own, c), carry)

    def for_each_channel(
        self, roots: list[int], of_rows: Known, known: Known, at: Position
    ) -> list[Array]:
        """Return the values of `roots` as tiles, and leave what they need in `known`."""
        row_nodes = self.schedule.row_nodes
        needed = self.kernel.program.needed_for(roots, row_nodes | set(known)) - set(known)
        known |= {i: self.spread(of_rows[i], at) for i in sorted(needed & row_nodes)}
        self.evaluate(sorted(needed - row_nodes), known, at)
        return [known[i] for i in roots]

    def evaluate(self, positions: Iterable[int], known: Known, at: Position) -> None:
        for i in positions:
            match node := self.kernel.program.nodes[i]:
                case Input() if i not in known:
                    known |= self.load([i], at)
                case Constant():
                    known[i] = self.filled(node.value, at)
                case Step():
                    operands = [self.operand_of(node, j, known[j]) for j in node.operands]
                    known[i] = node.apply(operands, SUBSTITUTES)

    def operand_of(self, step: Step, position: int, values: Array) -> Array:
        adds = step.primitive.name in ("add", "add_any", "sub") and step.dtype == jnp.float32
        source = self.kernel.program.nodes[position]
        may_be_a_product = isinstance(source, Step) and not source.is_conversion
        is_rounded = self.kernel.rounds_products and adds and may_be_a_product
        return self.layouts.rounded(values) if is_rounded else values

    def load(self, nodes: list[int], at: Position) -> Known:
        return {i: self.read(self.kernel.program.nodes[i][0], at) for i in nodes}  # type: ignore[arg-type]

    def read(self, position: int, at: Position) -> Array:
        spec, layouts, shape = self.kernel.operands[position], self.layouts, self.shape_at(at)
        if spec.is_iota:
            channels = layouts.cast(lax.broadcasted_iota(jnp.int32, shape, 1), layouts.tile)
            return SUBSTITUTES["convert_element_type"](channels + at.channel, spec.dtype)
        view = self.view(self.operands[position], spec, at)
        if self.tiling.tile_axis in spec.axes:
            values = layouts.load(view, self.layout_at(at))
        elif at.stretches is None:
            values = self.filled(view[...], at)
        else:
            values = lax.broadcast_in_dim(layouts.load(view, layouts.channels), shape, (1,))
        values = layouts.cast(values, self.layout_at(at))
        return values.astype(jnp.int32) != 0 if spec.dtype == jnp.bool_ else values

    def emit(self, output: int, values: Array, at: Position, totals: Totals, known: Known) -> None:
        spec, layout = self.kernel.outputs[output], self.layout_at(at)
        if not spec.summed:
            (ref,) = self.outputs[output]
            values = SUBSTITUTES["convert_element_type"](values, ref.dtype)
            return self.layouts.store(self.view(ref, spec, at), values, layout)
        term = self.unrepeated(values.astype(jnp.float32), np.float32(0), at)
        if self.tiling.tile_axis in spec.summed and self.tiling.rows % self.tiling.height:
            rows = self.layouts.cast(lax.iota(jnp.int32, self.tiling.height), self.layouts.rows)
            rows += at.leading[self.tiling.tile_axis]
            is_new = (rows >= at.first_new_row) & (rows < self.tiling.rows)
            term = jnp.where(self.spread(is_new, at), term, 0)
        if (key := (output, at.stretches or 0)) in totals:
            totals[key] += term
        elif ~output in known:
            self.layouts.store(self.sum_at(output, at), known[~output] + term, layout)
        else:  # No loop sums over its axes, so XLA adds all of it up.
            ref = self.sum_at(output, at)
            self.layouts.store(ref, term.astype(ref.dtype), layout)
        return None

    def order_stores(self, outputs: list[int]) -> None:
        if outputs and self.tiling.overlaps:
            self.layouts.barrier()

    def view(self, ref: Any, spec: ArraySpec, at: Position, rows: int | None = None) -> Any:
        index: list[Any] = [i if axis in spec.axes else 0 for axis, i in enumerate(at.leading)]
        if (axis := self.tiling.tile_axis) in spec.axes:
            index[axis] = pl.ds(index[axis], rows or self.tiling.height)
        channels = 0 if at.stretches is None else pl.ds(at.channel, self.shape_at(at)[1])
        return ref.at[(*index, channels)]

    def sum_at(self, output: int, at: Position) -> Any:
        """Return the part of a sum's buffer that is this block's alone."""
        tiling, spec, index = self.tiling, self.kernel.outputs[output], list(at.leading)
        rows = tiling.sum_rows(spec, self.shape_at(at)[-1])
        if tiling.walk_axis is not None:
            index[tiling.walk_axis] = self.origin[tiling.walk_axis]
        if tiling.tile_axis in spec.summed:
            index[tiling.tile_axis] = self.origin[tiling.tile_axis] * rows
        start = tiling.stretches[at.stretches or 0].start
        at = at._replace(leading=tuple(index), channel=at.channel - start)
        return self.view(self.outputs[output][at.stretches or 0], spec, at, rows)

    def clear_sum(self, output: int, at: Position, *_: Any) -> None:
        self.order_stores([output])
        self.layouts.store(
            self.sum_at(output, at), self.filled(np.float32(0), at), self.layouts.tile
        )

    def unrepeated(self, tile: Array, neutral: Any, at: Position) -> Array:
        """Blank the channels that the stretch before has covered."""
        if not at.stretches:
            return tile
        channels = self.layouts.cast(
            lax.broadcasted_iota(jnp.int32, tile.shape, 1), self.layouts.tile
        )
        is_new = channels >= self.tiling.stretches[at.stretches].repeated
        return SUBSTITUTES["select_n"](is_new, self.filled(neutral, at), tile)

    def shape_at(self, at: Position) -> tuple[int, ...]:
        if at.stretches is None:
            return (self.tiling.height,)
        return self.tiling.height, self.tiling.stretches[at.stretches].width

    def layout_at(self, at: Position) -> Any:
        return self.layouts.rows if at.stretches is None else self.layouts.tile

    def filled(self, value: Any, at: Position) -> Array:
        return self.layouts.cast(
            jnp.full(self.shape_at(at), value, value.dtype), self.layout_at(at)
        )

    def spread(self, of_rows: Array, at: Position) -> Array:
        of_rows = self.layouts.cast(of_rows, self.layouts.rows)
        spread = lax.broadcast_in_dim(of_rows, self.shape_at(at), (0,))
        return self.layouts.cast(spread, self.layout_at(at))


def _at_most(index: Array, limit: int) -> Array:
    return lax.min(index, np.int32(limit))


def _neutral(reduction: Step) -> Any:
    dtype = reduction.dtype
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return dtype.type(
        {"reduce_sum": 0, "reduce_max": low, "reduce_min": high}[reduction.primitive.name]
    )


def _joined(reductions: Sequence[Step], a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    return [
        _JOINS[step.primitive.name](*pair) for step, *pair in zip(reductions, a, b, strict=True)
    ]
