"""Using an op only for the derivatives in which it gains, and the original steps for the rest.

Norms, activations and resizing gain in a first gradient. Differentiating their written-out
gradients again is slower than differentiating the original twice, as a gradient penalty does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.lax import stop_gradient

from jaxops._core.autodiff.mapping import mapped_with
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.autodiff.tangents import jvp_of_perturbed
from jaxops._core.compat import vary
from jaxops._core.jaxprs import bind
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Equation, Value
from jaxops._tools.accelerate.matching import Op
from jaxops._tools.accelerate.report import Mismatch


class FirstOrder:
    """An op that runs where one gradient is taken, and with `also_forward` where none is."""

    def __init__(self, flow: Dataflow, op: Op, *, also_forward: bool = False) -> None:
        self.name, self.inputs, self.outputs = op.name, [*dict.fromkeys(op.inputs)], op.outputs
        self._op, self._also_forward, self._jaxpr = op, also_forward, flow.jaxpr
        self._steps = _steps_between(self.inputs, self.outputs)

    def run(self, arrays: Arrays) -> list[Array]:
        value = self._replaced if self._also_forward else self._as_written
        # The steps as written can be transposed if they are linear, as a solver needs.
        options: Any = {"forward": self._forward, "linear": True, "name": "accelerated"}
        op = differentiable(value, self._backward, **options)
        return list(op(*(arrays[value] for value in self.inputs)))

    def _replaced(self, *operands: Array) -> list[Array]:
        return self._op.run(dict(zip(self.inputs, operands, strict=True)))

    def _as_written(self, *operands: Array) -> list[Array]:
        known = dict(zip(self.inputs, operands, strict=True))
        for step in self._steps:
            given = [known.get(value, value.literal) for value in step.inputs]
            # `differentiable` has already made its operands vary alike.
            is_vary = step.name == "pvary"
            made = (
                vary(given, step.outputs[0].varying_axes)
                if is_vary
                else bind(self._jaxpr, step.eqn, given)
            )
            known = dict(zip(step.outputs, made, strict=True)) | known
        return [known[value] for value in self.outputs]

    def _forward(self, *operands: Array) -> tuple[list[Array], Any]:
        results, pullback = jax.vjp(self._replaced, *stop_gradient(operands))
        return _standing_for(self._as_written, results, *operands), (pullback, operands)

    def _backward(self, saved: Any, g: list[Array]) -> tuple[Array, ...]:
        def as_written(operands: Sequence[Array], g: list[Array]) -> Any:
            return jax.vjp(self._as_written, *operands)[1](g)

        pullback, operands = saved
        return _standing_for(as_written, pullback(stop_gradient(g)), operands, g)


def _standing_for(function: Callable[..., Any], result: Any, *args: Any) -> Any:
    """Return `result`, which equals `function(*args)`. If that is differentiated, use the call."""

    @jax.custom_jvp
    def chosen(result: Any, args: Any) -> Any:
        return mapped_with(result, args)

    @functools.partial(chosen.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> Any:
        return jvp_of_perturbed(
            lambda *args: mapped_with(function(*args), args), primals[1], tangents[1]
        )

    return chosen(result, args)


def _steps_between(inputs: list[Value], outputs: list[Value]) -> list[Equation]:
    """Return the original's equations that make `outputs` from `inputs`, in a working order."""
    steps: dict[Equation, None] = {}
    stack = [*outputs]
    while stack:
        value = stack.pop()
        if value in inputs or value.literal is not None or value.equation in steps:
            continue
        if value.equation is None or value.equation.has_effects:
            raise Mismatch("a step inside it also reads an unrelated array")
        steps[value.equation] = None
        stack += value.equation.inputs
    return sorted(steps, key=lambda step: step.depth)
