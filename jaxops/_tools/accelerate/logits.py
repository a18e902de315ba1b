"""Where the logits of a loss come from: through a soft cap and slices, back to a product."""

from typing import Any, NamedTuple

from jax import Array, lax

from jaxops._tools.accelerate.dataflow import Value
from jaxops._tools.accelerate.views import View, constant, holds, is_usual_float


def earliest(value: Value, *, keeps_classes: bool = True) -> Value:
    """Return the first value with the same numbers in the same order, and the same last axis."""
    while (equation := value.equation) and equation.inputs:
        new, old = value.aval, equation.inputs[0].aval
        match equation.name:
            case "copy" | "pvary":
                is_same = True
            case "convert_element_type":
                is_same = holds(new.dtype, old.dtype)
            case "reshape" | "squeeze" | "broadcast_in_dim":
                is_same = new.size == old.size and (
                    equation.name != "reshape" or equation.params["dimensions"] is None
                )
            case _:
                is_same = False
        if not is_same or (keeps_classes and new.shape[-1:] != old.shape[-1:]):
            break
        value = equation.inputs[0]
    return value


def operands_of(value: Value, *names: str) -> list[Value]:
    """Return the operands of the step that made `value`, if it is one of `names`."""
    equation = value.equation
    return equation.inputs if equation and equation.name in names else []


class Crop(NamedTuple):
    """A slice of the rows, such as `logits[:, :-1]`."""

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    limits: tuple[int, ...]

    @classmethod
    def of(cls, value: Value) -> "Crop | None":
        if not value.equation or value.equation.name != "slice":
            return None
        shape, params = value.equation.inputs[0].aval.shape, value.equation.params
        if shape[-1] != value.aval.shape[-1] or set(params["strides"] or [1]) != {1}:
            return None
        return cls(shape[:-1], params["start_indices"][:-1], params["limit_indices"][:-1])

    def __call__(self, rows: Array) -> Array:
        width = rows.shape[-1]
        return lax.slice(rows.reshape(*self.shape, width), (*self.starts, 0), (*self.limits, width))


class FoundLogits(NamedTuple):
    """Some rows of `source`, under a cap. Equal ones hold the same rows in the same order."""

    source: Value
    soft_cap: float | None
    crops: tuple[Crop, ...]

    @classmethod
    def of(cls, value: Value) -> "FoundLogits":
        value = earliest(value)
        if crop := Crop.of(value):
            found = cls.of(operands_of(value, "slice")[0])
            return found._replace(crops=(*found.crops, crop))
        if (capped := _capped(value)) and (found := cls.of(capped[0])).soft_cap is None:
            return found._replace(soft_cap=capped[1])
        return cls(value, None, ())

    def rows_of(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Take these rows from the source, or from an array that has the same rows."""
        for crop in self.crops:
            array = crop(array)
        return array.reshape(*shape, array.shape[-1])


def _capped(value: Value) -> tuple[Value, float] | None:
    """Read `c * tanh(z / c)`."""
    factors = operands_of(value, "mul")
    for first, second in zip(factors, factors[::-1], strict=True):
        cap = constant(first)
        if cap and 0 < cap < float("inf") and second.aval.shape == value.aval.shape:
            for quotient in operands_of(earliest(second), "tanh"):
                parts = operands_of(quotient := earliest(quotient), "div")
                if (
                    parts
                    and constant(parts[1]) == cap
                    and parts[0].aval.shape == quotient.aval.shape
                ):
                    return parts[0], cap
    return None


class FoundHead(NamedTuple):
    """`x @ w + bias`, with `w` as it is or transposed."""

    product: Value
    x: Value
    w: Value
    is_transposed: bool
    precision: Any
    bias: View | None = None

    @classmethod
    def of(cls, logits: Value) -> "FoundHead | None":
        terms, last = operands_of(logits, "add"), logits.aval.ndim - 1
        for product, other in zip(terms, terms[::-1], strict=True):
            bias = View.of(other, [*range(-last, 1)])
            if product.aval.shape == logits.aval.shape and bias.axes == {0}:
                head = cls._of_product(earliest(product))
                return head and head._replace(bias=bias)
        return cls._of_product(logits)

    @classmethod
    def _of_product(cls, product: Value) -> "FoundHead | None":
        if not product.equation or product.equation.name != "dot_general":
            return None
        (x, w), params = product.equation.inputs, product.equation.params
        (of_x, of_w), (batch, _) = params["dimension_numbers"]
        is_plain = (
            w.aval.ndim == 2
            and (*of_x, *batch) == (x.aval.ndim - 1,)
            and all(is_usual_float(v.aval.dtype) for v in (x, w))
            and all(holds(product.aval.dtype, v.aval.dtype) for v in (x, w))
            and isinstance(params["precision"], tuple | None)
        )
        return cls(product, x, w, of_w[0] == 1, params["precision"]) if is_plain else None
