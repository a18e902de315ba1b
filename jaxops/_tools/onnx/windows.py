"""Convolutions, pools and padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.export import is_symbolic_dim

from jaxops._tools.onnx.graph import Graph, Node, UnsupportedError

Pairs = Sequence[Sequence[int]]


def _padded(graph: Graph, x: Node, pads: Pairs, value: Node | float = 0) -> Node:
    """Pad each axis before and after, or cut it where the amount is negative."""
    if any(map(is_symbolic_dim, (n for pair in pads for n in pair))):
        raise UnsupportedError("by an amount that depends on the batch size")
    grown = {a: (max(lo, 0), max(hi, 0)) for a, (lo, hi) in enumerate(pads) if max(lo, hi) > 0}
    if grown:
        value = value if isinstance(value, Node) else graph.constant(value, x.dtype)
        shape = tuple(size + sum(grown.get(axis, ())) for axis, size in enumerate(x.shape))
        x = graph.node("pad", [x, value], shape, x.dtype, pads=grown)
    cuts = {a: (max(-lo, 0), max(-hi, 0)) for a, (lo, hi) in enumerate(pads) if min(lo, hi) < 0}
    return graph.select(x, {a: range(lo, _fixed(x, a) - hi) for a, (lo, hi) in cuts.items()})


def _spread(graph: Graph, x: Node, steps: Sequence[int], value: Node | float = 0) -> Node:
    """Put `step - 1` values between neighbours."""
    indices = {}
    for axis, step in enumerate(steps):
        if step > 1:
            places = np.arange((_fixed(x, axis) - 1) * step + 1)
            indices[axis] = np.where(places % step, x.shape[axis], places // step)
    with_spare = _padded(graph, x, [(0, int(step > 1)) for step in steps], value)
    return graph.select(with_spare, indices)


def _fixed(x: Node, axis: int) -> int:
    if is_symbolic_dim(x.shape[axis]):
        raise UnsupportedError("along the batch")
    return x.shape[axis]


def _pad(graph: Graph, out: Any, x: Node, value: Node, *, padding_config: Any) -> Node:
    x = _spread(graph, x, [gap + 1 for *_, gap in padding_config], value)
    return _padded(graph, x, [sides[:2] for sides in padding_config], value)


def _flat(pads: Pairs) -> list[int]:
    return [int(pair[side]) for side in (0, 1) for pair in pads]


def _convolution(graph: Graph, out: Any, x: Node, w: Node, **params: Any) -> Node:
    if params["batch_group_count"] > 1:
        raise UnsupportedError("with groups along the batch")
    if out.dtype.kind != "f":
        raise UnsupportedError(f"of {out.dtype}")
    of_x, of_w, of_y = params["dimension_numbers"]
    x, w = (graph.cast(a, out.dtype) for a in (graph.view(x, of_x), graph.view(w, of_w)))
    shape, pads = tuple(out.shape[axis] for axis in of_y), params["padding"]
    options = {
        "group": params["feature_group_count"],
        "dilations": params["rhs_dilation"],
        "kernel_shape": w.shape[2:],
    }
    strides, spread = params["window_strides"], params["lhs_dilation"]
    if max(spread) > 1:
        y = _transposed(graph, x, w, pads, spread, **options)
        steps = {a: range(0, y.shape[a], step) for a, step in enumerate(strides, 2)}
        y = graph.select(y, steps)
    else:
        x = _padded(graph, x, [(0, 0), (0, 0), *np.minimum(pads, 0).tolist()])
        options |= {"strides": strides, "pads": _flat(np.maximum(pads, 0).tolist())}
        y = graph.standard("Conv", [x, w], shape, x.dtype, **options)
    return graph.view(y, np.argsort(of_y).tolist())


def _transposed(graph: Graph, x: Node, w: Node, pads: Pairs, strides: Any, **options: Any) -> Node:
    """A convolution over a spread-out x is ONNX's ConvTranspose with the filter flipped."""
    (outputs, inputs, *window), groups = w.shape, options["group"]
    w = graph.select(w, {axis: range(size)[::-1] for axis, size in enumerate(window, 2)})
    w = graph.reshape(w, (groups, outputs // groups, inputs, *window))
    w = graph.view(w, [0, 2, 1, *range(3, w.ndim)])
    w = graph.reshape(w, (groups * inputs, outputs // groups, *window))
    reach = (np.array(window) - 1) * options["dilations"]
    beyond = np.array(pads) - reach[:, None]
    cut, zeros = np.maximum(-beyond, 0), np.maximum(beyond, 0)
    extra = np.minimum(zeros[:, 1], np.array(strides) - 1)
    zeros[:, 1] -= extra
    sizes = (np.array([_fixed(x, a) for a in range(2, x.ndim)]) - 1) * strides + 1 + reach
    shape = (x.shape[0], outputs, *(sizes - cut.sum(1) + extra).tolist())
    options |= {"strides": strides, "pads": _flat(cut.tolist()), "output_padding": extra.tolist()}
    y = graph.standard("ConvTranspose", [x, w], shape, x.dtype, **options)
    return _padded(graph, y, [(0, 0), (0, 0), *zeros.tolist()])


def _pool(graph: Graph, out: Any, x: Node, kind: str, outside: float, **params: Any) -> Node:
    if x.dtype.kind != "f":
        raise UnsupportedError(f"of {x.dtype}")
    window, pads = params["window_dimensions"], np.array(params["padding"])
    # ONNX Runtime wants a pool's padding to be narrower than its window.
    own = np.where((pads >= 0) & (pads < np.array(window)[:, None]), pads, 0)
    x = _spread(graph, x, params["base_dilation"], outside)
    x = _padded(graph, x, (pads - own).tolist(), outside)
    settings = zip(window, params["window_strides"], params["window_dilation"], *own.T, strict=True)
    slides = {a: tuple(map(int, s)) for a, s in enumerate(settings) if s[:2] != (1, 1)}
    if sum(size != 1 for size in x.shape) > 5 or len(slides) > 3:
        raise UnsupportedError("over more than three spatial axes")
    return graph.node("pool", [x], out.shape, x.dtype, kind=kind, slides=slides) if slides else x


def _window_max(graph: Graph, out: Any, x: Node, **params: Any) -> Node:
    return _pool(graph, out, x, "MaxPool", -math.inf, **params)


def _window_min(graph: Graph, out: Any, x: Node, **params: Any) -> Node:
    return graph.elementwise("Neg", _window_max(graph, out, graph.elementwise("Neg", x), **params))


def _window_sum(graph: Graph, out: Any, x: Node, **params: Any) -> Node:
    means = _pool(graph, out, x, "AveragePool", 0, **params)
    return graph.elementwise("Mul", means, math.prod(params["window_dimensions"]))


RULES: dict[str, Callable[..., Node]] = {
    "conv_general_dilated": _convolution,
    "pad": _pad,
    "reduce_window_max": _window_max,
    "reduce_window_min": _window_min,
    "reduce_window_sum": _window_sum,
}
