"""From a `Graph` to ONNX nodes, with as few transposes as will do.

Each array stays in the order of axes in which it was made, and is rearranged only for a reader that
needs another. So images are channels-first from the first convolution on.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.export import is_symbolic_dim

from jaxops._tools.onnx.file import File
from jaxops._tools.onnx.graph import (
    AxisOrder,
    Node,
    Sizes,
    UnsupportedError,
    in_order,
    viewed,
    where,
)


class _Stored(NamedTuple):
    name: str
    order: AxisOrder
    """For each stored axis, the node's axis. It is `None` for any of size 1."""


def write(file: File, results: Mapping[str, Node]) -> None:
    writer = _Writer(file)
    for node in in_order(results.values()):
        try:
            writer.write(node)
        except UnsupportedError as error:
            raise ValueError(
                f"export_onnx: cannot export {error}, in {where(node.layer)}"
            ) from None
    for name, node in results.items():
        file.output(name, writer.as_it_is(node), node)


def _sizes(x: Node, order: AxisOrder) -> Sizes:
    return tuple(1 if axis is None or not x.ndim else x.shape[axis] for axis in order)


def _normal(x: Node, order: AxisOrder) -> AxisOrder:
    return [axis if size != 1 else None for axis, size in zip(order, _sizes(x, order), strict=True)]


def _present(order: AxisOrder) -> list[int]:
    return [axis for axis in order if axis is not None]


class _Writer:
    """The method `_<op>` writes a node of that op."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._stored: dict[Node, _Stored] = {}

    def write(self, node: Node) -> None:
        if node.is_constant:
            return  # Each reader writes it in the order that it needs.
        self.file.layer = node.layer
        method = self._elementwise if node.op[0].isupper() else getattr(self, f"_{node.op}")
        name, order = method(node, *node.inputs, **node.options)
        if node.dtype == np.float64:
            raise UnsupportedError("float64, for which ONNX Runtime lacks most operators")
        self._stored[node] = _Stored(name, _normal(node, order))

    def as_it_is(self, x: Node) -> str:
        return self._arranged(x, range(x.ndim))

    def _arranged(self, x: Node, order: AxisOrder) -> str:
        file, wanted = self.file, _normal(x, order)
        if x.is_constant:
            data, scale = x.options["data"], x.options["scale"]
            name = file.constant(viewed(data, wanted))
            if scale is None:
                return name
            # ONNX Runtime works this out once, but would run a DequantizeLinear on every call.
            return file.add("Mul", file.cast(name, x.dtype), file.constant(viewed(scale, wanted)))
        name, stored = self._stored[x]
        if _present(stored) == _present(wanted):
            return file.reshape(name, _sizes(x, stored), _sizes(x, wanted))
        if len(stored) != len(wanted):
            padded = [*_present(stored), *[None] * wanted.count(None)]
            name, stored = file.reshape(name, _sizes(x, stored), _sizes(x, padded)), padded
        units = (i for i, axis in enumerate(stored) if axis is None)
        moves = [next(units) if axis is None else stored.index(axis) for axis in wanted]
        return file.add("Transpose", name, perm=moves)

    def _order(self, node: Node, operands: Sequence[Node], also: Iterable[int] = ()) -> list[Any]:
        """The order of the largest operand, with places for the other axes of the node."""
        orders = [self._stored[x].order for x in operands if not x.is_constant] or [[]]
        order = list(
            max(orders, key=lambda o: (len(_present(o)), _present(o) != sorted(_present(o))))
        )
        for axis in sorted({*_present(_normal(node, range(node.ndim))), *also} - set(order)):
            if None in order:
                order[order.index(None)] = axis
            else:
                earlier = [a for a in order if a is not None and a < axis]
                order.insert(order.index(max(earlier)) + 1 if earlier else 0, axis)
        return order

    def _unsupported(self, node: Node, *operands: Node, what: str) -> _Stored:
        raise UnsupportedError(f"the operation {what}")

    def _input(self, node: Node, **_: Any) -> _Stored:
        return _Stored(self.file.input(node), range(node.ndim))

    def _size(self, node: Node, *, size: Any) -> _Stored:
        return _Stored(self.file.sizes([size]), [None])

    def _standard(self, node: Node, *operands: Node, kind: str, **options: Any) -> _Stored:
        return _Stored(
            self.file.add(kind, *map(self.as_it_is, operands), **options), range(node.ndim)
        )

    def _elementwise(self, node: Node, *operands: Node, **options: Any) -> _Stored:
        order = self._order(node, operands)
        # Constants lose their leading axes of size 1, as a runtime expects of a bias or a bound.
        names = [
            self._arranged(x, list(itertools.dropwhile(lambda a: a is None, _normal(x, order))))
            if x.is_constant and not all(other.is_constant for other in operands)
            else self._arranged(x, order)
            for x in operands
        ]
        if node.op == "Cast":
            return _Stored(self.file.cast(names[0], node.dtype), order)
        return _Stored(self.file.add(node.op, *names, **options), order)

    def _view(self, node: Node, x: Node, *, axes: AxisOrder) -> _Stored:
        name, order = self._stored[x]
        return _Stored(name, [None if axis is None else axes.index(axis) for axis in order])

    def _expand(self, node: Node, x: Node) -> _Stored:
        order = self._order(node, [x])
        pairs = zip(_sizes(x, order), _sizes(node, order), strict=True)
        sizes = self.file.sizes([1 if old == new else new for old, new in pairs])
        return _Stored(self.file.add("Expand", self._arranged(x, order), sizes), order)

    def _reshape(self, node: Node, x: Node) -> _Stored:
        stored = self._order(x, [x])
        runs = sorted(_runs(x, node), key=lambda run: stored.index(run[0][0]))
        old, new = ([axis for run in runs for axis in run[side]] for side in (0, 1))
        source: AxisOrder = stored if _present(stored) == old else old
        name = self.file.reshape(self._arranged(x, source), _sizes(x, source), _sizes(node, new))
        return _Stored(name, new)

    def _concatenate(self, node: Node, *parts: Node, axis: int) -> _Stored:
        order = self._order(node, parts, [axis])
        names = [self._arranged(part, order) for part in parts]
        return _Stored(self.file.add("Concat", *names, axis=order.index(axis)), order)

    def _pad(self, node: Node, x: Node, value: Node, *, pads: Mapping[int, Any]) -> _Stored:
        order = self._order(node, [x], pads)
        amounts = [pads.get(axis, (0, 0))[side] for side in (0, 1) for axis in order]
        operands = self._arranged(x, order), self.file.sizes(amounts), self.as_it_is(value)
        return _Stored(self.file.add("Pad", *operands), order)

    def _slice(self, node: Node, x: Node, *, axis: int, bounds: Sizes, step: Any) -> _Stored:
        order = self._order(x, [x], [axis])
        numbers = (self.file.sizes([n]) for n in (*bounds, order.index(axis), step))
        return _Stored(self.file.add("Slice", self._arranged(x, order), *numbers), order)

    def _select(self, node: Node, x: Node, *, indices: Mapping[int, np.ndarray]) -> _Stored:
        file, order = self.file, self._order(node, [x], indices)
        name = self._arranged(x, order)
        ways: dict[str, dict[int, Any]] = {}
        for axis, positions in indices.items():
            way, numbers = _way_to_select(positions, x.shape[axis], x.dtype)
            ways.setdefault(way, {})[order.index(axis)] = numbers
        for way, by_axis in ways.items():
            if way == "slice":
                starts, ends, steps = zip(*by_axis.values(), strict=True)
                name = file.add("Slice", name, *map(file.sizes, (starts, ends, [*by_axis], steps)))
            elif way == "repeat":
                scales = file.constant([by_axis.get(i, 1) for i in range(len(order))], np.float32)
                options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                name = file.add("Resize", name, "", scales, mode="nearest", **options)
            elif way == "gather":
                for axis, positions in by_axis.items():
                    name = file.add("Gather", name, file.constant(positions), axis=axis)
            else:
                pads = [by_axis.get(i, (0, 0))[side] for side in (0, 1) for i in range(len(order))]
                name = file.add("Pad", name, file.sizes(pads), mode=way)
        return _Stored(name, order)

    def _reduce(self, node: Node, x: Node, *, kind: str, axes: Sequence[int]) -> _Stored:
        order = self._order(x, [x])
        name, places = self._arranged(x, order), sorted(map(order.index, axes))
        if kind == "ReduceMean" and set(axes) == set(order[2:]) - {None}:
            return _Stored(self.file.add("GlobalAveragePool", name), order)
        return _Stored(self.file.add(kind, name, self.file.sizes(places)), order)

    def _along(self, node: Node, x: Node, *, kind: str, axis: int) -> _Stored:
        order = self._order(x, [x], [axis])
        return _Stored(self.file.add(kind, self._arranged(x, order), axis=order.index(axis)), order)

    def _pool(self, node: Node, x: Node, *, kind: str, slides: Mapping[int, Any]) -> _Stored:
        order = self._order(x, [x], slides)
        if slides.keys() & order[:2] or len(order) > 5:
            free = [axis for axis in _present(order) if axis not in slides]
            order = [*free[:1], *free[:0:-1], *[None] * (2 - len(free)), *slides]
        by_axis = (slides.get(axis, (1, 1, 1, 0, 0)) for axis in order[2:])
        window, strides, dilations, before, after = zip(*by_axis, strict=True)
        options: dict[str, Any] = {
            "kernel_shape": window,
            "strides": strides,
            "pads": before + after,
        }
        if max(dilations) > 1:
            options["dilations"] = dilations
        if kind == "AveragePool":
            options["count_include_pad"] = 1
        file, name = self.file, self._arranged(x, order)
        if kind != "Sum":
            return _Stored(file.add(kind, name, **options), order)
        # A filter of ones, since a mean times the window's area would not keep whole numbers.
        old, new = _sizes(x, order), _sizes(node, order)
        groups = 1 if is_symbolic_dim(old[1]) else old[1]
        planes = (math.prod(old[:2]) // groups, groups)
        ones = file.constant(np.ones((groups, 1, *window), x.dtype))
        name = file.reshape(name, old, planes + old[2:])
        name = file.add("Conv", name, ones, group=groups, **options)
        return _Stored(file.reshape(name, planes + new[2:], new), order)

    def _dense(self, node: Node, x: Node, weight: Node, *bias: Node) -> _Stored:
        file, last = self.file, x.ndim - 1
        order, biases = self._order(x, [x], [last]), [self.as_it_is(b) for b in bias]
        rows = [axis for axis in order if axis != last]
        if len(_present(rows)) == 1 and x.dtype.kind == "f":
            order = [*_present(rows), last]
            name = file.add("Gemm", self._arranged(x, order), self.as_it_is(weight), *biases)
        elif order.index(last) == 1 and 2 < len(order) <= 5 and x.dtype.kind == "f":
            filter_ = self._arranged(weight, [1, 0, *[None] * (len(order) - 2)])
            name = file.add("Conv", self._arranged(x, order), filter_, *biases)
        else:
            order = [*rows, last]
            name = file.add("MatMul", self._arranged(x, order), self.as_it_is(weight))
            name = file.add("Add", name, *biases) if biases else name
        return _Stored(name, order)

    def _integer_convolution(
        self, node: Node, x: Node, *constants: Node, **options: Any
    ) -> _Stored:
        """Signed weights are over twice as fast, but their sums saturate on x86 without VNNI.

        So the file tries such a sum, and takes unsigned weights if it is wrong. ONNX Runtime works
        that out while it loads the file, and keeps one branch.
        """
        file = self.file
        row, column = np.full((1, 8), 255, np.uint8), np.full((8, 1), 127, np.int8)
        trial = file.add("MatMulInteger", file.constant(row), file.constant(column))
        is_exact = file.add("Equal", trial, file.constant(8 * 255 * 127, np.int32))
        signed, half = [self.as_it_is(a) for a in (x, *constants)], file.constant(128, np.uint8)
        unsigned = [
            file.add("BitwiseXor", file.cast(name, np.dtype(np.uint8)), half)
            if a.dtype == np.int8
            else name
            for a, name in zip((x, *constants), signed, strict=True)
        ]
        name = file.either(is_exact, "QLinearConv", signed, unsigned, **options)
        return _Stored(name, range(node.ndim))

    def _batch_norm(self, node: Node, x: Node, gain: Node, offset: Node, *, axis: int) -> _Stored:
        file, order = self.file, self._order(x, [x])
        name = self._arranged(x, order)
        if order.index(axis) != 1:
            name = file.add("Mul", name, self._arranged(gain, order))
            return _Stored(file.add("Add", name, self._arranged(offset, order)), order)
        vectors = [self._arranged(vector, [axis]) for vector in (gain, offset)]
        vectors += [file.constant(np.full(x.shape[axis], fill, x.dtype)) for fill in (0, 1)]
        return _Stored(file.add("BatchNormalization", name, *vectors, epsilon=0.0), order)

    def _layer_norm(self, node: Node, x: Node, *vectors: Node, epsilon: float) -> _Stored:
        last = x.ndim - 1
        order = [*(axis for axis in self._order(x, [x]) if axis != last), last]
        names = self._arranged(x, order), *map(self.as_it_is, vectors)
        return _Stored(self.file.add("LayerNormalization", *names, epsilon=epsilon), order)

    def _resize(self, node: Node, x: Node, **options: Any) -> _Stored:
        # All sizes, since ONNX Runtime's optimiser breaks a Resize that names its axes.
        operands = self.as_it_is(x), "", "", self.file.sizes(node.shape)
        return _Stored(self.file.add("Resize", *operands, **options), range(x.ndim))


def _runs(old: Node, new: Node) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes that a reshape turns into each other."""
    axes = [_present(_normal(x, range(x.ndim))) for x in (old, new)]
    totals = [
        list(itertools.accumulate(_sizes(x, long), operator.mul))
        for x, long in zip((old, new), axes, strict=True)
    ]
    ends = [(i + 1, totals[1].index(n) + 1) for i, n in enumerate(totals[0]) if n in totals[1]]
    for (i, j), (next_i, next_j) in itertools.pairwise([(0, 0), *ends]):
        yield axes[0][i:next_i], axes[1][j:next_j]


def _way_to_select(positions: np.ndarray, size: int, dtype: Any) -> tuple[str, Any]:
    """Name the simplest operator that takes these positions of an axis, with its numbers."""
    count, whole, steps = len(positions), np.arange(size), set(np.diff(positions).tolist()) or {1}
    if not count:
        return "slice", (0, 0, 1)
    if len(steps) == 1 and (step := steps.pop()):
        end = positions[-1] + step
        return "slice", (positions[0], end if end >= 0 else -size - 1, step)
    if dtype == np.float32 and count > size:
        if np.array_equal(positions, whole.repeat(count // size)):
            return "repeat", count // size
        for before in np.flatnonzero(positions[: count - size + 1] == 0)[-2:]:
            pads = (int(before), int(count - size - before))
            for mode in ("edge", "reflect", "wrap") if max(pads) < size else ("edge",):
                if np.array_equal(positions, np.pad(whole, pads, mode)):
                    return mode, pads
    return "gather", positions
