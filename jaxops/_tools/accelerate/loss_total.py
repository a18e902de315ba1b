"""Finding the steps that add the rows' losses up to one number."""

from collections.abc import Collection
from typing import NamedTuple

from jaxops._tools.accelerate.dataflow import Dataflow, Equation, Value
from jaxops._tools.accelerate.views import LAYOUT

_LINEAR = {*LAYOUT, "add", "sub", "neg", "reduce_sum", "convert_element_type", "slice"}


class Total(NamedTuple):
    """A scalar that is an affine function of some values, and the steps from them to it."""

    value: Value
    steps: list[Equation]
    inputs: list[Value]
    """The other values that the steps read."""

    @classmethod
    def of(cls, flow: Dataflow, sources: Collection[Value]) -> "Total | None":
        """Return the one through which the first result that needs the `sources` gets them."""
        is_affine = dict.fromkeys(sources, True)  # For each value that is made from them.
        for equation in flow.equations:
            if moving := [i for i, value in enumerate(equation.inputs) if value in is_affine]:
                stays = _is_affine(equation, moving)
                stays &= all(is_affine[equation.inputs[i]] for i in moving)
                for value in equation.outputs:
                    is_affine.setdefault(value, stays)

        def earlier(value: Value) -> set[Value]:
            assert value.equation
            return set() if value in sources else is_affine.keys() & value.equation.inputs

        stack = [value for value in flow.results if value in is_affine][:1]
        seen = set(stack)
        while stack:
            if not is_affine[value := stack.pop()]:
                stack += earlier(value) - seen
                seen |= earlier(value)
        ends = [value for value in seen if is_affine[value]]
        if len(ends) != 1 or ends[0].aval.shape:
            return None
        # The earliest such scalar, so that the losses of two heads each have their own.
        while len(before := [*earlier(ends[0])]) == 1 and not before[0].aval.shape:
            ends = before

        needed, steps = set(ends), []
        for equation in reversed(flow.equations):
            if any(v in needed and v not in sources for v in equation.outputs):
                steps.append(equation)
                needed |= is_affine.keys() & equation.inputs
        # Slopes in float16 would vanish without the loss scale, which comes later.
        if any(value.aval.dtype not in ("float32", "float64", "bfloat16") for value in needed):
            return None
        inputs = [value for step in steps for value in step.inputs if value not in is_affine]
        return cls(ends[0], steps[::-1], inputs)


def _is_affine(equation: Equation, moving: list[int]) -> bool:
    match equation.name:
        case "mul" | "dot_general":
            return len(moving) == 1
        case "div" | "gather":
            return moving == [0]
        case "select_n":
            return 0 not in moving
    return equation.name in _LINEAR
