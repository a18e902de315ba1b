"""Running a recognised norm as jaxops' op, with the original's statistics and gradients."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxops._core.autodiff.collectives import Names, psum
from jaxops._core.dtypes import cast, compute_dtype, widen
from jaxops._core.sharding import replicated
from jaxops._kernels.sweeper import along
from jaxops._ops.normalization import arguments
from jaxops._ops.normalization.folding import running as folding
from jaxops._ops.normalization.folding.conditions import pools_first
from jaxops._ops.normalization.folding.conv_bn import ConvBN
from jaxops._ops.normalization.moments import Moments
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._tools.accelerate.convolutions import ConvGeometry
from jaxops._tools.accelerate.dataflow import Arrays, Copies, Value
from jaxops._tools.accelerate.pools import FoundPool
from jaxops._tools.accelerate.spans import BatchSpan
from jaxops._tools.accelerate.views import View, arranged, typed_as


class _Unaveraged(arguments.NormArguments):
    """Hands back the batch's own statistics, finite or not, for the library to average."""

    def stats_after(self, moments: Moments) -> RunningStats:
        return RunningStats(moments.shift + moments.correction, moments.variance)


@dataclasses.dataclass(frozen=True)
class BatchNormOp:
    span: BatchSpan
    statistics: Sequence[Value] = ()
    """Those of `span.statistics`, if the op provides them."""

    @property
    def name(self) -> str:
        return self.span.name

    @property
    def inputs(self) -> list[Value]:
        return self.span.inputs

    @property
    def outputs(self) -> list[Value]:
        return [self.span.result, *self.statistics]

    def run(self, arrays: Arrays) -> list[Any]:
        return _run(self.span, bool(self.statistics), arrays)


def _run(span: BatchSpan, with_statistics: bool, arrays: Arrays) -> list[Any]:
    """Return the span's result, and then perhaps the values of `span.statistics`."""
    main = _NormOperands(span, arrays)
    calls, labels = [main], span.norm.labels
    if span.shortcut:
        calls.append(_NormOperands(span.shortcut, arrays))
        y, *stats = folding.with_shortcut(main.convolved(), calls[1].convolved())
    elif span.pool:
        y, *stats = _max_pooled(main.convolved(), span.pool)
    else:
        residual = main.image(View(span.residual, labels)) if span.residual else None
        y, *stats = folding.apply(main.convolved(), residual) if span.conv else main.alone(residual)
    copies = [
        typed_as(arranged(copy, span.labels, labels, span.result.aval.shape), span.result)
        for copy in jax.tree.leaves(y)
    ]
    results: list[Any] = [Copies(copies) if span.forks else copies[0]]
    for call, own in zip(calls, stats, strict=True):
        results += call.statistics(own) if with_statistics else []
    return results


def _max_pooled(conv_bn: ConvBN, pool: FoundPool) -> tuple[Array, RunningStats]:
    axis = conv_bn.norm.mode.channel_axis
    axes = (2, 3) if axis == 1 else (1, 2)

    def maxima(x: Array) -> Array:
        y = pool.along(axes, x, axis)
        if not pools_first(conv_bn):
            return y
        # A scale of 0 makes a channel flat, so the original picks each window's first cell. That
        # cell decides the scale's gradient, and gets none itself.
        is_flat = along(conv_bn.norm.scale == 0, axis, 4)
        return jnp.where(is_flat, stop_gradient(pool.first_cells(x)), y)

    return folding.max_pooled(conv_bn, maxima)


class _NormOperands:
    """One norm's arguments, as arrays in the op's layout."""

    def __init__(self, span: BatchSpan, arrays: Arrays) -> None:
        self.span, self.norm, self.arrays = span, span.norm, arrays
        self.channels = span.norm.y.aval.shape[span.norm.channel_axis]
        self.dtype = compute_dtype(span.result.aval.dtype)
        self.axis = span.conv.geometry.channel_axis % 4 if span.conv else span.norm.channel_axis
        self.operands: tuple[Array, ...] = (
            span.conv.operands(arrays)
            if span.conv
            else (cast(self.image(span.norm.terms.x), span.result.aval.dtype),)
        )

    def image(self, view: View) -> Array:
        sizes = dict(zip(self.norm.labels, self.norm.y.aval.shape, strict=True))
        return view.read(self.arrays, self.span.labels, [sizes.get(i, 1) for i in self.span.labels])

    def vector(self, view: View | None, default: float = 0.0) -> Array:
        if view is None:
            return jnp.full(self.channels, default, self.dtype)
        vector = view.read(self.arrays, (self.norm.channel,), (self.channels,))
        return replicated(cast(vector, self.dtype))

    def parameters(self) -> tuple[Array, Array, RunningStats]:
        terms, conv_bias = self.norm.terms, self.span.conv_bias
        scale, bias = self.vector(terms.scale, 1.0), self.vector(terms.bias)
        unit_stats = RunningStats.init(self.channels, self.dtype)
        if self.norm.batch:
            # Subtracting the mean takes the convolution's bias out again, unless it is not finite.
            return scale, bias + 0 * self.vector(conv_bias) if conv_bias else bias, unit_stats
        mean = self.vector(self.norm.mean) - (self.vector(conv_bias) if conv_bias else 0)
        gain = scale * lax.rsqrt(self.vector(terms.spread))
        # The op gives its statistics no gradient, so they get theirs through its scale and bias.
        return gain, bias - (mean - stop_gradient(mean)) * gain, unit_stats._replace(mean=mean)

    @property
    def options(self) -> dict[str, Any]:
        batch, activation = self.norm.batch, self.span.activation
        return {
            "training": batch is not None,
            "axis_name": (batch and batch.names) or None,
            "activation": activation and activation.argument,
            "implementation": None,
            "fork": self.span.forks,
            "_zero_on_overflow": True,
        }

    @property
    def eps(self) -> float:
        return self.norm.batch.eps if self.norm.batch else 0.0

    def convolved(self) -> ConvBN:
        assert self.span.conv
        (x, w), options = self.operands, self.options | dataclasses.asdict(self.span.conv.geometry)
        w = w if w.dtype == self.dtype else cast(w, x.dtype)
        checked = ConvBN.checked(x, w, *self.parameters(), eps=self.eps, **options)
        return checked._replace(norm=_Unaveraged(*checked.norm))

    def alone(self, residual: Array | None) -> tuple[Any, RunningStats]:
        (x,) = self.operands
        options: Any = self.options | {"channel_axis": self.axis, "eps": self.eps}
        norm = _Unaveraged.checked("batch_norm", x, *self.parameters(), **options)
        y, moments = norm.apply(x, residual)
        return y, norm.stats_after(moments)

    def statistics(self, stats: RunningStats) -> list[Array]:
        batch, conv = self.norm.batch, self.span.conv
        if batch is None:
            return []
        formula = _StatisticsFormula(
            conv.geometry if conv else None, self.axis, batch.names, batch.n_values
        )
        mean, variance = _with_gradients(formula, stop_gradient(tuple(stats)), self.operands)
        mean = mean + self.vector(self.span.conv_bias) if self.span.conv_bias else mean
        return [
            typed_as(array.reshape(view.value.aval.shape), view.value)
            for array, view in zip((mean, variance), self.norm.statistics, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class _StatisticsFormula:
    """How a norm's statistics follow from its operands."""

    geometry: ConvGeometry | None
    channel_axis: int
    names: Names
    count: int

    def mean(self, x: Array) -> Array:
        total = x.sum([i for i in range(x.ndim) if i != self.channel_axis], keepdims=True)
        return psum(total, self.names or None) / float(self.count)

    def statistics(self, *operands: Array) -> tuple[Array, Array]:
        x = widen(self.geometry.plainly(*operands) if self.geometry else operands[0])
        mean = self.mean(x)
        return mean.ravel(), self.mean(jnp.square(x - mean)).ravel()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_gradients(formula: _StatisticsFormula, stats: Any, operands: tuple[Array, ...]) -> Any:
    """Give the statistics the gradients that the op denies them. Unless used, they cost nothing."""
    return stats


@_with_gradients.defjvp
def _tangents_of_the_plain_formula(formula: _StatisticsFormula, primals: Any, tangents: Any) -> Any:
    return _with_gradients(formula, *primals), _slopes(formula, primals[1], tangents[1])


@functools.partial(jax.jit, static_argnums=0)
def _slopes(formula: _StatisticsFormula, operands: Any, tangents: Any) -> Any:
    return jax.jvp(formula.statistics, operands, tangents)[1]
