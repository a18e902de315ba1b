"""The `lax` primitives in terms of a `Graph`.

A rule takes the graph, the result's type, the operands and the primitive's parameters.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxops._tools.onnx import indexing, windows
from jaxops._tools.onnx.graph import Graph, Node, UnsupportedError

Rule = Callable[..., Node | Sequence[Node]]

_ELEMENTWISE = {
    name: name.capitalize()
    for name in """
    abs acos acosh add asin asinh atan atanh ceil cos cosh erf exp floor log mul neg pow sign
    sin sinh sqrt sub tan tanh
    """.split()  # noqa: SIM905
} | {
    "add_any": "Add",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
# For booleans, and for numbers.
_BY_DTYPE = {
    "and": ("And", "BitwiseAnd"),
    "or": ("Or", "BitwiseOr"),
    "xor": ("Xor", "BitwiseXor"),
    "not": ("Not", "BitwiseNot"),
    "max": ("Or", "Max"),
    "min": ("And", "Min"),
}
# Each takes `Graph.elementwise` and the operands.
_FORMULAS: dict[str, Callable[..., Node]] = {
    "ne": lambda f, a, b: f("Not", f("Equal", a, b, dtype=bool)),
    "div": lambda f, a, b: _divided(f, "Div", a, b, np.array(-1).astype(a.dtype)),
    "rem": lambda f, a, b: _divided(f, "Mod", a, b, a, fmod=1),
    "square": lambda f, x: f("Mul", x, x),
    "one_minus_square": lambda f, x: f("Mul", f("Sub", 1, x), f("Add", x, 1)),
    "fma": lambda f, a, b, c: f("Add", f("Mul", a, b), c),
    "fmuladd": lambda f, a, b, c: f("Add", f("Mul", a, b), c),
    "rsqrt": lambda f, x: f("Div", 1, f("Sqrt", x)),
    "cbrt": lambda f, x: f("Mul", f("Sign", x), f("Pow", f("Abs", x), 1 / 3)),
    "exp2": lambda f, x: f("Pow", 2, x),
    "expm1": lambda f, x: expm1(f, x),
    "log2": lambda f, x: f("Div", f("Log", x), math.log(2)),
    "log1p": lambda f, x: _near_zero(f, x, -0.5, f("Log", f("Add", x, 1))),
    "erfc": lambda f, x: erfc(f, x),
    "clamp": lambda f, low, x, high: f("Min", f("Max", x, low), high),
    "is_finite": lambda f, x: f("Less", f("Abs", x), math.inf, dtype=bool),
}
_IDENTITIES = (
    *("copy", "copy_p", "device_put", "name", "optimization_barrier", "reshard"),
    *("sharding_constraint", "stop_gradient"),
)
_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_and": "ReduceMin",
}
_INDEX = np.dtype(np.int64)


def _near_zero(f: Callable[..., Node], x: Node, curve: float, elsewhere: Node) -> Node:
    """`x + curve * x * x` where adding 1 would cost x its digits."""
    series = f("Add", x, f("Mul", f("Mul", x, x), curve))
    return f("Where", f("Less", f("Abs", x), 4e-3, dtype=bool), series, elsewhere)


def expm1(f: Callable[..., Node], x: Node) -> Node:
    return _near_zero(f, x, 0.5, f("Sub", f("Exp", x), 1))


def erfc(f: Callable[..., Node], x: Node) -> Node:
    """`1 - erf(x)` would lose the small values. With `t = 1 / (1 + x / 2)`, what is left of
    `log(erfc(x) / t) + x * x` is smooth enough for a polynomial in t.
    """
    z = f("Abs", x)
    t = f("Div", 2, f("Add", z, 2))
    highest, *others = _erfc_polynomial()
    smooth = functools.reduce(lambda y, c: f("Add", f("Mul", t, y), c), others, highest)
    tail = f("Mul", t, f("Exp", f("Sub", smooth, f("Mul", z, z))))
    return f("Where", f("Less", x, 0, dtype=bool), f("Sub", 2, tail), tail)


@functools.cache
def _erfc_polynomial() -> list[Any]:
    t = np.linspace(1 / 7, 1, 200)  # Below that, erfc is 0 in float32.
    z = 2 / t - 2
    return np.polyfit(t, np.log([math.erfc(at) for at in z] / t) + z * z, 9).tolist()


def _divided(f: Callable[..., Node], op: str, a: Node, b: Node, by_zero: Any, **how: Any) -> Node:
    """An integer over zero has a value in JAX, which code may mask, and stops ONNX Runtime."""
    if a.dtype.kind == "f" or (b.unexpanded.is_constant and b.unexpanded.value.all()):
        return f(op, a, b, **how)
    is_zero = f("Cast", f("Equal", b, 0, dtype=bool), dtype=b.dtype)
    y = f(op, a, f("Add", b, is_zero), **how)
    return f("Add", y, f("Mul", is_zero, f("Sub", by_zero, y)))


def _convert(graph: Graph, out: Any, x: Node, **_: Any) -> Node:
    """JAX takes a float to the nearest integer in range, and NaN to 0. ONNX leaves both open."""
    if x.dtype.kind != "f" or out.dtype.kind not in "iu":
        return graph.cast(x, out.dtype)
    f, limits = graph.elementwise, np.iinfo(out.dtype)
    beyond = x.dtype.type(limits.max + 1)
    x = f("Max", f("Where", f("Equal", x, x, dtype=bool), x, 0), limits.min)
    y = graph.cast(f("Min", x, np.nextafter(beyond, x.dtype.type(0))), out.dtype)
    if limits.bits < 32:
        return y
    # float32 does not hold the largest of these integers.
    return f("Where", f("Less", x, beyond, dtype=bool), y, limits.max)


def _elementwise(for_booleans: str, op: str) -> Rule:
    return lambda graph, out, *operands, **_: graph.elementwise(
        for_booleans if out.dtype == bool else op, *operands, dtype=out.dtype
    )


def _formula(formula: Callable[..., Node]) -> Rule:
    return lambda graph, out, *operands, **_: formula(graph.elementwise, *operands)


def _integer_pow(graph: Graph, out: Any, x: Node, *, y: int) -> Node:
    """By products, as in JAX: ONNX Runtime's Pow takes integers through floats."""
    f = graph.elementwise
    if y < 0:
        return f("Div", 1, _integer_pow(graph, out, x, y=-y))
    if y < 2:
        return x if y else graph.expand(graph.constant(1, x.dtype), x.shape)
    half = _integer_pow(graph, out, f("Mul", x, x), y=y // 2)
    return f("Mul", x, half) if y % 2 else half


def _round(graph: Graph, out: Any, x: Node, *, rounding_method: Any) -> Node:
    f = graph.elementwise
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return f("Round", x)
    is_tie = f("Equal", f("Sub", x, f("Floor", x)), 0.5, dtype=bool)
    return f("Where", is_tie, f("Add", x, f("Mul", f("Sign", x), 0.5)), f("Round", x))


def _atan2(graph: Graph, out: Any, y: Node, x: Node) -> Node:
    f = graph.elementwise
    angle = f(
        "Atan", f("Where", f("Equal", y, 0, dtype=bool), 0, f("Div", f("Abs", y), f("Abs", x)))
    )
    angle = f("Where", _has_minus(f, x), f("Sub", math.pi, angle), angle)
    return f("Where", _has_minus(f, y), f("Neg", angle), angle)


def _has_minus(f: Callable[..., Node], x: Node) -> Node:
    return f("Less", f("Add", x, f("Div", 1, x)), 0, dtype=bool)  # Also for -0.0.


def select_n(graph: Graph, out: Any, which: Node, *cases: Node) -> Node:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        is_it = which if which.dtype == bool else graph.elementwise("Equal", which, i, dtype=bool)
        result = graph.elementwise("Where", is_it, case, result)
    return result


def _broadcast(graph: Graph, out: Any, x: Node, *, broadcast_dimensions: Any, **_: Any) -> Node:
    source = {int(axis): i for i, axis in enumerate(broadcast_dimensions)}
    lined_up = graph.view(x, [source.get(axis) for axis in range(out.ndim)]) if x.ndim else x
    return graph.expand(lined_up, out.shape)


def _reshape(graph: Graph, out: Any, x: Node, *, dimensions: Any, **_: Any) -> Node:
    return graph.reshape(x if dimensions is None else graph.view(x, dimensions), out.shape)


def stack(graph: Graph, out: Any, *parts: Node, axis: int) -> Node:
    axes = [*range(axis), None, *range(axis, parts[0].ndim)]
    return graph.concatenate([graph.view(part, axes) for part in parts], axis)


def _tile(graph: Graph, out: Any, x: Node, *, reps: Sequence[Any]) -> Node:
    spread = graph.view(x, [a for axis in range(x.ndim) for a in (None, axis)])
    shape = tuple(size for pair in zip(reps, x.shape, strict=True) for size in pair)
    return graph.reshape(graph.expand(spread, shape), out.shape)


def _iota(graph: Graph, out: Any, *, dimension: int, **_: Any) -> Node:
    counts = graph.iota(out.shape[dimension], dimension, out.ndim)
    return graph.expand(graph.cast(counts, out.dtype), out.shape)


def _reduction(name: str) -> Rule:
    def rule(graph: Graph, out: Any, x: Node, *, axes: Sequence[int], **_: Any) -> Node:
        if name in ("reduce_or", "reduce_and") and x.dtype != bool:
            raise UnsupportedError("of integers")
        if axes := tuple(int(axis) for axis in axes if x.shape[axis] != 1):
            x = _countable(graph, x)
            shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
            x = graph.node("reduce", [x], shape, x.dtype, kind=_REDUCTIONS[name], axes=axes)
        return graph.cast(graph.reshape(x, out.shape), out.dtype)

    return rule


def _countable(graph: Graph, x: Node) -> Node:
    """ONNX Runtime reduces and sorts only floats and wide signed integers."""
    if x.dtype.kind == "f" or (x.dtype.kind == "i" and x.dtype.itemsize >= 4):
        return x
    return graph.cast(x, np.int32 if x.dtype.itemsize < 4 else np.int64)


def _position_of(kind: str) -> Rule:
    def rule(graph: Graph, out: Any, x: Node, *, axes: Sequence[int], **_: Any) -> Node:
        (axis,), x = axes, _countable(graph, x)
        shape = tuple(1 if i == axis else size for i, size in enumerate(x.shape))
        found = graph.node("along", [x], shape, _INDEX, kind=kind, axis=int(axis))
        return graph.cast(graph.reshape(found, out.shape), out.dtype)

    return rule


def _cumsum(graph: Graph, out: Any, x: Node, *, axis: int, reverse: bool) -> Node:
    x, at = _countable(graph, x), graph.size(axis)
    sums = graph.standard("CumSum", [x, at], x.shape, x.dtype, reverse=int(reverse))
    return graph.cast(sums, out.dtype)


def _ranked(graph: Graph, x: Node, axis: int, count: Any, largest: bool) -> Node:
    """Return the positions of the `count` largest or smallest. Equal values keep their order."""
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    operands = [_countable(graph, x), graph.view(graph.size(count), [None])]
    return graph.standard("TopK", operands, shape, _INDEX, axis=axis, largest=int(largest))


def _at(graph: Graph, x: Node, positions: Node, axis: int) -> Node:
    return graph.standard("GatherElements", [x, positions], positions.shape, x.dtype, axis=axis)


def _top_k(graph: Graph, out: Any, x: Node, *, k: int, axis: int = -1, **_: Any) -> list[Node]:
    positions = _ranked(graph, x, axis % x.ndim, k, largest=True)
    return [_at(graph, x, positions, axis), graph.cast(positions, out[1].dtype)]


def _sort(graph: Graph, out: Any, *xs: Node, dimension: int, num_keys: int, **_: Any) -> list[Node]:
    if num_keys > 1:
        raise UnsupportedError("by several keys")
    positions = _ranked(graph, xs[0], dimension, xs[0].shape[dimension], largest=False)
    return [_at(graph, x, positions, dimension) for x in xs]


def _dot(graph: Graph, out: Any, a: Node, b: Node, *, dimension_numbers: Any, **_: Any) -> Node:
    (sum_a, sum_b), (batch_a, batch_b) = (map(list, pair) for pair in dimension_numbers)
    # ONNX Runtime's own int8 product can saturate on x86. float32 is exact up to 1,024 terms.
    dtype = np.float32 if a.dtype == b.dtype == np.int8 or out.dtype == bool else out.dtype
    a, b = (_countable(graph, graph.cast(x, dtype)) for x in (a, b))
    rows = [axis for axis in range(a.ndim) if axis not in (*sum_a, *batch_a)]
    columns = [axis for axis in range(b.ndim) if axis not in (*sum_b, *batch_b)]
    if batch_a:
        a = _grouped(graph, a, [*([axis] for axis in batch_a), rows, sum_a])
        b = _grouped(graph, b, [*([axis] for axis in batch_b), sum_b, columns])
        y = graph.standard("MatMul", [a, b], (*a.shape[:-1], b.shape[-1]), a.dtype)
    elif a.is_constant and not b.is_constant:
        y = _dense(graph, b, columns, sum_b, _grouped(graph, a, [sum_a, rows]))
        y = graph.view(y, [len(columns), *range(len(columns))])
    else:
        y = _dense(graph, a, rows, sum_a, _grouped(graph, b, [sum_b, columns]))
    return graph.cast(graph.reshape(y, out.shape), out.dtype)


def _dense(graph: Graph, x: Node, kept: list[int], summed: list[int], weight: Node) -> Node:
    x = _grouped(graph, x, [*([axis] for axis in kept), summed])
    return graph.node("dense", [x, weight], (*x.shape[:-1], weight.shape[1]), x.dtype)


def _grouped(graph: Graph, x: Node, groups: list[list[int]]) -> Node:
    """Make one axis of each group of x's axes."""
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    return graph.reshape(graph.view(x, [axis for group in groups for axis in group]), shape)


RULES: dict[str, Rule] = {
    **{name: _elementwise(op, op) for name, op in _ELEMENTWISE.items()},
    **{name: _elementwise(*ops) for name, ops in _BY_DTYPE.items()},
    **{name: _formula(formula) for name, formula in _FORMULAS.items()},
    **{name: lambda graph, out, *operands, **_: operands for name in _IDENTITIES},
    **{name: _reduction(name) for name in _REDUCTIONS},
    **indexing.RULES,
    **windows.RULES,
    "argmax": _position_of("ArgMax"),
    "argmin": _position_of("ArgMin"),
    "atan2": _atan2,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, out, *parts, dimension: graph.concatenate(parts, dimension),
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "dim_as_value": lambda graph, out, *, dim: graph.size(dim, out.dtype),
    "dot_general": _dot,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "reshape": _reshape,
    "round": _round,
    "select_n": select_n,
    "sort": _sort,
    "squeeze": lambda graph, out, x, **_: graph.reshape(x, out.shape),
    "stack": stack,
    "tile": _tile,
    "top_k": _top_k,
    "transpose": lambda graph, out, x, *, permutation: graph.view(x, permutation),
}
