"""An ONNX file in the making: its nodes, weights and sizes. Equal ones are written once."""

import ast
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.core import max_dim
from jax.export import is_symbolic_dim
from onnx import helper, numpy_helper

from jaxops._core.version import VERSION
from jaxops._tools.onnx.graph import Node, Sizes, UnsupportedError

OPSET = 21
_IR_VERSION = 10  # The first with this opset. Runtimes refuse any that is newer than they are.
_MOST_BYTES = 2**31 - 2**24
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


class File:
    def __init__(self, inputs: Sequence[Node]) -> None:
        """Each free size is the size of some input's axis, alone or times a number."""
        self.layer = ""
        self.origins: dict[str, tuple[str, str]] = {}
        """The operator and the layer of each node, by its name."""
        self._inputs = inputs
        self._bytes = 0
        described = [_described(x.options["name"], x) for x in inputs]
        self._graph = helper.make_graph([], "jaxops", described, [])
        self._names: dict[Any, str] = {}

    def add(self, op: str, *inputs: str, **options: Any) -> str:
        """Add a node, and return the name of its result."""
        key = (op, inputs, repr(options))
        if key not in self._names:
            self._graph.node.append(node := self._node(op, inputs, options))
            self._names[key] = node.name
        return self._names[key]

    def _node(self, op: str, inputs: Sequence[str], options: Mapping[str, Any]) -> Any:
        name = f"{self.layer}/{op}_{len(self.origins)}".lstrip("/")
        self.origins[name] = op, self.layer
        outputs = [f"{name}_values", name] if op == "TopK" else [name]
        return helper.make_node(op, inputs, outputs, name, **options)

    def either(
        self, condition: str, op: str, inputs: Sequence[str], others: Sequence[str], **options: Any
    ) -> str:
        """Add a node that takes `inputs` if the condition holds, and `others` if not."""
        branches = {}
        for branch, operands in {"then_branch": inputs, "else_branch": others}.items():
            node = self._node(op, operands, options)
            result = helper.make_empty_tensor_value_info(node.name)
            branches[branch] = helper.make_graph([node], branch, [], [result])
        self._graph.node.append(choice := self._node("If", [condition], branches))
        return choice.name

    def cast(self, name: str, dtype: Any) -> str:
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def constant(self, array: Any, dtype: Any = None) -> str:
        array = np.asarray(array, dtype, order="C")
        key = (array.dtype, array.shape, hashlib.sha256(array.data).digest())
        if key not in self._names:
            self._bytes += array.nbytes
            if self._bytes > _MOST_BYTES:
                raise UnsupportedError("more than 2 GB of weights")
            name = f"{self.layer}/constant_{len(self._graph.initializer)}".lstrip("/")
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            self._names[key] = name
        return self._names[key]

    def sizes(self, sizes: Sequence[Any]) -> str:
        """An int64 vector, whose entries may be formulas of the free sizes."""
        if not any(map(is_symbolic_dim, sizes)):
            return self.constant(sizes, np.int64)
        formulas = (ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes)
        first, *others = map(self._size, formulas)
        return self.add("Concat", first, *others, axis=0) if others else first

    def _size(self, formula: ast.expr) -> str:
        """JAX gives no other way into a symbolic size than how it prints."""
        match formula:
            case ast.Constant(number):
                return self.sizes([number])
            case ast.Name(name):
                return self._free_size(name)
            case ast.UnaryOp(ast.USub(), x):
                return self.add("Neg", self._size(x))
            case ast.BinOp(a, operator, b):
                return self.add(_OPERATORS[type(operator)], self._size(a), self._size(b))
            case ast.Call(ast.Name("floordiv"), [a, b]):
                top, bottom = self._size(a), self._size(b)
                return self.add("Div", self.add("Sub", top, self.add("Mod", top, bottom)), bottom)
            case ast.Call(ast.Name("mod" | "min" | "max" as name), operands):
                return self.add(name.capitalize(), *map(self._size, operands))
        raise UnsupportedError(f"an array of size {ast.unparse(formula)}")

    def _free_size(self, name: str) -> str:
        x, axis, unit = self._source_of(name)
        size = self.add("Shape", x.options["name"], start=axis, end=axis + 1)
        return self.add("Div", size, self.sizes([int(unit)])) if unit else size

    def _source_of(self, name: str) -> tuple[Node, int, str]:
        """Return the first input that has a free size, its axis, and the number before it."""
        places = (
            (x, i, str(n).rpartition("*")) for x in self._inputs for i, n in enumerate(x.shape)
        )
        return next((x, axis, term[0]) for x, axis, term in places if term[2] == name)

    def input(self, x: Node) -> str:
        """Return an input, after a step that fails unless its free sizes are as declared."""
        name = x.options["name"]
        free = [str(size) for size in x.shape[1:] if is_symbolic_dim(size)]
        takes_any = all(size.isidentifier() and self._source_of(size)[0] is x for size in free)
        return name if takes_any else self.add("Reshape", name, self.sizes(x.shape))

    def reshape(self, name: str, old: Sizes, new: Sizes) -> str:
        if old == new:
            return name
        if any(max_dim(size, 1) != size for size in new):  # It may be empty.
            return self.add("Reshape", name, self.sizes(new), allowzero=1)
        sizes = [
            0 if is_symbolic_dim(n) and old[i : i + 1] == (n,) else n for i, n in enumerate(new)
        ]
        if sum(map(is_symbolic_dim, sizes)) == 1:
            sizes = [-1 if is_symbolic_dim(n) else n for n in sizes]
        return self.add("Reshape", name, self.sizes(sizes))

    def output(self, name: str, source: str, like: Node) -> None:
        self._graph.node.append(helper.make_node("Identity", [source], [name], name))
        self._graph.output.append(_described(name, like))

    def serialized(self, metadata: Mapping[str, str]) -> bytes:
        model = helper.make_model(
            self._graph,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="jaxops",
            producer_version=VERSION,
        )
        helper.set_model_props(model, dict(metadata))
        return model.SerializeToString()


def _described(name: str, x: Node) -> Any:
    shape = [str(size) if is_symbolic_dim(size) else int(size) for size in x.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
