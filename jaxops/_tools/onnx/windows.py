"""Convolutions, pools and padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.core import max_dim
from jax.export import is_symbolic_dim

from jaxops._tools.onnx.graph import Graph, Node, UnsupportedError, free_size
from jaxops._tools.onnx.indexing import sliced

Pairs = Sequence[Sequence[int]]


def _padded(graph: Graph, x: Node, pads: Pairs, value: Node | float = 0) -> Node:
    """Pad each axis before and after, or cut it where the amount is negative."""
    grown = {a: (max_dim(lo, 0), max_dim(hi, 0)) for a, (lo, hi) in enumerate(pads)}
    shape = tuple(size + lo + hi for size, (lo, hi) in zip(x.shape, pads, strict=True))
    starts = [grown[axis][0] - lo for axis, (lo, _) in enumerate(pads)]
    if grown := {axis: pair for axis, pair in grown.items() if pair != (0, 0)}:
        value = value if isinstance(value, Node) else graph.constant(value, x.dtype)
        larger = tuple(size + sum(grown.get(axis, ())) for axis, size in enumerate(x.shape))
        x = graph.node("pad", [x, value], larger, x.dtype, pads=grown)
    return sliced(graph, x, shape, starts)


def _spread(graph: Graph, x: Node, steps: Sequence[int], value: Node | float = 0) -> Node:
    """Put `step - 1` values between neighbours."""
    for axis, step in enumerate(steps):
        if step > 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            x = graph.reshape(x, (*before, size, 1, *after))
            x = _padded(graph, x, [(0, (step - 1) * (a == axis + 1)) for a in range(x.ndim)], value)
            x = graph.reshape(x, (*before, size * step, *after))
            x = sliced(graph, x, (*before, max_dim((size - 1) * step + 1, 0), *after), [0] * x.ndim)
    return x


def _split(pads: Pairs, limits: Sequence[Any]) -> tuple[list[list[int]], list[list[Any]]]:
    """Return the padding that an operator does itself, which is fixed, and what is left."""
    own = [
        [0 if is_symbolic_dim(n) or not 0 <= n < limit else int(n) for n in pair]
        for pair, limit in zip(pads, limits, strict=True)
    ]
    return own, [[lo - a, hi - b] for (lo, hi), (a, b) in zip(pads, own, strict=True)]


def _pad(graph: Graph, out: Any, x: Node, value: Node, *, padding_config: Any) -> Node:
    x = _spread(graph, x, [gap + 1 for *_, gap in padding_config], value)
    return _padded(graph, x, [sides[:2] for sides in padding_config], value)


def _flat(pads: Pairs) -> list[int]:
    return [int(pair[side]) for side in (0, 1) for pair in pads]


def _convolution(graph: Graph, out: Any, x: Node, w: Node, **params: Any) -> Node:
    if params["batch_group_count"] > 1:
        raise UnsupportedError("with groups along the batch")
    # As for a product, float32 holds the sums of int8 exactly up to 1,024 terms.
    dtype = np.float32 if x.dtype == w.dtype == np.int8 and out.dtype == np.int32 else out.dtype
    if np.dtype(dtype).kind != "f":
        raise UnsupportedError(f"of {out.dtype}")
    if any(map(is_symbolic_dim, w.shape)):
        raise UnsupportedError(f"with a filter of shape {w.shape}")
    of_x, of_w, of_y = params["dimension_numbers"]
    x, w = (graph.cast(a, dtype) for a in (graph.view(x, of_x), graph.view(w, of_w)))
    shape, pads = tuple(out.shape[axis] for axis in of_y), params["padding"]
    options = {
        "group": params["feature_group_count"],
        "dilations": params["rhs_dilation"],
        "kernel_shape": w.shape[2:],
    }
    strides, spread = params["window_strides"], params["lhs_dilation"]
    if max(spread) > 1:
        y = _transposed(graph, x, w, pads, spread, **options)
        y = sliced(graph, y, shape, [0] * y.ndim, [1, 1, *strides])
    else:
        own, rest = _split(pads, [math.inf] * len(pads))
        x = _padded(graph, x, [(0, 0), (0, 0), *rest])
        options |= {"strides": strides, "pads": _flat(own)}
        y = graph.standard("Conv", [x, w], shape, x.dtype, **options)
    return graph.cast(graph.view(y, np.argsort(of_y).tolist()), out.dtype)


def _transposed(graph: Graph, x: Node, w: Node, pads: Pairs, strides: Any, **options: Any) -> Node:
    """A convolution over a spread-out x is ONNX's ConvTranspose with the filter flipped."""
    (outputs, inputs, *window), groups = w.shape, options["group"]
    w = graph.select(w, {axis: range(size)[::-1] for axis, size in enumerate(window, 2)})
    w = graph.reshape(w, (groups, outputs // groups, inputs, *window))
    w = graph.view(w, [0, 2, 1, *range(3, w.ndim)])
    w = graph.reshape(w, (groups * inputs, outputs // groups, *window))
    reaches = [(n - 1) * step for n, step in zip(window, options["dilations"], strict=True)]
    beyond = [(lo - reach, hi - reach) for (lo, hi), reach in zip(pads, reaches, strict=True)]
    cut, rest = _split([(-lo, -hi) for lo, hi in beyond], [reach + 1 for reach in reaches])
    sizes, extra, zeros = [], [], []
    for n, step, reach, own, (lo, hi) in zip(x.shape[2:], strides, reaches, cut, rest, strict=True):
        extra.append(0 if is_symbolic_dim(hi) else min(max(-hi, 0), step - 1))
        sizes.append((n - 1) * step + 1 + reach - sum(own) + extra[-1])
        zeros.append((-lo, -hi - extra[-1]))
    options |= {"strides": strides, "pads": _flat(cut), "output_padding": extra}
    y = graph.standard("ConvTranspose", [x, w], (x.shape[0], outputs, *sizes), x.dtype, **options)
    return _padded(graph, y, [(0, 0), (0, 0), *zeros])


def _pool(graph: Graph, out: Any, x: Node, kind: str, outside: float, **params: Any) -> Node:
    if x.dtype.kind != "f":
        raise UnsupportedError(f"of {x.dtype}")
    walk = [params[f"window_{name}"] for name in ("dimensions", "strides", "dilation")]
    if free := [n for numbers in walk for n in numbers if is_symbolic_dim(n)]:
        raise UnsupportedError(f"with a window that grows with {free_size(free[0])}")
    # ONNX Runtime wants a pool's padding to be narrower than its window.
    own, rest = _split(params["padding"], walk[0])
    x = _padded(graph, _spread(graph, x, params["base_dilation"], outside), rest, outside)
    settings = zip(*walk, *zip(*own, strict=True), strict=True)
    slides = {a: tuple(map(int, s)) for a, s in enumerate(settings) if s[:2] != (1, 1)}
    if sum(size != 1 for size in x.shape) > 5 or len(slides) > 3:
        raise UnsupportedError("over more than three spatial axes")
    return graph.node("pool", [x], out.shape, x.dtype, kind=kind, slides=slides) if slides else x


def _window_max(graph: Graph, out: Any, x: Node, **params: Any) -> Node:
    return _pool(graph, out, x, "MaxPool", -math.inf, **params)


def _window_min(graph: Graph, out: Any, x: Node, **params: Any) -> Node:
    return graph.elementwise("Neg", _window_max(graph, out, graph.elementwise("Neg", x), **params))


def _window_sum(graph: Graph, out: Any, x: Node, **params: Any) -> Node:
    return _pool(graph, out, x, "Sum", 0, **params)


RULES: dict[str, Callable[..., Node]] = {
    "conv_general_dilated": _convolution,
    "pad": _pad,
    "reduce_window_max": _window_max,
    "reduce_window_min": _window_min,
    "reduce_window_sum": _window_sum,
}
