"""A formula traced for one tile, in the primitives that a kernel has."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxops._kernels.mosaic.primitives import SUBSTITUTES
from jaxops._kernels.mosaic.tiling import TILE
from jaxops._kernels.program import Input, Program

SweepFunction = Callable[..., tuple[dict[str, Array], dict[str, Array]]]

_MOST_SHORT_STEPS = 20
_LONG_PRIMITIVES = frozenset(
    {
        "div",
        "sqrt",
        "rsqrt",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log1p",
        "logistic",
        "tanh",
        "sin",
        "cos",
        "erf",
        "erfc",
        "pow",
    }
)


@dataclasses.dataclass(frozen=True)
class TileFormula:
    program: Program
    operands: tuple[str, ...]
    results: tuple[tuple[str, Any], ...]
    """Each one's name and dtype."""
    terms: tuple[str, ...]

    @classmethod
    def of(cls, formula: SweepFunction, dtypes: dict[str, Any]) -> "TileFormula":
        types = {name: jax.ShapeDtypeStruct((TILE,), dtype) for name, dtype in dtypes.items()}
        closed, (results, terms) = jax.make_jaxpr(formula, return_shape=True)(**types)
        # JAX flattens a dict in the order of its keys.
        typed = tuple((name, results[name].dtype) for name in sorted(results))
        return cls(Program.of(closed), tuple(sorted(types)), typed, tuple(sorted(terms)))

    @property
    def working_registers(self) -> int:
        """What a thread needs for addresses and one tile's intermediates, going by ptxas."""
        steps = self.program.steps
        long = sum(step.primitive.name in _LONG_PRIMITIVES for step in steps)
        if not long and len(steps) <= _MOST_SHORT_STEPS:
            return 40
        return 56 + 8 * max(long, 2)  # A sigmoid has two.

    def reads(self, name: str) -> bool:
        return Input(self.operands.index(name)) in self.program.nodes

    def __call__(self, operands: dict[str, Array]) -> tuple[dict[str, Array], list[Array]]:
        """Return the results and the terms. Operands that it does not read may be left out."""
        unread = next(iter(operands.values()))
        inputs = [operands.get(name, unread) for name in self.operands]
        outputs = iter(self.program.run(inputs, SUBSTITUTES))
        return {name: next(outputs) for name, _ in self.results}, list(outputs)
