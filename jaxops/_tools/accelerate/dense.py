"""Reading the bias and the activation after a dense layer as `bias_activation`."""

import dataclasses

from jax import Array

from jaxops._ops.activation_lookup import lookup
from jaxops._ops.activations import bias_activation
from jaxops._tools.accelerate.activations import FoundActivation, activation_after
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Equation, Value
from jaxops._tools.accelerate.matching import require_a_kernel_on_a_gpu
from jaxops._tools.accelerate.views import SplitView, View, check_types, is_usual_float, typed_as


def _operands(equation: Equation) -> tuple[Value, View] | None:
    """Return the product and the bias, if this adds a vector along the last axis of a product."""
    if equation.name != "add" or not is_usual_float(equation.outputs[0].aval.dtype):
        return None
    (z,) = equation.outputs
    axes = range(z.aval.ndim)
    for product, bias in (equation.inputs, equation.inputs[::-1]):
        if product.aval == z.aval and SplitView.of(product, axes).made_by("dot_general"):
            vector = View.of(bias, axes)
            if vector.axes == {z.aval.ndim - 1}:
                return product, vector
    return None


def activation_after_dense(flow: Dataflow, equation: Equation) -> FoundActivation | None:
    return activation_after(flow, equation.outputs[0]) if _operands(equation) else None


@dataclasses.dataclass(frozen=True)
class BiasActivation:
    product: Value
    bias: View
    activation: FoundActivation

    @classmethod
    def of(cls, equation: Equation, activation: FoundActivation) -> "BiasActivation":
        operands = _operands(equation)
        assert operands
        check_types(activation.result, operands[0])
        op = cls(*operands, activation)
        if lookup("accelerate", activation.argument).gate:
            require_a_kernel_on_a_gpu(op)
        return op

    @property
    def name(self) -> str:
        return f"bias + {self.activation.name}"

    @property
    def inputs(self) -> list[Value]:
        return [self.product, self.bias.value]

    @property
    def outputs(self) -> list[Value]:
        return [self.activation.result]

    def run(self, arrays: Arrays) -> list[Array]:
        aval, (result,) = self.product.aval, self.outputs
        bias = self.bias.read(arrays, (aval.ndim - 1,), aval.shape[-1:]).astype(aval.dtype)
        y = bias_activation(arrays[self.product], bias, self.activation.argument)
        return [typed_as(y, result)]
