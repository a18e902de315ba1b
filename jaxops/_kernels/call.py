"""Calling a function as one kernel forward and one backward, or through XLA."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jaxops._core.autodiff.linear import push_forward
from jaxops._core.autodiff.mapping import mapped_with
from jaxops._core.autodiff.rule import jitted_op
from jaxops._core.autodiff.tangents import perturbed, zeros_of
from jaxops._core.barriers import barrier
from jaxops._core.compat import vary, varying_axes
from jaxops._core.dtypes import is_float
from jaxops._core.settings import Implementation, current_default, is_plain, using
from jaxops._kernels.choice import Choice, choose, in_formula, refusal
from jaxops._kernels.kernel import with_twin
from jaxops._kernels.program import NotAFormulaError
from jaxops._kernels.running import run_split
from jaxops._kernels.split import Split
from jaxops._kernels.traced import Traced, fused_dtype, largest_of


def call_fused(
    op: str,
    function: Callable[..., Any],
    arrays: Sequence[Array],
    implementation: Implementation | None,
    *,
    widens: bool = True,
) -> Any:
    """Return `function(*arrays)`. With `widens`, it computes half precision in float32."""
    decide = functools.partial(choose, op, implementation, largest_of(arrays), "float32")
    if decide(saves_passes=True, others=arrays) != "xla" and all(a.size for a in arrays):
        try:
            kernels, operands = Kernels.of(op, function, arrays, widens)
        except NotAFormulaError as error:
            if implementation is not None:
                raise _refused(op, implementation, "function", error) from None
        else:
            choice = decide(saves_passes=kernels.forward.saves_passes, others=operands)
            if choice != "xla":
                return kernels(operands, choice, insists=implementation is not None)

    with using(dataclasses.replace(current_default.value, implementation="xla")):
        traced, operands = Traced.of(function, arrays, widens)
    is_nested = fused_dtype.value is not None  # The outer function decides what is kept.
    runs_once = is_nested or is_plain() or traced.jaxpr.effects
    run = traced if runs_once else traced.keeping_little
    return traced.tree.unflatten(run(*operands))


def as_kernels(op: str, formula: Callable[..., Any]) -> Callable[..., Any]:
    """Return `formula` with a `choice=` of kernel, for an op that makes the choice itself."""

    def run(*arrays: Array | None, choice: Choice, **options: Any) -> Any:
        present, tree = jax.tree.flatten(arrays)
        kernels, operands = Kernels.of(
            op, lambda *a: formula(*jax.tree.unflatten(tree, a), **options), present
        )
        return kernels(operands, choice)

    return jitted_op(op, run)


def _refused(op: str, implementation: str, what: str, error: NotAFormulaError) -> ValueError:
    return refusal(op, implementation, f"cannot run this {what}, since it {error}; rewrite that")


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A function that can be a kernel. Its gradient is planned when it is asked for."""

    op: str
    traced: Traced
    forward: Split

    @classmethod
    def of(
        cls, op: str, function: Callable[..., Any], arrays: Sequence[Array], widens: bool = True
    ) -> tuple["Kernels", list[Array]]:
        # Under shard_map, this is what sums the gradient of a replicated argument.
        arrays = vary(list(arrays), varying_axes(arrays))
        with in_formula(True):
            traced, operands = Traced.of(function, arrays, widens)
        forward = _split(traced, operands, is_gradient=False)
        if traced.jaxpr.effects:
            raise NotAFormulaError("has a side effect, such as a print or a check")
        return cls(op, traced, forward), operands

    def __call__(self, operands: Sequence[Array], choice: Choice, *, insists: bool = False) -> Any:
        """Unless the caller `insists`, a gradient that cannot be a kernel runs through XLA."""

        @jax.custom_jvp
        def run(*operands: Array) -> list[Array]:
            results = self._run(self.forward, self.traced, "forward", choice, operands)
            return mapped_with(results, operands)

        @functools.partial(run.defjvp, symbolic_zeros=True)
        def jvp(operands: Sequence[Array], tangents: Sequence[Any]) -> Any:
            results, moving = mapped_with(run(*operands), operands), perturbed(tangents)
            floats = [i for i, y in enumerate(results) if is_float(y.dtype)]
            pushed = [zero_from_primal(y, symbolic_zeros=True) for y in results]

            def pullback(*g: Array) -> list[Array]:
                saved = (list(operands), results, dict(zip(floats, g, strict=True)))
                return self._gradients(list(moving), saved, choice, insists)

            if moving and floats:
                types = [jax.typeof(results[i]).to_tangent_aval() for i in floats]
                found = push_forward(pullback, list(moving.values()), types)
                for i, tangent in zip(floats, found, strict=True):
                    pushed[i] = tangent
            return results, pushed

        return self.traced.tree.unflatten(run(*operands))

    def _gradients(self, wanted: list[int], saved: Any, choice: Choice, insists: bool) -> Any:
        arrays, tree = jax.tree.flatten(saved)

        def gradients(reused: Sequence[int], *arrays: Array) -> list[Array]:
            operands, results, g = jax.tree.unflatten(tree, arrays)

            def of_wanted(*values: Array) -> dict[int, Array]:
                new = dict(zip(wanted, values, strict=True))
                given = (new.get(i, x) for i, x in enumerate(operands))
                outputs = self.traced(*given, kept={i: results[i] for i in reused})
                return {i: outputs[i] for i in g}

            return list(jax.vjp(of_wanted, *(operands[i] for i in wanted))[1](g))

        reused = self.traced.reused
        ways = [functools.partial(gradients, kept) for kept in ([[], reused] if reused else [[]])]
        try:
            plans = [(_split(way, arrays, is_gradient=True), way) for way in ways]
        except NotAFormulaError as error:
            if insists:
                raise _refused(self.op, choice, "function's gradient", error) from None
            return ways[0](*jax.tree.leaves((barrier(saved[0]), *saved[1:])))
        split, way = min(plans, key=lambda plan: plan[0].bytes_read)
        return self._run(split, way, "backward", choice, arrays)

    def _run(
        self, split: Split, twin: Any, direction: str, choice: Choice, arrays: Sequence[Array]
    ) -> list[Array]:
        """`twin` computes the same through XLA."""
        # An array that is passed on stays in memory between the passes, even if nothing reads it.
        read = {i: arrays[i] for i in split.arguments}
        types = [jax.typeof(a) for a in arrays]

        def launch(read: dict[int, Array]) -> list[Array]:
            implementation: Any = "interpret" if choice == "interpret" else "pallas"
            name = re.sub(r"\W", "", f"{self.op}_{direction}", flags=re.ASCII)
            return run_split(split, read, self.op, name, implementation)

        def through_xla(read: dict[int, Array]) -> list[Array]:
            return twin(*(read[i] if i in read else zeros_of(t) for i, t in enumerate(types)))

        def typed(function: Any) -> Any:
            return lambda read: mapped_with(function(read), read)

        return with_twin(typed(launch), typed(through_xla), choice)(read)


def _split(function: Callable[..., Any], arrays: Sequence[Array], *, is_gradient: bool) -> Split:
    with in_formula(True):
        closed = jax.make_jaxpr(lambda *a: function(*a))(*arrays)
    return Split.of(closed, is_gradient=is_gradient)
