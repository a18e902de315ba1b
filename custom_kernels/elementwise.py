"""An elementwise function as a flat list of primitives, which can be compared, checked and run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

Substitutes = Mapping[str, Callable[..., Array]]

_CALLS = frozenset(
    {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
    | {"gradient_rule"}
)
_KEEP_VALUES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "copy", "optimization_barrier", "stop_gradient"}
    | {"pvary", "reshard", "name", "mapped_with"}
)
_ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp convert_element_type cos cosh digamma div eq erf erf_inv
    erfc exp exp2 expm1 floor fma fmuladd ge gt igamma igammac integer_pow is_finite le lgamma log
    log1p log2 logistic lt max min mul ne neg nextafter not one_minus_square or polygamma polynomial
    pow reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta
    """.split()  # noqa: SIM905
)


class NotElementwiseError(ValueError):
    """Its message says what the function does instead, as in "uses reduce_sum"."""


class Input(NamedTuple):
    position: int


class Constant(NamedTuple):
    dtype: np.dtype
    data: bytes  # So that NaN equals itself.

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


class Step(NamedTuple):
    primitive: core.Primitive
    operands: tuple[int, ...]
    """Positions of earlier nodes."""
    params: tuple[tuple[str, Any], ...]
    dtype: np.dtype


Term = Input | Constant | Step


@dataclasses.dataclass(frozen=True)
class Program:
    """Only what the outputs need, with calls inlined. Custom derivative rules are left behind."""

    nodes: tuple[Term, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, closed: Any) -> "Program":
        """Flatten the trace of a function whose inputs all have one shape."""
        nodes: list[Term | str] = [Input(i) for i in range(len(closed.in_avals))]
        outputs = _inline(closed, range(len(nodes)), nodes, closed.in_avals[0].shape)
        needed = set(outputs)
        for position, node in reversed(list(enumerate(nodes))):
            if position in needed and isinstance(node, Step):
                needed.update(node.operands)

        kept: dict[Term, int] = {}  # Equal nodes are merged.
        moved: dict[int, int] = {}
        for position in sorted(needed):
            node = nodes[position]
            if isinstance(node, str):
                raise NotElementwiseError(node)
            if isinstance(node, Step):
                node = node._replace(operands=tuple(moved[i] for i in node.operands))
            moved[position] = kept.setdefault(node, len(kept))
        return cls(tuple(kept), tuple(moved[i] for i in outputs))

    @property
    def steps(self) -> list[Step]:
        return [node for node in self.nodes if isinstance(node, Step)]

    def is_linear_in(self, variable: Input) -> bool:
        """Whether each output is `variable` times something that does not depend on it."""
        multiples: set[int] = set()
        zeros = {i for i, n in enumerate(self.nodes) if isinstance(n, Constant) and n.value == 0}
        for position, node in enumerate(self.nodes):
            if node == variable:
                multiples.add(position)
            elif isinstance(node, Step) and not multiples.isdisjoint(node.operands):
                match node.primitive.name, node.operands:
                    case "mul", (a, b):
                        is_linear = not {a, b} <= multiples
                    case "div", (_, divisor):
                        is_linear = divisor not in multiples
                    case ("select_n", (_, *terms)) | ("add" | "add_any" | "sub" | "neg", [*terms]):
                        is_linear = set(terms) <= multiples | zeros
                    case name, _:
                        is_float = jax.dtypes.issubdtype(node.dtype, np.floating)
                        is_linear = name == "convert_element_type" and is_float
                if not is_linear:
                    return False
                multiples.add(position)
        return set(self.outputs) <= multiples | zeros

    def run(self, inputs: Sequence[Array], substitutes: Substitutes | None = None) -> list[Array]:
        """Apply it to arrays of any one shape. `substitutes` stand in for primitives, by name."""
        values: list[Array] = []
        for node in self.nodes:
            if isinstance(node, Input):
                values.append(inputs[node.position])
            elif isinstance(node, Constant):
                values.append(lax.full_like(inputs[0], node.value, node.dtype))
            else:
                operands, name = [values[i] for i in node.operands], node.primitive.name
                if name == "convert_element_type":
                    values.append(lax.convert_element_type(operands[0], node.dtype))
                else:
                    function = (substitutes or {}).get(name, node.primitive.bind)
                    values.append(function(*operands, **dict(node.params)))
        return [values[i] for i in self.outputs]


def _inline(closed: Any, inputs: Sequence[int], nodes: list[Term | str], shape: Any) -> list[int]:
    """Append a jaxpr to `nodes`, and return its outputs' positions. A string is a complaint."""

    def add(node: Term | str) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def read(var: Any) -> int:
        return add(_constant(var.val, var.aval)) if isinstance(var, core.Literal) else known[var]

    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[var] = add(_constant(value, var.aval))
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands, types = tuple(map(read, equation.invars)), [v.aval for v in equation.outvars]
        complaints = [i for i in operands if isinstance(nodes[i], str)]
        fits = all(t.shape == shape or all(n == 1 for n in t.shape) for t in types)
        if name in _CALLS:
            body = params.get("call_jaxpr") or params.get("pullback") or params["jaxpr"]
            results = _inline(body, operands, nodes, shape)
        elif name in _KEEP_VALUES and fits:
            results = list(operands[: len(types)])
        elif name not in _ELEMENTWISE or not fits:
            results = (complaints[:1] or [add(f"uses {name}")]) * len(types)
        elif name == "convert_element_type" and isinstance(source := nodes[operands[0]], Constant):
            results = [add(_constant(source.value, types[0]))]
        else:
            # A conversion's parameters hold the sharding that it was traced with.
            options = () if name == "convert_element_type" else tuple(params.items())
            results = [add(Step(equation.primitive, operands, options, types[0].dtype))]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _constant(value: Any, like: Any) -> Constant | str:
    if isinstance(value, jax.core.Tracer):
        return "closes over a traced value"
    if np.size(value) != 1:
        return f"closes over an array of shape {like.shape}"
    return Constant(like.dtype, np.asarray(value).astype(like.dtype).tobytes())
