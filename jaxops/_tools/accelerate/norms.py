"""Finding the norms in a program, from their results back to their inputs."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from jaxops._tools.accelerate.axes import Part
from jaxops._tools.accelerate.dataflow import Dataflow, Value, depends
from jaxops._tools.accelerate.example_norms import ExampleNorm
from jaxops._tools.accelerate.norm_terms import NormTerms, readings, uncentred_readings
from jaxops._tools.accelerate.report import Finding, Mismatch
from jaxops._tools.accelerate.statistics import Population, Statistics, checked_statistics
from jaxops._tools.accelerate.views import Labels, SplitView, View, check_types, holds, labelled


class FoundBatchNorm(NamedTuple):
    y: Value
    terms: NormTerms
    mean: View
    channel: Hashable
    """The axis of y, which labels the channels in each view. `None` if there is only one."""
    batch: Statistics | None
    """`None` where the statistics are fixed."""

    @classmethod
    def of(cls, flow: Dataflow, y: Value, terms: NormTerms) -> "FoundBatchNorm | None":
        """Return `None` unless it has one mean, variance, scale and bias for each channel."""
        assert terms.mean and terms.first_step
        vectors = filter(None, (terms.mean, terms.spread, terms.scale, terms.bias))
        channel, *more = set().union(*(view.axes for view in vectors)) or [None]
        norm = cls(y, terms, terms.mean, channel, None)
        if more or channel not in norm.labels[1:]:
            return None
        if depends([terms.mean.value, terms.spread.value], on=_undetached(terms.x).value):
            size = y.aval.shape[norm.channel_axis]
            kept = [] if channel is None else [Part(channel, size, 1, size)]
            norm = norm._replace(batch=checked_statistics(terms, Population(terms.x, kept)))
        if flow.escapes(terms.first_step.value, norm.exits):
            raise Mismatch("a value inside it has another reader")
        return norm

    @property
    def labels(self) -> Labels:
        return labelled(self.y.aval.shape, range(self.y.aval.ndim))

    @property
    def channel_axis(self) -> int:
        return max(i for i, label in enumerate(self.labels) if label == self.channel)

    @property
    def statistics(self) -> list[View]:
        """The batch's mean and variance, which the op provides to their other readers."""
        return [self.mean, self.batch.variance] if self.batch else []

    @property
    def exits(self) -> list[Value]:
        return [self.y, *(view.value for view in self.statistics)]


FoundNorm = FoundBatchNorm | ExampleNorm


def find_norms(flow: Dataflow) -> tuple[list[FoundNorm], list[Finding]]:
    """Return the norms in the program's order, and the look-alikes that must stay."""
    found: dict[Value, FoundNorm] = {}
    left: dict[Value, Finding] = {}
    # Backwards, so that a whole norm is met before the same norm less its bias.
    for equation in reversed(flow.equations):
        if equation.name not in ("add", "mul", "div"):
            continue
        (y,) = equation.outputs
        for kind, terms in _candidates(y):
            root = terms.root.value
            if root in found or terms.x.value.aval.size != y.aval.size:
                continue
            try:
                _check_types(y, terms.x.value)
                if norm := kind(flow, y, terms):
                    found[root] = norm
            except Mismatch as why:
                if terms.mean or _divides_by_its_own_size(terms):
                    left[root] = equation.finding("normalisation", str(why))
    return [*reversed(found.values())], [left[r] for r in reversed(left) if r not in found]


def _candidates(y: Value) -> Iterator[tuple[Callable[..., FoundNorm | None], NormTerms]]:
    """Where several fail, the last one's reason is the most exact."""
    plain, split = (kind.of(y, range(y.aval.ndim)) for kind in (View, SplitView))
    yield from ((ExampleNorm.of, terms) for terms in readings(split))
    yield from ((FoundBatchNorm.of, terms) for terms in readings(plain))
    yield from ((ExampleNorm.of, terms) for terms in uncentred_readings(split))


def _divides_by_its_own_size(terms: NormTerms) -> bool:
    """Much else is divided by a root, and is not worth a line of the report."""
    x, spread = terms.x.value, terms.spread.value
    return (
        not terms.x.made_by("sub") and spread.aval.size != x.aval.size and depends([spread], on=x)
    )


def _check_types(y: Value, x: Value) -> None:
    check_types(y, x)
    if not holds(y.aval.dtype, x.aval.dtype):
        raise Mismatch("its result is narrower than its input")
    if y.varying_axes != x.varying_axes:
        raise Mismatch("its parameters differ between shards that share their input")


def _undetached(x: View) -> View:
    return next(map(_undetached, x.operands("stop_gradient")), x)
