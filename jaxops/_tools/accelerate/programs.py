"""Rewriting a traced program, and the programs inside its calls, loops and branches."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jaxops._tools.accelerate import norm_ops
from jaxops._tools.accelerate.activations import ELEMENTWISE
from jaxops._tools.accelerate.convolutions import Conv
from jaxops._tools.accelerate.dataflow import Dataflow, Equation, Value, bind, opened
from jaxops._tools.accelerate.dense import BiasActivation, activation_after_dense
from jaxops._tools.accelerate.example_norms import ExampleNorm, ExampleSpan
from jaxops._tools.accelerate.first_order import FirstOrder, Op
from jaxops._tools.accelerate.norms import BatchNorm, find_norms
from jaxops._tools.accelerate.pools import Pool
from jaxops._tools.accelerate.report import Finding, Mismatch
from jaxops._tools.accelerate.resizes import Resize, is_a_resize
from jaxops._tools.accelerate.spans import Span, grown
from jaxops._tools.accelerate.views import LAYOUT, constant

_WINDOWED = {"conv_general_dilated": "convolution"} | {
    f"reduce_window{kind}": "pool" for kind in ("", "_max", "_min", "_sum")
}
_KINDS = _WINDOWED | {"add": "bias and activation"}
_SIGNS_OF_AN_OP = {*_WINDOWED, "sqrt", "rsqrt", "dot_general", "gather"}
_CALLS = {"jit", "scan", "remat2", "shard_map", "while", "cond"}
_BODIES = {"jaxpr", "branches", "body_jaxpr", "cond_jaxpr"}
_PARTS_OF_PATTERNS = {*LAYOUT, *ELEMENTWISE, "reduce_sum", "pad", "sqrt", "rsqrt"}
_OF_A_GRADIENT = "it is part of a gradient; accelerate the function before differentiating it"


class Rewrite:
    """A program with jaxops' ops in it, and the list of what was replaced or left."""

    def __init__(self, closed: Any) -> None:
        self._closed = closed
        self._flow = flow = Dataflow(closed, _is_small_helper)
        norms, left = find_norms(flow)
        spans = grown(flow, [norm for norm in norms if isinstance(norm, BatchNorm)])
        self.findings = [_install(flow, span, []) for span in spans]
        self.findings += [
            _install_example_norm(flow, n) for n in norms if isinstance(n, ExampleNorm)
        ]
        _provide_statistics(flow, spans)
        for equation in flow.needed():
            if equation.run is None:
                self.findings += _replace_alone(flow, equation)
        self.findings += left
        uses = flow.uses(flow.needed())
        for span in spans:
            span.forks = uses[span.result] == 2 and not span.pool

    @property
    def replaces(self) -> bool:
        return _any_replaced(self.findings)

    @property
    def fits_in_a_branch(self) -> bool:
        """JAX cannot differentiate some effects in one, or an explicitly sharded convolution."""
        values = (value for equation in self._flow.equations for value in equation.outputs)
        is_sharded = any(hasattr(v.aval, "sharding") and any(v.aval.sharding.spec) for v in values)
        return self._flow.last_effect is None and not is_sharded

    def run(self, *arguments: Any) -> list[Any]:
        return self._flow.evaluate(arguments)

    def run_original(self, *arguments: Any) -> list[Any]:
        return jax.core.eval_jaxpr(*opened(self._closed), *arguments)


def _any_replaced(findings: Sequence[Finding]) -> bool:
    return any(finding.why is None for finding in findings)


def _is_small_helper(eqn: Any) -> bool:
    """`jnp.var` and the like are jitted, and a pattern must be followed through them."""
    if eqn.primitive.name != "jit":
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    is_placed = any(isinstance(sharding, Sharding) for sharding in shardings)
    if is_placed or any((*params["in_layouts"], *params["out_layouts"])):
        return False
    return not params["compiler_options_kvs"] and all(
        inner.primitive.name in _PARTS_OF_PATTERNS
        or _may_be_a_clip(inner)
        or _is_small_helper(inner)
        for inner in params["jaxpr"].eqns
    )


def _may_be_a_clip(eqn: Any) -> bool:
    if eqn.primitive.name != "custom_jvp_call":
        return False
    return all(map(_is_small_helper, eqn.params["call_jaxpr"].eqns))


def _install(flow: Dataflow, span: Span, statistics: list[Value]) -> Finding:
    equation = span.norm.y.equation
    assert equation
    run = functools.partial(norm_ops.run, span, bool(statistics))
    flow.replace(equation.replacement(span.inputs, [span.result, *statistics], run))
    return equation.finding(span.name)


def _install_example_norm(flow: Dataflow, norm: ExampleNorm) -> Finding:
    assert norm.y.equation
    try:
        op = FirstOrder(flow, ExampleSpan.of(flow, norm), also_forward=norm.gains_forward)
    except Mismatch as mismatch:
        return norm.y.equation.finding("normalisation", str(mismatch))
    return _put_in(flow, norm.y, op)


def _provide_statistics(flow: Dataflow, spans: list[Span]) -> None:
    statistics = [[view.value for view in span.statistics] for span in spans]
    derived = flow.downstream({value for values in statistics for value in values})
    for span, values in zip(spans, statistics, strict=True):
        # An operand that is made from statistics cannot wait for the op to provide them. Any such
        # circle has an operand that comes no earlier than its own op's statistics.
        first = min((value.depth for value in values), default=0)
        if values and not any(v in derived and v.depth >= first for v in span.inputs):
            _install(flow, span, values)


def _put_in(flow: Dataflow, place: Value, op: Op) -> Finding:
    """`place` is the value whose equation gives the op its name in the report."""
    assert place.equation
    flow.replace(place.equation.replacement(op.inputs, op.outputs, op.run))
    return place.equation.finding(op.name)


def _replace_alone(flow: Dataflow, equation: Equation) -> list[Finding]:
    name = equation.name
    is_gradient = "transpose(" in equation.path or equation.params.get("differentiated")
    try:
        if op := _recognised(flow, equation):
            if is_gradient:
                raise Mismatch(_OF_A_GRADIENT)
            return [_put_in(flow, equation.outputs[0], op())]
    except Mismatch as mismatch:
        return [equation.finding(_KINDS.get(name, "resize"), str(mismatch))]
    if name in _CALLS and not is_gradient:
        is_of_interest = {*_primitives(equation.eqn)} & _SIGNS_OF_AN_OP
        return _replace_inside(flow, equation) if is_of_interest else []
    why = f"it is inside {name}, which is not rewritten"
    if name.startswith(("custom_jvp", "custom_vjp")):
        why = "it is inside a function with its own gradient rule"
    kinds = [_WINDOWED[inner] for inner in _primitives(equation.eqn) if inner in _WINDOWED]
    return [equation.finding(kind, _OF_A_GRADIENT if is_gradient else why) for kind in kinds]


def _recognised(flow: Dataflow, equation: Equation) -> Callable[[], Op] | None:
    """Return how to read an equation that looks like an op. That may yet raise a `Mismatch`."""
    kind = _WINDOWED.get(equation.name)
    if kind == "convolution":
        return lambda: Conv.of(equation)
    # A pool of a constant only counts the cells of an average's windows.
    if kind == "pool" and constant(equation.inputs[0]) is None:
        return lambda: Pool.of(flow, equation)
    if is_a_resize(equation):
        return lambda: FirstOrder(flow, Resize.of(equation))
    if activation := activation_after_dense(flow, equation):
        return lambda: FirstOrder(flow, BiasActivation.of(equation, activation))
    return None


def _primitives(eqn: Any) -> Iterator[str]:
    for body in jax.tree.leaves(eqn.params):
        for inner in getattr(body, "eqns", ()):
            yield inner.primitive.name
            yield from _primitives(inner)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Found:
    """Findings as a part of a jitted function's result, so that they are cached with its trace."""

    findings: tuple[Finding, ...]


_bodies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _rewritten(jaxpr: Any) -> Any:
    """Return an inner program's rewrite. It is kept, so that JAX traces and compiles it once."""
    original = weakref.ref(jaxpr)

    def accelerated(*arguments: Any) -> tuple[list[Any], _Found]:
        rewrite = Rewrite(original())
        return rewrite.run(*arguments), _Found(tuple(rewrite.findings))

    return _bodies.setdefault(jaxpr, jax.jit(accelerated))


def _replace_inside(flow: Dataflow, call: Equation) -> list[Finding]:
    params = call.params
    bodies = {key: value for key, value in params.items() if key in _BODIES}
    findings: list[Finding] = []

    def traced(jaxpr: Any) -> Any:
        trace = _rewritten(jaxpr).trace(*(var.aval for var in opened(jaxpr)[0].invars))
        findings.extend(trace.out_info[1].findings)
        return trace.jaxpr

    def results(*operands: Any) -> tuple[Any, ...]:
        arrays, found = _rewritten(params["jaxpr"])(*operands)
        findings[:] = found.findings
        return tuple(arrays)

    run: Callable[..., Sequence[Any]]
    with call.eqn.ctx.manager:
        if call.name == "shard_map":
            options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
            axes: Any = params.get("newly_manual_axes", params.get("manual_axes"))  # For JAX 0.7.
            run = jax.shard_map(results, axis_names=axes, **options)
            # Only in there are the body's named axes known.
            jax.make_jaxpr(run)(*(value.aval for value in call.inputs))
        elif call.name == "remat2":
            run = jax.checkpoint(results, **{key: params[key] for key in ("prevent_cse", "policy")})
            traced(params["jaxpr"])
        else:
            eqn = call.eqn.replace(params=params | jax.tree.map(traced, bodies))
            run = lambda *operands: bind(flow.jaxpr, eqn, operands)  # noqa: E731
    if _any_replaced(findings):
        # In place, so that it keeps its turn among the effects.
        call.run = lambda arrays: run(*(arrays[value] for value in call.inputs))
    return [found._replace(where=f"{call.path}/{found.where}".lstrip("/")) for found in findings]
