"""Turning a trained model into one that only predicts."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, overload

from jaxops._core import checks
from jaxops._ops.int8 import Calibrated, Int8Weight, Quantized
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.convolution import ConvLayer
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm
from jaxops.nn.layers.parts import parts, walk
from jaxops.nn.transforms import int8_rules, reports, surgery
from jaxops.nn.transforms.freezing import Model, thaw_all
from jaxops.nn.transforms.int8_search import Examples, by_measure
from jaxops.nn.transforms.norm_folding import fold_all
from jaxops.nn.transforms.reports import InferenceReport, Int8Report
from jaxops.nn.transforms.rounding import weight_shape

_OP = "for_inference"
_LEFT_OUT = "left out"
_UNFOLDED = (
    "only an nn.BatchNorm is folded, into a plain convolution or dense layer that runs straight "
    "into it in a ConvNorm, a Sequential or a block"
)


@overload
def for_inference(
    model: Model,
    state: Any,
    int8: bool = False,
    *,
    leave_out: Callable[[Model], Any] | None = None,
    report: Literal[False] = False,
) -> tuple[Model, Any]: ...
@overload
def for_inference(
    model: Model,
    state: Any,
    int8: bool = False,
    *,
    leave_out: Callable[[Model], Any] | None = None,
    report: Literal[True],
) -> tuple[Model, Any, InferenceReport]: ...
@overload
def for_inference(
    model: Model,
    state: Any,
    int8: bool,
    *,
    leave_out: Callable[[Model], Any] | None = None,
    examples: Any,
    tolerance: float = 0.02,
) -> tuple[Model, Any, Int8Report]: ...
def for_inference(
    model: Model,
    state: Any,
    int8: bool = False,
    *,
    leave_out: Callable[[Model], Any] | None = None,
    examples: Any = None,
    tolerance: float | None = None,
    report: bool = False,
) -> Any:
    """Fold each batch norm into the convolution or dense layer before it, and unfreeze the rest.

    That covers neighbours in a `ConvNorm`, a `Sequential`, a block's path or a `Classifier`'s
    chain. A `FoldedNorm` takes the norm's place. Other norms stay, with their statistics. Nothing
    is folded or rounded inside a layer of yours that does not set `only_calls_parts`, and a
    warning says so.

    Args:
        model: It is left as it is, and the result is a new pair of a model and its state.
        state: The model's state.
        int8: Store the weights of convolutions and dense layers in int8, with one scale for each
            output channel. Without `examples`, convolutions still compute in x's dtype, and dense
            layers round their input. Layers that may read the model's input before it has passed a
            convolution or a batch norm then stay in floats.
        leave_out: Returns layers to keep in floats, as `freeze`'s `where` does. A batch norm that
            it returns by itself is not folded.
        examples: A batch of inputs, a tuple `(x, t)` for a model with further inputs, or a function
            `(model, state) -> results`. Each layer then multiplies in int8, keeps only its weights
            in int8, or stays in floats, whichever is fastest within the tolerance. An `Int8Report`
            is a third result. Constant examples are refused. Measuring takes up to three passes
            over them for each layer.
        tolerance: The largest error to accept on `examples`, 0.02 by default.
        report: Return an `InferenceReport` as a third result, in place of any warning.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 1)
    >>> layer = jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(8, activation="relu"))
    >>> print(*jaxops.nn.for_inference(layer, layer.init_state()))
    ConvNorm(conv=Conv2d(weight=f32[1,1,3,8], bias=f32[8]), norm=FoldedNorm(activation='relu')) None
    """
    surgery.check_model(_OP, model)
    _check_options(checks.flag(_OP, "int8", int8), examples, tolerance)
    thawed, old_state = thaw_all(_OP, model, state)
    thawed, chosen = surgery.selection(_OP, thawed, leave_out or (lambda _: ()), "leave_out")
    result: Any
    result, state = fold_all(thawed, old_state, set(chosen.values()))
    closed = _closed(result)
    reasons = closed | {
        path: _LEFT_OUT for c, start in chosen.items() for path, _ in walk(c, start)
    }
    reasons = int8_rules.unfit(result) | reasons
    if examples is not None:
        tolerance = 0.02 if tolerance is None else tolerance
        tried = Examples(examples, result, state)
        result, error, by_layer = by_measure(result, reasons, tried, tolerance)
        reasons = dict.fromkeys(by_layer, tried.reason_for_floats) | reasons
        found = _described(result, reasons, int8)
        return result, state, Int8Report(found.forms, found.reasons, error, by_layer)
    if int8:
        reasons = int8_rules.raw_readers(result) | reasons
        result = int8_rules.by_rule(result, reasons, int8_rules.input_means(thawed, old_state))
    found = _described(result, reasons, int8)
    if checks.flag(_OP, "report", report):
        return result, state, found
    _warn(result, found, closed)
    return result, state


def _check_options(int8: bool, examples: Any, tolerance: Any) -> None:
    if not int8 and examples is not None:
        raise ValueError(f"{_OP}: int8 must be True with examples, got False")
    if tolerance is not None and (examples is None or not tolerance >= 0):
        raise ValueError(
            f"{_OP}: tolerance must be at least 0 and come with examples, got {tolerance}"
        )


def _closed(model: Layer) -> dict[str, str]:
    """Give the reason for each layer that lies in one which may look inside it."""
    return {
        path: f"{type(owner).__name__} has a method that may look inside its parts; if none does, "
        "set only_calls_parts = True in that class"
        for start, owner in walk(model, enters=surgery.only_calls_parts)
        if parts(owner) and not surgery.only_calls_parts(owner)
        for path, _ in walk(owner, start)
    }


def _described(model: Layer, reasons: dict[str, str], int8: bool) -> InferenceReport:
    forms = {path: form for path, layer in walk(model) if (form := _form_of(layer))}
    defaults = {reports.UNFOLDED: _UNFOLDED}
    if int8:
        defaults[reports.FLOATS] = "the examples do not reach it"
    left = {path: reasons.get(path, defaults[f]) for path, f in forms.items() if f in defaults}
    return InferenceReport(forms, left)


def _form_of(layer: Any) -> str | None:
    if isinstance(layer, BatchNorm | FoldedNorm):
        return reports.FOLDED if isinstance(layer, FoldedNorm) else reports.UNFOLDED
    if not isinstance(layer, ConvLayer | Dense):
        return None
    if isinstance(layer.weight, Quantized if isinstance(layer, Dense) else Calibrated):
        return reports.PRODUCTS
    return reports.WEIGHTS if isinstance(layer.weight, Int8Weight) else reports.FLOATS


def _warn(model: Layer, found: InferenceReport, closed: dict[str, str]) -> None:
    """Speak up about what one declaration would mend, and if int8 has saved little."""
    left = {path: why for path, why in found.reasons.items() if why != _LEFT_OUT}
    layers: dict[str, Any] = dict(walk(model))
    sizes = {
        path: math.prod(weight_shape(layers[path]))
        for path, form in found.forms.items()
        if form not in (reports.FOLDED, reports.UNFOLDED)
    }
    share = sum(sizes.get(path, 0) for path in left) / max(sum(sizes.values()), 1)
    start = (
        f"{share:.0%} of the weights stay in floats"
        if share > 0.5
        else "some layers stay as they were"
    )
    if told := {path: why for path, why in left.items() if share > 0.5 or path in closed}:
        warnings.warn(f"{_OP}: {start}: {'. '.join(reports.by_reason(told))}", stacklevel=3)
