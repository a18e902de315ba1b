"""Calling a function as one kernel forward and one backward, or through XLA."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxops._core.autodiff.rule import jitted_op
from jaxops._core.compat import vary, varying_axes
from jaxops._core.jaxprs import uses
from jaxops._core.settings import DEFAULTS, Implementation, current_default, using
from jaxops._kernels.choice import Choice, choose, in_formula, insists
from jaxops._kernels.primitive import with_rules
from jaxops._kernels.program import NotAFormulaError
from jaxops._kernels.rules import FusedCall, KernelOptions
from jaxops._kernels.traced import TracedFunction, in_fused_function


def call_fused(
    op: str,
    function: Callable[..., Any],
    arrays: Sequence[Array],
    implementation: Implementation | None,
) -> Any:
    """Return `function(*arrays)`."""
    largest = max(arrays, key=lambda a: a.size if isinstance(a.size, int) else float("inf"))
    decide = functools.partial(choose, op, implementation, largest, "float32", others=arrays)
    options = KernelOptions(op, op, decide(saves_passes=True), insists(implementation))
    results = _as_kernel(options, function, arrays, decide(saves_passes=False) != "xla")
    if results is not NotImplemented:
        return results

    default = current_default.value
    with using(dataclasses.replace(DEFAULTS["xla"], folding=default.folding)):
        # Within another fused function, that one decides what is widened and what is kept.
        if in_fused_function.value or default.plain:
            return function(*arrays)
        traced, operands = TracedFunction.of(function, arrays)
        if traced.gains_from_widening:
            return traced.tree.unflatten(traced.keeping_little(*operands))
        if uses(traced.jaxpr, ["mapped_with"]):  # Our ops in it have expected to be widened.
            return function(*arrays)
    return traced.tree.unflatten(jax.core.eval_jaxpr(traced.jaxpr, (), *operands))


def as_kernels(op: str, formula: Callable[..., Any], overwrites: int | None = None) -> Any:
    """Return `formula` with a `choice=` of kernel, for an op that makes the choice itself.

    `overwrites` is the place of an array whose memory a result of the same type may take.
    """

    def run(*present: Array, tree: Any, choice: Choice, **settings: Any) -> Any:
        def function(*leaves: Array) -> Any:
            return formula(*tree.unflatten(leaves), **settings)

        options = KernelOptions(op, op, choice, choice == "pallas", overwrites)
        results = _as_kernel(options, function, present)
        return function(*present) if results is NotImplemented else results

    def call(*arrays: Any, **settings: Any) -> Any:
        present, tree = jax.tree.flatten(arrays)
        return jitted(*present, tree=tree, **settings)

    jitted = jitted_op(op, run)
    return call


def _as_kernel(
    options: KernelOptions,
    function: Callable[..., Any],
    arrays: Sequence[Array],
    whatever_it_saves: bool = True,
) -> Any:
    """Return the function's results, or `NotImplemented` to leave it to XLA."""
    if options.choice == "xla":
        return NotImplemented
    # Under shard_map, this is what sums the gradient of a replicated argument.
    arrays = vary(list(arrays), varying_axes(arrays))
    with in_formula(True):
        traced, operands = TracedFunction.of(function, arrays)
    if options.overwrites is not None:
        moved = options.overwrites + len(operands) - len(arrays)
        options = dataclasses.replace(options, overwrites=moved)
    call = FusedCall(options, traced, traced.reused)
    try:
        split = call.split(operands)
        if not whatever_it_saves and not split.kernel.reduces:  # XLA needs only one pass too.
            return NotImplemented
        run = with_rules(split, call, operands)
    except NotAFormulaError as error:
        options.give_way(error)
        return NotImplemented
    return traced.tree.unflatten(run(*operands))
