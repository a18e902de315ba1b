"""From a traced program to a `Graph`: calls are inlined, and loops unrolled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend import core

from jaxops._core.settings import default_implementation
from jaxops._tools.onnx import indexing, primitives
from jaxops._tools.onnx.graph import Graph, Node, Shape, UnsupportedError, free_size, widened

_CALLS = frozenset(
    {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
)
_MOST_UNROLLED = 200_000  # Equations, in all loops together.


class Call(NamedTuple):
    """A jitted function in the program, such as an op."""

    name: str
    operands: Sequence[Node]
    results: Sequence[Node]


class _Type(NamedTuple):
    shape: Shape
    ndim: int
    dtype: Any


def traced(function: Callable[..., Any], *types: Any) -> tuple[Any, Any]:
    """Return the program, and the types of its results."""
    with default_implementation("plain"):
        return jax.make_jaxpr(function, return_shape=True)(*types)


class Tracer:
    def __init__(self) -> None:
        self.graph = Graph()
        self.calls: list[Call] = []
        self._equations = 0

    def apply(self, function: Callable[..., Any], *inputs: Node) -> Any:
        """Add what `function` does to the graph, and return its results with nodes for arrays."""
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        return self.add(*traced(function, *types), inputs)

    def add(self, program: Any, like: Any, inputs: Sequence[Node]) -> Any:
        """The same, for what `traced` returned."""
        return jax.tree.unflatten(jax.tree.structure(like), self._run(program, inputs, ()))

    def _run(self, program: Any, inputs: Sequence[Node], scopes: tuple[str, ...]) -> list[Node]:
        constants = map(self.graph.constant, getattr(program, "consts", ()))
        jaxpr = getattr(program, "jaxpr", program)
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(x: Any) -> Node:
            dtype = x.aval.dtype
            return self.graph.constant(x.val, dtype) if isinstance(x, core.Literal) else nodes[x]

        self._equations += 1 + len(jaxpr.eqns)
        for equation in jaxpr.eqns:
            inner = (*scopes, *filter(None, str(equation.source_info.name_stack).split("/")))
            results = self._step(equation, [read(x) for x in equation.invars], inner)
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _step(self, equation: Any, operands: list[Node], scopes: tuple[str, ...]) -> Sequence[Node]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            results = self._run(params.get("jaxpr") or params["call_jaxpr"], operands, scopes)
            self.calls.append(Call(params.get("name", name), operands, results))
            return results
        self.graph.layer = ".".join(scopes)
        types = [_Type(x.aval.shape, x.aval.ndim, widened(x.aval.dtype)) for x in equation.outvars]
        try:
            results = self._translated(equation, operands, types, scopes)
        except UnsupportedError as error:
            # Refused later, and only if a result needs it.
            what = f"{name} {error}".strip()
            results = [
                Node(
                    "unsupported",
                    tuple(operands),
                    t.shape,
                    t.dtype,
                    {"what": what},
                    ".".join(scopes),
                )
                for t in types
            ]
        is_fixed = not any(is_symbolic_dim(size) for t in types for size in t.shape)
        is_known = is_fixed and name != "dim_as_value" and all(x.is_known for x in operands)
        if is_known and not equation.effects and not all(x.is_known for x in results):
            return self._evaluated(equation, operands)
        return results

    def _translated(
        self, equation: Any, operands: list[Node], types: list[_Type], scopes: tuple[str, ...]
    ) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, operands, scopes)
        if name == "cond":
            return self._cond(params["branches"], operands[0], operands[1:], scopes)
        if name not in primitives.RULES:
            raise UnsupportedError
        for dtype in [x.dtype for x in operands] + [t.dtype for t in types]:
            if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
                raise UnsupportedError(f"of {dtype}")
        out = types if equation.primitive.multiple_results else types[0]
        results = primitives.RULES[name](self.graph, out, *operands, **params)
        return [results] if isinstance(results, Node) else list(results)

    def _evaluated(self, equation: Any, operands: list[Node]) -> list[Node]:
        arrays = [
            x.value if x.dtype == v.aval.dtype else jnp.asarray(x.value, v.aval.dtype)
            for x, v in zip(operands, equation.invars, strict=True)
        ]
        results = equation.primitive.bind(*arrays, **equation.params)
        return [self.graph.constant(x) for x in jax.tree.leaves(results)]

    def _cond(
        self, branches: Any, index: Node, operands: list[Node], scopes: tuple[str, ...]
    ) -> list[Node]:
        if index.is_known:
            return self._run(branches[int(index.value)], operands, scopes)
        cases = zip(*(self._run(branch, operands, scopes) for branch in branches), strict=True)
        return [primitives.select_n(self.graph, None, index, *results) for results in cases]

    def _scan(self, equation: Any, operands: list[Node], scopes: tuple[str, ...]) -> list[Node]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        if is_symbolic_dim(length) or not length:
            raise UnsupportedError(f"along {free_size(length)}" if length != 0 else "of no steps")
        if self._equations + _unrolled_length(equation) > _MOST_UNROLLED:
            raise UnsupportedError(
                f"of {length:,} steps, which would unroll to over {_MOST_UNROLLED:,} operations"
            )
        # What is scanned over, and what is stacked, has one axis more than the body sees.
        fixed = sum(x.ndim == a.ndim for x, a in zip(operands, body.in_avals, strict=True))
        carried = sum(
            x.aval.ndim == a.ndim for x, a in zip(equation.outvars, body.out_avals, strict=True)
        )
        constants, carry = operands[: fixed - carried], operands[fixed - carried : fixed]
        slices = [indexing.unstack(self.graph, None, x, axis=0) for x in operands[fixed:]]
        order, outputs = -1 if equation.params["reverse"] else 1, []
        for i in range(length)[::order]:
            results = self._run(body, [*constants, *carry, *(x[i] for x in slices)], scopes)
            carry = results[:carried]
            outputs.append(results[carried:])
        columns = zip(*outputs[::order], strict=True)
        return [*carry, *(primitives.stack(self.graph, None, *ys, axis=0) for ys in columns)]


def _unrolled_length(equation: Any) -> int:
    bodies = [
        value for value in jax.tree.leaves([*equation.params.values()]) if hasattr(value, "eqns")
    ]
    once = 1 + sum(_unrolled_length(inner) for body in bodies for inner in body.eqns)
    steps = equation.params["length"] if equation.primitive.name == "scan" else 1
    return once if is_symbolic_dim(steps) else once * steps
