"""Recognising the mean and the variance of each channel of an array."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import compute_dtype
from jaxops._tools.accelerate.dataflow import Equation
from jaxops._tools.accelerate.views import At, View, constant

Names = tuple[Hashable, ...]


class _Summed:
    """The label of an axis that is summed over. Each is equal only to itself."""


class Batch(NamedTuple):
    """An array, and the label of its channels."""

    x: View
    channel: Hashable

    def count(self, names: Names) -> int:
        """Return the number of values in a channel, over all parts of the named axes."""
        sizes = zip(self.x.value.aval.shape, self.x.labels, strict=True)
        own = math.prod(size for size, label in sizes if label != self.channel)
        return own * math.prod(map(lax.axis_size, names))

    def mean_over(self, view: View) -> Names | None:
        """If `view` is each channel's mean, return the named axes that it is pooled over."""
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

    def _is_x(self, view: View) -> bool:
        """Tell whether `view` is x with its channels in place, and every other axis summed over."""
        return view.value is self.x.value and all(
            label == own if own in (None, self.channel) else isinstance(label, _Summed)
            for label, own in zip(view.labels, self.x.labels, strict=True)
        )

    def _average(self, view: View) -> tuple[View, Names] | None:
        """Undo sums and constant factors. Return what is left, if they come to a channel's mean."""
        if any(isinstance(label, _Summed) for label in view.labels):
            return None
        dtype = compute_dtype(self.x.value.aval.dtype)
        names: list[Hashable] = []
        divisor, terms = 1.0, 1
        while view.value is not self.x.value and (equation := view.value.equation):
            if scaled := _scaled(view):
                view, divisor = scaled[0], divisor * scaled[1]
            elif equation.name == "slice" and (labels := _before_slice(equation, view)):
                view = View.of(equation.inputs[0], labels)
            elif _is_sum(equation):
                operand = equation.inputs[equation.outputs.index(view.value)]
                named = [axis for axis in equation.params["axes"] if not _is_position(axis)]
                places = [axis for axis in equation.params["axes"] if _is_position(axis)]
                kept, shape = iter(view.labels), operand.aval.shape
                labels = [_Summed() if i in places else next(kept) for i in range(len(shape))]
                view, names = View.of(operand, labels), names + named
                terms *= math.prod(shape[i] for i in places)
            else:
                break
        pooled = tuple(sorted(set(names), key=str))
        count = self.count(pooled)
        if len(pooled) != len(names) or terms != self.count(()) or not isinstance(count, int):
            return None
        is_mean = math.isclose(divisor, count, rel_tol=float(jnp.finfo(dtype).eps))
        return (view, pooled) if is_mean else None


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
