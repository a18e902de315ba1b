"""Running a split function: its kernel, and then the small steps that are left to XLA."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import cast, is_float, widen
from jaxops._core.settings import Implementation
from jaxops._kernels.formula import Formula, Results
from jaxops._kernels.inlining import Value
from jaxops._kernels.kernel import unpacked
from jaxops._kernels.program import Axes, Program, stored_dtype
from jaxops._kernels.row_formula import Part, RowFormula
from jaxops._kernels.rows import RowKernel
from jaxops._kernels.split import Split
from jaxops._kernels.sweeper import Sweeper


def run_split(
    split: Split, arguments: Mapping[int, Array], op: str, name: str, implementation: Implementation
) -> list[Array]:
    """Return the function's outputs. `op` is its name in errors, and `name` that of the kernel."""
    known: dict[Value, Any] = {}
    if split.operands:
        operands = [
            cast(arguments[x.position], stored_dtype(x.aval)).reshape(_shape(split, axes))  # type: ignore[index]
            for x, axes in split.operands
        ]
        sweep = _along_elements if _is_elementwise(split) else _along_rows
        outputs = sweep(split, operands, op, name, implementation)
        for (value, _), place in split.results:
            known[value] = cast(outputs[place].reshape(value.aval.shape), value.aval.dtype)
        for term, place in split.terms:
            others = [axis for axis in range(len(split.shape)) if axis not in term.kept]
            total = outputs[place].sum(others).reshape(term.total.aval.shape)
            known[term.total] = cast(total, term.total.aval.dtype)
    for value in split.afterwards:
        if value.position is not None:
            known[value] = arguments[value.position]
        elif value.primitive is None:
            known[value] = jnp.asarray(value.constant, value.aval.dtype)
        else:
            result = value.primitive.bind(*(known[x] for x in value.operands), **value.params)
            known[value] = result[value.index] if value.primitive.multiple_results else result
    return [known[value] for value in split.outputs]


def _shape(split: Split, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(size if axis in axes else 1 for axis, size in enumerate(split.shape))


def _is_elementwise(split: Split) -> bool:
    """Whether nothing varies by row or by example, so that rows need not be kept together."""
    every = tuple(range(len(split.shape)))
    return (
        not split.reduces
        and all(axes in (every, every[-1:], ()) for _, axes in split.operands)
        and any(axes == every for _, axes in split.operands)
        and all(axes == every for (_, axes), _ in split.results)
        and all(t.axes == every and t.kept in (every[-1:], ()) for t, _ in split.terms)
    ) or not every


def _along_elements(
    split: Split, operands: list[Array], op: str, name: str, implementation: Implementation
) -> list[Array]:
    shape, count = split.shape, len({place for _, place in split.results})
    small = {i: a for i, a in enumerate(operands) if a.shape != shape and is_float(a.dtype)}
    kept = (term.kept for term, _ in split.terms)
    has_channels = any(a.size > 1 for a in small.values()) or any(kept)
    channels = shape[-1] if has_channels else 1
    dtypes = tuple(a.dtype for a in operands)
    options = (("program", split.program), ("dtypes", dtypes), ("results", count))
    results, sums = Sweeper(op, implementation, len(shape) - 1 if has_channels else None)(
        Formula(_on_elements, options, name),
        shape,
        {f"x{i}": a for i, a in enumerate(operands) if i not in small},
        {f"x{i}": jnp.broadcast_to(widen(a).ravel(), channels) for i, a in small.items()},
    )
    named = unpacked(results, shape if has_channels else (math.prod(shape), 1))
    named |= {key: a.reshape(*[1] * (len(shape) - 1), -1) for key, a in sums.items()}
    return [named[f"y{i}"] for i in range(len(named))]


def _on_elements(*, program: Program, dtypes: Any, results: int, **operands: Array) -> Results:
    inputs = jnp.broadcast_arrays(*(cast(operands[f"x{i}"], d) for i, d in enumerate(dtypes)))
    outputs = [(f"y{i}", a) for i, a in enumerate(program.run(inputs))]
    return dict(outputs[:results]), {key: widen(a) for key, a in outputs[results:]}


def _along_rows(
    split: Split, operands: list[Array], op: str, name: str, implementation: Implementation
) -> list[Array]:
    """The axes before the channels are taken as examples, and then as each example's rows."""
    channel = len(split.shape) - 1
    patterns = [axes for _, axes in split.operands] + [term.kept for term, _ in split.terms]
    ends = (max((axis + 1 for axis in axes if axis < channel), default=0) for axes in patterns)
    first_row = max((end for end in ends if end < channel), default=0)
    examples, rows = range(first_row), range(first_row, channel)
    shape = (
        math.prod(split.shape[:first_row]),
        math.prod(split.shape[first_row:channel]),
        split.shape[channel],
    )

    def part(dtype: Any, axes: Axes) -> Part:
        by_row, by_example = (any(axis in axes for axis in group) for group in (rows, examples))
        return Part(jnp.dtype(dtype), channel in axes, by_row or not rows, by_example)

    def axes_of(part: Part) -> list[int]:
        groups = ((examples, part.by_example), (rows, part.by_row), ([channel], part.by_channel))
        return [axis for group, varies in groups if varies for axis in group]

    inputs = tuple(part(stored_dtype(x.aval), axes) for x, axes in split.operands)
    results = {place: part(stored_dtype(x.aval), axes) for (x, axes), place in split.results}
    terms = {place: part(jnp.float32, term.axes) for term, place in split.terms}
    formula = RowFormula(split.program, inputs, (*results.values(),), (*terms.values(),), name)
    stored, sums = RowKernel(formula, shape, implementation, op)(
        [
            jnp.broadcast_to(a, _shape(split, axes_of(p))).reshape(p.shape_in(shape))
            for a, p in zip(operands, inputs, strict=True)
        ]
    )
    return stored + [
        a.reshape(_shape(split, axes_of(p._replace(by_row=False))))
        for a, p in zip(sums, formula.terms, strict=True)
    ]
