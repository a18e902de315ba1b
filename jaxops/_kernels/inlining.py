"""A traced function as one list of values, with its calls inlined and its rules left behind."""

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxops._core.jaxprs import call_of

_IDENTITIES = frozenset(
    {"copy", "optimization_barrier", "barrier", "stop_gradient", "name", "mapped_with"}
)


@dataclasses.dataclass(frozen=True, eq=False)
class InlinedValue:
    """An argument, a constant, or one result of a primitive."""

    aval: Any
    position: int | None = None
    constant: Any = None
    primitive: core.Primitive | None = None
    operands: tuple["InlinedValue", ...] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    index: int = 0
    """Which of the primitive's results it is."""

    @property
    def name(self) -> str | None:
        return self.primitive.name if self.primitive else None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape without its axes of size 1."""
        return tuple(size for size in self.aval.shape if size != 1)


class Inlined(NamedTuple):
    values: list[InlinedValue]
    """Each comes after its operands."""
    outputs: list[InlinedValue]

    @classmethod
    def of(cls, closed: Any) -> "Inlined":
        values = [InlinedValue(aval, position) for position, aval in enumerate(closed.in_avals)]
        return cls(values, _inline(closed, list(values), values))

    def needed_for(
        self, roots: Iterable[InlinedValue], known: Container[InlinedValue] = ()
    ) -> list[InlinedValue]:
        """Return what `roots` are made from, going no further back than the `known`."""
        needed = set(roots)
        for value in reversed(self.values):
            if value in needed and value not in known:
                needed.update(value.operands)
        return [value for value in self.values if value in needed]

    def evaluate(
        self, roots: Sequence[InlinedValue], arguments: Any, known: Mapping[InlinedValue, Array]
    ) -> list[Array]:
        """Compute `roots` as JAX code. `arguments` is indexed by position."""
        found = dict(known)
        for value in self.needed_for(roots, known):
            if value in known:
                continue
            if value.position is not None:
                found[value] = arguments[value.position]
            elif value.primitive is None:
                found[value] = jnp.asarray(value.constant, value.aval.dtype)
            else:
                result = value.primitive.bind(*(found[x] for x in value.operands), **value.params)
                found[value] = result[value.index] if value.primitive.multiple_results else result
        return [found[value] for value in roots]


def _inline(
    closed: Any, arguments: Sequence[InlinedValue], values: list[InlinedValue]
) -> list[InlinedValue]:
    """Append a jaxpr's values to `values`, and return its outputs."""

    def add(aval: Any, **fields: Any) -> InlinedValue:
        values.append(InlinedValue(aval, **fields))
        return values[-1]

    def read(var: Any) -> InlinedValue:
        return add(var.aval, constant=var.val) if isinstance(var, core.Literal) else known[var]

    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        known[var] = add(var.aval, constant=constant)
    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = tuple(map(read, equation.invars))
        if (call := call_of(equation)) and call.body is not None:
            results = _inline(call.body, call.arguments(operands), values)
        elif primitive.name in _IDENTITIES:
            results = list(operands[: len(equation.outvars)])
        else:
            results = [
                add(var.aval, primitive=primitive, operands=operands, params=params, index=index)
                for index, var in enumerate(equation.outvars)
            ]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
