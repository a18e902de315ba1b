"""A program as a graph, in which constants are worked out and equal steps are one node.

A node whose op has a capital letter is ONNX's elementwise operator of that name. Shapes are as the
program sees them; the order in which axes are stored is left to `writing`.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.export import is_symbolic_dim

Sizes = tuple[Any, ...]
AxisOrder = Sequence[int | None]

_LARGEST_COMPARED = 1 << 18
_SYMMETRIC = ("Add", "Mul", "Max", "Min")
_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# ONNX Runtime has the other operators for few types of under 32 bits.
_FOR_NARROW_TYPES = ("Cast", "And", "Or", "Xor", "Not")
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
# JAX works out the other constants, but compiles a program for each.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,  # The cast that follows cuts integers toward zero.
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Where": np.where,
    "Cast": np.asarray,
}


class UnsupportedError(Exception):
    """Its message, if it has one, says which form of a primitive has no translation."""


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: tuple["Node", ...]
    shape: Sizes
    dtype: Any
    options: dict[str, Any]
    layer: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_known(self) -> bool:
        """Whether it has a `value`."""
        return self.unexpanded.is_constant and not any(map(is_symbolic_dim, self.shape))

    @property
    def value(self) -> Any:
        if self.op == "expand":
            return np.broadcast_to(self.inputs[0].value, self.shape)
        data, scale = self.options["data"], self.options["scale"]
        return data if scale is None else data * scale

    @property
    def unexpanded(self) -> "Node":
        return self.inputs[0] if self.op == "expand" else self

    def is_all(self, number: Any) -> bool:
        return self.unexpanded.is_constant and bool(np.all(self.unexpanded.value == number))

    def become(self, other: "Node") -> None:
        """Compute the same values in another way, for all readers at once.

        `other` must read only what this node depends on, or the graph would get a cycle.
        """
        self.op, self.inputs, self.options = other.op, other.inputs, other.options


def where(layer: str) -> str:
    return f"model.{layer}" if layer else "the model's own code"


def free_size(size: Any) -> str:
    """Say what a symbolic size stands for."""
    return "the batch" if "batch" in str(size) else "an axis that any_size leaves free"


def widened(dtype: Any) -> Any:
    """ONNX Runtime has few half-precision operators on a CPU."""
    is_half = jax.dtypes.issubdtype(dtype, np.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_half else dtype


def compacted(array: np.ndarray) -> np.ndarray:
    """Cut each axis along which nothing changes to size 1."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and np.all(array == (first := array.take([0], axis))):
            array = first
    return array


def viewed(array: np.ndarray, axes: AxisOrder) -> np.ndarray:
    """`Graph.view`, in NumPy."""
    kept = [axis for axis in axes if axis is not None]
    moved = array.transpose(kept + [axis for axis in range(array.ndim) if axis not in kept])
    return moved.reshape([1 if axis is None else array.shape[axis] for axis in axes])


def in_order(results: Iterable[Node], inputs: Container[Node] = ()) -> list[Node]:
    """List what the results need, back to `inputs`, with each node after those that it reads."""
    done: dict[Node, None] = {}
    waiting, opened = list(results)[::-1], set()
    while waiting:
        node = waiting[-1]
        if node not in inputs and (missing := [x for x in node.inputs if x not in done]):
            if node in opened:
                raise RuntimeError(f"export_onnx: a {node.op} in {where(node.layer)} reads itself")
            opened.add(node)
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)


def count_readers(nodes: Iterable[Node], results: Iterable[Node]) -> dict[Node, int]:
    return collections.Counter([*results, *(x for node in nodes for x in node.inputs)])


class Graph:
    def __init__(self) -> None:
        self.layer = ""
        """The path of the layer that new nodes belong to."""
        self._nodes: dict[Any, Node] = {}

    def node(
        self, op: str, inputs: Sequence[Node], shape: Sizes, dtype: Any, **options: Any
    ) -> Node:
        new = Node(op, tuple(inputs), tuple(shape), dtype, options, self.layer)
        key = (op, new.inputs, new.shape, dtype, *map(_hashable, options.items()))
        return self._nodes.setdefault(key, new)

    def standard(
        self, kind: str, inputs: Sequence[Node], shape: Sizes, dtype: Any, **options: Any
    ) -> Node:
        """An ONNX operator that takes its operands' axes in the order in which they are here."""
        return self.node("standard", inputs, shape, dtype, kind=kind, **options)

    def constant(self, data: Any, dtype: Any = None, scale: Any = None) -> Node:
        """With a `scale`, the value is `data * scale`, and int8 data stay int8 in the file."""
        if not jax.dtypes.issubdtype(getattr(data, "dtype", float), jax.dtypes.prng_key):
            data = np.asarray(data, dtype)
            data = data.astype(widened(data.dtype), copy=False)
        dtype = data.dtype if scale is None else scale.dtype
        return self.node("constant", (), data.shape, dtype, data=data, scale=scale)

    def size(self, size: Any, dtype: Any = np.int64) -> Node:
        """A size as a scalar, which may be a free one."""
        if is_symbolic_dim(size):
            return self.cast(self.node("size", (), (), np.dtype(np.int64), size=size), dtype)
        return self.constant(size, dtype)

    def iota(self, size: Any, axis: int, ndim: int) -> Node:
        if is_symbolic_dim(size):
            counts = self.standard(
                "Range", [*map(self.size, (0, size, 1))], (size,), np.dtype("i8")
            )
        else:
            counts = self.constant(np.arange(size), np.int64)
        return self.view(counts, [0 if i == axis else None for i in range(ndim)])

    def cast(self, x: Node, dtype: Any) -> Node:
        dtype = widened(np.dtype(dtype))
        if x.is_constant and x.dtype == np.int8 and dtype.kind == "f":
            return self.constant(x.value, scale=np.ones((1,) * x.ndim, dtype))
        return x if x.dtype == dtype else self.elementwise("Cast", x, dtype=dtype)

    def elementwise(self, op: str, *operands: Any, dtype: Any = None, **options: Any) -> Node:
        """Operands are scalars or of one rank. Numbers get the dtype of the last node."""
        like = [x for x in operands if isinstance(x, Node)][-1].dtype
        nodes = [x if isinstance(x, Node) else self.constant(x, like) for x in operands]
        if like.itemsize < 4 and op not in _FOR_NARROW_TYPES:
            conditions = int(op == "Where")
            nodes[conditions:] = [self.cast(x, np.int32) for x in nodes[conditions:]]
            wide = self.elementwise(op, *nodes, dtype=dtype if op in _TESTS else None, **options)
            return self.cast(wide, dtype or like)
        inputs, dtype = [self._smallest(x) for x in nodes], np.dtype(dtype or like)
        if op in _SYMMETRIC and inputs[0].is_constant:
            inputs.sort(key=lambda x: x.is_constant and x.options["scale"] is None)
        first, shape = inputs[0], _broadcast(inputs)
        if op in _NEUTRAL and inputs[1].is_all(_NEUTRAL[op]):
            result = first
        elif op == "Where" and first.is_constant and not first.ndim:
            result = inputs[1] if first.value else inputs[2]
        elif op in _IN_NUMPY and all(x.is_constant for x in inputs):
            result = self._worked_out(op, inputs, dtype)
        else:
            result = self.node(op, inputs, shape, dtype, **options)
        return self.expand(result, _broadcast(nodes))

    def _smallest(self, x: Node) -> Node:
        x = x.unexpanded
        is_number = x.is_constant and x.ndim and math.prod(x.shape) == 1
        return self.constant(x.value.reshape(())) if is_number else x

    def _worked_out(self, op: str, inputs: list[Node], dtype: Any) -> Node:
        data, scale = inputs[0].options["data"], inputs[0].options["scale"]
        with np.errstate(all="ignore"):
            if op in ("Mul", "Div") and scale is not None and _broadcast(inputs) == data.shape:
                return self.constant(data, scale=_IN_NUMPY[op](scale, inputs[1].value))
            return self.constant(
                np.asarray(_IN_NUMPY[op](*(x.value for x in inputs))).astype(dtype)
            )

    def expand(self, x: Node, shape: Sizes) -> Node:
        """Broadcast a scalar, or an array that has the rank of `shape`."""
        if x.shape == (shape := tuple(shape)):
            return x
        x = x.unexpanded
        if all(size == 1 for size in shape):
            return self.view(x, [None] * len(shape))
        return self.node("expand", [x], shape, x.dtype)

    def view(self, x: Node, axes: AxisOrder) -> Node:
        """Take x's axes in this order. `None` adds one of size 1, and any left out has size 1."""
        axes = tuple(None if a is None or x.shape[a] == 1 else int(a) for a in axes)
        shape = tuple(1 if a is None else x.shape[a] for a in axes)
        if shape == x.shape and all(a in (None, i) for i, a in enumerate(axes)):
            return x
        if x.is_constant:
            data, scale = x.options["data"], x.options["scale"]
            scale = None if scale is None else viewed(scale, axes)
            return self.constant(viewed(data, axes), scale=scale)
        if x.op == "expand":
            (source,) = x.inputs
            return self.expand(self.view(source, axes) if source.ndim else source, shape)
        if x.op == "view":
            return self.view(x.inputs[0], [a if a is None else x.options["axes"][a] for a in axes])
        return self.node("view", [x], shape, x.dtype, axes=axes)

    def reshape(self, x: Node, shape: Sizes) -> Node:
        if math.prod(x.shape) != math.prod(shape):  # JAX checks it once the sizes are known.
            raise UnsupportedError(
                f"from {x.shape} to {shape}, which fits only one batch size or image size"
            )
        long = [axis for axis, size in enumerate(x.shape) if size != 1]
        if [x.shape[axis] for axis in long] == [size for size in shape if size != 1]:
            return self.view(x, [None if size == 1 else long.pop(0) for size in shape])
        if 0 in shape:
            return self.expand(self.constant(0, x.dtype), shape)
        if not x.unexpanded.ndim:
            return self.expand(x.unexpanded, shape)
        if x.is_known:
            return self._moved(x, lambda array: array.reshape(shape))
        return self.node("reshape", [x], shape, x.dtype)

    def select(self, x: Node, indices: Mapping[int, Any]) -> Node:
        """Take fixed positions along some axes: a slice, a flip, or padding with x's own values."""
        chosen = {int(axis): np.asarray(at, np.int64) for axis, at in indices.items()}
        shape = tuple(len(chosen[a]) if a in chosen else size for a, size in enumerate(x.shape))
        if x.op == "expand":
            (source,) = x.inputs
            inner = {a: at for a, at in chosen.items() if source.ndim and source.shape[a] != 1}
            return self.expand(self.select(source, inner), shape)
        x, earlier = _selection(x)
        chosen = earlier | {a: earlier[a][at] if a in earlier else at for a, at in chosen.items()}
        chosen = {
            axis: at
            for axis, at in sorted(chosen.items())
            if len(at) != x.shape[axis] or np.any(at != np.arange(len(at)))
        }
        if chosen and x.is_constant:
            for axis, at in chosen.items():
                x = self._moved(x, lambda array, at=at, axis=axis: array.take(at, axis))
            return x
        return self.node("select", [x], shape, x.dtype, indices=chosen) if chosen else x

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        if all(part.is_known for part in parts):
            return self.constant(np.concatenate([part.value for part in parts], axis))
        first, length = parts[0], sum(part.shape[axis] for part in parts)
        if not is_symbolic_dim(length):
            sources, positions = zip(*(self._taken_along(p, axis) for p in parts), strict=True)
            if len(set(sources)) == 1:
                return self.select(sources[0], {axis: np.concatenate(positions)})
        shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
        return self.node("concatenate", parts, shape, first.dtype, axis=axis)

    def _taken_along(self, x: Node, axis: int) -> tuple[Node, np.ndarray]:
        """Return an array and the positions along its `axis` that make x."""
        length = x.shape[axis]
        if x.op == "expand" and x.inputs[0].shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :]):
            x = x.inputs[0]
        source, indices = _selection(x)
        positions = indices.pop(axis, np.arange(x.shape[axis]))
        return self.select(source, indices), np.broadcast_to(positions, length)

    def _moved(self, x: Node, move: Callable[..., np.ndarray]) -> Node:
        if not x.is_constant or x.options["scale"] is None:
            return self.constant(move(x.value))
        scale = move(np.broadcast_to(x.options["scale"], x.shape))
        return self.constant(move(x.options["data"]), scale=compacted(scale))


def _selection(x: Node) -> tuple[Node, dict[int, np.ndarray]]:
    return (x.inputs[0], dict(x.options["indices"])) if x.op == "select" else (x, {})


def _broadcast(nodes: Sequence[Node]) -> Sizes:
    columns = zip(*(x.shape for x in nodes if x.ndim), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_COMPARED:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, np.ndarray | jax.Array):
        return id(value)
    if isinstance(value, dict | list | tuple):
        return tuple(map(_hashable, value.items() if isinstance(value, dict) else value))
    return value
