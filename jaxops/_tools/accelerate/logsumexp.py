"""Recognising the `logsumexp` of each row, which is also the middle of `log_softmax`."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxops._core.jaxprs import CallKind, bind, uses
from jaxops._tools.accelerate.dataflow import Dataflow, Equation, Value
from jaxops._tools.accelerate.logits import earliest, operands_of
from jaxops._tools.accelerate.original import OriginalSteps
from jaxops._tools.accelerate.views import constant, is_usual_float


def logits_of(flow: Dataflow, equation: Equation) -> Value | None:
    """Return `z`, if this step takes the logarithm in `logsumexp(z)`, or is all of it."""
    if is_logsumexp(flow, equation):
        return equation.inputs[0]
    exponent = exponent_of(equation)
    parts = operands_of(earliest(exponent), "sub") if exponent else []
    return maximum_of(parts[1]) if parts else None


def is_logsumexp(flow: Dataflow, equation: Equation) -> bool:
    """Newer JAX gives it a gradient rule. Anyone can write one, so the rule is compared too."""
    call = equation.call
    if call is None or call.kind is not CallKind.CUSTOM_JVP:
        return False
    if not (uses(call.body, ["log"]) and uses(call.body, ["reduce_max"])):  # A softmax has no log.
        return False
    aval = equation.inputs[0].aval
    if len(equation.inputs) != 1 or not aval.ndim or not is_usual_float(aval.dtype):
        return False
    keepdims = equation.outputs[0].aval.ndim == aval.ndim
    try:
        given = _steps_with_tangent(lambda z: bind(flow.jaxpr, equation.eqn, [z])[0], aval)
    except Exception:  # A rule may raise, to forbid differentiating its function.
        return False
    own: Any = functools.partial(jax.nn.logsumexp, axis=-1, keepdims=keepdims)
    for _ in range(aval.ndim):  # Each axis of rows may have come from a vmap.
        if given == _steps_with_tangent(own, aval):
            return True
        own = jax.vmap(own)
    return False


def _steps_with_tangent(function: Callable[..., Any], aval: Any) -> Hashable:
    program = jax.make_jaxpr(lambda z, t: (function(z), jax.jvp(function, (z,), (t,))))(aval, aval)
    flow = Dataflow(program, lambda call: call.body is not None)
    return OriginalSteps(flow, flow.arguments, flow.results).key()


def exponent_of(log: Equation) -> Value | None:
    """Return `x`, if this step ends `log(sum(exp(x)))` over the last axis."""
    if log.name != "log":
        return None
    value = earliest(log.inputs[0], keeps_classes=False)
    # Half precision is summed in float32 and cast back, and logsumexp takes the absolute value.
    while (inner := operands_of(value, "abs", "convert_element_type")) and is_usual_float(
        value.aval.dtype
    ):
        value = earliest(inner[0], keeps_classes=False)
    terms = along_classes(value.equation, "reduce_sum")
    return next(iter(operands_of(earliest(terms), "exp")), None) if terms else None


def maximum_of(value: Value) -> Value | None:
    """Return `z`, if this is the maximum of each of its rows, with the gradient stopped."""
    if not (inner := operands_of(earliest(value, keeps_classes=False), "stop_gradient")):
        return None
    value = earliest(inner[0], keeps_classes=False)
    cases = operands_of(value, "select_n")
    if cases and operands_of(cases[0], "is_finite") == cases[2:] and constant(cases[1]) == 0:
        value = earliest(cases[2], keeps_classes=False)
    if (pair := operands_of(value, "max")) and constant(pair[0]) == -math.inf:
        value = earliest(pair[1], keeps_classes=False)
    return along_classes(value.equation, "reduce_max")


def along_classes(equation: Equation | None, name: str) -> Value | None:
    if equation is None or equation.name != name:
        return None
    (operand,) = equation.inputs
    return operand if tuple(equation.params["axes"]) == (operand.aval.ndim - 1,) else None
