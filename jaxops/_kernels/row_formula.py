"""A formula that may reduce along a row, and whose operands may vary by example, row or channel.

Every array has the shape (examples, rows, channels), with a 1 wherever it does not vary.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import widen
from jaxops._kernels.program import Input, Program, Step

Shape = tuple[int, int, int]
REDUCERS: dict[str, Callable[..., Array]] = {
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
}


class Part(NamedTuple):
    """An operand, a result or a term."""

    dtype: Any
    by_channel: bool
    by_row: bool = True
    by_example: bool = True

    def shape_in(self, full: Shape) -> tuple[int, ...]:
        varies = (self.by_example, self.by_row, self.by_channel)
        return tuple(size if flag else 1 for size, flag in zip(full, varies, strict=True))


class Phase(NamedTuple):
    """One walk along a row. Each needs the reductions of the one before."""

    row_nodes: list[int]
    """The values, one for each row, that can be worked out before it."""
    reductions: list[int]
    roots: list[int]
    """What it computes for each channel: the reductions' operands, or in the end the outputs."""


@dataclasses.dataclass(frozen=True)
class RowFormula:
    program: Program
    operands: tuple[Part, ...]
    results: tuple[Part, ...]
    terms: tuple[Part, ...]
    """The program's last outputs. Each is summed over an example's rows, in float32."""
    name: str

    def through_xla(
        self,
        shape: Shape,
        operands: Sequence[Array],
        reducers: Mapping[str, Callable[..., Array]] = REDUCERS,
    ) -> tuple[list[Array], list[Array]]:
        """Return the results, and the terms before they are summed."""

        def spread(reducer: Callable[..., Array], x: Array) -> Array:
            return jnp.broadcast_to(reducer(x, axis=-1, keepdims=True), shape).astype(x.dtype)

        outputs = self.program.run(
            [jnp.broadcast_to(a, shape) for a in operands],
            {name: functools.partial(spread, reducer) for name, reducer in reducers.items()},
        )
        parts = self.results + self.terms
        outputs = [a if p.by_channel else a[..., :1] for a, p in zip(outputs, parts, strict=True)]
        return outputs[: len(self.results)], list(map(widen, outputs[len(self.results) :]))

    @functools.cached_property
    def row_nodes(self) -> frozenset[int]:
        """The nodes that have one value for a whole row."""
        found: set[int] = set()
        for position, node in enumerate(self.program.nodes):
            if isinstance(node, Input):
                is_one = not self.operands[node.position].by_channel
            else:
                is_step = isinstance(node, Step)
                is_one = not is_step or node.is_reduction or found.issuperset(node.operands)  # type: ignore[union-attr]
            if is_one:
                found.add(position)
        return frozenset(found)

    @functools.cached_property
    def phases(self) -> list[Phase]:
        depths: list[int] = []  # How many reductions lie on the longest way to each node.
        reductions: dict[int, Step] = {}
        for position, node in enumerate(self.program.nodes):
            depths.append(0)
            if isinstance(node, Step):
                depths[-1] = max(depths[i] for i in node.operands) + node.is_reduction
                if node.is_reduction:
                    reductions[position] = node
        phases = []
        for depth in range(max(depths) + 1):
            ready = [i for i in sorted(self.row_nodes - set(reductions)) if depths[i] == depth]
            due = [i for i in reductions if depths[i] == depth + 1]
            roots = [reductions[i].operands[0] for i in due] or list(self.program.outputs)
            phases.append(Phase(ready, due, roots))
        return phases

    @property
    def only_sums_floats(self) -> bool:
        reductions = (step for step in self.program.steps if step.is_reduction)
        return all(s.primitive.name == "reduce_sum" and s.dtype == jnp.float32 for s in reductions)

    @property
    def registers_per_element(self) -> float:
        """Estimate what a thread holds for each element of a row that stays in its registers."""
        loaded = sum(p.dtype.itemsize / 4 for p in self.operands if p.by_row and p.by_channel)
        done: set[int] = set()
        most = 1
        for index, phase in enumerate(self.phases[:-1], 1):
            done |= self.program.needed_for(phase.roots, self.row_nodes) - self.row_nodes
            later = [root for other in self.phases[index:] for root in other.roots]
            most = max(most, len(done & self.program.needed_for(later, done | self.row_nodes)))
        return loaded + most + sum(term.by_channel for term in self.terms)
