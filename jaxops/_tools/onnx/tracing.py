"""From a traced program to a `Graph`: calls are inlined, and loops unrolled."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend import core

from jaxops._core.jaxprs import Call, CallKind, Loop, call_of
from jaxops._core.settings import default_implementation
from jaxops._tools.onnx import indexing, primitives
from jaxops._tools.onnx.graph import Graph, Node, Sizes, UnsupportedError, free_size, widened

_MOST_UNROLLED = 200_000  # Equations, in all loops together.


class InlinedCall(NamedTuple):
    """A jitted function in the program, such as an op."""

    name: str
    operands: Sequence[Node]
    results: Sequence[Node]


class _Type(NamedTuple):
    shape: Sizes
    ndim: int
    dtype: Any


def traced(function: Callable[..., Any], *types: Any) -> tuple[Any, Any]:
    """Return the program, and the types of its results."""
    with default_implementation("plain"):
        return jax.make_jaxpr(function, return_shape=True)(*types)


class Tracer:
    def __init__(self) -> None:
        self.graph = Graph()
        self.calls: list[InlinedCall] = []
        self._equations = 0
        self._references: dict[Node, Node] = {}
        """What each reference holds by now. JAX's next `scan` keeps its carry in references."""

    def apply(self, function: Callable[..., Any], *inputs: Node) -> Any:
        """Add what `function` does to the graph, and return its results with nodes for arrays."""
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        return self.add(*traced(function, *types), inputs)

    def add(self, program: Any, like: Any, inputs: Sequence[Node]) -> Any:
        """The same, for what `traced` returned."""
        return jax.tree.unflatten(jax.tree.structure(like), self._run(program, inputs, ()))

    def _run(self, program: Any, inputs: Sequence[Node], scopes: tuple[str, ...]) -> list[Node]:
        constants, jaxpr = map(self.graph.constant, program.consts), program.jaxpr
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
        name = equation.primitive.name
        call = None if name in primitives.RULES else call_of(equation)  # A scatter has a program.
        if call and call.body is not None:
            results = self._run(call.body, arguments := call.arguments(operands), scopes)
            self.calls.append(InlinedCall(call.name, arguments, results))
            return results
        self.graph.layer = layer = ".".join(scopes)
        types = [_Type(x.aval.shape, x.aval.ndim, widened(x.aval.dtype)) for x in equation.outvars]
        try:
            if call:
                results = self._control_flow(call, operands, scopes)
            else:
                results = self._translated(equation, operands, types)
        except UnsupportedError as error:
            # Refused later, and only if a result needs it.
            options = {"what": f"{call.name if call else name} {error}".strip()}
            results = [
                Node("unsupported", tuple(operands), t.shape, t.dtype, options, layer)
                for t in types
            ]
            for x in self._references.keys() & operands:
                self._references[x] = Node("unsupported", (), x.shape, x.dtype, options, layer)
        is_fixed = not any(is_symbolic_dim(size) for t in types for size in t.shape)
        is_known = is_fixed and name != "dim_as_value" and all(x.is_known for x in operands)
        if is_known and not equation.effects and not all(x.is_known for x in results):
            return self._evaluated(equation, operands)
        return results

    def _control_flow(
        self, call: Call, operands: list[Node], scopes: tuple[str, ...]
    ) -> list[Node]:
        if call.kind is CallKind.SCAN:
            return self._scan(call.loop, operands, scopes)
        if call.kind is not CallKind.COND or self._references.keys() & operands:
            raise UnsupportedError
        index, arguments = operands[0], call.arguments(operands)
        if index.is_known:
            return self._run(call.programs[int(index.value)], arguments, scopes)
        cases = zip(*(self._run(case, arguments, scopes) for case in call.programs), strict=True)
        return [primitives.select_n(self.graph, None, index, *results) for results in cases]

    def _translated(self, equation: Any, operands: list[Node], types: list[_Type]) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        if name == "new_ref":
            reference = dataclasses.replace(operands[0], op="reference", inputs=())
            self._references[reference] = operands[0]
            return [reference]
        is_whole = len(operands) == 1 + (name == "swap") and operands[0] in self._references
        if name in ("get", "swap") and is_whole and types[0].shape == operands[0].shape:
            held = self._references[operands[0]]
            self._references[operands[0]] = operands[1] if name == "swap" else held
            return [held]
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

    def _scan(self, loop: Loop, operands: list[Node], scopes: tuple[str, ...]) -> list[Node]:
        body, length, reverse, first_carry, carried = loop
        if is_symbolic_dim(length) or not length:
            raise UnsupportedError(f"along {free_size(length)}" if length != 0 else "of no steps")
        if self._equations + length * _unrolled_length(body) > _MOST_UNROLLED:
            raise UnsupportedError(
                f"of {length:,} steps, which would unroll to over {_MOST_UNROLLED:,} operations"
            )
        fixed = first_carry + carried
        constants, carry = operands[:first_carry], operands[first_carry:fixed]
        slices = [indexing.unstack(self.graph, None, x, axis=0) for x in operands[fixed:]]
        order, outputs = -1 if reverse else 1, []
        for i in range(length)[::order]:
            results = self._run(body, [*constants, *carry, *(x[i] for x in slices)], scopes)
            carry = results[:carried]
            outputs.append(results[carried:])
        columns = zip(*outputs[::order], strict=True)
        return [*carry, *(primitives.stack(self.graph, None, *ys, axis=0) for ys in columns)]


def _unrolled_length(program: Any) -> int:
    total = 1 + len(program.eqns)
    for call in filter(None, map(call_of, program.eqns)):
        steps = call.loop.length if call.kind is CallKind.SCAN else 1
        total += sum(map(_unrolled_length, call.programs)) * (
            1 if is_symbolic_dim(steps) else steps
        )
    return total
