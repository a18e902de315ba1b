"""Looking through the operations that change only an array's layout or widen its type.

A view labels each axis of a value, and looking through an operation carries the labels along. So
two equal views hold the same number wherever their labels have the same indices.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.compat import vary
from jaxops._core.dtypes import cast, is_float
from jaxops._core.sharding import reshard_like
from jaxops._tools.accelerate.axes import Part, label_of, merged, parts_of, regrouped
from jaxops._tools.accelerate.dataflow import Arrays, Equation, Value
from jaxops._tools.accelerate.report import Mismatch

Labels = tuple[Hashable, ...]
"""One for each axis. An axis of size 1 has `None`."""

LAYOUT = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "pvary"}
_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "gt": operator.gt}


class At(NamedTuple):
    """The label of an axis that is read at one index only."""

    position: int


class View(NamedTuple):
    value: Value
    labels: Labels

    @classmethod
    def of(cls, value: Value, labels: Sequence[Hashable]) -> "View":
        """Return the earliest value that holds the same numbers."""
        view = cls(value, labelled(value.aval.shape, labels))
        while earlier := view._earlier():
            view = cls(earlier[0], labelled(earlier[0].aval.shape, earlier[1]))
        return view

    @property
    def axes(self) -> set[Hashable]:
        return set(self.labels) - {None}

    @property
    def parts(self) -> list[Part]:
        return parts_of(self.value.aval.shape, self.labels)

    def made_by(self, *names: str) -> Equation | None:
        equation = self.value.equation
        return equation if equation and equation.name in names else None

    def operands(self, name: str) -> list["View"]:
        """Return the operands, if the elementwise operation `name` made this value."""
        equation = self.made_by(name)
        return [self.of(value, self.labels) for value in equation.inputs] if equation else []

    def either(self, name: str) -> list[tuple["View", "View"]]:
        """Return the operands of a commutative operation in both orders."""
        pair = self.operands(name)
        return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []

    def read(self, arrays: Arrays, labels: Labels, shape: Sequence[int]) -> Array:
        return arranged(arrays[self.value], self.labels, labels, shape)

    def _earlier(self) -> tuple[Value, Sequence[Hashable]] | None:
        equation, labels = self.value.equation, self.labels
        if equation is None or not equation.inputs:
            return None
        first, params = equation.inputs[0], equation.params
        match equation.name:
            case "copy" | "pvary":
                return first, labels
            case "convert_element_type" if holds(self.value.aval.dtype, first.aval.dtype):
                return first, labels
            case "broadcast_in_dim":
                return first, [labels[i] for i in params["broadcast_dimensions"]]
            case "transpose":
                return first, [labels[i] for i in np.argsort(params["permutation"])]
            case "reshape" | "squeeze" if _only_moves_unit_axes(equation):
                kept = (label for label in labels if label is not None)
                return first, [None if size == 1 else next(kept) for size in first.aval.shape]
            case "select_n" if (choice := constant(first)) is not None:
                return equation.inputs[1 + int(choice)], labels
            case "stack" if isinstance(at := labels[axis := params["axis"]], At):
                return equation.inputs[at.position], labels[:axis] + labels[axis + 1 :]
            case "concatenate" if isinstance(at := labels[axis := params["dimension"]], At):
                if all(value.aval.shape[axis] == 1 for value in equation.inputs):
                    return equation.inputs[at.position], labels
        return None


class SplitView(View):
    """A view that also looks through reshapes that split or join axes."""

    def _earlier(self) -> tuple[Value, Sequence[Hashable]] | None:
        reshape = self.made_by("reshape")
        if reshape is None or _only_moves_unit_axes(reshape):
            return super()._earlier()
        (first,), new = reshape.inputs, self.value.aval
        is_sharded = any(first.aval.sharding.spec) or any(new.sharding.spec)
        if (
            reshape.params["dimensions"] is not None
            or any(isinstance(label, At) for label in self.labels)
            or (is_sharded and first.aval.shape[0] != new.shape[0])
        ):
            return None
        groups = regrouped(merged(self.parts), first.aval.shape)
        return None if groups is None else (first, [*map(label_of, groups)])


def labelled(shape: Sequence[int], labels: Sequence[Hashable]) -> Labels:
    if not shape:
        return ()  # A scalar operand stands for any rank.
    return tuple(None if size == 1 else label for size, label in zip(shape, labels, strict=True))


def _only_moves_unit_axes(equation: Equation) -> bool:
    old, new = (
        [n for n in v.aval.shape if n != 1] for v in (equation.inputs[0], equation.outputs[0])
    )
    return old == new and (equation.name == "squeeze" or equation.params["dimensions"] is None)


def is_usual_float(dtype: Any) -> bool:
    return is_float(dtype) and dtype.itemsize > 1


def holds(wide: Any, narrow: Any) -> bool:
    """Tell whether both are float types, and every `narrow` number is also a `wide` one."""
    if not (is_float(wide) and is_float(narrow)):
        return False
    a, b = jnp.finfo(wide), jnp.finfo(narrow)
    return wide == narrow or (a.bits > b.bits and a.nmant >= b.nmant and a.maxexp >= b.maxexp)


def constant(value: Value, depth: int = 8) -> float | None:
    """Return the one real number that `value` is filled with, if the program spells it out."""
    equation, dtype = value.equation, getattr(value.aval, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind == "c":
        return None
    if equation is None:
        is_number = value.literal is not None and not value.aval.shape
        return float(np.asarray(value.literal).astype(dtype)) if is_number else None
    if not depth or equation.name not in {*LAYOUT, *_FOLDED, "convert_element_type"}:
        return None
    numbers = [constant(operand, depth - 1) for operand in equation.inputs]
    if None in numbers:
        return None
    number: Any = _FOLDED[equation.name](*numbers) if equation.name in _FOLDED else numbers[0]
    with np.errstate(all="ignore"):
        rounded = float(np.asarray(number).astype(dtype))
    return rounded if is_float(dtype) or rounded == number else None


def arranged(array: Any, labels: Labels, wanted: Labels, shape: Sequence[int]) -> Array:
    """Lay an array out by the `wanted` labels, repeating it along those that it lacks."""
    array = jnp.asarray(array)
    if labels == wanted:
        return array
    present = [label for label in labels if label is not None]
    array = array.squeeze([i for i, label in enumerate(labels) if label is None])
    array = array.transpose([present.index(label) for label in wanted if label in present])
    array = jnp.expand_dims(array, [i for i, label in enumerate(wanted) if label not in present])
    return jnp.broadcast_to(array, shape)


def typed_as(array: Array, value: Value) -> Array:
    """Give a replacement the dtype and sharding of the value that it stands for."""
    assert array.shape == value.aval.shape, (array.shape, value.aval)
    array = reshard_like(cast(array, value.aval.dtype), value.aval)
    return vary(array, value.varying_axes)


def check_types(result: Value, *operands: Value) -> None:
    """Refuse the arrays for which jaxops' ops would not give a result of the same type."""
    for aval in (value.aval for value in (result, *operands)):
        if not is_usual_float(aval.dtype):
            raise Mismatch(f"it computes in {aval.dtype}")
        if 0 in aval.shape:
            raise Mismatch("an array is empty")
        if any(aval.sharding.spec[1:]):
            raise Mismatch("an axis other than the first is explicitly sharded")
    if result.aval.weak_type:
        raise Mismatch("its result is weakly typed")
