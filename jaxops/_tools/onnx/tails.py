"""Keeping the small values of a sigmoid, an exact GELU or an ELU.

ONNX Runtime's own are right to about 1e-7, whatever the size of the result. That is as good as
JAX's inside a network, where a bias is soon added. It is not before a quotient, a logarithm or the
end of the model, so there the formula is written out, which is slower.
"""

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxops._tools.onnx.graph import Graph, Node, in_order
from jaxops._tools.onnx.primitives import erfc, expm1

_RUNTIME_ERROR = 1e-7
_NEGLIGIBLE = 1e-4  # Beside a constant that is added, or the step of a rounding.
_WRITTEN_OUT: dict[str, Callable[..., Node]] = {
    "Sigmoid": lambda f, x: f("Div", 1, f("Add", f("Exp", f("Neg", x)), 1)),
    "Gelu": lambda f, x: f("Mul", f("Mul", x, 0.5), erfc(f, f("Mul", x, -math.sqrt(0.5)))),
    "Elu": lambda f, x: f("Where", f("Greater", x, 0, dtype=bool), x, expm1(f, x)),
}
_WEIGHTED = ("Conv", "ConvTranspose", "dense", "batch_norm")
# These pass an error on at about the size that it has.
_PASSING = {
    *("Add", "Sub", "Mul", "Neg", "Relu", "Clip", "Max", "Min", "MatMul", "MaxPool", "AveragePool"),
    *("Sum", "ReduceSum", "ReduceMean", "ReduceMax", "Sigmoid", "Tanh", *_WEIGHTED),
    *("view", "reshape", "expand", "select", "slice", "concatenate", "pad", "resize"),
}


def keep_small_values(graph: Graph, results: Sequence[Node]) -> None:
    nodes = in_order(results)
    if not any(node.op in _WRITTEN_OUT for node in nodes):
        return
    allowed = collections.defaultdict(lambda: math.inf, dict.fromkeys(results, 0.0))
    before_weights: set[Node] = set()
    for node in reversed(nodes):
        error = _allowed_in_inputs(node, allowed[node])
        for x in node.inputs:
            allowed[x] = min(allowed[x], error)
        if node in before_weights or (_kind(node) in _WEIGHTED and node.inputs[1].is_constant):
            before_weights.update(node.inputs)
    for node in (node for node in nodes if allowed[node] < _RUNTIME_ERROR):
        graph.layer = node.layer
        # The other formulas are too long for a hidden layer. JAX's tanh form of GELU has no tail.
        is_worth_it = node.op == "Sigmoid" or node not in before_weights
        if node.op in _WRITTEN_OUT and not node.options and is_worth_it:
            node.become(_WRITTEN_OUT[node.op](graph.elementwise, *node.inputs))


def _kind(node: Node) -> str:
    return node.options.get("kind", node.op)


def _allowed_in_inputs(node: Node, allowed: float) -> float:
    """Return the absolute error that a node's inputs may have, given what it may have itself."""
    kind = _kind(node)
    if kind in ("Round", "rounded", "Exp"):
        return _NEGLIGIBLE
    sizes = [_typical(x) for x in node.inputs]
    if kind == "Div" and sizes[1] is not None:
        return allowed * sizes[1]
    if kind not in _PASSING:
        return 0
    constant = max((size for size in sizes if size is not None), default=None)
    if kind in _WEIGHTED:
        gain, bias = sizes[1], sizes[2] if len(sizes) > 2 else None
    else:
        gain = constant if kind == "Mul" else None
        bias = 0.5 if kind == "Sigmoid" else constant if kind in ("Add", "Sub") else None
    return max(allowed, _NEGLIGIBLE * (bias or 0)) / (gain or 1)


def _typical(x: Node) -> float | None:
    """The median size of a constant's values, from a sample of them."""
    if not x.is_constant or not x.value.size:
        return None
    values = x.value.ravel()
    return float(np.median(np.abs(values[:: 1 + values.size // 4096].astype(np.float64))))
