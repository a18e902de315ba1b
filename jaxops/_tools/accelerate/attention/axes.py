"""Which axes of two products are attention's batch, heads, positions and features."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._tools.accelerate.dataflow import Arrays, Equation
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import Labels, View, arranged, labelled

FEATURE, VALUE_FEATURE = "feature", "value's feature"


def second_product(product: Equation, side: int) -> tuple[View, View, Labels, Hashable] | None:
    """Label the product whose operand `side` may be weights, by the numbers of their axes.

    Return the weights, the values, the labels of the result, and that of the keys' axis.
    """
    summed, shared = product.params["dimension_numbers"]
    weights, values = product.inputs[side], product.inputs[1 - side]
    paired = dict(
        zip((*summed[1 - side], *shared[1 - side]), (*summed[side], *shared[side]), strict=True)
    )
    own = [i for i, size in enumerate(values.aval.shape) if i not in paired and size != 1]
    if len(summed[side]) != 1 or len(own) > 1:
        return None
    labels: list[Sequence[Hashable]] = [range(weights.aval.ndim)] * 2
    labels[1 - side] = [paired.get(i, VALUE_FEATURE) for i in range(values.aval.ndim)]
    result = [labels[0][i] for i in shared[0]]
    for operand in (0, 1):
        result += [labels[operand][i] for i in _free_axes(product, operand)]
    return (
        View.of(weights, labels[side]),
        View.of(values, labels[1 - side]),
        labelled(product.outputs[0].aval.shape, result),
        summed[side][0],
    )


def first_product(view: View, key: Hashable) -> tuple[View, View]:
    """Return the queries and the keys of the product that made `view`."""
    product = view.value.equation
    assert product
    summed, shared = product.params["dimension_numbers"]
    if len(summed[0]) != 1:
        raise Mismatch("its first product does not sum over one axis of features")
    free, operands = iter(view.labels[len(shared[0]) :]), []
    for side, value in enumerate(product.inputs):
        labels: dict[int, Hashable] = dict(zip(shared[side], view.labels, strict=False))
        labels |= {axis: next(free) for axis in _free_axes(product, side)}
        operands.append(View.of(value, [labels.get(i, FEATURE) for i in range(value.aval.ndim)]))
    q, k = sorted(operands, key=lambda operand: key in operand.axes)
    if key in q.axes or key not in k.axes:
        raise Mismatch("its softmax does not run along the positions of the keys")
    return q, k


def _free_axes(product: Equation, side: int) -> list[int]:
    summed, shared = product.params["dimension_numbers"]
    rank = product.inputs[side].aval.ndim
    return [axis for axis in range(rank) if axis not in (*summed[side], *shared[side])]


class AttentionAxes(NamedTuple):
    """The labels that go into each of the op's axes."""

    batch: Labels
    heads: Labels
    """Those of the keys. The queries also have `group`."""
    group: Labels
    query: Hashable
    key: Hashable
    sizes: dict[Hashable, Any]

    @classmethod
    def of(cls, q: View, k: View, v: View, key: Hashable, shape: Sequence[int]) -> "AttentionAxes":
        """`shape` is the weights'. Any choice would be right; this one keeps the usual layout."""
        sizes: dict[Hashable, Any] = {axis: n for axis, n in enumerate(shape) if n != 1}
        if not all(x.axes <= {*sizes, FEATURE, VALUE_FEATURE} for x in (q, k)):
            raise Mismatch("its scores are reshaped in a way that joins two axes")
        shared = [x for x in dict.fromkeys((*k.labels, *v.labels)) if x in sizes and x != key]
        own = [x for x in sizes if x not in (*shared, key)]
        if not own or FEATURE not in q.axes & k.axes or VALUE_FEATURE not in v.axes:
            raise Mismatch("it has only one query or one feature")
        query = max(own, key=sizes.__getitem__)
        for x, label in (q, FEATURE), (v, VALUE_FEATURE):
            sizes[label] = x.value.aval.shape[x.labels.index(label)]
        is_batch = len(shared) == 1 and k.labels[0] == shared[0]
        batch, heads = (shared, []) if is_batch else (shared[:-1], shared[-1:])
        return cls((*batch,), (*heads,), tuple(x for x in own if x != query), query, key, sizes)

    @property
    def of_queries(self) -> list[Labels]:
        return [self.batch, (self.query,), self.heads + self.group, (FEATURE,)]

    @property
    def of_keys(self) -> list[Labels]:
        return [self.batch, (self.key,), self.heads, (FEATURE,)]

    @property
    def of_values(self) -> list[Labels]:
        return [self.batch, (self.key,), self.heads, (VALUE_FEATURE,)]

    @property
    def of_scores(self) -> list[Labels]:
        return [self.batch, self.heads + self.group, (self.query,), (self.key,)]

    def read(self, view: View, arrays: Arrays, groups: list[Labels], *, repeat: bool) -> Array:
        """Give an array an axis for each group. Without `repeat`, one that it lacks has size 1."""
        parts = view.parts
        array = jnp.reshape(arrays[view.value], [part.size for part in parts])
        labels = tuple(part.axis for part in parts)
        groups = [group if repeat or {*group} & {*labels} else () for group in groups]
        wanted = sum(groups, ())
        array = arranged(array, labels, wanted, [self.sizes[x] for x in wanted])
        return array.reshape([math.prod(self.sizes[x] for x in group) for group in groups])

    def restored(self, y: Array, labels: Labels, shape: Sequence[int]) -> Array:
        """Lay the op's result out as the second product did."""
        own = (*self.batch, self.query, *self.heads, *self.group, VALUE_FEATURE)
        return arranged(y.reshape([self.sizes[x] for x in own]), own, labels, shape)
