"""Rewriting a traced program, and the programs inside its calls, loops and branches."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxops._core.jaxprs import Call, CallKind, call_of, closed, uses
from jaxops._core.platforms import by_platform
from jaxops._tools.accelerate import attention, losses, norm_ops
from jaxops._tools.accelerate.activations import ELEMENTWISE
from jaxops._tools.accelerate.convolutions import Conv
from jaxops._tools.accelerate.dataflow import Arrays, Copies, Dataflow, Equation, Value
from jaxops._tools.accelerate.dense import BiasActivation, activation_after_dense
from jaxops._tools.accelerate.example_norms import ExampleNorm, ExampleSpan
from jaxops._tools.accelerate.first_order import FirstOrder, sharing_traces
from jaxops._tools.accelerate.matching import MEASURED_PLATFORMS, Candidate, Op
from jaxops._tools.accelerate.norms import FoundBatchNorm, find_norms
from jaxops._tools.accelerate.original import OriginalSteps
from jaxops._tools.accelerate.pools import FoundPool
from jaxops._tools.accelerate.report import Finding, Mismatch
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
_SIGNS_OF_AN_OP = {*_WINDOWED, "sqrt", "rsqrt", "pow", "dot_general", "gather", "exp"}
_OF_A_GRADIENT = "it is part of a gradient; accelerate the function before differentiating it"


class Rewrite:
    """A program with jaxops' ops in it, and the list of what was replaced or left."""

    def __init__(self, program: Any, facts: Sequence[Hashable] = ()) -> None:
        self._flow = flow = Dataflow(program, _is_small_helper)
        for argument, fact in zip(flow.arguments, facts, strict=False):
            argument.fact = fact
        norms, left = find_norms(flow)
        spans = grown(flow, [norm for norm in norms if isinstance(norm, FoundBatchNorm)])
        self.findings = [_install(flow, span, []) for span in spans]
        self.findings += [
            _install_example_norm(flow, n) for n in norms if isinstance(n, ExampleNorm)
        ]
        for matcher in _MATCHERS:
            self.findings += [_tried(flow, candidate) for candidate in matcher.candidates(flow)]
        _provide_statistics(flow, spans)
        for equation in flow.needed():
            if equation.run is None:
                self.findings += _replace_alone(flow, equation)
        self.findings += left
        readers = flow.uses(flow.needed())
        for span in spans:
            span.forks = readers[span.result] == 2 and not span.pool
        self._forked = {span.result for span in spans if span.forks}

    @property
    def replaces(self) -> bool:
        return _any_replaced(self.findings)

    @classmethod
    def outermost(cls, program: Any) -> "Rewrite":
        """The program may yet be lowered for another platform, which then gets the original."""
        with sharing_traces():
            rewrite = cls(program)
        for equation in rewrite.unportable():
            with contextlib.suppress(Mismatch):
                rewrite._keep_to_measured_platforms(equation)
        return rewrite

    def unportable(self) -> list[Equation]:
        return [e for e in self._flow.needed() if e.run and not e.is_portable]

    def run(self, *arguments: Any) -> list[Any]:
        return self._flow.evaluate(arguments)

    def _keep_to_measured_platforms(self, equation: Equation) -> None:
        types = [value.aval for value in (*equation.inputs, *equation.outputs)]
        is_sharded = any(hasattr(t, "sharding") and any(t.sharding.spec) for t in types)
        if equation.has_effects or is_sharded:
            return  # JAX cannot differentiate some effects in a branch, or a sharded convolution.
        original, run = OriginalSteps(self._flow, equation.inputs, equation.outputs), equation.run
        assert run

        def as_written(arrays: Arrays) -> list[Any]:
            results = original(*(arrays[value] for value in original.inputs))
            pairs = zip(equation.outputs, results, strict=True)
            return [Copies([a, a]) if value in self._forked else a for value, a in pairs]

        def either(arrays: Arrays) -> Any:
            forms = dict.fromkeys(MEASURED_PLATFORMS, lambda: list(run(arrays)))
            return by_platform(default=lambda: as_written(arrays), **forms)

        equation.inputs, equation.run = original.inputs, either


def _any_replaced(findings: Sequence[Finding]) -> bool:
    return any(finding.why is None for finding in findings)


def _is_small_helper(call: Call) -> bool:
    """`jnp.var` and the like are jitted, and a pattern must be followed through them."""
    return call.is_plain_jit and (
        all(map(_may_be_in_a_pattern, call.body.eqns)) or losses.may_hide_a_head(call)
    )


def _may_be_in_a_pattern(eqn: Any) -> bool:
    if (call := call_of(eqn)) is None:
        return eqn.primitive.name in _PARTS_OF_PATTERNS
    if call.kind is CallKind.CUSTOM_JVP:
        return all(map(_may_be_in_a_pattern, call.body.eqns))
    return _is_small_helper(call)


def _install(flow: Dataflow, span: BatchSpan, statistics: list[Value]) -> Finding:
    equation = span.norm.y.equation
    assert equation
    run = functools.partial(norm_ops.run, span, bool(statistics))
    flow.replace(equation.replacement(span.inputs, [span.result, *statistics], run))
    return equation.finding(span.name)


def _install_example_norm(flow: Dataflow, norm: ExampleNorm) -> Finding:
    def read() -> Op:
        span = ExampleSpan.of(flow, norm)
        return FirstOrder(flow, span, gains=span.gains)

    return _tried(flow, Candidate("normalisation", norm.y, read))


def _provide_statistics(flow: Dataflow, spans: list[BatchSpan]) -> None:
    statistics = [[view.value for view in span.statistics] for span in spans]
    derived = flow.downstream({value for values in statistics for value in values})
    for span, values in zip(spans, statistics, strict=True):
        # An operand that is made from statistics cannot wait for the op to provide them. Any such
        # circle has an operand that comes no earlier than its own op's statistics.
        first = min((value.depth for value in values), default=0)
        if values and not any(v in derived and v.depth >= first for v in span.inputs):
            _install(flow, span, values)


def _tried(flow: Dataflow, candidate: Candidate) -> Finding:
    equation = candidate.place.equation
    assert equation
    try:
        if _is_gradient(equation):
            raise Mismatch(_OF_A_GRADIENT)
        op = candidate.read()
    except Mismatch as mismatch:
        return equation.finding(candidate.what, str(mismatch))
    replacement = equation.replacement(op.inputs, op.outputs, op.run)
    replacement.is_portable = isinstance(op, FirstOrder)
    flow.replace(replacement)
    return equation.finding(op.name)


def _is_gradient(equation: Equation) -> bool:
    return "transpose(" in equation.path or bool(equation.call and equation.call.is_recomputation)


def _replace_alone(flow: Dataflow, equation: Equation) -> list[Finding]:
    if read := _recognised(flow, equation):
        what = _KINDS.get(equation.name, "resize")
        return [_tried(flow, Candidate(what, equation.outputs[0], read))]
    if (call := equation.call) is None:
        return []
    if not call.programs:
        return [equation.finding("call", f"accelerate cannot look inside {call.name}")]
    if not any(uses(program, _SIGNS_OF_AN_OP) for program in call.programs):
        return []
    why = f"it is inside {call.name}, which is not rewritten"
    if _is_gradient(equation):
        why = _OF_A_GRADIENT
    elif call.has_a_rule:
        why = "it is inside a function with its own gradient rule"
    elif call.can_be_rebuilt:
        return _replace_inside(flow, equation, call)
    return [equation.finding(what, why) for what in _look_alikes(call)]


def _look_alikes(call: Call) -> Iterator[str]:
    """Name what looks like an op, in a call that stays as it is and is not one of jaxops' own."""
    for program in () if call.is_our_op else call.programs:
        names = (eqn.primitive.name for eqn in program.eqns)
        yield from (_WINDOWED[name] for name in names if name in _WINDOWED)
        flow = Dataflow(program, _is_small_helper)
        if call.kind is not CallKind.SHARD_MAP:  # The sizes of its axes are not known out here.
            norms, left = find_norms(flow)
            yield from ["normalisation"] * (len(norms) + len(left))
        yield from (c.what for matcher in _MATCHERS for c in matcher.candidates(flow))
        for equation in flow.equations:
            yield from _look_alikes(equation.call) if equation.call else ()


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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StaticFindings:
    """Findings as a part of a jitted function's result, so that they are cached with its trace."""

    findings: tuple[Finding, ...]
    is_portable: bool


_bodies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _rewritten(program: Any, facts: tuple[Hashable, ...]) -> Any:
    """Return an inner program's rewrite. It is kept, so that JAX traces and compiles it once."""
    key = program if program.consts else program.jaxpr
    original = weakref.ref(key)

    def rewritten(*arguments: Any) -> tuple[list[Any], _StaticFindings]:
        rewrite = Rewrite(closed(original()), facts)
        found = _StaticFindings(tuple(rewrite.findings), not rewrite.unportable())
        return rewrite.run(*arguments), found

    return _bodies.setdefault(key, {}).setdefault(facts, jax.jit(rewritten))


def _facts(equation: Equation, call: Call) -> tuple[Hashable, ...]:
    """A mask is often made outside the loop or the checkpoint that uses it."""
    if call.kind is CallKind.SCAN:
        unchanged = equation.inputs[: call.loop.constants]
    else:
        is_passed_whole = call.kind not in (CallKind.WHILE, CallKind.SHARD_MAP)
        unchanged = call.arguments(equation.inputs) if is_passed_whole else []
    return tuple(map(attention.fact_about, unchanged))


def _replace_inside(flow: Dataflow, equation: Equation, call: Call) -> list[Finding]:
    facts = _facts(equation, call)
    functions = [_rewritten(program, facts) for program in call.programs]
    found: list[_StaticFindings] = []

    def noted(*arguments: Any) -> list[Any]:
        arrays, own = functions[0](*arguments)
        found.append(own)
        return list(arrays)

    with equation.eqn.ctx.manager:
        if call.kind is CallKind.SHARD_MAP:  # Only in there are the body's named axes known.
            jax.make_jaxpr(call.rebuilt(flow.jaxpr, [noted]))(*(v.aval for v in equation.inputs))
        else:
            for function, program in zip(functions, call.programs, strict=True):
                found.append(function.trace(*program.in_avals).out_info[1])
        run = call.rebuilt(flow.jaxpr, functions)
    findings = [finding for own in found for finding in own.findings]
    if _any_replaced(findings):
        equation.is_portable = all(own.is_portable for own in found)
        # In place, so that it keeps its turn among the effects.
        equation.run = lambda arrays: run(*(arrays[value] for value in equation.inputs))
    return [f._replace(where=f"{equation.path}/{f.where}".lstrip("/")) for f in findings]
