"""Recognising the softmax that makes attention's weights, with or without a gradient rule."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core.jaxprs import CallKind, bind, uses
from jaxops._tools.accelerate.attention.masks import Condition, conditions
from jaxops._tools.accelerate.attention.steps import unrounded, unsplit, where_of
from jaxops._tools.accelerate.dataflow import Dataflow, Equation
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import SplitView, View, constant

_OTHER_SOFTMAX = "its softmax is not one along the keys that subtracts each row's maximum"
_OTHER_RULE = "its softmax has a gradient rule other than JAX's"


class Softmax(NamedTuple):
    scores: View
    zeroed: list[Condition]
    """Where one of these fails, the weights are set to 0 afterwards."""
    is_masked: bool
    """There the scores also count as -inf, as in `jax.nn.softmax(where=...)`."""


def may_be_in_a_softmax(equation: Equation) -> bool:
    call = equation.call
    has_rule = call is not None and call.kind is CallKind.CUSTOM_JVP
    return equation.name == "exp" or bool(call and has_rule and uses(call.body, ["reduce_max"]))


def softmax_behind(weights: View, key: Hashable) -> Softmax:
    """`key` is the label of the axis that it must run along."""
    view, zeroed = unrounded(weights), list[Condition]()
    while masked := _masked_weights(view):
        view, zeroed = unrounded(masked[0]), zeroed + masked[1]
    equation = view.value.equation
    if equation and equation.call and may_be_in_a_softmax(equation):
        inner = _with_a_rule(view, equation, key)
        if zeroed and inner.zeroed and set(zeroed) != set(inner.zeroed):
            raise Mismatch("its weights are masked twice, in different ways")
        return inner._replace(zeroed=zeroed or inner.zeroed)
    powers, total = map(unrounded, view.operands("div") or [view, view])
    if not view.made_by("div") or not powers.made_by("exp"):
        raise Mismatch("its weights are dropped out, or changed after the softmax")
    (shifted,) = powers.operands("exp")
    if _unmasked(_reduced(total, "reduce_sum", key), zeroed, 0) != powers:
        raise Mismatch(_OTHER_SOFTMAX)
    scores, top = shifted.operands("sub") or [shifted, shifted]
    (top,) = top.operands("stop_gradient") or [top]
    top = next((x for x, floor in top.either("max") if constant(floor.value) == -np.inf), top)
    bare = _unmasked(scores, zeroed, -np.inf)
    if not bare or _unmasked(_reduced(top, "reduce_max", key), zeroed, -np.inf) != bare:
        raise Mismatch(_OTHER_SOFTMAX)
    return Softmax(bare, zeroed, bare != scores)


def _unmasked(view: View | None, mask: list[Condition], fill: float) -> View | None:
    where = where_of(view) if view and mask else None
    return where[0] if where and (set(where[1]), where[2]) == (set(mask), fill) else view


def _with_a_rule(view: View, equation: Equation, key: Hashable) -> Softmax:
    """Anyone can write a rule, so it must give `y * (t - sum(y * t))` for a tangent `t`."""
    assert equation.call
    within = equation.call.body.jaxpr

    def value_and_rule(tangent: Any, x: Any, *others: Any) -> Any:
        def call(x: Any) -> Any:
            return bind(within, equation.eqn, [x, *others])[0]

        return call(x), *jax.jvp(call, (x,), (tangent,))

    types = [value.aval for value in equation.inputs]
    try:
        program = jax.make_jaxpr(value_and_rule)(types[0], *types)
    except Exception:  # A rule may raise, to forbid differentiating its function.
        raise Mismatch(_OTHER_RULE) from None
    flow = Dataflow(program, lambda call: call.body is not None)
    value, y, dy = (SplitView.of(result, view.labels) for result in flow.results)
    found, outer = (
        softmax_behind(value, key),
        dict(zip(flow.arguments[1:], equation.inputs, strict=True)),
    )

    def bare(view: View | None) -> Any:
        return _unmasked(view, found.zeroed, 0)

    def is_centred(view: View) -> bool:
        t, mean = view.operands("sub") or [view, view]
        terms = bare(_reduced(unrounded(mean), "reduce_sum", key))
        is_tangent = bare(t) == (flow.arguments[0], found.scores.labels)
        return is_tangent and terms is not None and (y, t) in terms.either("mul")

    if (
        found.scores.value is not flow.arguments[1]
        or any(condition.view.value not in outer for condition in found.zeroed)
        or softmax_behind(y, key) != found
        or not any(a == y and is_centred(b) for a, b in bare(dy).either("mul"))
    ):
        raise Mismatch(_OTHER_RULE)
    masks = (conditions(View.of(outer[x.value], x.labels), negated) for x, negated in found.zeroed)
    scores = SplitView.of(equation.inputs[0], found.scores.labels)
    return Softmax(scores, [condition for mask in masks for condition in mask], found.is_masked)


def _masked_weights(view: View) -> tuple[View, list[Condition]] | None:
    if (where := where_of(view)) and where[2] == 0:
        return where[:2]
    for x, factor in unsplit(view).either("mul"):
        if (cast := factor.operands("convert_element_type")) and cast[0].value.aval.dtype == bool:
            return x, conditions(cast[0])
    return None


def _reduced(view: View, name: str, key: Hashable) -> View | None:
    """Return the operand of a reduction along one axis, which gets the label `key`."""
    reduction = view.made_by(name)
    if reduction is None or len(reduction.params["axes"]) != 1 or key in view.axes:
        return None
    (axis,) = reduction.params["axes"]
    return SplitView.of(reduction.inputs[0], (*view.labels[:axis], key, *view.labels[axis:]))
