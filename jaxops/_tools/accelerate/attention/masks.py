"""Taking a mask apart into conditions, and finding the band that the constant ones allow."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from jaxops._ops.attention.band import Band
from jaxops._tools.accelerate.attention.evaluation import evaluated
from jaxops._tools.accelerate.dataflow import Value
from jaxops._tools.accelerate.views import View, constant


class Condition(NamedTuple):
    """It holds where the array is not zero, or with `negated` where it is."""

    view: View
    negated: bool = False


class KnownMask(NamedTuple):
    """A mask is false outside the band. If it `is_exact`, it is true everywhere inside."""

    band: Band
    is_exact: bool


def conditions(view: View, negated: bool = False) -> list[Condition]:
    """Return conditions that all hold exactly where the one that is given does."""
    if (number := constant(view.value)) is not None and bool(number) != negated:
        return []
    name = view.value.equation.name if view.value.equation else ""
    is_bool = view.value.aval.dtype == bool
    if name in ("and", "or", "not", "mul", "eq", "ne", "gt", "select_n", "convert_element_type"):
        first, *others = view.operands(name)
        is_against_zero = bool(others) and constant(others[0].value) == 0
        match name, negated:
            case ("and", False) | ("or", True) if is_bool:
                return conditions(first, negated) + conditions(others[0], negated)
            case "mul", False:
                return conditions(first) + conditions(others[0])
            case "select_n", False if is_against_zero and first.value.aval.dtype == bool:
                return conditions(first) + conditions(others[1])
            case "not", _ if is_bool:
                return conditions(first, not negated)
            case "eq" | "ne", _ if is_against_zero:
                return conditions(first, negated != (name == "eq"))
            case "gt", _ if is_against_zero and _is_zero_or_one(first):
                return conditions(first, negated)
            case "convert_element_type", _ if is_bool or first.value.aval.dtype == bool:
                return conditions(first, negated)
    return [Condition(view, negated)]


def _is_zero_or_one(view: View) -> bool:
    operands = view.operands("convert_element_type") or view.operands("mul")
    return view.value.aval.dtype == bool or (bool(operands) and all(map(_is_zero_or_one, operands)))


def banded(
    given: Iterable[Condition], query: Hashable, key: Hashable
) -> tuple[Band, list[Condition]]:
    """Return a band, and the conditions that it does not stand for. The labels name its axes."""
    band, left = Band(), []
    for condition in dict.fromkeys(given):
        if known := _known(condition, query, key):
            band = band.within(known.band)
        if not (known and known.is_exact):
            left.append(condition)
    return band, left


def _known(condition: Condition, query: Hashable, key: Hashable) -> KnownMask | None:
    view, negated = condition
    if not {query, key} <= view.axes:
        return None
    axes = (view.labels.index(query), view.labels.index(key))
    if view.value.fact and not negated:
        return view.value.fact if axes == _last_two_axes(view.value) else None
    if (array := evaluated(view.value)) is None:
        return None
    return known_mask(array == 0 if negated else array.astype(bool, copy=False), view, query, key)


def known_mask(visible: np.ndarray, view: View, query: Hashable, key: Hashable) -> KnownMask:
    """`visible` is a boolean array that broadcasts to the view's value."""
    axes = (view.labels.index(query), view.labels.index(key))
    queries, keys = (view.value.aval.shape[axis] for axis in axes)
    visible = np.moveaxis(visible, axes, (-2, -1))
    visible = np.broadcast_to(visible, (*visible.shape[:-2], queries, keys))
    anywhere = visible.any(tuple(range(visible.ndim - 2))) if visible.ndim > 2 else visible
    row, sees = np.arange(queries), anywhere.any(1)
    first, last = anywhere.argmax(1), keys - 1 - anywhere[:, ::-1].argmax(1)
    before, after = (int(reach.max(initial=0, where=sees)) for reach in (row - first, last - row))
    widths = np.minimum(row + after, keys - 1) - np.maximum(row - before, 0) + 1
    inside = np.maximum(widths, 0).sum() * (visible.size // anywhere.size)
    band = Band(before if before < queries - 1 else None, after if after < keys - 1 else None)
    return KnownMask(band, bool(np.count_nonzero(visible) == inside))


def fact_about(value: Value) -> KnownMask | None:
    """Say what the body of a call may know of a mask that it is given, along its last two axes."""
    if not hasattr(value.aval, "dtype") or len(axes := _last_two_axes(value)) < 2:
        return None
    view = View.of(value, range(value.aval.ndim))
    if not (_is_zero_or_one(view) or view.value.fact):
        return None
    band, left = banded(conditions(view), *axes)
    return None if band == Band() else KnownMask(band, not left)


def _last_two_axes(value: Value) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(value.aval.shape) if size != 1)[-2:]
