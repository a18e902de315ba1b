"""Rewriting a traced program, and the programs inside its calls, loops and branches."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jaxops._tools.accelerate import norm_ops
from jaxops._tools.accelerate.activations import ELEMENTWISE
from jaxops._tools.accelerate.convolutions import Conv
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Equation, bind, opened
from jaxops._tools.accelerate.norms import find_norms
from jaxops._tools.accelerate.pools import Pool
from jaxops._tools.accelerate.report import Finding, Mismatch
from jaxops._tools.accelerate.spans import Span, grown
from jaxops._tools.accelerate.views import LAYOUT, constant

_WINDOWED = {"conv_general_dilated": "convolution"} | {
    f"reduce_window{kind}": "pool" for kind in ("", "_max", "_min", "_sum")
}
_CALLS = {"jit", "scan", "remat2", "shard_map", "while", "cond"}
_BODIES = {"jaxpr", "branches", "body_jaxpr", "cond_jaxpr"}
_PARTS_OF_PATTERNS = {*LAYOUT, *ELEMENTWISE, "reduce_sum", "pad", "sqrt", "rsqrt"}
_OF_A_GRADIENT = "it is part of a gradient; accelerate the function before differentiating it"


def rewritten(closed: Any, arguments: Sequence[Any], findings: list[Finding]) -> list[Any]:
    """Run a program with jaxops' ops in it, and add what was replaced or left to `findings`."""
    graph = Dataflow(closed, _is_small_helper)
    norms, left = find_norms(graph)
    spans = grown(graph, norms)
    for span in spans:
        findings.append(_install(graph, span))
    for node in graph.needed():
        if node.run is None:
            _replace_alone(graph, node, findings)
    findings += left
    uses = graph.uses(graph.needed())
    for span in spans:
        span.forks = uses[span.result] == 2 and not span.pool
    return graph.evaluate(arguments)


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


def _install(graph: Dataflow, span: Span) -> Finding:
    statistics = [view.value for view in span.statistics]
    # An operand that is made from the statistics cannot wait for the op to provide them.
    statistics = [] if graph.depends(span.inputs, on=statistics) else statistics
    node, run = span.norm.y.node, functools.partial(norm_ops.run, span, bool(statistics))
    assert node
    graph.replace(node.replacement(span.inputs, [span.result, *statistics], run))
    return node.finding(span.name)


def _replace_alone(graph: Dataflow, node: Equation, findings: list[Finding]) -> None:
    is_gradient = "transpose(" in node.path or node.params.get("differentiated")
    if node.name in _WINDOWED:
        if _WINDOWED[node.name] == "pool" and constant(node.inputs[0]) is not None:
            return  # It only counts the cells of an average's windows.
        try:
            if is_gradient:
                raise Mismatch(_OF_A_GRADIENT)
            op = Pool.of(graph, node) if _WINDOWED[node.name] == "pool" else Conv.of(node)
        except Mismatch as mismatch:
            findings.append(node.finding(_WINDOWED[node.name], str(mismatch)))
        else:
            graph.replace(node.replacement(op.inputs, node.outputs, op.run))
            findings.append(node.finding(op.name))
    elif node.name in _CALLS and not is_gradient:
        if {*_primitives(node.eqn)} & {*_WINDOWED, "sqrt", "rsqrt"}:
            # In place, so that it keeps its turn among the effects.
            node.run = functools.partial(_run_call, graph, node, findings)
    else:
        why = f"it is inside {node.name}, which is not rewritten"
        if node.name.startswith(("custom_jvp", "custom_vjp")):
            why = "it is inside a function with its own gradient rule"
        kinds = [_WINDOWED[name] for name in _primitives(node.eqn) if name in _WINDOWED]
        findings += [node.finding(kind, _OF_A_GRADIENT if is_gradient else why) for kind in kinds]


def _primitives(eqn: Any) -> Iterator[str]:
    for body in jax.tree.leaves(eqn.params):
        for inner in getattr(body, "eqns", ()):
            yield inner.primitive.name
            yield from _primitives(inner)


class _Body:
    """An inner program's rewrite. It is kept, so that JAX traces and compiles it only once."""

    def __init__(self, jaxpr: Any) -> None:
        findings: list[Finding] = []
        original = weakref.ref(jaxpr)

        def accelerated(*arguments: Any) -> list[Any]:
            findings.clear()
            return rewritten(original(), arguments, findings)

        self.findings, self.function = findings, jax.jit(accelerated)


_bodies: weakref.WeakKeyDictionary[Any, _Body] = weakref.WeakKeyDictionary()


def _run_call(
    graph: Dataflow, node: Equation, findings: list[Finding], arrays: Arrays
) -> Sequence[Any]:
    params, operands = node.params, [arrays[value] for value in node.inputs]
    inner = {key: value for key, value in params.items() if key in _BODIES}
    jaxprs = jax.tree.leaves(inner)
    bodies = {jaxpr: _bodies.setdefault(jaxpr, _Body(jaxpr)) for jaxpr in jaxprs}
    function = bodies[jaxprs[0]].function
    results: Sequence[Any]
    if node.name == "shard_map":
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        axes: Any = params.get("newly_manual_axes", params.get("manual_axes"))  # As JAX 0.7 has it.
        results = jax.shard_map(lambda *a: tuple(function(*a)), axis_names=axes, **options)(
            *operands
        )
    elif node.name == "remat2":
        options = {name: params[name] for name in ("prevent_cse", "policy")}
        results = jax.checkpoint(function, **options)(*operands)
    else:

        def traced(jaxpr: Any) -> Any:
            return bodies[jaxpr].function.trace(*(v.aval for v in opened(jaxpr)[0].invars)).jaxpr

        eqn = node.eqn.replace(params=params | jax.tree.map(traced, inner))
        results = bind(graph.jaxpr, eqn, operands)
    for finding in (finding for body in bodies.values() for finding in body.findings):
        findings.append(finding._replace(where=f"{node.path}/{finding.where}".lstrip("/")))
    return results
