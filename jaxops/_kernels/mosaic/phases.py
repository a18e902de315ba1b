"""The order in which a block works through a program, and what that costs a thread."""

import dataclasses
import functools
from typing import NamedTuple

from jaxops._kernels.kernel import Kernel
from jaxops._kernels.program import Input, Step

MOST_INSTRUCTIONS = 2500  # For each element.
_LONG = {"sin": 60, "cos": 60, "pow": 60, "erf": 30, "erfc": 30, "log": 25, "log1p": 40}
_LONG |= {"expm1": 20, "tanh": 15, "logistic": 15, "exp": 8, "div": 8, "sqrt": 8}


class Phase(NamedTuple):
    """One walk along a row. Each needs the reductions of the one before."""

    row_nodes: list[int]
    """The values, one for each row, that can be worked out before it."""
    reductions: list[int]
    outputs: list[int]
    """The places, among the kernel's, of the outputs that it is the first to be able to give."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    kernel: Kernel

    @functools.cached_property
    def row_nodes(self) -> frozenset[int]:
        """The nodes that have one value for a whole row."""
        last, found = len(self.kernel.shape) - 1, set[int]()
        for position, node in enumerate(self.kernel.program.nodes):
            if isinstance(node, Step):
                is_one = node.is_reduction or found.issuperset(node.operands)
            elif isinstance(node, Input):
                is_one = last not in self.kernel.operands[node.position].axes
            else:
                is_one = True
            if is_one:
                found.add(position)
        return frozenset(found)

    @functools.cached_property
    def phases(self) -> list[Phase]:
        program = self.kernel.program
        depths: list[int] = []  # How many reductions lie on the longest way to each node.
        reductions = []
        for position, node in enumerate(program.nodes):
            depths.append(0)
            if isinstance(node, Step):
                depths[-1] = max(depths[i] for i in node.operands) + node.is_reduction
                reductions += [position] * node.is_reduction
        due = [depths[node] for node in program.outputs]
        if self.kernel.in_place:  # Until then, the operand is still needed.
            due[self.kernel.in_place[1]] = max(depths)
        others = sorted(self.row_nodes.difference(reductions))
        return [
            Phase(
                [i for i in others if depths[i] == depth],
                [i for i in reductions if depths[i] == depth + 1],
                [i for i, when in enumerate(due) if when == depth],
            )
            for depth in range(max(depths) + 1)
        ]

    def by_channel(self, outputs: list[int]) -> list[int]:
        last = len(self.kernel.shape) - 1
        return [i for i in outputs if last in self.kernel.outputs[i].axes]

    def roots(self, phase: Phase) -> list[int]:
        """Return what a phase computes for each channel: what it reduces, and then its outputs."""
        program = self.kernel.program
        reduced = [program.nodes[i].operands[0] for i in phase.reductions]  # type: ignore[union-attr]
        return reduced + [program.outputs[i] for i in self.by_channel(phase.outputs)]

    def needed_for(self, phase: Phase) -> set[int]:
        """Return the nodes that a phase works out for each channel, if it starts afresh."""
        return self.kernel.program.needed_for(self.roots(phase), self.row_nodes) - self.row_nodes

    @functools.cached_property
    def instructions(self) -> int:
        """Estimate the length of the code for one element."""
        return sum(self._length(i) for phase in self.phases for i in self.needed_for(phase))

    @functools.cached_property
    def live_values(self) -> int:
        """Estimate the most float32 values that an element has at once, if its row is held."""
        program, done, most = self.kernel.program, set[int](), 0
        if self.kernel.reduces:  # Going by what ptxas takes for norms and their gradients.
            most = 2 + any(spec.summed for spec in self.kernel.outputs)
        for index, phase in enumerate(self.phases, 1):
            needed = self.needed_for(phase)
            working = 2 * min(sum(self._length(i) > 1 for i in needed - done), 3)
            done |= needed
            later = [root for other in self.phases[index:] for root in self.roots(other)]
            kept = done & program.needed_for(later, done | self.row_nodes)
            most = max(most, len(kept), 1 + working)
        return most

    def _length(self, position: int) -> int:
        node = self.kernel.program.nodes[position]
        return _LONG.get(node.primitive.name, 1) if isinstance(node, Step) else 1
