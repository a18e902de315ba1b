"""Rewriting a traced program, and the programs inside its calls, loops and branches."""

import contextlib
import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from jaxops._core.jaxprs import Call, CallKind, closed, uses
from jaxops._core.platforms import by_platform
from jaxops._tools.accelerate import attention, patterns
from jaxops._tools.accelerate.dataflow import Arrays, Copies, Dataflow, Equation
from jaxops._tools.accelerate.first_order import sharing_traces
from jaxops._tools.accelerate.matching import MEASURED_PLATFORMS
from jaxops._tools.accelerate.original import OriginalSteps
from jaxops._tools.accelerate.report import Finding, Mismatch


class _Surroundings(NamedTuple):
    """What a program's rewrite must know about the calls around it."""

    facts: tuple[Hashable, ...] = ()
    """About its first arguments. A mask is often made outside the loop that uses it."""
    is_in_loop: bool = False
    """A scan stores what its gradient needs, with no checkpoint in between."""

    def inside(self, equation: Equation, call: Call) -> "_Surroundings":
        if call.kind is CallKind.SCAN:
            unchanged = equation.inputs[: call.loop.constants]
        else:
            is_passed_whole = call.kind not in (CallKind.WHILE, CallKind.SHARD_MAP)
            unchanged = call.arguments(equation.inputs) if is_passed_whole else []
        stays_in_loop = self.is_in_loop and call.kind is not CallKind.CHECKPOINT
        facts = tuple(map(attention.fact_about, unchanged))
        return _Surroundings(facts, stays_in_loop or call.kind is CallKind.SCAN)


class Rewrite:
    """A program with jaxops' ops in it, and the list of what was replaced or left."""

    def __init__(self, program: Any, surroundings: _Surroundings) -> None:
        self._flow = flow = Dataflow(program, patterns.is_small_helper)
        for argument, fact in zip(flow.arguments, surroundings.facts, strict=False):
            argument.fact = fact
        self.findings, spans = patterns.replace_patterns(flow, surroundings.is_in_loop)
        for equation in (e for e in flow.needed() if e.run is None):
            if findings := patterns.replace_alone(flow, equation):
                self.findings += findings
            elif equation.call:
                self.findings += _look_inside(flow, equation, equation.call, surroundings)
        readers = flow.uses(flow.needed())
        for span in spans:
            span.forks = readers[span.result] == 2 and not span.pool
        self._forked = {span.result for span in spans if span.forks}

    @classmethod
    def outermost(cls, program: Any) -> "Rewrite":
        """The program may yet be lowered for another platform, which then gets the original."""
        with sharing_traces():
            rewrite = cls(program, _Surroundings())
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


def _look_inside(
    flow: Dataflow, equation: Equation, call: Call, surroundings: _Surroundings
) -> list[Finding]:
    if not call.programs:
        return [equation.finding("call", f"accelerate cannot look inside {call.name}")]
    if not any(uses(program, patterns.SIGNS_OF_AN_OP) for program in call.programs):
        return []
    why = f"it is inside {call.name}, which is not rewritten"
    if patterns.is_gradient(equation):
        why = patterns.OF_A_GRADIENT
    elif call.has_a_rule:
        why = "it is inside a function with its own gradient rule"
    elif call.can_be_rebuilt:
        return _replace_inside(flow, equation, call, surroundings.inside(equation, call))
    return [equation.finding(what, why) for what in patterns.look_alikes(call)]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StaticFindings:
    """Findings as a part of a jitted function's result, so that they are cached with its trace."""

    findings: tuple[Finding, ...]
    is_portable: bool


_bodies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _rewritten(program: Any, surroundings: _Surroundings) -> Any:
    """Return an inner program's rewrite. It is kept, so that JAX traces and compiles it once."""
    key = program if program.consts else program.jaxpr
    original = weakref.ref(key)

    def rewritten(*arguments: Any) -> tuple[list[Any], _StaticFindings]:
        rewrite = Rewrite(closed(original()), surroundings)
        found = _StaticFindings(tuple(rewrite.findings), not rewrite.unportable())
        return rewrite.run(*arguments), found

    return _bodies.setdefault(key, {}).setdefault(surroundings, jax.jit(rewritten))


def _replace_inside(
    flow: Dataflow, equation: Equation, call: Call, surroundings: _Surroundings
) -> list[Finding]:
    functions = [_rewritten(program, surroundings) for program in call.programs]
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
    if any(finding.why is None for finding in findings):
        equation.is_portable = all(own.is_portable for own in found)
        # In place, so that it keeps its turn among the effects.
        equation.run = lambda arrays: run(*(arrays[value] for value in equation.inputs))
    return [f._replace(where=f"{equation.path}/{f.where}".lstrip("/")) for f in findings]
