"""Reading a value as the result of a norm, in each way that its formula allows."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxops._tools.accelerate.views import View, constant

Factor = tuple[View, int]
"""A view to the power of 1 or -1."""


class NormTerms(NamedTuple):
    """`(x - mean) / sqrt(spread) * scale + bias`, however it was bracketed."""

    x: View
    mean: View | None
    """`None` where nothing is subtracted."""
    root: View
    """The square root of `spread`, or its reciprocal."""
    scale: View | None
    bias: View | None
    first_step: View | None
    """The first array of x's size on the way to the result, after the mean is subtracted."""

    @property
    def spread(self) -> View:
        assert self.root.value.equation
        return self.root.operands(self.root.value.equation.name)[0]


def readings(y: View) -> Iterator[NormTerms]:
    for (centred, power), gain, bias in _products(y):
        if power == 1 and (pair := centred.operands("sub")):
            yield NormTerms(pair[0], pair[1], *gain, bias, centred)
    # Keras computes `x * gain + (-mean * gain + bias)`.
    for product, offset in y.either("add"):
        for x, whole in product.either("mul"):
            for factors in (*_factorings(whole, 2), *_factorings(whole, 1)):
                for parts in filter(None, map(_gain, (factors, factors[::-1]))):
                    for mean, bias in _offsets(offset, whole):
                        yield NormTerms(x, mean, *parts, bias, product)


def uncentred_readings(y: View) -> Iterator[NormTerms]:
    for (x, power), gain, bias in _products(y):
        if power == 1:
            yield NormTerms(x, None, *gain, bias, None)


def _products(y: View) -> Iterator[tuple[Factor, tuple[View, View | None], View | None]]:
    """Yield each factor, root and scale, and bias for which y is `factor * gain + bias`."""
    bias: View | None
    for product, bias in [*y.either("add"), (y, None)]:
        for factors in (*_factorings(product, 3), *_factorings(product, 2)):
            for factor, *rest in itertools.permutations(factors):
                if gain := _gain(rest):
                    yield factor, gain, bias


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
    elif (reciprocal := root.made_by("integer_pow")) and reciprocal.params["y"] == -1:
        root, power = root.operands("integer_pow")[0], -power
    return (root, scale) if _exponent(root) == -power / 2 and scale_power == 1 else None


def _exponent(root: View) -> float | None:
    if pair := root.operands("pow"):
        return constant(pair[1].value)
    return 0.5 if root.made_by("sqrt") else -0.5 if root.made_by("rsqrt") else None


def _offsets(offset: View, gain: View) -> Iterator[tuple[View, View | None]]:
    """Yield each mean and bias for which the offset is `bias - mean * gain`."""
    bias: View | None
    for product, bias in [*offset.either("add"), (offset, None)]:
        for negated, factor in product.either("mul"):
            if factor == gain:
                yield from ((mean, bias) for mean in negated.operands("neg"))
    if pair := offset.operands("sub"):
        yield from ((mean, pair[0]) for mean, factor in pair[1].either("mul") if factor == gain)
