"""Finding the activations, norms, resizes and roundings that ONNX has nodes for.

A pattern is the trace of the function itself, so a match is exact, and no name is taken on trust.
Whatever matches none stays as its primitives.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from jaxops._ops.int8_convolution import grid, rounded_within
from jaxops._ops.normalization.per_example import group_norm, layer_norm
from jaxops._ops.resampling import resize
from jaxops._tools.onnx.graph import Graph, Node, in_order
from jaxops._tools.onnx.integers import Grid
from jaxops._tools.onnx.tracing import InlinedCall, Tracer

# ONNX Runtime finds a resized pixel's place in float32, which is too coarse for a long sequence.
_LONGEST = 4096

Builder = Callable[..., Node | None]
Equivalent = tuple[Callable[[jax.Array], jax.Array], Node]
"""A function of a call's first operand, and the node that computes the same."""


def use_standard_nodes(tracer: Tracer, results: Sequence[Node]) -> None:
    found = [pair for call in list(tracer.calls) if (pair := _match_call(tracer, call))]
    for node, standard in found:
        # A call that undoes an earlier step results in a node that its own operand is made from.
        if node not in in_order([standard]):
            node.become(standard)
    # From the results back, so that hard swish is found before the ReLU6 in it.
    for node in reversed(in_order(results)):
        for pattern in _activations():
            bound: dict[Node, Node] = {}
            if _matches(pattern.result, node, bound):
                tracer.graph.layer = node.layer
                one = pattern.build(tracer.graph, *(bound[x] for x in pattern.inputs))
                if one and one.shape == node.shape:
                    node.become(one)
                    break


def _operator(op: str, *numbers: float, **options: Any) -> Builder:
    return lambda graph, x: graph.elementwise(op, x, *numbers, **options)


def _leaky(graph: Graph, x: Node, slope: Node) -> Node | None:
    if not slope.is_constant:
        return None
    if not slope.ndim:
        return graph.elementwise("LeakyRelu", x, alpha=float(slope.value))
    y = graph.elementwise("PRelu", x, slope)
    return y if y.shape == x.shape else None


# SiLU stays a Sigmoid and a Mul, which ONNX Runtime runs as one: older runtimes lack Swish.
_ACTIVATIONS: dict[Any, Builder] = {
    ACTIVATIONS["relu"].usual: _operator("Relu"),
    ACTIVATIONS["relu6"].usual: _operator("Clip", 0, 6),
    ACTIVATIONS["hard_tanh"].usual: _operator("Clip", -1, 1),
    ACTIVATIONS["gelu"].usual: _operator("Gelu", approximate="tanh"),
    ACTIVATIONS["gelu_exact"].usual: _operator("Gelu"),
    ACTIVATIONS["hard_swish"].usual: _operator("HardSwish"),
    ACTIVATIONS["hard_sigmoid"].usual: _operator("HardSigmoid", alpha=1 / 6, beta=0.5),
    ACTIVATIONS["softplus"].usual: _operator("Softplus"),
    jax.nn.elu: _operator("Elu"),
    jax.nn.mish: _operator("Mish"),
}
_WITH_SLOPE = (
    lambda x, slope: jnp.where(x < 0, x * slope, x),
    lambda x, slope: jnp.where(x >= 0, x, x * slope),
)


class _Pattern(NamedTuple):
    inputs: Sequence[Node]
    result: Node
    build: Builder


@functools.cache
def _activations() -> list[_Pattern]:
    tracer = Tracer()
    x, slope = (Node("input", (), (2,), np.dtype(np.float32), {}, "") for _ in range(2))
    patterns = [_Pattern([x], tracer.apply(f, x), build) for f, build in _ACTIVATIONS.items()]
    return patterns + [_Pattern([x, slope], tracer.apply(f, x, slope), _leaky) for f in _WITH_SLOPE]


def _matches(pattern: Node, node: Node, bound: dict[Node, Node]) -> bool:
    if pattern in bound:
        return bound[pattern] is node
    bound[pattern] = node
    if pattern.op == "input" or pattern.dtype != node.dtype:
        return pattern.dtype == node.dtype
    if pattern.is_constant:
        return not node.ndim and node.is_all(pattern.value)
    return (pattern.op, pattern.options) == (node.op, node.options) and all(
        _matches(*pair, bound) for pair in zip(pattern.inputs, node.inputs, strict=True)
    )


def _match_call(tracer: Tracer, call: InlinedCall) -> tuple[Node, Node] | None:
    """Trace each candidate on the call's own operand: the right one adds no node to the graph."""
    candidates = _CANDIDATES.get(call.name)
    if not candidates or not call.operands or len(call.results) != 1:
        return None
    (x, *settings), (y,) = call.operands, call.results
    if x.dtype != np.float32 or x.ndim != y.ndim or not all(s.is_known for s in settings):
        return None
    inside = set(in_order([y], call.operands)) - {x}
    tracer.graph.layer = y.layer
    for function, standard in candidates(tracer.graph, inside, x, y, *(s.value for s in settings)):
        if (node := tracer.apply(function, x)) in inside:
            return node, standard
    return None


def _layer_norms(
    graph: Graph, inside: Any, x: Node, y: Node, *settings: Any
) -> Iterator[Equivalent]:
    if x.ndim and [a.size for a in settings] == [x.shape[-1], x.shape[-1], 1]:
        scale, bias, eps = settings[0].ravel(), settings[1].ravel(), settings[2].item()
        operands = [x, *(graph.constant(a, x.dtype) for a in (scale, bias))]
        yield (
            lambda x: layer_norm(x, scale, bias, eps=eps),
            graph.node("layer_norm", operands, x.shape, x.dtype, epsilon=float(eps)),
        )


def _group_norms(
    graph: Graph, inside: Any, x: Node, y: Node, *settings: Any
) -> Iterator[Equivalent]:
    if len(settings) != 3 or settings[0].shape != settings[1].shape or settings[2].size != 1:
        return
    scale, bias, eps = settings[0].ravel(), settings[1].ravel(), settings[2].item()
    sizes = {1, *(size for node in inside for size in node.shape)}
    counts = [n for n in range(1, scale.size + 1) if scale.size % n == 0 and n in sizes]
    axes = [axis for axis in range(1, x.ndim) if x.shape[axis] == scale.size]
    for axis, groups in itertools.product(axes[::-1], counts[::-1]):
        options: Any = {"groups": groups, "eps": eps, "channel_axis": axis}
        yield (
            functools.partial(group_norm, scale=scale, bias=bias, **options),
            _channels_first(graph, x, axis, _group_norm, scale, bias, groups, float(eps)),
        )


def _group_norm(graph: Graph, x: Node, scale: Any, bias: Any, groups: int, eps: float) -> Node:
    """ONNX's own GroupNormalization takes the variance from squares, and loses a large mean."""

    def normalized(x: Node, *vectors: Any) -> Node:
        operands = [x, *(graph.constant(vector, x.dtype) for vector in vectors)]
        return graph.standard("InstanceNormalization", operands, x.shape, x.dtype, epsilon=eps)

    if groups == len(scale) and x.ndim > 2:
        return normalized(x, scale, bias)
    grouped = graph.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    y = graph.reshape(normalized(grouped, np.ones(groups), np.zeros(groups)), x.shape)
    along = [0 if axis == 1 else None for axis in range(x.ndim)]
    gain, offset = (graph.view(graph.constant(a, x.dtype), along) for a in (scale, bias))
    return graph.elementwise("Add", graph.elementwise("Mul", y, gain), offset)


def _resizes(graph: Graph, inside: Any, x: Node, y: Node, *settings: Any) -> Iterator[Equivalent]:
    """Nearest neighbours are fixed positions, which `writing` knows."""
    for axis, method, corners in itertools.product(
        (x.ndim - 1, 1), ("bilinear", "bicubic"), (False, True)
    ):
        spatial = [a for a in range(1, x.ndim) if a != axis]
        old, new = ([node.shape[a] for a in spatial] for node in (x, y))
        # ONNX Runtime has cubic filters for two axes at most.
        fits = 0 < len(spatial) <= (3 if method == "bilinear" else 2)
        is_long = any(len(spatial) == 1 if is_symbolic_dim(n) else n > _LONGEST for n in old + new)
        if fits and not is_long and x.shape[axis] == y.shape[axis]:
            options: Any = {"method": method, "align_corners": corners, "channel_axis": axis}
            yield (
                functools.partial(resize, size=tuple(new), **options),
                _channels_first(graph, x, axis, _resize, new, method, corners),
            )


def _resize(graph: Graph, x: Node, sizes: list[int], method: str, corners: bool) -> Node:
    if len(sizes) == 1:
        y = _resize(graph, graph.view(x, [0, 1, None, 2]), [1, *sizes], method, corners)
        return graph.view(y, [0, 1, 3])
    options = {
        "mode": method.removeprefix("bi"),
        "coordinate_transformation_mode": "align_corners" if corners else "half_pixel",
    }
    shape = (*x.shape[:2], *sizes)
    if method == "bilinear":
        return graph.node("resize", [x], shape, x.dtype, **options)
    # As single planes, or the runtime's optimiser moves the channels last, where it cannot shrink.
    planes = graph.reshape(x, (1, x.shape[0] * x.shape[1], *x.shape[2:]))
    y = graph.node("resize", [planes], (*planes.shape[:2], *sizes), x.dtype, **options)
    return graph.reshape(y, shape)


def _roundings(graph: Graph, inside: Any, x: Node, y: Node, *settings: Any) -> Iterator[Equivalent]:
    if [a.shape for a in settings] == [(2,)] and np.isfinite(ends := settings[0]).all():
        step, zero = map(float, grid(ends, x.dtype))
        on_bytes = Grid(np.float32(step), np.uint8(zero + 128))
        yield (
            lambda x: rounded_within(x, ends),
            graph.node("rounded", [x], x.shape, x.dtype, grid=on_bytes),
        )


def _channels_first(graph: Graph, x: Node, axis: int, build: Any, *args: Any) -> Node:
    order = [0, axis, *(a for a in range(1, x.ndim) if a != axis)]
    return graph.view(build(graph, graph.view(x, order), *args), np.argsort(order).tolist())


_CANDIDATES: dict[str, Callable[..., Iterator[Equivalent]]] = {
    "layer_norm": _layer_norms,
    "group_norm": _group_norms,
    "resize": _resizes,
    "rounded_within": _roundings,
}
