"""Splitting a traced function into one kernel, and the small steps that are left to XLA."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from jaxops._core.compat import vary, varying_axes_of_type
from jaxops._core.dtypes import is_float
from jaxops._core.sharding import reshard_like
from jaxops._kernels.inlining import Inlined, InlinedValue
from jaxops._kernels.kernel import ArraySpec, Kernel, retyped
from jaxops._kernels.mosaic.phases import MOST_INSTRUCTIONS, Schedule
from jaxops._kernels.mosaic.primitives import missing_primitive
from jaxops._kernels.mosaic.tuning import MOST_INDEX
from jaxops._kernels.partitioning import partitioned
from jaxops._kernels.program import (
    Axes,
    NotAFormulaError,
    NothingToDoError,
    Program,
    axes_by_dimension,
    stored_dtype,
)

Use = tuple[InlinedValue, Axes]


class _Origin(NamedTuple):
    """What the kernel computes for one of its outputs, and the axes that it sums that over."""

    value: InlinedValue
    axes: Axes
    summed: Axes = ()


@dataclasses.dataclass(frozen=True)
class Split:
    inlined: Inlined
    kernel: Kernel
    """Its shape is that of the largest value, without the axes of size 1."""
    operands: list[InlinedValue]
    """For each of the kernel's, an argument or an iota."""
    places: dict[InlinedValue, int]
    """The values that the kernel gives, each with its place among the kernel's outputs."""

    @classmethod
    def of(cls, closed: Any, *, may_sum: bool, overwrites: int | None, **settings: Any) -> "Split":
        """Plan a kernel with these `settings`, or raise `NotAFormulaError`.

        With `may_sum` the function may sum over its rows, as a gradient does. `overwrites` is the
        position of an argument whose memory an output of the same type may take.
        """
        inlined = Inlined.of(closed)
        values = inlined.needed_for(inlined.outputs)
        if any(0 in value.sizes for value in values):
            raise NothingToDoError
        shape = max((value.sizes for value in values), key=math.prod, default=())
        if max(shape, default=0) > MOST_INDEX:
            raise NotAFormulaError(f"has an axis of more than {MOST_INDEX:,} elements")
        reader = _Reader(inlined, shape, may_sum)

        sources: dict[InlinedValue, _Origin] = {}
        wanted = set(inlined.outputs)
        for value in reversed(values):
            if value in wanted:
                if source := reader.as_result(value) or reader.as_sum(value):
                    sources[value] = source
                else:
                    wanted.update(value.operands)
        program, uses = reader.read([(source.value, source.axes) for source in sources.values()])
        if missing := missing_primitive(program, [stored_dtype(x.aval) for x, _ in uses]):
            raise NotAFormulaError(f"uses {missing}, which kernels lack")

        if any(x.position is not None and x.aval.dtype == "int64" for x, _ in uses):
            raise NotAFormulaError("takes an integer of 64 bits, which kernels lack")

        last = (len(shape) - 1,)
        operands = tuple(
            ArraySpec(stored_dtype(x.aval), axes, is_iota=x.name == "iota" and axes == last)
            for x, axes in uses
        )
        # Equal outputs, such as the gradients of both sides of a sum, are written once.
        keys = {
            value: (node, ArraySpec(stored_dtype(value.aval), source.axes, source.summed))
            for node, (value, source) in zip(program.outputs, sources.items(), strict=True)
        }
        distinct = list(dict.fromkeys(keys.values()))
        outputs = tuple(spec for _, spec in distinct)
        in_place = (
            (i, outputs.index(spec))
            for i, (spec, (x, axes)) in enumerate(zip(operands, uses, strict=True))
            if overwrites is not None and x.position == overwrites
            if spec in outputs and len(axes) == len(shape)
        )
        kernel = Kernel(
            program=Program(program.nodes, tuple(node for node, _ in distinct)),
            shape=shape or (1,),
            operands=operands,
            outputs=outputs,
            in_place=next(in_place, None),
            **settings,
        )
        if outputs and (count := Schedule(kernel).instructions) > MOST_INSTRUCTIONS:
            raise NotAFormulaError(
                f"takes about {count:,} instructions for each element, where a kernel compiles "
                f"quickly only up to {MOST_INSTRUCTIONS:,}"
            )
        places = {value: distinct.index(key) for value, key in keys.items()}
        return cls(inlined, kernel, [x for x, _ in uses], places)

    def __call__(self, *arguments: Array) -> list[Array]:
        """Return the function's outputs."""
        kernel, known = self.kernel, {}
        if self.places:
            operands = [
                lax.iota(like.dtype, like.size) if x.position is None else arguments[x.position]
                for x, like in zip(self.operands, kernel.operand_types, strict=True)
            ]
            outputs = partitioned(kernel, kernel.as_operands(operands))
            for value, place in self.places.items():
                output = reshard_like(retyped(outputs[place], value.aval), value.aval)
                known[value] = vary(output, varying_axes_of_type(value.aval))
        return self.inlined.evaluate(self.inlined.outputs, arguments, known)

    @property
    def arguments(self) -> list[int]:
        """The positions of the arguments that it reads."""
        values = self.inlined.needed_for(self.inlined.outputs)
        return [value.position for value in values if value.position is not None]

    @property
    def bytes_read(self) -> int:
        return sum(like.size * like.dtype.itemsize for like in self.kernel.operand_types)


@dataclasses.dataclass(frozen=True)
class _Reader:
    inlined: Inlined
    shape: tuple[int, ...]
    may_sum: bool

    def read(self, roots: Sequence[Use]) -> tuple[Program, list[Use]]:
        numbers: dict[Any, tuple[int, Use]] = {}

        def number(value: InlinedValue, axes: Axes) -> int:
            key = (value.position, value.aval.dtype, axes)  # So that equal iotas are one.
            return numbers.setdefault(key, (len(numbers), (value, axes)))[0]

        program = Program.read(self.inlined, roots, number, self.shape)
        return program, [use for _, use in numbers.values()]

    def over_all_rows(self, value: InlinedValue) -> Axes | None:
        """Return the axes of a value that has an element, or a row of them, for each row."""
        # A vector's scalars are better summed by every block than as one long row.
        is_vector = len(self.shape) == 1 and self.may_sum
        shapes = [self.shape] if is_vector else [self.shape, self.shape[:-1]]
        return tuple(range(len(value.sizes))) if value.sizes in shapes else None

    def as_result(self, value: InlinedValue) -> _Origin | None:
        axes = self.over_all_rows(value)
        if axes is None:
            if not self.may_sum and value.primitive:
                self._require_small(value)
            return None
        try:
            program, operands = self.read([(value, axes)])
        except NotAFormulaError:
            if self.may_sum and value.sizes != self.shape:
                return None
            raise
        is_copy = not program.steps and all(own == axes for _, own in operands)
        is_small = value.sizes != self.shape and not any(s.is_reduction for s in program.steps)
        return _Origin(value, axes) if operands and not is_copy and not is_small else None

    def as_sum(self, value: InlinedValue) -> _Origin | None:
        """Read a value as a sum over rows, with the casts, reshapes and sums that follow it."""
        if not self.may_sum or not value.operands or not is_float(value.aval.dtype):
            return None
        inner = value.operands[0]
        if value.name == "reduce_sum" and (axes := self.over_all_rows(inner)) is not None:
            try:
                source = _Origin(inner, axes) if self.read([(inner, axes)])[1] else None
            except NotAFormulaError:
                source = self.as_sum(inner)
        elif value.name == "reduce_sum" or _keeps_the_order(value):
            source = self.as_sum(inner)
        else:
            return None
        if source is None or value.name != "reduce_sum":
            return source
        own = axes_by_dimension(inner, tuple(a for a in source.axes if a not in source.summed))
        further = {axis for i in value.params["axes"] if (axis := own[i]) is not None}
        summed = tuple(sorted({*source.summed, *further}))
        return source._replace(summed=summed) if summed else None

    def _require_small(self, value: InlinedValue) -> None:
        """A result that does not cover the rows may not be made from an array that does."""
        for source in self.inlined.needed_for([value]):
            is_shrunk = source.sizes != self.shape and any(
                x.sizes == self.shape for x in source.operands
            )
            if is_shrunk:
                # Reading it names the step at fault, unless that was a reduction along the rows.
                self.read([(value, tuple(range(len(value.sizes))))])
                raise NotAFormulaError(f"uses {source.name}")


def _keeps_the_order(value: InlinedValue) -> bool:
    """Whether it is its operand, but for the dtype and for axes of size 1."""
    is_such = value.name in ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze")
    moves = value.name == "reshape" and value.params["dimensions"] is not None
    return is_such and not moves and value.sizes == value.operands[0].sizes
