"""Staying in 8 bits from one rounding to the next.

A model with int8 products is traced in floats, with a node `rounded` wherever it keeps a value in 8
bits. A convolution with int8 weights, or a sum, that lies between such nodes becomes an operator on
the integers themselves. Everything else reads them as floats again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._tools.onnx.graph import Graph, Node, compacted, count_readers, in_order

_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)
_LARGEST_BIAS = 2**30  # In the units of the sums, which leaves int32 room for them.
_COARSEST_BIAS = 1 / 16  # The error of rounding it to those units, in steps of the result.


class Grid(NamedTuple):
    """A byte stands for `(byte - zero) * step`."""

    step: np.float32
    zero: np.uint8

    def byte(self, number: float) -> float:
        return float(np.clip(np.round(number / self.step) + self.zero, 0, 255))


def use_integers(graph: Graph, results: Sequence[Node]) -> None:
    nodes = in_order(results)
    rewriter = _Rewriter(graph, count_readers(nodes, results))
    for node in (node for node in nodes if node.op == "rounded"):
        rewriter.rewrite(node)


class _Rewriter:
    def __init__(self, graph: Graph, readers: dict[Node, int]) -> None:
        self.graph, self._readers = graph, readers
        self._bytes: dict[Node, tuple[Node, Grid]] = {}

    def rewrite(self, rounded: Node) -> None:
        f, grid = self.graph.elementwise, rounded.options["grid"]
        self.graph.layer = rounded.layer
        q = self._quantized(rounded.inputs[0], grid)
        self._bytes[rounded] = q, grid
        # After a DequantizeLinear, ONNX Runtime would round a float convolution's weights itself.
        rounded.become(f("Mul", f("Sub", self.graph.cast(q, _FLOAT), grid.zero), grid.step))

    def _quantized(self, x: Node, grid: Grid) -> Node:
        q = None if self._readers[x] > 1 else self._on_integers(x, grid)
        return q or self._with_grid("QuantizeLinear", x, grid, _BYTE)

    def _on_integers(self, x: Node, grid: Grid) -> Node | None:
        kind = x.options.get("kind", x.op)
        if kind in ("view", "MaxPool"):
            q = self._quantized(x.inputs[0], grid)
            is_from_floats = (q.inputs[0] if q.op == "view" else q).op == "QuantizeLinear"
            if kind == "MaxPool" and is_from_floats:
                # Floats pool faster. The quotient keeps the runtime from rounding first anyway.
                steps = self.graph.elementwise("Div", x, grid.step)
                return self._with_grid("QuantizeLinear", steps, Grid(np.float32(1), grid.zero))
            return self.graph.node(x.op, [q], x.shape, _BYTE, **x.options)
        if kind in ("Relu", "Clip"):
            low, high = [bound.value for bound in x.inputs[1:]] or (0, np.inf)
            clips_too = (grid.byte(low), grid.byte(high)) == (0, 255)
            return self._quantized(x.inputs[0], grid) if clips_too else None
        if kind == "Add" and all(a in self._bytes and a.shape == x.shape for a in x.inputs):
            # ONNX has no operator for this, and ONNX Runtime fuses these four.
            terms = [self._with_grid("DequantizeLinear", *self._bytes[a], _FLOAT) for a in x.inputs]
            return self._with_grid("QuantizeLinear", self.graph.elementwise("Add", *terms), grid)
        return self._convolution(x, grid) if kind == "Conv" else None

    def _with_grid(self, op: str, x: Node, grid: Grid, dtype: Any = _BYTE) -> Node:
        return self.graph.node(op, [x, *map(self.graph.constant, grid)], x.shape, dtype)

    def _convolution(self, conv: Node, grid: Grid) -> Node | None:
        x, weight, *biases = conv.inputs
        source, axes = (x.inputs[0], x.options["axes"]) if x.op == "view" else (x, range(x.ndim))
        if source not in self._bytes or not all(a.is_constant for a in (weight, *biases)):
            return None
        (q, input_grid), graph = self._bytes[source], self.graph
        bias = biases[0].value if biases else np.zeros(weight.shape[0])
        if not (parameters := _in_integers(weight, bias, input_grid.step, grid.step)):
            return None
        values, scale, whole_bias = parameters
        constants = (*input_grid, values, scale, np.int8(0), *grid, whole_bias)
        options = {name: value for name, value in conv.options.items() if name != "kind"}
        graph.layer = conv.layer
        operands = [graph.view(q, axes), *map(graph.constant, constants)]
        return graph.node("integer_convolution", operands, conv.shape, _BYTE, **options)


def _in_integers(weight: Node, bias: np.ndarray, input_step: Any, output_step: Any) -> Any:
    """Return the filter, its scale and the bias as QLinearConv takes them, if it can."""
    if weight.options["scale"] is None:
        return None
    scale, bias = compacted(np.abs(weight.options["scale"])), bias.astype(np.float64)
    if scale.size != len(scale):
        return None
    # A dead channel's weights may be so small that its bias would overflow. They then hardly count.
    least = np.maximum(np.abs(bias) / _LARGEST_BIAS / input_step, 1e-20)
    scale = np.maximum(scale.ravel(), least).astype(np.float32)
    values = np.round(weight.value / scale.reshape(-1, *[1] * (weight.ndim - 1)))
    unit = np.float64(input_step) * scale
    whole_bias = np.round(bias / unit)
    is_close = np.all(np.abs(whole_bias * unit - bias) <= _COARSEST_BIAS * output_step)
    if not is_close or not np.all(np.abs(values) <= 127):
        return None
    return values.astype(np.int8), scale, whole_bias.astype(np.int32)
