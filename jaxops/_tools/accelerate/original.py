"""The steps that a replacement stands for, which still run wherever it would not help."""

from collections.abc import Hashable, Iterable
from typing import Any

from jaxops._core.compat import vary
from jaxops._core.jaxprs import bind, literal_key, operation_key
from jaxops._tools.accelerate.dataflow import Dataflow, Equation, Value
from jaxops._tools.accelerate.report import Mismatch


class OriginalSteps:
    """A function from the arrays of `inputs` to those of `outputs`, as the user wrote it."""

    def __init__(self, flow: Dataflow, inputs: Iterable[Value], outputs: list[Value]) -> None:
        self._jaxpr, self._outputs = flow.jaxpr, outputs
        leaves = dict.fromkeys(inputs)
        steps: dict[Equation, None] = {}
        stack = [*outputs]
        while stack:
            value = stack.pop()
            if value in leaves or value.literal is not None or value.equation in steps:
                continue
            if value.equation is None:
                leaves[value] = None
            elif value.equation.has_effects:
                raise Mismatch("a step inside it has a side effect")
            else:
                steps[value.equation] = None
                stack += value.equation.inputs
        self.inputs = [*leaves]
        """Those given, and then any other constants or arguments that the steps read."""
        self._steps = sorted(steps, key=lambda step: step.position)

    def __call__(self, *operands: Any) -> list[Any]:
        known = dict(zip(self.inputs, operands, strict=True))
        for step in self._steps:
            given = [known.get(value, value.literal) for value in step.inputs]
            if step.name == "pvary":  # The operands may have been made to vary already.
                made = vary(given, step.outputs[0].varying_axes)
            else:
                made = bind(self._jaxpr, _without_scope(step.eqn), given)
            known = dict(zip(step.outputs, made, strict=True)) | known
        return [known[value] for value in self._outputs]

    def key(self) -> Hashable:
        """Equal for the same steps on the same types, apart from any gradient rules in them."""
        values = [*self.inputs, *(value for step in self._steps for value in step.outputs)]
        places = {value: i for i, value in enumerate(values)}

        def wiring(values: list[Value]) -> Hashable:
            return tuple(places[v] if v in places else literal_key(v.literal) for v in values)

        steps = tuple((operation_key(step.eqn), wiring(step.inputs)) for step in self._steps)
        return tuple(value.aval for value in values), steps, wiring(self._outputs)


def _without_scope(eqn: Any) -> Any:
    """Alike layers share their steps, which must not all bear the first one's name in a profile."""
    info = eqn.source_info
    return eqn.replace(source_info=info.replace(name_stack=info.name_stack[:0]))
