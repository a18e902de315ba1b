"""Recognising the mean and the variance that a norm takes of an array."""

import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxops._core.autodiff.collectives import Names
from jaxops._core.dtypes import compute_dtype
from jaxops._tools.accelerate.axes import Part, merged, refined, size_of
from jaxops._tools.accelerate.dataflow import Equation
from jaxops._tools.accelerate.norm_terms import NormTerms
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import At, View, constant


class Statistics(NamedTuple):
    variance: View
    """Or the mean square, where no mean is subtracted."""
    eps: float
    names: Names
    n_values: int


def checked_statistics(terms: NormTerms, population: "Population") -> Statistics:
    sums = [(a, constant(b.value)) for a, b in terms.spread.either("add")]
    for view in filter(None, (terms.mean, *(variance for variance, _ in sums))):
        if view.made_by("convert_element_type") and view.value.aval.dtype.itemsize < 4:
            raise Mismatch(f"it rounds its statistics to {view.value.aval.dtype}, unlike jaxops")
    if not isinstance(population.count(()), int):
        raise Mismatch("it takes its statistics over an axis of symbolic size")
    names = population.mean_over(terms.mean) if terms.mean else ()
    if names is None:
        raise Mismatch("what it subtracts is not the plain mean")
    is_spread = population.is_variance if terms.mean else population.is_mean_square
    for variance, eps in [*sums, (terms.spread, 0.0)]:
        if eps is not None and eps >= 0 and is_spread(variance, names):
            if population.count(names) == 1:
                raise Mismatch("it takes its statistics over a single value")
            return Statistics(variance, eps, names, population.count(names))
    kind = "variance" if terms.mean else "mean square"
    raise Mismatch(f"it does not divide by the root of the plain {kind} plus a constant")


class _Summed:
    """The label of an axis that is summed over. Each is equal only to itself."""


class Population(NamedTuple):
    """An array, and the parts of its axes along which each place has statistics of its own."""

    x: View
    kept: list[Part]

    def count(self, names: Names) -> int:
        """Return the number of values that share statistics, over all parts of the named axes."""
        parts = refined(self.x.parts, self.kept)
        kept = refined(self.kept, parts)
        own = size_of(part for part in parts if part not in kept)
        return own * math.prod(map(lax.axis_size, names))

    def mean_over(self, view: View) -> Names | None:
        """If `view` is the mean, return the named axes that it is averaged over."""
        average = self._average(view)
        return average[1] if average and self._is_x(average[0]) else None

    def is_variance(self, view: View, names: Names) -> bool:
        """Accept `mean((x - mean)²)` and `mean(x²) - mean²`, perhaps rounded up to 0."""
        view = next((a for a, b in view.either("max") if constant(b.value) == 0), view)

        def is_mean(view: View) -> bool:
            return self.mean_over(view) == names

        def factors_averaged(view: View) -> list[View]:
            average = self._average(view)
            return _squared(average[0]) if average and average[1] == names else []

        if terms := view.operands("sub"):
            xs, means = factors_averaged(terms[0]), _squared(terms[1])
        else:
            deviations = [factor.operands("sub") for factor in factors_averaged(view)]
            xs, means = ([pair[i] for pair in deviations if pair] for i in range(2))
        is_square = len(xs) == len(means) == 2 and xs[0] == xs[1]
        return is_square and self._is_x(xs[0]) and all(map(is_mean, means))

    def is_mean_square(self, view: View, names: Names) -> bool:
        average = self._average(view)
        xs = _squared(average[0]) if average and average[1] == names else []
        return len(xs) == 2 and xs[0] == xs[1] and self._is_x(xs[0])

    def _is_x(self, view: View) -> bool:
        """Tell whether `view` is x with the kept parts in place, and every other summed over."""
        if view.value is not self.x.value:
            return False
        own = refined(self.x.parts, self.kept)
        kept = refined(self.kept, own)
        got = _runs(view.parts, [isinstance(part.axis, _Summed) for part in view.parts])
        return got == _runs(own, [part not in kept for part in own])

    def _average(self, view: View) -> tuple[View, Names] | None:
        """Undo sums and constant factors. Return what is left, if they come to a mean."""
        if any(isinstance(part.axis, _Summed) for part in view.parts):
            return None
        dtype = compute_dtype(self.x.value.aval.dtype)
        names: list[Hashable] = []
        divisor, terms = 1.0, 1
        while view.value is not self.x.value and (equation := view.value.equation):
            if scaled := _scaled(view):
                view, divisor = scaled[0], divisor * scaled[1]
            elif equation.name == "slice" and (labels := _before_slice(equation, view)):
                view = view.of(equation.inputs[0], labels)
            elif _is_sum(equation):
                operand = equation.inputs[equation.outputs.index(view.value)]
                named = [axis for axis in equation.params["axes"] if not _is_position(axis)]
                places = [axis for axis in equation.params["axes"] if _is_position(axis)]
                kept, shape = iter(view.labels), operand.aval.shape
                labels = [_Summed() if i in places else next(kept) for i in range(len(shape))]
                view, names = view.of(operand, labels), names + named
                terms *= math.prod(shape[i] for i in places)
            else:
                break
        distinct = tuple(sorted(set(names), key=str))
        count = self.count(distinct)
        if len(distinct) != len(names) or terms != self.count(()) or not isinstance(count, int):
            return None
        is_mean = math.isclose(divisor, count, rel_tol=float(jnp.finfo(dtype).eps))
        return (view, distinct) if is_mean else None


def _runs(parts: list[Part], summed: list[bool]) -> list[Part | int]:
    """Return the kept parts, and between them the number of values that are summed."""
    runs: list[Part | int] = []
    for is_summed, pairs in itertools.groupby(zip(parts, summed, strict=True), lambda p: p[1]):
        run = [part for part, _ in pairs]
        runs += [size_of(run)] if is_summed else merged(run)
    return runs


def _scaled(view: View) -> tuple[View, float] | None:
    """Return `(a, n)` if the view is `a / n` for a constant n."""
    if (pair := view.operands("div")) and (divisor := constant(pair[1].value)):
        return pair[0], divisor
    for operand, factor in view.either("mul"):
        if number := constant(factor.value):
            return operand, 1 / number
    return None


def _is_sum(equation: Equation) -> bool:
    is_whole = equation.params.get("axis_index_groups") is None
    return equation.name in ("reduce_sum", "psum", "psum_invariant") and is_whole


def _is_position(axis: Hashable) -> bool:
    return hasattr(axis, "__index__")


def _before_slice(equation: Equation, view: View) -> list[Hashable] | None:
    """Label the operand of a slice that takes each axis whole or at one index."""
    old, new = equation.inputs[0].aval.shape, view.value.aval.shape
    if any(size not in (1, whole) for size, whole in zip(new, old, strict=True)):
        return None
    starts = zip(view.labels, equation.params["start_indices"], strict=True)
    return [At(start) if label is None else label for label, start in starts]


def _squared(view: View) -> list[View]:
    """Return the two factors of a product, which a square has too."""
    power = view.made_by("integer_pow")
    if power and power.params["y"] == 2:
        return view.operands("integer_pow") * 2
    return view.operands("square") * 2 or view.operands("mul")
