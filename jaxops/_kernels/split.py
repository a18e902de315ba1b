"""Splitting a traced function into one kernel, and what XLA does with the kernel's small sums."""

import dataclasses
import math
from typing import Any, NamedTuple

from jaxops._kernels import MAX_ELEMENTS
from jaxops._kernels.inlining import Inlined, Value
from jaxops._kernels.mosaic.primitives import missing_primitive
from jaxops._kernels.program import Axes, NotAFormulaError, Program, stored_dtype

Use = tuple[Value, Axes]


class Term(NamedTuple):
    """A sum that runs over more than one row, such as the gradient of a value for each channel."""

    total: Value
    axes: Axes
    """Those of what is summed."""
    kept: Axes


@dataclasses.dataclass(frozen=True)
class Split:
    shape: tuple[int, ...]
    """That of the largest value, without its axes of size 1. Each `Axes` refers to it."""
    program: Program
    """Its outputs are the distinct results, and then the distinct terms."""
    operands: list[Use]
    results: list[tuple[Use, int]]
    """Each with its place among the program's outputs, as each term has."""
    terms: list[tuple[Term, int]]
    afterwards: list[Value]
    """What is left to XLA, in order."""
    outputs: list[Value]

    @classmethod
    def of(cls, closed: Any, *, is_gradient: bool) -> "Split":
        """Only a gradient may sum over the rows. Anything else raises `NotAFormulaError`."""
        inlined = Inlined.of(closed)
        values = inlined.needed_for(inlined.outputs)
        shape = max((value.sizes for value in values), key=math.prod, default=())
        if math.prod(shape) > MAX_ELEMENTS:
            raise NotAFormulaError(f"makes an array of more than {MAX_ELEMENTS:,} elements")
        reader = _Reader(inlined, shape, is_gradient)

        results: list[Use] = []
        terms: list[Term] = []
        wanted, afterwards = set(inlined.outputs), []
        for value in reversed(values):
            if value not in wanted:
                continue
            if use := reader.as_result(value):
                results.append(use)
            elif term := reader.as_term(value):
                terms.append(term)
            else:
                afterwards.append(value)
                wanted.update(value.operands)

        roots = results + [(term.total.operands[0], term.axes) for term in terms]
        program, operands = reader.read(roots)
        if missing := missing_primitive(program, [stored_dtype(x.aval) for x, _ in operands]):
            raise NotAFormulaError(f"uses {missing}, which kernels lack")

        # Equal outputs, such as the gradients of both sides of a sum, are written once.
        keys = [
            (i >= len(results), node, axes)
            for i, (node, (_, axes)) in enumerate(zip(program.outputs, roots, strict=True))
        ]
        distinct = list(dict.fromkeys(keys))
        places = [distinct.index(key) for key in keys]
        return cls(
            shape,
            Program(program.nodes, tuple(node for _, node, _ in distinct)),
            operands,
            list(zip(results, places, strict=False)),
            list(zip(terms, places[len(results) :], strict=True)),
            afterwards[::-1],
            inlined.outputs,
        )

    @property
    def arguments(self) -> list[int]:
        """The positions of the arguments that it reads."""
        values = [x for x, _ in self.operands] + self.afterwards
        return sorted({x.position for x in values if x.position is not None})

    @property
    def bytes_read(self) -> int:
        return sum(x.aval.size * x.aval.dtype.itemsize for x, _ in self.operands)

    @property
    def reduces(self) -> bool:
        return any(step.is_reduction for step in self.program.steps)

    @property
    def saves_passes(self) -> bool:
        """XLA needs one pass for elementwise work, and more where either direction has a sum."""
        is_spread = (0 < len(axes) < len(self.shape) for _, axes in self.operands)
        return self.reduces or any(is_spread)


@dataclasses.dataclass(frozen=True)
class _Reader:
    inlined: Inlined
    shape: tuple[int, ...]
    is_gradient: bool

    def read(self, roots: list[Use]) -> tuple[Program, list[Use]]:
        operands: dict[Use, int] = {}

        def number(*use: Any) -> int:
            return operands.setdefault(use, len(operands))

        return Program.read(self.inlined, roots, number, self.shape), list(operands)

    def over_all_rows(self, value: Value) -> Axes | None:
        """Return the axes of a value that has an element, or a row of them, for each row."""
        # A vector's scalars are better summed by every block than as one long row.
        is_vector = len(self.shape) == 1 and self.is_gradient
        shapes = [self.shape] if is_vector else [self.shape, self.shape[:-1]]
        return tuple(range(len(value.sizes))) if value.sizes in shapes else None

    def as_result(self, value: Value) -> Use | None:
        axes = self.over_all_rows(value)
        if axes is None:
            if not self.is_gradient and value.primitive:
                self._require_small(value)
            return None
        try:
            program, operands = self.read([(value, axes)])
        except NotAFormulaError:
            if self.is_gradient and value.sizes != self.shape:
                return None
            raise
        is_copy = not program.steps and all(own == axes for _, own in operands)
        return (value, axes) if operands and not is_copy else None

    def as_term(self, value: Value) -> Term | None:
        if not self.is_gradient or value.name != "reduce_sum":
            return None
        (source,) = value.operands
        if value.aval.dtype.kind in "iub" or (axes := self.over_all_rows(source)) is None:
            return None
        dimensions = (i for i, size in enumerate(source.aval.shape) if size != 1)
        kept = tuple(a for a, i in enumerate(dimensions) if i not in value.params["axes"])
        # A block sums over neighbouring rows, so the last axis before the channels must go.
        if kept == axes or len(self.shape) - 2 in kept:
            return None
        try:
            return Term(value, axes, kept) if self.read([(source, axes)])[1] else None
        except NotAFormulaError:
            return None

    def _require_small(self, value: Value) -> None:
        """A result that does not cover the rows may not be made from an array that does."""
        for source in self.inlined.needed_for([value]):
            is_shrunk = source.sizes != self.shape and any(
                x.sizes == self.shape for x in source.operands
            )
            if is_shrunk:
                # Reading it names the step at fault, unless that was a reduction along the rows.
                self.read([(value, tuple(range(len(value.sizes))))])
                raise NotAFormulaError(f"uses {source.name}")
