"""How a loss picks each row's class: by a gather, or by weights that come from a one-hot row."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.losses.cross_entropy import as_int32
from jaxops._tools.accelerate.dataflow import Arrays, Equation, Value
from jaxops._tools.accelerate.logits import earliest, operands_of
from jaxops._tools.accelerate.views import View, constant, labelled

_ON_LEVELS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}


class PerRow(NamedTuple):
    """One number for each row, once it is broadcast to `shape`."""

    view: View
    shape: tuple[int, ...]

    @classmethod
    def of(cls, value: Value, shape: tuple[int, ...]) -> "PerRow | None":
        """Read an operand of a step whose result has `shape`, if it is the same for all classes."""
        view = View.of(value, range(len(shape)))
        return None if len(shape) - 1 in view.axes else cls(view, (*shape[:-1], 1))

    def read(self, arrays: Arrays, rows: tuple[int, ...]) -> Array:
        axes = labelled(self.shape, range(len(self.shape)))
        return self.view.read(arrays, axes, self.shape).reshape(rows)


class FoundLabels(NamedTuple):
    given: PerRow
    clips: bool = False
    """Whether a label that is no class picks the nearest class. Otherwise it picks nothing."""

    def read(self, arrays: Arrays, rows: tuple[int, ...], classes: int) -> Array:
        """Return labels that are never negative, and equal `classes` where nothing is picked."""
        labels = as_int32(self.given.read(arrays, rows), classes)
        if self.clips:
            return jnp.clip(labels, 0, classes - 1)
        return jnp.where(labels < 0, classes, jnp.minimum(labels, classes))


def gathered_labels(gather: Equation) -> FoundLabels | None:
    """Read a gather that takes one element from each row, in the order of the rows."""
    (operand, indices), params = gather.inputs, gather.params
    numbers, shape = params["dimension_numbers"], operand.aval.shape
    last = len(shape) - 1
    if (
        set(params["slice_sizes"]) != {1}
        or gather.outputs[0].aval.size * shape[-1] != operand.aval.size
    ):
        return None
    if tuple(numbers.start_index_map) == (last,):
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        long = sorted(pair for pair in pairs if shape[pair[0]] != 1)
        is_in_order = [place for _, place in long] == sorted(place for _, place in long)
        if not is_in_order or len(long) != sum(size != 1 for size in shape[:-1]):
            return None
    else:  # logits[arange(rows), labels]
        columns = operands_of(indices, "concatenate")
        is_pair = tuple(numbers.start_index_map) == (0, 1) == (0, last) and len(columns) == 2
        if not is_pair or columns[0].aval.shape != (shape[0], 1) or not _counts_up(columns[0]):
            return None
        indices = columns[1]
    labels = PerRow(View.of(indices, range(indices.aval.ndim)), indices.aval.shape)
    return FoundLabels(labels, clips=params["mode"] != lax.GatherScatterMode.FILL_OR_DROP)


def _counts_up(value: Value) -> bool:
    """Tell whether it is 0, 1, 2 and so on, perhaps after indexing has wrapped negative numbers."""
    value = earliest(value, keeps_classes=False)
    if cases := operands_of(value, "select_n"):
        test = operands_of(cases[0], "lt")
        return (
            bool(test) and test[0] is cases[1] and constant(test[1]) == 0 and _counts_up(cases[1])
        )
    return _is_iota(value, value.aval.size)


def _is_iota(value: Value, size: int) -> bool:
    equation, aval = value.equation, value.aval
    if not equation or equation.name != "iota" or not jnp.issubdtype(aval.dtype, jnp.integer):
        return False
    return bool(aval.shape[equation.params["dimension"]] == size <= jnp.iinfo(aval.dtype).max + 1)


class OneHot(NamedTuple):
    """An array that holds one number at each row's label, and another everywhere else."""

    labels: FoundLabels | None
    """`None` for a constant."""
    levels: np.ndarray
    """Elsewhere, and at the label."""

    @classmethod
    def of(cls, value: Value, size: int) -> "OneHot | None":
        """`size` is that of the logits, which it may not be broadcast to."""
        if (number := constant(value)) is not None:
            return cls(None, np.full(2, number, value.aval.dtype))
        value = earliest(value)
        if not value.equation or value.aval.size != size:
            return None
        if value.equation.name == "eq":
            return cls._of_comparison(value)
        if (function := _ON_LEVELS.get(value.equation.name)) is None:
            return None
        parts = []
        for operand in value.equation.inputs:
            if (part := cls.of(operand, size)) is None:
                return None
            parts.append(part)
        labels = {part.labels for part in parts} - {None}
        if len(labels) != 1 or (function is np.divide and value.aval.dtype.kind in "iu"):
            return None
        with np.errstate(all="ignore"):
            levels = function(*(part.levels for part in parts)).astype(value.aval.dtype)
        return cls(labels.pop(), levels) if np.isfinite(levels).all() else None

    @classmethod
    def _of_comparison(cls, value: Value) -> "OneHot | None":
        sides, shape = operands_of(value, "eq"), value.aval.shape
        for side, other in zip(sides, sides[::-1], strict=True):
            counter, labels = View.of(side, range(len(shape))), PerRow.of(other, shape)
            iota = counter.made_by("iota")
            is_by_class = iota and counter.labels[iota.params["dimension"]] == len(shape) - 1
            if labels and is_by_class and _is_iota(counter.value, shape[-1]):
                return cls(FoundLabels(labels), np.array([False, True]))
        return None
