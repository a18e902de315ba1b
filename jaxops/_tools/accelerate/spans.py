"""Growing a batch norm into one op, with the convolution before it and what comes after."""

import contextlib
import dataclasses
from typing import Any

from jaxops._tools.accelerate.activations import FoundActivation, activation_after
from jaxops._tools.accelerate.convolutions import Conv
from jaxops._tools.accelerate.dataflow import Dataflow, Value
from jaxops._tools.accelerate.norms import FoundBatchNorm
from jaxops._tools.accelerate.pools import FoundPool
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import Labels, View, holds


@dataclasses.dataclass
class BatchSpan:
    """`pool(activation(norm(conv(x) + conv_bias) + residual))`, where only the norm must be."""

    norm: FoundBatchNorm
    result: Value
    labels: Labels
    """The layout in which the op runs, in terms of the axes of the norm's result."""
    conv: Conv | None = None
    conv_bias: View | None = None
    residual: Value | None = None
    shortcut: "BatchSpan | None" = None
    """A convolution and norm that make the residual."""
    activation: FoundActivation | None = None
    pool: FoundPool | None = None
    forks: bool = False

    @property
    def name(self) -> str:
        parts: list[Any] = [
            "conv_batch_norm" if self.conv else "batch_norm",
            "shortcut" if self.shortcut else self.residual and "residual",
            self.activation and self.activation.name,
            self.pool and self.pool.name,
        ]
        return " + ".join(filter(None, parts)) + ("" if self.norm.batch else ", fixed statistics")

    @property
    def inputs(self) -> list[Value]:
        terms = self.norm.terms
        views = [terms.scale, terms.bias, self.conv_bias]
        views += [] if self.norm.batch else [self.norm.mean, terms.spread]
        return [
            *(self.conv.inputs if self.conv else [terms.x.value]),
            *(view.value for view in views if view),
            *(self.shortcut.inputs if self.shortcut else filter(None, [self.residual])),
        ]

    @property
    def statistics(self) -> list[View]:
        return self.norm.statistics + (self.shortcut.statistics if self.shortcut else [])


def grown(flow: Dataflow, norms: list[FoundBatchNorm]) -> list[BatchSpan]:
    spans = [_with_convolution(flow, norm) for norm in norms]
    waiting = {span.result: span for span in spans}
    finished = []
    # Where two norms are added up, the one at the end of the longer path takes in the other.
    for span in sorted(spans, key=lambda span: -span.result.depth):
        if waiting.pop(span.result, None):
            _add_residual(flow, span, waiting)
            span.activation = activation_after(flow, span.result)
            span.result = span.activation.result if span.activation else span.result
            _add_pool(flow, span)
            finished.append(span)
    return finished[::-1]


def _with_convolution(flow: Dataflow, norm: FoundBatchNorm) -> BatchSpan:
    x, result = norm.terms.x, norm.y
    rounding = flow.sole_reader(result)
    if rounding and rounding.name == "convert_element_type":
        (rounded,) = rounding.outputs
        if rounded.aval.dtype == x.value.aval.dtype and not rounded.aval.weak_type:
            result = rounded
    span, bias = BatchSpan(norm, result, norm.labels), None
    # The parts of a named axis may each have their own bias, which their joint mean leaves in.
    is_across_parts = norm.batch and norm.batch.names
    for product, vector in [] if is_across_parts else x.either("add"):
        if product.axes == x.axes and vector.axes <= {norm.channel}:
            x, bias = product, vector
    equation = x.made_by("conv_general_dilated")
    if equation and holds(x.value.aval.dtype, result.aval.dtype):
        with contextlib.suppress(Mismatch):
            conv = Conv.of(equation)
            labels = tuple(x.labels[i] for i in conv.result_axes)
            fits = conv.name == "conv2d" and labels[conv.geometry.channel_axis] == norm.channel
            if fits and not flow.escapes(x.value, norm.exits):
                span.conv, span.conv_bias, span.labels = conv, bias, labels
    return span


def _add_residual(flow: Dataflow, span: BatchSpan, others: dict[Value, BatchSpan]) -> None:
    equation = flow.sole_reader(span.result)
    if equation is None or equation.name != "add":
        return
    rest = [value for value in equation.inputs if value is not span.result]
    if len(rest) != 1 or not rest[0].aval == equation.outputs[0].aval == span.result.aval:
        return
    span.residual, span.result, other = rest[0], equation.outputs[0], others.get(rest[0])
    if other and span.conv and other.conv and flow.sole_reader(other.result):
        axes = [(s.labels, s.conv and s.conv.geometry.channel_axis) for s in (span, other)]
        if axes[0] == axes[1]:
            span.shortcut = others.pop(other.result)


def _add_pool(flow: Dataflow, span: BatchSpan) -> None:
    equation = flow.sole_reader(span.result)
    if equation and equation.name == "reduce_window_max" and span.conv and not span.residual:
        with contextlib.suppress(Mismatch):
            pool, spatial = FoundPool.of(flow, equation), span.conv.geometry.layouts[0][2:]
            if span.labels == span.norm.labels and set(pool.axes) <= set(spatial):
                span.pool, span.result = pool, equation.outputs[0]
