"""Finding every pattern in one program, and putting its op in."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxops._core.jaxprs import Call, CallKind, call_of
from jaxops._tools.accelerate import attention, losses
from jaxops._tools.accelerate.activations import ELEMENTWISE
from jaxops._tools.accelerate.convolutions import Conv
from jaxops._tools.accelerate.dataflow import Dataflow, Equation, Value
from jaxops._tools.accelerate.dense import BiasActivation, activation_after_dense
from jaxops._tools.accelerate.example_norm_ops import example_norm_op
from jaxops._tools.accelerate.example_norms import ExampleNorm
from jaxops._tools.accelerate.first_order import FirstOrder
from jaxops._tools.accelerate.matching import Candidate, Op, why_no_kernel_in
from jaxops._tools.accelerate.norm_ops import BatchNormOp
from jaxops._tools.accelerate.norms import FoundBatchNorm, find_norms
from jaxops._tools.accelerate.pools import FoundPool
from jaxops._tools.accelerate.report import Finding, Mismatch, NoKernel, asks_about_kernels
from jaxops._tools.accelerate.resizes import Resize, is_a_resize
from jaxops._tools.accelerate.spans import BatchSpan, grown
from jaxops._tools.accelerate.views import LAYOUT, constant

_MATCHERS = (attention, losses)
_WINDOWED = {"conv_general_dilated": "convolution"} | {
    f"reduce_window{kind}": "pool" for kind in ("", "_max", "_min", "_sum")
}
_KINDS = _WINDOWED | {"add": "bias and activation"}
_PARTS_OF_PATTERNS = {*LAYOUT, *ELEMENTWISE, "reduce_sum", "pad", "sqrt", "rsqrt", "pow"}
_PARTS_OF_PATTERNS |= losses.PRIMITIVES | attention.PRIMITIVES
SIGNS_OF_AN_OP = {*_WINDOWED, "sqrt", "rsqrt", "pow", "dot_general", "gather", "exp"}
OF_A_GRADIENT = "it is part of a gradient; accelerate the function before differentiating it"


def replace_patterns(flow: Dataflow, is_in_loop: bool) -> tuple[list[Finding], list[BatchSpan]]:
    """Put in the ops of several equations. Return the findings, and the batch norms."""
    norms, left = find_norms(flow)
    spans = grown(flow, [norm for norm in norms if isinstance(norm, FoundBatchNorm)])
    findings = [f for span in spans for f in _put_in(flow, span.norm.y, BatchNormOp(span))]
    for norm in norms:
        if isinstance(norm, ExampleNorm):
            read = functools.partial(example_norm_op, flow, norm, is_in_loop)
            findings += _tried(flow, Candidate("normalisation", norm.y, read))
    for matcher in _MATCHERS:
        findings += [f for candidate in matcher.candidates(flow) for f in _tried(flow, candidate)]
    _provide_statistics(flow, spans)
    return findings + left, spans


def replace_alone(flow: Dataflow, equation: Equation) -> list[Finding]:
    """Put in the op that one equation begins, if it looks like one."""
    if (read := _recognised(flow, equation)) is None:
        return []
    return _tried(flow, Candidate(_KINDS.get(equation.name, "resize"), equation.outputs[0], read))


def is_small_helper(call: Call) -> bool:
    """`jnp.var` and the like are jitted, and a pattern must be followed through them."""
    return call.is_plain_jit and (
        all(map(_may_be_in_a_pattern, call.body.eqns)) or losses.may_hide_a_head(call)
    )


def _may_be_in_a_pattern(eqn: Any) -> bool:
    if (call := call_of(eqn)) is None:
        return eqn.primitive.name in _PARTS_OF_PATTERNS
    if call.kind is CallKind.CUSTOM_JVP:
        return all(map(_may_be_in_a_pattern, call.body.eqns))
    return is_small_helper(call)


def _provide_statistics(flow: Dataflow, spans: list[BatchSpan]) -> None:
    statistics = [[view.value for view in span.statistics] for span in spans]
    derived = flow.downstream({value for values in statistics for value in values})
    for span, values in zip(spans, statistics, strict=True):
        # An operand that is made from statistics cannot wait for the op to provide them. Any such
        # circle has an operand that comes no earlier than its own op's statistics.
        first = min((value.depth for value in values), default=0)
        if values and not any(v in derived and v.depth >= first for v in span.inputs):
            _put_in(flow, span.norm.y, BatchNormOp(span, values))


def _tried(flow: Dataflow, candidate: Candidate) -> list[Finding]:
    equation = candidate.place.equation
    assert equation
    try:
        if is_gradient(equation):
            raise Mismatch(OF_A_GRADIENT)
        op = candidate.read()
    except Mismatch as mismatch:
        return [equation.finding(candidate.what, str(mismatch))]
    return _put_in(flow, candidate.place, op)


def _put_in(flow: Dataflow, place: Value, op: Op) -> list[Finding]:
    assert place.equation
    replacement = place.equation.replacement(op.inputs, op.outputs, op.run)
    replacement.is_portable = isinstance(op, FirstOrder)
    flow.replace(replacement)
    finding = place.equation.finding(op.name)
    inner = op.op if isinstance(op, FirstOrder) else op
    reason = asks_about_kernels.value and why_no_kernel_in(inner)
    return [finding, NoKernel(finding.what, finding.where, reason)] if reason else [finding]


def is_gradient(equation: Equation) -> bool:
    return "transpose(" in equation.path or bool(equation.call and equation.call.is_recomputation)


def look_alikes(call: Call) -> Iterator[str]:
    """Name what looks like an op, in a call that stays as it is and is not one of jaxops' own."""
    for program in () if call.is_our_op else call.programs:
        names = (eqn.primitive.name for eqn in program.eqns)
        yield from (_WINDOWED[name] for name in names if name in _WINDOWED)
        flow = Dataflow(program, is_small_helper)
        if call.kind is not CallKind.SHARD_MAP:  # The sizes of its axes are not known out here.
            norms, left = find_norms(flow)
            yield from ["normalisation"] * (len(norms) + len(left))
        yield from (c.what for matcher in _MATCHERS for c in matcher.candidates(flow))
        for equation in flow.equations:
            yield from look_alikes(equation.call) if equation.call else ()


def _recognised(flow: Dataflow, equation: Equation) -> Callable[[], Op] | None:
    """Return how to read an equation that looks like an op. That may yet raise a `Mismatch`."""
    kind = _WINDOWED.get(equation.name)
    if kind == "convolution":
        return lambda: Conv.of(equation)
    # A pool of a constant only counts the cells of an average's windows.
    if kind == "pool" and constant(equation.inputs[0]) is None:
        return lambda: FoundPool.of(flow, equation)
    if is_a_resize(equation):
        return lambda: FirstOrder(flow, Resize.of(equation))
    if activation := activation_after_dense(flow, equation):
        return lambda: FirstOrder(flow, BiasActivation.of(equation, activation))
    return None
