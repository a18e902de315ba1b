"""Recognising a batch norm, from its result back to its input."""

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jaxops._tools.accelerate.dataflow import Dataflow, Equation, Value, depends
from jaxops._tools.accelerate.report import Finding, Mismatch
from jaxops._tools.accelerate.statistics import Batch, Names
from jaxops._tools.accelerate.views import Labels, View, check_types, constant, holds, labelled

Factor = tuple[View, int]
"""A view to the power of 1 or -1."""


class NormTerms(NamedTuple):
    """`(x - mean) / sqrt(spread) * scale + bias`, however it was bracketed."""

    x: View
    mean: View
    root: View
    """The square root of `spread`, or its reciprocal."""
    scale: View | None
    bias: View | None
    first_step: View
    """The first array of x's size on the way to the result."""

    @property
    def spread(self) -> View:
        return (self.root.operands("rsqrt") or self.root.operands("sqrt"))[0]


class BatchStatistics(NamedTuple):
    variance: View
    eps: float
    names: Names
    n_values: int


class FoundNorm(NamedTuple):
    y: Value
    formula: NormTerms
    channel: Hashable
    """The axis of y, which labels the channels in each view. `None` if there is only one."""
    batch: BatchStatistics | None
    """`None` where the statistics are fixed."""

    @property
    def labels(self) -> Labels:
        return labelled(self.y.aval.shape, range(self.y.aval.ndim))

    @property
    def channel_axis(self) -> int:
        return max(i for i, label in enumerate(self.labels) if label == self.channel)

    @property
    def statistics(self) -> list[View]:
        """The batch's mean and variance, which the op provides to their other readers."""
        return [self.formula.mean, self.batch.variance] if self.batch else []

    @property
    def exits(self) -> list[Value]:
        return [self.y, *(view.value for view in self.statistics)]


def find_norms(flow: Dataflow) -> tuple[list[FoundNorm], list[Finding]]:
    """Return the batch norms in the program's order, and the look-alikes that must stay."""
    found: dict[Value, FoundNorm] = {}
    left: dict[Value, Finding] = {}
    # Backwards, so that a whole norm is met before the same norm less its bias.
    for equation in reversed(flow.equations):
        if equation.name not in ("add", "mul", "div"):
            continue
        for formula in _formulas(
            View.of(equation.outputs[0], range(equation.outputs[0].aval.ndim))
        ):
            try:
                if formula.root.value not in found:
                    found[formula.root.value] = _checked(flow, equation, formula)
            except Mismatch as why:
                left[formula.root.value] = equation.finding("normalisation", str(why))
    return [*reversed(found.values())], [left[r] for r in reversed(left) if r not in found]


def _formulas(y: View) -> Iterator[NormTerms]:
    bias: View | None
    for product, bias in [*y.either("add"), (y, None)]:
        for factors in (*_factorings(product, 3), *_factorings(product, 2)):
            for (centred, power), *gain in itertools.permutations(factors):
                if power == 1 and (pair := centred.operands("sub")) and (parts := _gain(gain)):
                    yield NormTerms(pair[0], pair[1], *parts, bias, centred)
    # Keras computes `x * gain + (-mean * gain + bias)`.
    for product, offset in y.either("add"):
        for x, whole in product.either("mul"):
            for factors in (*_factorings(whole, 2), *_factorings(whole, 1)):
                for parts in filter(None, map(_gain, (factors, factors[::-1]))):
                    for mean, bias in _offsets(offset, whole):
                        yield NormTerms(x, mean, *parts, bias, product)


def _factorings(view: View, count: int) -> Iterator[list[Factor]]:
    if count == 1:
        yield [(view, 1)]
    elif pair := view.operands("mul") or view.operands("div"):
        sign = 1 if view.made_by("mul") else -1
        for n in range(1, count):
            for a, b in itertools.product(_factorings(pair[0], n), _factorings(pair[1], count - n)):
                yield a + [(factor, sign * power) for factor, power in b]


def _gain(factors: list[Factor]) -> tuple[View, View | None] | None:
    """Return the root and the scale, if the factors are `1 / sqrt(...)` and perhaps one more."""
    (root, power), (scale, scale_power) = [*factors, (None, 1)][:2]
    assert root is not None
    if (pair := root.operands("div")) and constant(pair[0].value) == 1:
        root, power = pair[1], -power
    is_inverse = root.made_by("rsqrt" if power == 1 else "sqrt")
    return (root, scale) if is_inverse and scale_power == 1 else None


def _offsets(offset: View, gain: View) -> Iterator[tuple[View, View | None]]:
    """Yield each mean and bias for which the offset is `bias - mean * gain`."""
    bias: View | None
    for product, bias in [*offset.either("add"), (offset, None)]:
        for negated, factor in product.either("mul"):
            if factor == gain:
                yield from ((mean, bias) for mean in negated.operands("neg"))
    if pair := offset.operands("sub"):
        yield from ((mean, pair[0]) for mean, factor in pair[1].either("mul") if factor == gain)


def _checked(flow: Dataflow, equation: Equation, formula: NormTerms) -> FoundNorm:
    y, x = equation.outputs[0], formula.x
    vectors = [*filter(None, (formula.mean, formula.spread, formula.scale, formula.bias))]
    check_types(y, x.value)
    channel, *more = set().union(*(view.axes for view in vectors)) or [None]
    norm = FoundNorm(y, formula, channel, None)
    if more or channel not in norm.labels[1:] or x.axes != set(norm.labels) - {None}:
        raise Mismatch("it does not have one mean, variance, scale and bias for each channel")
    if not holds(y.aval.dtype, x.value.aval.dtype):
        raise Mismatch("its result is narrower than its input")
    if y.varying_axes != x.value.varying_axes:
        raise Mismatch("its parameters differ between shards that share their input")
    if depends([formula.mean.value, formula.spread.value], on=_undetached(x).value):
        norm = norm._replace(batch=_batch_statistics(formula, Batch(x, channel)))
    if flow.escapes(formula.first_step.value, norm.exits):
        raise Mismatch("a value inside it has another reader")
    return norm


def _undetached(x: View) -> View:
    return next(map(_undetached, x.operands("stop_gradient")), x)


def _batch_statistics(formula: NormTerms, batch: Batch) -> BatchStatistics:
    names = batch.mean_over(formula.mean)
    if names is None:
        raise Mismatch("what it subtracts is not the plain mean of each channel")
    sums = [(a, constant(b.value)) for a, b in formula.spread.either("add")]
    for variance, eps in [*sums, (formula.spread, 0.0)]:
        if eps is not None and eps >= 0 and batch.is_variance(variance, names):
            if batch.count(names) < 2:
                raise Mismatch("each channel has only one value")
            return BatchStatistics(variance, eps, names, batch.count(names))
    raise Mismatch("it does not divide by the root of the plain variance plus a constant")
