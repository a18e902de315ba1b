"""Recognising an activation, by comparing its formula with what `jax.nn` traces to."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxops._core.jaxprs import CallKind, bind, calls_in
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from jaxops._ops import activations
from jaxops._ops.activation_lookup import ActivationLike
from jaxops._tools.accelerate.dataflow import Dataflow, Equation, Value
from jaxops._tools.accelerate.views import constant

Expression = Hashable
"""An elementwise formula, as nested tuples of an operation and its operands."""

ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "max", "min", "square", "integer_pow", "logistic"}
ELEMENTWISE |= {"tanh", "erfc", "gt", "ge", "lt", "and", "select_n", "convert_element_type", "copy"}
_OTHER_AT_KINKS = ("hard_tanh", "abs")  # There jaxops' gradient is not JAX's.
_KNOWN: dict[Any, Callable[..., Any]] = {
    name: row.usual
    for name, row in ACTIVATIONS.items()
    if row.usual and name not in _OTHER_AT_KINKS
}
_CLIPS = {name: usual for name, usual in _KNOWN.items() if ACTIVATIONS[name].bounds}
_MOST_STEPS = 16


class FoundActivation(NamedTuple):
    name: str
    argument: ActivationLike
    result: Value


def activation_after(flow: Dataflow, z: Value) -> FoundActivation | None:
    """Return the activation that is the only use of z."""
    terms, dtype = _terms(flow, {z: "z"}), z.aval.dtype
    for value, term in reversed(terms.items()):
        if value is z or value.aval != z.aval:
            continue
        if (found := _named(term, dtype)) and not flow.escapes(z, [value]):
            return FoundActivation(*found, value)
    return None


def _named(term: Any, dtype: Any) -> tuple[str, ActivationLike] | None:
    for name, function in _KNOWN.items():
        if term == _template(function, dtype):
            return name, name
    match term:
        case ("select_n", _, _, ("mul", _, float(slope), "z"), "z"):
            if term == _template(jax.nn.leaky_relu, dtype, slope):
                return "leaky_relu", functools.partial(activations.leaky_relu, negative_slope=slope)
    return None


def _terms(flow: Dataflow, known: dict[Value, Expression]) -> dict[Value, Expression]:
    """Add the values that follow, element by element, from the known ones and constants."""
    terms, queue = dict(known), list(known)
    for value in queue:
        for equation in value.readers:
            if (
                len(terms) > _MOST_STEPS
                or len(equation.outputs) != 1
                or equation.outputs[0] in terms
            ):
                continue
            operands = [terms.get(operand, constant(operand)) for operand in equation.inputs]
            if None not in operands and (operation := _operation(flow, equation)):
                terms[equation.outputs[0]] = (*operation, *operands)
                queue.append(equation.outputs[0])
    return terms


def _operation(flow: Dataflow, equation: Equation) -> tuple[str, Hashable] | None:
    if equation.call and equation.call.kind is CallKind.CUSTOM_JVP:
        name = _clip_name(flow, equation)
        return (name, None) if name else None
    if equation.name not in ELEMENTWISE:
        return None
    params = equation.params
    return equation.name, (equation.outputs[0].aval.dtype, params.get("y"), params.get("accuracy"))


def _clip_name(flow: Dataflow, equation: Equation) -> str | None:
    """Anyone can call a function relu, so its value and its gradient rule are both compared."""
    if equation.call is None or len(equation.inputs) != 1:
        return None
    aval, value = equation.inputs[0].aval, _result_terms(equation.call.body)
    for name, function in _CLIPS.items():
        own_value, own_rule = _clip_terms(function, aval.dtype)
        if value == own_value:
            try:
                rule = _rule_terms(lambda z: bind(flow.jaxpr, equation.eqn, [z])[0], aval)
            except Exception:  # A rule may raise, to forbid differentiating its function.
                return None
            return name if rule == own_rule else None
    return None


@functools.cache
def _clip_terms(
    function: Callable[..., Any], dtype: Any
) -> tuple[list[Expression], list[Expression]]:
    aval = jax.ShapeDtypeStruct((2,), dtype)
    call = next(calls_in(jax.make_jaxpr(function)(aval)))
    return _result_terms(call.body), _rule_terms(function, aval)


def _rule_terms(function: Callable[..., Any], aval: Any) -> list[Expression]:
    return _result_terms(jax.make_jaxpr(lambda z, t: jax.jvp(function, (z,), (t,))[1])(aval, aval))


@functools.cache
def _template(function: Callable[..., Any], dtype: Any, *options: float) -> Expression:
    traced = jax.make_jaxpr(lambda z: function(z, *options))(jax.ShapeDtypeStruct((2,), dtype))
    return _result_terms(traced)[0]


def _result_terms(closed: Any) -> list[Expression]:
    """A result that is not an elementwise formula gets a term that equals no other."""
    flow = Dataflow(closed, lambda call: call.kind in (CallKind.JIT, CallKind.FUNCTION))
    terms = _terms(flow, dict(zip(flow.arguments, "zt", strict=False)))
    has_effects = any(
        equation.eqn.effects and equation.name != "pvary" for equation in flow.equations
    )
    return [object() if has_effects else terms.get(value, object()) for value in flow.results]
