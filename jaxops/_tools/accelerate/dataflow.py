"""A traced program as a graph, in which some values can be given a new source.

A replacement removes nothing. Whatever still has a reader is computed as it was, and the rest is
skipped, so a replacement is right as long as the values that it provides are.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxops._core.compat import varying_axes_of_type
from jaxops._core.jaxprs import Call, bind, call_of
from jaxops._tools.accelerate.report import Finding

Arrays = Mapping["Value", Any]
# Their only effect is to name an axis.
_PURE = {"psum", "psum_invariant", "pvary"}


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    aval: Any
    equation: "Equation | None" = None
    """What makes it in the original program."""
    literal: Any = None
    known: Any = None
    """The literal, or the array that the program closes over, which may be traced."""
    fact: Any = None
    """For an argument of an inner program, what the outer one shows about it."""
    readers: list["Equation"] = dataclasses.field(default_factory=list)
    """Those of the original program that a result or an effect depends on."""

    @property
    def depth(self) -> int:
        return self.equation.depth if self.equation else 0

    @property
    def varying_axes(self) -> frozenset[Hashable]:
        """The `shard_map` axes over which it varies."""
        return varying_axes_of_type(self.aval)


@dataclasses.dataclass(eq=False, repr=False)
class Equation:
    eqn: Any
    """JAX's equation, or for a replacement the one whose name and settings it takes over."""
    scope: str
    """The names around the inlined calls that the equation is in."""
    inputs: list[Value]
    outputs: list[Value]
    run: Callable[[Arrays], Sequence[Any]] | None = None
    """What a replacement computes."""
    is_portable: bool = False
    """Whether `run` itself keeps to the original steps on platforms that were not measured."""
    earlier_effect: "Equation | None" = None
    depth: int = 0
    """The length of the longest path from an argument."""
    position: int = 0
    """Its place in the original order."""

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.eqn.params)

    @functools.cached_property
    def call(self) -> Call | None:
        return call_of(self.eqn)

    @property
    def has_effects(self) -> bool:
        # Under `jax_scan3`, a scan does not declare that it writes to references.
        has_references = any(isinstance(v.aval, jax.ref.AbstractRef) for v in self.inputs)
        return has_references or (bool(self.eqn.effects) and self.name not in _PURE)

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.scope, str(self.eqn.source_info.name_stack))))

    def finding(self, what: str, why: str | None = None) -> Finding:
        types = [value.aval.str_short(short_dtypes=True) for value in self.outputs[:1]]
        return Finding(what, " ".join([self.path, *types]).strip(), why)

    def replacement(
        self, inputs: Iterable[Value], outputs: Iterable[Value], run: Callable[[Arrays], Any]
    ) -> "Equation":
        return Equation(
            self.eqn, self.path, [*inputs], [*outputs], run, earlier_effect=self.earlier_effect
        )


class Copies(NamedTuple):
    """Equal arrays, one for each reader of a value."""

    arrays: list[Any]


def depends(values: Iterable[Value], on: Value) -> bool:
    """Tell whether the original program makes any of `values` from `on`."""
    stack, seen = [*values], set()
    while stack:
        value = stack.pop()
        if value is on:
            return True
        if value.equation and value.depth > on.depth and value not in seen:
            seen.add(value)
            stack += value.equation.inputs
    return False


class Dataflow:
    def __init__(self, closed: Any, inlines: Callable[[Call], bool]) -> None:
        """`inlines` picks the calls whose equations are taken into this graph."""
        self.jaxpr = closed.jaxpr.replace(constvars=[], invars=[], eqns=[], outvars=[])
        """The program's settings alone, which `bind` needs."""
        self._inlines = inlines
        self._known: list[Value] = []
        self._sources: dict[Value, Equation] = {}
        self._all: list[Equation] = []
        self.last_effect: Equation | None = None
        self.arguments = [Value(var.aval) for var in closed.jaxpr.invars]
        self.results = self._add(closed, self.arguments, "")
        self._returned = set(self.results)
        self.equations = self.needed()
        for equation in self.equations:
            for value in dict.fromkeys(equation.inputs):
                value.readers.append(equation)

    def _add(self, closed: Any, arguments: list[Value], scope: str) -> list[Value]:
        jaxpr, constants = closed.jaxpr, closed.consts
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = Value(var.aval, known=constant)
            self._known.append(values[var])

        def read(atom: Any) -> Value:
            if not isinstance(atom, Literal):
                return values[atom]
            value = Value(atom.aval, literal=atom.val, known=atom.val)
            self._known.append(value)
            return value

        for eqn in jaxpr.eqns:
            equation = Equation(eqn, scope, [*map(read, eqn.invars)], [], position=len(self._all))
            if (call := equation.call) and self._inlines(call):
                operands = call.arguments(equation.inputs)
                equation.outputs = self._add(call.body, operands, equation.path)
            else:
                equation.outputs = [Value(var.aval, equation) for var in eqn.outvars]
                if equation.has_effects:
                    equation.earlier_effect, self.last_effect = self.last_effect, equation
                equation.depth = 1 + max((e.depth for e in self._before(equation)), default=0)
                self._all.append(equation)
            values.update(zip(eqn.outvars, equation.outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def source(self, value: Value) -> Equation | None:
        return self._sources.get(value, value.equation)

    def replace(self, equation: Equation) -> None:
        self._sources.update(dict.fromkeys(equation.outputs, equation))

    def _before(self, equation: Equation) -> list[Equation]:
        return [*filter(None, [equation.earlier_effect, *map(self.source, equation.inputs)])]

    def _upstream(
        self, equations: Iterable[Equation | None], seen: set[Equation]
    ) -> Iterator[Equation]:
        """Yield the equations and all that they need, each after what it needs."""
        stack = [(equation, False) for equation in equations if equation]
        while stack:
            equation, is_ready = stack.pop()
            if is_ready:
                yield equation
            elif equation not in seen:
                seen.add(equation)
                stack += [(equation, True), *((other, False) for other in self._before(equation))]

    def needed(self) -> list[Equation]:
        """Return what the results and effects need, as nearly as can be in the original order."""
        live = set(self._upstream([self.last_effect, *map(self.source, self.results)], set()))
        places = [
            n for equation in self._all for n in (equation, *map(self.source, equation.outputs))
        ]
        return [
            *self._upstream([equation for equation in reversed(places) if equation in live], set())
        ]

    def downstream(self, values: Collection[Value]) -> set[Value]:
        """Return `values` and all that must wait for them, with the replacements so far."""
        found, waiting = set(values), set[Equation | None]()
        for equation in self.needed():
            if equation.earlier_effect in waiting or not found.isdisjoint(equation.inputs):
                waiting.add(equation)
                found.update(equation.outputs)
        return found

    def escapes(self, value: Value, exits: Collection[Value]) -> bool:
        """Tell whether a result or an effect needs `value` other than through `exits`."""
        stack, seen, last = [value], {value, *exits}, max(exit.depth for exit in exits)
        while stack:
            value = stack.pop()
            if value in self._returned:
                return True
            for equation in value.readers:
                # Every reader is needed, and one that lies deeper than the exits leads to none.
                if equation.depth > last or equation.has_effects:
                    return True
                stack += [output for output in equation.outputs if output not in seen]
                seen.update(equation.outputs)
        return False

    def sole_reader(self, value: Value) -> Equation | None:
        is_read_once = len(value.readers) == 1 and value not in self._returned
        return value.readers[0] if is_read_once else None

    def uses(self, equations: Iterable[Equation]) -> collections.Counter[Value]:
        """Count each value's readers among `equations`. The caller is one more, of the results."""
        groups = [self.results, *(equation.inputs for equation in equations)]
        return collections.Counter(value for group in groups for value in set(group))

    def evaluate(self, arguments: Sequence[Any]) -> list[Any]:
        equations = self.needed()
        uses = self.uses(equations)
        held = {value: value.known for value in self._known}
        held |= zip(self.arguments, arguments, strict=True)

        def take(values: list[Value]) -> Arrays:
            uses.subtract(set(values))
            taken = {v: held[v] if uses[v] else held.pop(v) for v in dict.fromkeys(values)}
            return {v: a.arrays.pop() if isinstance(a, Copies) else a for v, a in taken.items()}

        for equation in equations:
            run = equation.run or functools.partial(self._as_traced, equation)
            with jax.named_scope(equation.scope) if equation.scope else contextlib.nullcontext():
                with equation.eqn.ctx.manager:
                    outputs = zip(equation.outputs, run(take(equation.inputs)), strict=True)
                held.update({v: a for v, a in outputs if uses[v] and self.source(v) is equation})
        results = take(self.results)
        return [results[v] if v.literal is None else jnp.asarray(v.literal) for v in self.results]

    def _as_traced(self, equation: Equation, arrays: Arrays) -> list[Any]:
        return bind(self.jaxpr, equation.eqn, [arrays[value] for value in equation.inputs])
