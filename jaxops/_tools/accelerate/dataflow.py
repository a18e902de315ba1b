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

from jaxops._tools.accelerate.report import Finding

Arrays = Mapping["Value", Any]
# Their only effect is to name an axis.
_PURE = {"psum", "psum_invariant", "pvary"}


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Equation | None" = None
    """What makes it in the original program."""
    literal: Any = None
    readers: list["Equation"] = dataclasses.field(default_factory=list)
    """Those of the original program that a result or an effect depends on."""

    @property
    def varying_axes(self) -> frozenset[Hashable]:
        """The `shard_map` axes over which it varies. JAX 0.7 has another name for them."""
        kind = getattr(self.aval, "manual_axis_type", None)
        return frozenset(self.aval.vma if kind is None else kind.varying)


@dataclasses.dataclass(eq=False)
class Equation:
    eqn: Any
    """The equation, or for a replacement the one whose name and settings it takes over."""
    scope: str
    """The names around the inlined calls that the equation is in."""
    inputs: list[Value]
    outputs: list[Value]
    run: Callable[[Arrays], Sequence[Any]] | None = None
    """What a replacement computes."""
    earlier_effect: "Equation | None" = None
    depth: int = 0
    """The length of the longest path from an argument."""

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.eqn.params)

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.scope, str(self.eqn.source_info.name_stack))))

    def finding(self, what: str, why: str | None = None) -> Finding:
        types = [value.aval.str_short(short_dtypes=True) for value in self.outputs[:1]]
        return Finding(what, " ".join([self.path, *types]).strip(), why)

    def replacement(
        self, inputs: Iterable[Value], outputs: Iterable[Value], run: Callable[[Arrays], Any]
    ) -> "Equation":
        return Equation(self.eqn, self.path, [*inputs], [*outputs], run, self.earlier_effect)


class Copies(NamedTuple):
    """Equal arrays, one for each reader of a value."""

    arrays: list[Any]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return a program and its constants, whether or not it came closed over them."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bind(within: Any, eqn: Any, arrays: Sequence[Any]) -> list[Any]:
    """Run one equation of the program `within`, with the settings that it was traced under."""
    given = {v: a for v, a in zip(eqn.invars, arrays, strict=True) if not isinstance(v, Literal)}
    alone = within.replace(constvars=[], invars=[*given], outvars=eqn.outvars, eqns=[eqn])
    return jax.core.eval_jaxpr(alone, (), *given.values())


class Dataflow:
    def __init__(self, closed: Any, inlines: Callable[[Any], bool]) -> None:
        """`inlines` picks the calls whose equations become nodes of this graph."""
        self.jaxpr, _ = opened(closed)
        self._inlines = inlines
        self._known: dict[Value, Any] = {}
        self._sources: dict[Value, Equation] = {}
        self._all: list[Equation] = []
        self._last_effect: Equation | None = None
        self.arguments = [Value(var.aval) for var in self.jaxpr.invars]
        self.results = self._add(closed, self.arguments, "")
        self.nodes = self.needed()
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                value.readers.append(node)

    def _add(self, closed: Any, arguments: list[Value], scope: str) -> list[Value]:
        jaxpr, constants = opened(closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = Value(var.aval)
            self._known[values[var]] = constant

        def read(atom: Any) -> Value:
            if not isinstance(atom, Literal):
                return values[atom]
            value = Value(atom.aval, literal=atom.val)
            self._known[value] = atom.val
            return value

        for eqn in jaxpr.eqns:
            node = Equation(eqn, scope, [*map(read, eqn.invars)], [])
            if self._inlines(eqn):
                node.outputs = self._add(eqn.params["jaxpr"], node.inputs, node.path)
            else:
                node.outputs = [Value(var.aval, node) for var in eqn.outvars]
                node.depth = 1 + max((v.node.depth for v in node.inputs if v.node), default=0)
                if eqn.effects and node.name not in _PURE:
                    node.earlier_effect, self._last_effect = self._last_effect, node
                self._all.append(node)
            values.update(zip(eqn.outvars, node.outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def source(self, value: Value) -> Equation | None:
        return self._sources.get(value, value.node)

    def replace(self, node: Equation) -> None:
        self._sources.update(dict.fromkeys(node.outputs, node))

    def _before(self, node: Equation) -> list[Equation]:
        return [*filter(None, [node.earlier_effect, *map(self.source, node.inputs)])]

    def _upstream(
        self, nodes: Iterable[Equation | None], seen: set[Equation]
    ) -> Iterator[Equation]:
        """Yield the nodes and all that they need, each after what it needs."""
        stack = [(node, False) for node in nodes if node]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                yield node
            elif node not in seen:
                seen.add(node)
                stack += [(node, True), *((other, False) for other in self._before(node))]

    def needed(self) -> list[Equation]:
        """Return what the results and effects need, as nearly as can be in the original order."""
        live = set(self._upstream([self._last_effect, *map(self.source, self.results)], set()))
        places = [n for node in self._all for n in (node, *map(self.source, node.outputs))]
        return [*self._upstream([node for node in reversed(places) if node in live], set())]

    def depends(self, values: Iterable[Value], on: Collection[Value]) -> bool:
        values = list(values)
        upstream = self._upstream(map(self.source, values), set())
        return any(v in on for v in values) or any(v in on for n in upstream for v in n.inputs)

    def escapes(self, value: Value, exits: Collection[Value]) -> bool:
        """Tell whether a result or an effect needs `value` other than through `exits`."""
        stack, seen = [value], {value, *exits}
        while stack:
            value = stack.pop()
            if value in self.results:
                return True
            for node in value.readers:
                if node.eqn.effects and node.name not in _PURE:
                    return True
                stack += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
        return False

    def sole_reader(self, value: Value) -> Equation | None:
        return value.readers[0] if len(value.readers) == 1 and value not in self.results else None

    def uses(self, nodes: Iterable[Equation]) -> collections.Counter[Value]:
        """Count each value's readers among `nodes`. The caller is one more, of the results."""
        groups = [self.results, *(node.inputs for node in nodes)]
        return collections.Counter(value for group in groups for value in set(group))

    def evaluate(self, arguments: Sequence[Any]) -> list[Any]:
        nodes = self.needed()
        uses = self.uses(nodes)
        held = self._known | dict(zip(self.arguments, arguments, strict=True))

        def take(values: list[Value]) -> Arrays:
            uses.subtract(set(values))
            taken = {v: held[v] if uses[v] else held.pop(v) for v in dict.fromkeys(values)}
            return {v: a.arrays.pop() if isinstance(a, Copies) else a for v, a in taken.items()}

        for node in nodes:
            run = node.run or functools.partial(self._as_traced, node)
            with jax.named_scope(node.scope) if node.scope else contextlib.nullcontext():
                with node.eqn.ctx.manager:
                    outputs = zip(node.outputs, run(take(node.inputs)), strict=True)
                held.update({v: a for v, a in outputs if uses[v] and self.source(v) is node})
        results = take(self.results)
        return [results[v] if v.literal is None else jnp.asarray(v.literal) for v in self.results]

    def _as_traced(self, node: Equation, arrays: Arrays) -> list[Any]:
        return bind(self.jaxpr, node.eqn, [arrays[value] for value in node.inputs])
