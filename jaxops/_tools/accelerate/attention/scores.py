"""Following attention's weights back, through the steps on its scores, to a product."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxops._tools.accelerate.attention.masks import Condition
from jaxops._tools.accelerate.attention.softmax import softmax_behind
from jaxops._tools.accelerate.attention.steps import (
    follows_a_product,
    number_in,
    unrounded,
    unsplit,
    where_of,
)
from jaxops._tools.accelerate.dataflow import Value
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import View


@dataclasses.dataclass
class Scores:
    """`softmax(where(visible, cap(scale * product) + biases, fill))`, as a program has it."""

    product: View
    scale: float = 1.0
    scale_array: Value | None = None
    """A further factor, which is a scalar that is known only at run time."""
    divides: bool = False
    """That scalar is a divisor."""
    soft_cap: float | None = None
    biases: list[tuple[float, View]] = dataclasses.field(default_factory=list)
    """Each with its factor."""
    visible: list[Condition] = dataclasses.field(default_factory=list)
    fills: set[float] = dataclasses.field(default_factory=set)
    has_late_bias: bool = False
    """A bias is also added to the fill."""
    zeroes_hidden: bool = False
    """The mask is applied to the weights too, so that a row which sees nothing is zero."""
    dtypes: set[Any] = dataclasses.field(default_factory=set)
    """Those that the scores pass through."""


def scores_behind(weights: View, key: Hashable) -> Scores:
    """Walk back. Meanwhile `scale` is the factor that the later steps apply to the present one."""
    view, zeroed, is_masked = softmax_behind(weights, key)
    found = Scores(view, zeroes_hidden=bool(zeroed))
    found.visible += zeroed if is_masked else []
    while not view.made_by("dot_general"):
        found.dtypes.add(view.value.aval.dtype)
        earlier = unrounded(view)
        view = _read_step(view, found) if earlier == view else earlier
    if zeroed and set(zeroed) != set(found.visible):
        raise Mismatch("its weights are dropped out, or masked in another way than its scores")
    found.product = view
    return found


def _read_step(view: View, found: Scores) -> View:
    """Note the last step of `view`, and return the scores that go into it."""
    equation = view.value.equation
    name = equation.name if equation else "argument"
    is_outermost = found.soft_cap is None and found.scale_array is None
    if is_outermost and (where := where_of(view)):
        found.has_late_bias |= bool(found.biases)
        found.visible += where[1]
        found.fills.add(where[2] * found.scale)
        return where[0]
    if is_outermost and name == "tanh":
        found.soft_cap = found.scale  # Which `scale` must then hold once more: c * tanh(c * s / c).
        return view.operands(name)[0]
    pair = unsplit(view).operands(name) if name in ("add", "sub", "mul", "div") else []
    for x, other in [pair, pair[::-1]][: 1 + (name in ("add", "mul"))] if pair else []:
        if x.axes != view.axes or not follows_a_product(x.value):
            continue
        if name in ("add", "sub"):
            if is_outermost:
                found.biases.append((found.scale if name == "add" else -found.scale, other))
                return x
        elif (factor := number_in(other.value)) is not None:
            if 0 < factor < np.inf:
                found.scale *= factor if name == "mul" else 1 / factor
                return x
        elif not other.axes and found.scale_array is None:
            found.scale_array, found.divides = other.value, name == "div"
            return x
    raise Mismatch(
        f"its scores go through a step, {name}, that is no scale, soft cap, bias or mask"
    )
