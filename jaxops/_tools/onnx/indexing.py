"""The primitives that read or write parts of an array."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxops._tools.onnx.graph import Graph, Node, Sizes, UnsupportedError, compacted


class _Placement(NamedTuple):
    """Where each element of a part lies in the whole array."""

    shape: Sizes
    positions: dict[int, Node]
    """For some axes of the whole, indices that broadcast to `shape`."""
    kept: dict[int, int]
    """For the others, which are taken entire, the part's axis."""

    @property
    def indexed(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.kept.values()]

    def coordinates(self, graph: Graph) -> list[Node]:
        shape = tuple(self.shape[axis] for axis in self.indexed)
        least = (at.unexpanded for at in self.positions.values())
        return [
            graph.expand(graph.view(at, self.indexed) if at.ndim else at, shape) for at in least
        ]


def _read(graph: Graph, x: Node, part: _Placement) -> Node:
    if (selected := _read_separately(graph, x, part)) is not None:
        return selected
    x, order = graph.view(x, [*part.positions, *part.kept]), [*part.indexed, *part.kept.values()]
    shape = tuple(part.shape[axis] for axis in order)
    if len(part.positions) == 1:
        y = graph.standard("Gather", [x, *part.coordinates(graph)], shape, x.dtype)
    else:
        columns = [graph.view(at, [*range(at.ndim), None]) for at in part.coordinates(graph)]
        stacked = graph.concatenate(columns, len(part.indexed))
        y = graph.standard("GatherND", [x, stacked], shape, x.dtype)
    return graph.view(y, np.argsort(order).tolist())


def _read_separately(graph: Graph, x: Node, part: _Placement) -> Node | None:
    """Read fixed positions, if those along each axis do not depend on the others."""
    sources, indices = {to: axis for axis, to in part.kept.items()}, {}
    for axis, at in part.positions.items():
        if not at.unexpanded.is_constant or is_symbolic_dim(x.shape[axis]):
            return None
        values = compacted(at.unexpanded.value)
        varying = [to for to, size in enumerate(values.shape) if size != 1]
        if len(varying) > 1 or sources.keys() & varying:
            return None
        sources |= dict.fromkeys(varying, axis)
        indices[axis] = values.ravel()
    y = graph.view(graph.select(x, indices), [sources.get(to) for to in range(len(part.shape))])
    return graph.expand(y, part.shape)


def _write(graph: Graph, x: Node, part: _Placement, updates: Node, reduction: str) -> Node:
    if not part.positions:
        operator = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}[reduction]
        updates = graph.view(updates, list(part.kept.values()))
        return graph.elementwise(operator, x, updates) if operator else updates
    order = [*part.positions, *part.kept]
    x, updates = graph.view(x, order), graph.view(updates, [*part.indexed, *part.kept.values()])
    # As rows of a matrix, since ONNX Runtime's ScatterND loses updates when its threads meet.
    f, rows = graph.elementwise, graph.size(0)
    for at, size in zip(part.coordinates(graph), x.shape, strict=False):
        rows = f("Add", f("Mul", rows, graph.size(size)), at)
    count, rank = math.prod(rows.shape), len(part.positions)
    matrix = (math.prod(x.shape[:rank]), math.prod(x.shape[rank:]))
    updates = graph.reshape(updates, (count, matrix[1]))
    rows = graph.expand(graph.reshape(rows, (count, 1)), updates.shape)
    operands = [graph.reshape(x, matrix), rows, updates]
    y = graph.standard("ScatterElements", operands, matrix, x.dtype, reduction=reduction)
    return graph.view(graph.reshape(y, x.shape), np.argsort(order).tolist())


def _clipped(graph: Graph, start: Node, most: Any) -> Node:
    start = graph.elementwise("Max", graph.cast(start, np.int64), 0)
    return graph.elementwise("Min", start, graph.size(most))


def _box(
    graph: Graph, x: Node, shape: Sizes, starts: Sequence[Node], steps: Sequence[int]
) -> _Placement:
    part, f = _Placement(shape, {}, {}), graph.elementwise
    for axis, (size, start, step) in enumerate(zip(shape, starts, steps, strict=True)):
        if size == x.shape[axis] and step > 0:
            part.kept[axis] = axis
        else:
            offsets = f("Mul", graph.iota(size, axis, x.ndim), graph.size(step))
            part.positions[axis] = f("Add", offsets, start)
    return part


def _moving_box(graph: Graph, x: Node, shape: Sizes, starts: Sequence[Node]) -> _Placement:
    starts = [_clipped(graph, s, n - m) for s, n, m in zip(starts, x.shape, shape, strict=True)]
    return _box(graph, x, shape, starts, [1] * x.ndim)


def sliced(
    graph: Graph, x: Node, shape: Sizes, starts: Sequence[Any], steps: Sequence[Any] | None = None
) -> Node:
    walks = zip(x.shape, shape, starts, steps or [1] * x.ndim, strict=True)
    for axis, (old, new, start, step) in enumerate(walks):
        if new == old:
            continue
        if not any(map(is_symbolic_dim, (old, new, start, step))):
            x = graph.select(x, {axis: start + step * np.arange(new)})
        else:
            cut, bounds = (*shape[: axis + 1], *x.shape[axis + 1 :]), (start, start + new * step)
            x = graph.node("slice", [x], cut, x.dtype, axis=axis, bounds=bounds, step=step)
    return x


def _slice(graph: Graph, out: Any, x: Node, *, start_indices: Any, strides: Any, **_: Any) -> Node:
    return sliced(graph, x, out.shape, start_indices, strides)


def _rev(graph: Graph, out: Any, x: Node, *, dimensions: Sequence[int]) -> Node:
    steps = [-1 if axis in dimensions else 1 for axis in range(x.ndim)]
    return _read(graph, x, _box(graph, x, x.shape, [graph.size(n - 1) for n in x.shape], steps))


def _split(graph: Graph, out: Any, x: Node, *, sizes: Sequence[Any], axis: int) -> list[Node]:
    parts = []
    for like, start in zip(out, itertools.accumulate(sizes, initial=0), strict=False):
        starts = [start if i == axis else 0 for i in range(x.ndim)]
        parts.append(_slice(graph, like, x, start_indices=starts, strides=None))
    return parts


def unstack(graph: Graph, out: Any, x: Node, *, axis: int) -> list[Node]:
    others = [i for i in range(x.ndim) if i != axis]
    return [graph.view(graph.select(x, {axis: [i]}), others) for i in range(x.shape[axis])]


def _dynamic_slice(graph: Graph, out: Any, x: Node, *starts: Node, **_: Any) -> Node:
    return _read(graph, x, _moving_box(graph, x, out.shape, starts))


def _dynamic_update_slice(graph: Graph, out: Any, x: Node, update: Node, *starts: Node) -> Node:
    return _write(graph, x, _moving_box(graph, x, update.shape, starts), update, "none")


def _indexed(
    graph: Graph, x: Node, indices: Node, shape: Sizes, numbers: Any
) -> tuple[_Placement, Node]:
    """Return the part that a gather or a scatter means, and where it lies inside of x."""
    window_axes, collapsed, mapped, batch_of_x, batch_of_indices = numbers
    f, rank, last = graph.elementwise, len(shape), indices.ndim - 1
    outer = [axis for axis in range(rank) if axis not in window_axes]
    windowed = [axis for axis in range(x.ndim) if axis not in (*collapsed, *batch_of_x)]
    along = dict(zip(windowed, window_axes, strict=True))
    along |= {a: outer[i] for a, i in zip(batch_of_x, batch_of_indices, strict=True)}
    part, is_inside = _Placement(shape, {}, {}), graph.constant(True)
    for axis, length in enumerate(x.shape):
        size, start = shape[along[axis]] if axis in along else 1, graph.size(0)
        if axis in mapped:
            asked = graph.cast(graph.select(indices, {last: [mapped.index(axis)]}), np.int64)
            asked = graph.view(asked, [outer.index(i) if i in outer else None for i in range(rank)])
            start = _clipped(graph, asked, length - size)
            is_inside = f("And", is_inside, f("Equal", start, asked, dtype=bool))
        if axis in windowed and size == length:
            part.kept[axis] = along[axis]
        else:
            offsets = graph.iota(size, along[axis], rank) if axis in along else 0
            part.positions[axis] = f("Add", start, offsets)
    return part, is_inside


def _gather(
    graph: Graph, out: Any, x: Node, indices: Node, *, mode: Any, fill_value: Any, **params: Any
) -> Node:
    part, is_inside = _indexed(graph, x, indices, out.shape, params["dimension_numbers"])
    y = _read(graph, x, part)
    if mode != lax.GatherScatterMode.FILL_OR_DROP or is_inside.is_all(True):
        return y
    return graph.elementwise("Where", is_inside, y, graph.constant(fill_value, y.dtype))


def _scatter(reduction: str) -> Callable[..., Node]:
    def rule(graph: Graph, out: Any, x: Node, indices: Node, updates: Node, **params: Any) -> Node:
        if reduction == "none" and params["update_jaxpr"] is not None:
            raise UnsupportedError("with a function of its own")
        part, is_inside = _indexed(graph, x, indices, updates.shape, params["dimension_numbers"])
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and not is_inside.is_all(True):
            raise UnsupportedError('at places that may be out of bounds (pass mode="clip")')
        if not part.positions and any(updates.shape[axis] != 1 for axis in part.indexed):
            raise UnsupportedError("of several updates to the whole array")
        return _write(graph, x, part, updates, reduction)

    return rule


RULES: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "rev": _rev,
    "scatter": _scatter("none"),
    **{f"scatter{s}{name}": _scatter(name) for name in ("add", "mul", "max", "min") for s in "-_"},
    "slice": _slice,
    "split": _split,
    "unstack": unstack,
}
