"""Using an op only where it gains, and the original steps everywhere else.

Norms, activations and resizing gain in a first gradient. Differentiating their written-out
gradients again is slower than differentiating the original twice, as a gradient penalty does.
"""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.lax import stop_gradient

from jaxops._core.autodiff.rule import differentiable
from jaxops._core.autodiff.stand_in import standing_for
from jaxops._core.platforms import by_platform
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow
from jaxops._tools.accelerate.matching import MEASURED_PLATFORMS, Op
from jaxops._tools.accelerate.original import OriginalSteps

_shared = contextvars.ContextVar[dict[Hashable, Any]]("shared")


@contextlib.contextmanager
def sharing_traces() -> Iterator[None]:
    """Alike ops that are made in this block are one jitted function, so JAX traces it once."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


class FirstOrder:
    """An op that runs where one gradient is taken, and with `also_forward` where none is.

    Outside `platforms`, a gradient runs the original steps again. XLA merges the two runs, except
    across a loop, where that saves storing what lies between them.
    """

    def __init__(
        self,
        flow: Dataflow,
        op: Op,
        *,
        also_forward: bool = False,
        platforms: Sequence[str] = MEASURED_PLATFORMS,
    ) -> None:
        self._original = OriginalSteps(flow, op.inputs, op.outputs)
        self.name, self.inputs, self.outputs = op.name, self._original.inputs, op.outputs
        self.op, self._also_forward, self._platforms = op, also_forward, platforms
        # The steps as written can be transposed if they are linear, as a solver needs.
        options: Any = {"forward": self._forward, "linear": True, "name": "accelerated"}
        # One op may do without a constant, such as a causal mask, that its like has to read.
        key = (op.name, len(op.inputs), also_forward, tuple(platforms), self._original.key())
        own = differentiable(self._value, self._backward, **options)
        self._shared = _shared.get({}).setdefault(key, own)

    def run(self, arrays: Arrays) -> list[Array]:
        return list(self._shared(*(arrays[v] for v in self.inputs)))

    def _replaced(self, *operands: Array) -> list[Array]:
        return self.op.run(dict(zip(self.inputs, operands, strict=True)))

    def _value(self, *operands: Array) -> list[Array]:
        forms = dict.fromkeys(self._platforms if self._also_forward else (), self._replaced)
        return list(by_platform(*operands, default=self._original, **forms))

    def _forward(self, *operands: Array) -> tuple[list[Array], Any]:
        # The choice of platform is not differentiated, and XLA drops what it leaves unused.
        detached = stop_gradient(operands)
        results, pullback = jax.vjp(self._replaced, *detached)
        forms = dict.fromkeys(self._platforms, lambda *_: results)
        chosen = by_platform(*detached, default=self._original, **forms)
        return standing_for(self._original, chosen, *operands), (pullback, operands)

    def _backward(self, saved: Any, g: list[Array]) -> Any:
        def as_written(operands: Sequence[Array], g: list[Array]) -> Any:
            return _of_floats(jax.vjp(self._original, *operands)[1](g))

        pullback, operands = saved
        forms = dict.fromkeys(self._platforms, lambda _, g: _of_floats(pullback(g)))
        chosen = by_platform(*stop_gradient((operands, g)), default=as_written, **forms)
        return standing_for(as_written, chosen, operands, g)


def _of_floats(gradients: Sequence[Array]) -> list[Array | None]:
    return [None if g.dtype == jax.dtypes.float0 else g for g in gradients]
