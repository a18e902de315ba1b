"""Calls of a function as a kernel, and what their derivatives and their `vmap` are.

A `FusedCall` has a kernel for its gradient too. A `KernelCall`, such as that gradient, is
differentiated through XLA.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxops._core.autodiff.linear import push_forward
from jaxops._core.autodiff.tangents import jvp_of_perturbed, perturbed, zeros_of
from jaxops._core.barriers import barrier
from jaxops._core.dtypes import is_float
from jaxops._core.jaxprs import uses
from jaxops._kernels.choice import Choice, in_formula, refusal
from jaxops._kernels.inlining import InlinedValue
from jaxops._kernels.primitive import Flat, with_rules
from jaxops._kernels.program import EXTREMES, NotAFormulaError, NothingToDoError
from jaxops._kernels.row_statistics import row_statistics
from jaxops._kernels.split import Split


@dataclasses.dataclass(frozen=True)
class KernelOptions:
    op: str
    name: str
    choice: Choice
    insists: bool
    """Whether what cannot be a kernel is refused. Otherwise it runs through XLA."""
    overwrites: int | None = None
    """The position of an argument whose memory a result of the same type may take."""
    backwards: bool = False
    has_extremes: bool = False
    """Whether some of the arguments come from a maximum or a minimum along the rows."""

    def split(self, function: Flat, types: Sequence[Any], *, may_sum: bool) -> Split:
        with in_formula(True):
            closed = jax.make_jaxpr(lambda *a: function(*a))(*types)
        if closed.effects:
            raise NotAFormulaError("has a side effect, such as a print or a check")
        return Split.of(
            closed,
            may_sum=may_sum,
            overwrites=self.overwrites,
            name=re.sub(r"\W", "", self.name, flags=re.ASCII),
            op=self.op,
            implementation=self.choice,
            backwards=self.backwards,
            rounds_products=self.has_extremes or uses(closed, EXTREMES),
        )

    def give_way(self, error: NotAFormulaError, what: str = "function") -> None:
        if self.insists and not isinstance(error, NothingToDoError):
            name = "interpret" if self.choice == "interpret" else "pallas"
            reason = f"cannot run this {what}, since it {error}; rewrite that"
            raise refusal(self.op, name, reason) from None


@dataclasses.dataclass(frozen=True, eq=False)
class KernelCall:
    options: KernelOptions
    function: Flat
    """It may sum over its rows."""
    fallback: Flat
    """The same for XLA, with the derivatives that the call should have."""

    def __call__(self, *arrays: Array) -> list[Array]:
        try:
            run = with_rules(self.options.split(self.function, arrays, may_sum=True), self, arrays)
        except NotAFormulaError as error:
            self.options.give_way(error)
            run = self.fallback
        return run(*arrays)

    @property
    def portable(self) -> Flat | None:
        return self.fallback if self.options.choice == "pallas_on_cuda" else None

    def jvp(self, arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        return jvp_of_perturbed(self.fallback, arrays, tangents)

    def pull_back(self, arrays: list[Array], wanted: list[int], g: dict[int, Array]) -> list[Array]:
        return _gradients(self.fallback, arrays, wanted, g)

    def mapped(self, vmap: Callable[..., Any], *arrays: Array) -> list[Array]:
        return KernelCall(self.options, vmap(self.function), vmap(self.fallback))(*arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class FusedCall:
    options: KernelOptions
    function: Flat
    """It takes `kept=`, as a `TracedFunction` does."""
    reused: Sequence[int]
    """The results that the gradient may start from."""

    @property
    def portable(self) -> Flat | None:
        return self.function if self.options.choice == "pallas_on_cuda" else None

    def split(self, arrays: Sequence[Array]) -> Split:
        named = dataclasses.replace(self.options, name=f"{self.options.name}_forward")
        return named.split(self.function, arrays, may_sum=False)

    def __call__(self, *arrays: Array) -> list[Array]:
        try:
            run = with_rules(self.split(arrays), self, arrays)
        except NotAFormulaError as error:
            self.options.give_way(error)
            run = self.function
        return run(*arrays)

    def jvp(self, arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = perturbed(tangents)
        results = jax.make_jaxpr(lambda *a: self.function(*a))(*arrays).out_avals
        if not moving or not any(is_float(like.dtype) for like in results):
            return self(*arrays), [None] * len(results)
        gradient = _Gradient(self, list(map(jax.typeof, arrays)), list(results), list(moving))

        def with_statistics(*arrays: Array, kept: Any = None) -> list[Array]:
            results = self.function(*arrays, kept=kept)
            return results + gradient.statistics_of(lax.stop_gradient([*arrays, *results]))

        outputs = dataclasses.replace(self, function=with_statistics)(*arrays)
        known = [*arrays, *outputs]
        saved = [known[i] for i in gradient.read] + outputs[len(results) :]
        operands = [*saved, *moving.values()]
        pushed = with_rules(gradient, gradient, operands)(*operands)
        by_result = dict(zip(gradient.g, pushed, strict=True))
        return outputs[: len(results)], list(map(by_result.get, range(len(results))))

    def pull_back(self, arrays: list[Array], wanted: list[int], g: dict[int, Array]) -> list[Array]:
        return _gradients(self.function, arrays, wanted, g)

    def mapped(self, vmap: Callable[..., Any], *arrays: Array) -> list[Array]:
        return dataclasses.replace(self, function=vmap(self.function))(*arrays)


class _Gradient:
    """The linear map from the tangents of a `FusedCall`'s arrays to those of its results.

    It takes what the forward pass saved, and then the tangents.
    """

    portable = None

    def __init__(
        self, call: FusedCall, arrays: list[Any], results: list[Any], wanted: list[int]
    ) -> None:
        """`arrays` and `results` are types. `wanted` are the places of the arrays with tangents."""
        self.call, self.types, self.count, self.wanted = call, arrays + results, len(arrays), wanted
        floats = ((i, like) for i, like in enumerate(results) if is_float(like.dtype))
        self.g = {i: like.to_tangent_aval() for i, like in floats}
        self.options = dataclasses.replace(call.options, name=f"{call.options.name}_backward")
        self.read: Sequence[int] = range(self.count)
        """The places, among the arrays and then the results, of what stays in memory for it."""
        self.kept: Sequence[int] = ()
        self.split: Split | None = None
        self.statistics: list[InlinedValue] = []
        everything, types = range(len(self.types)), [*self.types, *self.g.values()]
        try:
            plans = [
                (
                    self.options.split(
                        self._function(everything, kept, self.g), types, may_sum=True
                    ),
                    kept,
                )
                for kept in [(), call.reused][: 1 + bool(call.reused)]
            ]
        except NotAFormulaError as error:
            self.options.give_way(error, "function's gradient")
            return
        self.split, self.kept = min(plans, key=lambda plan: plan[0].bytes_read)
        self.read = [i for i in self.split.arguments if i in everything]
        self.statistics = row_statistics(
            self.split.inlined, self.split.kernel.shape, len(everything)
        )
        position = self.options.overwrites
        moved = self.read.index(position) if position in self.read else None
        self.options = dataclasses.replace(
            self.options, overwrites=moved, has_extremes=self.split.kernel.rounds_products
        )

    def statistics_of(self, known: Sequence[Array]) -> list[Array]:
        """Work them out from the call's arrays and results."""
        return self.split.inlined.evaluate(self.statistics, known, {}) if self.split else []

    def _function(self, read: Sequence[int], kept: Sequence[int], places: Iterable[int]) -> Flat:
        """Return the gradients as a function of what is read, and of g at some of the results."""

        def gradients(*given: Array) -> list[Array]:
            own = dict(zip(read, given, strict=False))
            known = [own[i] if i in own else zeros_of(like) for i, like in enumerate(self.types)]
            results = {i: known[self.count + i] for i in kept}
            function = functools.partial(self.call.function, kept=results)
            g = dict(zip(places, given[len(read) :], strict=True))
            return _gradients(function, known[: self.count], self.wanted, g)

        return gradients

    def gradients(self, saved: Sequence[Array], g: dict[int, Array]) -> list[Array]:
        """A result whose g is left out adds nothing. With zeros, it could add 0 times infinity."""
        count, function = len(self.read), self._function(self.read, self.kept, list(g))
        if self.split is None:
            return function(*barrier(list(saved)), *g.values())
        if len(g) < len(self.g) or not self.statistics:
            return KernelCall(self.options, function, function)(*saved[:count], *g.values())
        inlined, end = self.split.inlined, len(saved)

        def from_statistics(*given: Array) -> list[Array]:
            positions = [*self.read, *range(len(self.types), len(self.types) + len(g))]
            arguments = dict(zip(positions, given[:count] + given[end:], strict=True))
            known = dict(zip(self.statistics, given[count:end], strict=True))
            return inlined.evaluate(inlined.outputs, arguments, known)

        call = KernelCall(self.options, from_statistics, lambda *a: function(*a[:count], *a[end:]))
        return call(*saved, *g.values())

    def __call__(self, *operands: Array) -> list[Array]:
        saved, tangents = operands[: -len(self.wanted)], operands[-len(self.wanted) :]

        def pullback(*g: Array) -> list[Array]:
            return self.gradients(saved, dict(zip(self.g, g, strict=True)))

        return push_forward(pullback, tangents, list(self.g.values()))

    def jvp(self, arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        return jvp_of_perturbed(self, arrays, tangents)

    def pull_back(self, arrays: list[Array], wanted: list[int], g: dict[int, Array]) -> list[Array]:
        saved = arrays[: -len(self.wanted)]
        gradients = self.gradients(saved, {list(self.g)[i]: a for i, a in g.items()})
        return [gradients[i - len(saved)] for i in wanted]

    def mapped(self, vmap: Callable[..., Any], *arrays: Array) -> list[Array]:
        return vmap(self)(*arrays)


def _gradients(
    function: Flat, arrays: Sequence[Array], wanted: Sequence[int], g: dict[int, Array]
) -> list[Array]:
    def of_wanted(*values: Array) -> dict[int, Array]:
        new = dict(zip(wanted, values, strict=True))
        results = function(*(new.get(i, x) for i, x in enumerate(arrays)))
        return {i: results[i] for i in g}

    return list(jax.vjp(of_wanted, *(arrays[i] for i in wanted))[1](g))
