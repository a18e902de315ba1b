"""Layer, RMS, group and instance norms: telling which one a formula is."""

import re
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.sharding import replicated
from jaxops._tools.accelerate.axes import Part, merged, parts_of, refined, size_of
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Value
from jaxops._tools.accelerate.norm_terms import NormTerms
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.statistics import Population, checked_statistics
from jaxops._tools.accelerate.views import View, arranged, constant

# A part's letter says whether it has statistics of its own (a capital), and whether the scale or
# the bias varies along it (c for channel, or else x).
_ROWS = re.compile(r"(?P<batch>X*)(?P<channels>c+|x+)")
_CHANNELS_LAST = re.compile(r"(?P<batch>X*)(?P<space>x+)(?P<channels>[CX]+(c*|x*)|c+)")
_CHANNELS_FIRST = re.compile(r"(?P<batch>X*)(?P<channels>C+c*|c+)(?P<space>x+)")


class Layout(NamedTuple):
    """How the axes of a norm's result make up those of the op's."""

    parts: list[Part]
    """All of them, in row-major order."""
    channels: list[Part]
    shape: tuple[int, ...]
    groups: int | None
    """`None` where each row is normalised."""
    channel_axis: int

    def covers(self, view: View) -> bool:
        return size_of(view.parts) == size_of(self.parts)

    def read(self, view: View, arrays: Arrays, wanted: list[Part]) -> Array:
        own = refined(view.parts, self.parts)
        array = jnp.asarray(arrays[view.value]).reshape([part.size for part in own])
        return arranged(array, tuple(own), tuple(wanted), [part.size for part in wanted])

    def whole(self, view: View, arrays: Arrays) -> Array:
        return self.read(view, arrays, self.parts).reshape(self.shape)

    def vector(self, view: View | None, arrays: Arrays) -> Array | None:
        return view and replicated(self.read(view, arrays, self.channels).ravel())


class ExampleNorm(NamedTuple):
    y: Value
    terms: NormTerms
    layout: Layout
    eps: float

    @classmethod
    def of(cls, flow: Dataflow, y: Value, terms: NormTerms) -> "ExampleNorm":
        if terms.mean and constant(terms.mean.value) == 0:  # As Flax writes an RMS norm.
            terms = terms._replace(mean=None)
        population = Population(terms.x, (terms.mean or terms.spread).parts)
        statistics = checked_statistics(terms, population)
        if statistics.names:
            raise Mismatch("its statistics are averaged over a named axis")
        layout = _layout(y, terms, population.kept)
        if terms.mean is None and layout.groups:
            raise Mismatch("it is an RMS norm over other axes than the last")
        inside = (terms.mean, statistics.variance, terms.root, terms.first_step)
        if any(view and flow.escapes(view.value, [y]) for view in inside):
            raise Mismatch("a value inside it has another reader")
        return cls(y, terms, layout, statistics.eps)

    @property
    def name(self) -> str:
        if self.layout.groups:
            return "group_norm"
        return "layer_norm" if self.terms.mean else "rms_norm"


def _layout(y: Value, terms: NormTerms, kept: list[Part]) -> Layout:
    varied = [part for view in (terms.scale, terms.bias) if view for part in view.parts]
    parts = refined(parts_of(y.aval.shape, range(y.aval.ndim)), [*terms.x.parts, *kept, *varied])
    kept, varied = refined(kept, parts), refined(varied, parts)
    letters = "".join("xXcC"[(part in kept) + 2 * (part in varied)] for part in parts)
    found = _matched(letters)
    if found is None and _matched(letters.replace("c", "x").replace("C", "X")):
        raise Mismatch("its scale or bias does not lie along its channels")
    if found is None:
        raise Mismatch("it normalises neither the last axis nor groups of channels")
    batch, channels = (parts[slice(*found.span(name))] for name in ("batch", "channels"))
    if not batch and "c" not in letters and size_of(kept) == (kept[0].whole if kept else 1):
        raise Mismatch("it has no batch axis")  # With one in front, it would be a batch norm.
    if found.re is _ROWS:
        rows = [part.size for part in merged(batch)]
        return Layout(parts, channels, (*rows, size_of(channels)), None, -1)
    space = [part.size for part in merged(parts[slice(*found.span("space"))])]
    groups = size_of(part for part in channels if part in kept)
    if found.re is _CHANNELS_LAST:
        return Layout(parts, channels, (size_of(batch), *space, size_of(channels)), groups, -1)
    return Layout(parts, channels, (size_of(batch), size_of(channels), *space), groups, 1)


def _matched(letters: str) -> re.Match[str] | None:
    matches = (pattern.fullmatch(letters) for pattern in (_ROWS, _CHANNELS_LAST, _CHANNELS_FIRST))
    return next(filter(None, matches), None)
