"""Merging arithmetic by constants into the step before it, as a batch norm into its filter."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxops._tools.onnx.graph import Graph, Node, count_readers, in_order

# `(x - shift) * gain` as `x * gain - shift * gain` is off by this many float32 roundings.
_LARGEST_OFFSET = 64


def merge_constants(graph: Graph, results: Sequence[Node]) -> None:
    nodes = in_order(results)
    readers = count_readers(nodes, results)

    def is_shared(x: Node) -> bool:
        return readers[x] > 1

    for node in nodes:
        if _is_by_constant(node) and not is_shared(node.inputs[0]):
            graph.layer = node.layer
            if merged := _merged(graph, node, is_shared):
                node.become(merged)


def _is_by_constant(node: Node) -> bool:
    if node.op not in ("Add", "Sub", "Mul", "Div") or node.dtype.kind != "f":
        return False
    x, constant = node.inputs
    return x.shape == node.shape and constant.is_constant and np.isfinite(constant.value).all()


def _merged(graph: Graph, node: Node, is_shared: Callable[[Node], bool]) -> Node | None:
    x, constant = node.inputs
    source, axes = (x.inputs[0], x.options["axes"]) if x.op == "view" else (x, range(x.ndim))
    if is_shared(source) or (node.op == "Div" and not constant.value.all()):
        return None
    kind = source.options.get("kind", source.op)
    if kind in ("Conv", "ConvTranspose", "dense"):
        channels = source.ndim - 1 if kind == "dense" else 1
        has_weights = source.inputs[1].is_constant and source.inputs[1].dtype == x.dtype
        if not has_weights or (node.op == "Div" and _counts(source.inputs[1])):
            return None
        if all(axes[axis] == channels for axis in _varying(constant)):
            vector = np.broadcast_to(constant.value.ravel(), source.shape[channels])
            return graph.view(_into_weights(graph, source, node.op, vector), axes)
    elif kind == "ReduceSum" and node.op == "Div":
        summed = source.options["axes"]
        count = math.prod(source.inputs[0].shape[axis] for axis in summed)
        if isinstance(count, int) and constant.is_all(count):
            options = {"kind": "ReduceMean", "axes": summed}
            return graph.view(
                graph.node("reduce", source.inputs, source.shape, x.dtype, **options), axes
            )
    elif kind == "Sum" and node.op == "Div":
        if constant.is_all(math.prod(window for window, *_ in source.options["slides"].values())):
            options = source.options | {"kind": "AveragePool"}
            return graph.view(
                graph.node("pool", source.inputs, source.shape, x.dtype, **options), axes
            )
    elif x.op == "Mul" and node.op == "Add" and _is_by_constant(x):
        return _batch_norm(graph, x.inputs[0], x.inputs[1], constant, is_shared)
    return None


def _counts(weight: Node) -> bool:
    """Whole weights give exact sums of whole numbers, which they would not after a division."""
    return weight.options["scale"] is None and not np.any(weight.value % 1)


def _varying(constant: Node) -> list[int]:
    return [axis for axis, size in enumerate(constant.shape) if size != 1]


def _into_weights(graph: Graph, linear: Node, op: str, vector: np.ndarray) -> Node:
    x, weight, *biases = linear.inputs
    bias = biases[0] if biases else graph.constant(np.zeros_like(vector))
    bias = graph.elementwise(op, bias, graph.constant(vector))
    if op in ("Mul", "Div"):
        if linear.op == "dense":
            gain = vector[None]
        elif linear.options["kind"] == "Conv":
            gain = vector[:, None]
        else:
            groups = linear.options["group"]
            gain = vector.reshape(groups, -1).repeat(1 if groups == 1 else x.shape[1] // groups, 0)
        gain = gain.reshape(gain.shape + (1,) * (weight.ndim - 2))
        weight = graph.elementwise(op, weight, graph.constant(gain))
    graph.layer = linear.layer
    operands = [x, weight] if bias.is_all(0) else [x, weight, bias]
    return graph.node(linear.op, operands, linear.shape, linear.dtype, **linear.options)


def _batch_norm(
    graph: Graph, x: Node, gain: Node, offset: Node, is_shared: Callable[[Node], bool]
) -> Node | None:
    if len(axes := _varying(gain)) != 1 or offset.shape != gain.shape:
        return None
    if (
        x.op == "Sub"
        and _is_by_constant(x)
        and not is_shared(x)
        and x.inputs[1].shape == gain.shape
    ):
        shift = graph.elementwise("Mul", x.inputs[1], gain)
        if np.abs(shift.value).max() <= _LARGEST_OFFSET:
            x, offset = x.inputs[0], graph.elementwise("Sub", offset, shift)
    return graph.node("batch_norm", [x, gain, offset], x.shape, x.dtype, axis=axes[0])
