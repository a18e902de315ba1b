"""Choosing each layer's form by the errors on examples."""

import bisect
import functools
import itertools
import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._ops.int8 import Calibrated, Int8Weight, fake_quantize, in_floats, library_for
from jaxops._ops.int8_convolution import MAX_TERMS, rounded_within
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.convolution import Conv2d, ConvLayer
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.dropout import Dropout
from jaxops.nn.layers.normalization import FoldedNorm
from jaxops.nn.layers.parts import path_along, placed, walk
from jaxops.nn.layers.plan import follows_plan, links
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.int8_errors import ErrorMeasure
from jaxops.nn.transforms.int8_ranges import Recorder, StandInLayer
from jaxops.nn.transforms.int8_rules import candidates
from jaxops.nn.transforms.rounding import in_int8

_OP = "for_inference"
_CONSTANT = (
    f"{_OP}: examples must vary as real inputs do, since the ranges of int8 are measured on them, "
    "got constant ones"
)


class Examples:
    """Runs models on the examples, and compares their results with the first one's."""

    def __init__(self, examples: Any, model: Layer, state: Any) -> None:
        if callable(examples):
            self.run = functools.partial(jax.jit(lambda s, model: examples(model, s)), state)
        else:
            predict = jax.jit(lambda s, x, model: model(x[0], s, *x[1:], training=False)[0])
            inputs = jax.device_put(surgery.inputs_of(model, examples))
            if library_for(inputs) is np and all(map(_is_blank, jax.tree.leaves(inputs[0]))):
                raise ValueError(_CONSTANT)
            self.run = functools.partial(predict, state, inputs)
        self._measures: list[ErrorMeasure] = []

    def watch(self, model: Layer) -> None:
        exact = self.results(model)
        if not all(np.isfinite(y).all() for y in exact) or not any(y.any() for y in exact):
            raise ValueError(
                f"{_OP}: the results on examples must be finite and not all 0, or no error can be "
                "measured; look at what the model gives for them"
            )
        self._measures = [ErrorMeasure(y) for y in exact]

    def error(self, model: Layer) -> float:
        return max(error(y) for error, y in zip(self._measures, self.results(model), strict=True))

    @property
    def reason_for_floats(self) -> str:
        count = sum(len(measure.small_channels) for measure in self._measures)
        also = f", which also holds for {count} output channels with scales of their own"
        return "int8 would exceed the tolerance" + also * bool(count)

    def results(self, model: Layer) -> list[np.ndarray]:
        arrays = jax.tree.leaves(self.run(model))
        if library_for(arrays) is not np:
            raise TypeError(f"{_OP}: examples must be measured outside jit, got traced results")
        results = [np.asarray(y, np.float64) for y in arrays]
        jax.effects_barrier()
        return results


def _is_blank(x: Array) -> bool:
    """Whether each example is one colour throughout."""
    pixels = np.asarray(x).reshape(len(x), -1, x.shape[-1]) if x.ndim > 2 else None
    return pixels is not None and pixels.shape[1] > 1 and bool((pixels == pixels[:, :1]).all())


class _LayerForm(NamedTuple):
    """One way to run a layer. `cost` is its share of the model's float products and weights."""

    layer: Any
    trial: Layer
    cost: float


def by_measure(
    model: Layer, left: Container[str], examples: Examples, tolerance: float
) -> tuple[Any, float, dict[str, float]]:
    """Start from each layer's fastest form, and take back what harms most for what it gains.

    Returns the model, its error, and that of each layer's fastest form by itself.
    """
    summed = set(_summed(model))
    watched = {path: Recorder.of(c, path in summed) for path, c in candidates(model, left).items()}
    raw = _raw_readers(model, watched, examples)
    examples.watch(surgery.replaced(model, watched))
    inputs = [seen for w in watched.values() for seen in w.record.inputs]
    if not raw and any(seen.rows > 1 and not seen.varies for seen in inputs):
        raise ValueError(_CONSTANT)
    products = sum(w.record.products for w in watched.values())
    weights = sum(w.layer.weight.size for w in watched.values())
    forms = {
        path: _forms(w, path in raw, w.record.products / products, w.layer.weight.size / weights)
        for path, w in watched.items()
        if w.record.products
    }

    def tried(levels: dict[str, int]) -> float:
        """A layer without a level is in floats."""
        trials = {path: forms[path][levels.get(path, -1)].trial for path in forms}
        return examples.error(surgery.replaced(model, trials))

    by_layer = {path: tried({path: 0}) for path in forms}
    steps: list[str] = []

    def levels(taken: int) -> dict[str, int]:
        return {path: steps[:taken].count(path) for path in forms}

    def built(taken: int) -> tuple[Any, float]:
        result = surgery.replaced(model, {p: forms[p][n].layer for p, n in levels(taken).items()})
        return result, examples.error(result)

    if tried(levels(0)) > tolerance or (best := built(0))[1] > tolerance:
        steps += _steps_back(forms, by_layer, tried, tolerance)
        taken = bisect.bisect(range(len(steps)), False, key=lambda n: tried(levels(n)) <= tolerance)
        # A trial rounds in floats, so the model itself has the last word.
        for more in itertools.count():
            if (best := built(taken))[1] <= tolerance or taken >= len(steps):
                break
            taken += 2**more
    return *best, dict(sorted(by_layer.items(), key=lambda pair: -pair[1]))


def _raw_readers(model: Layer, watched: dict[str, Recorder], examples: Examples) -> set[str]:
    """Return the layers that the input reaches without passing a convolution or a dense layer.

    They are those whose input still varies when all such layers give zeros.
    """

    def is_linear(node: Any) -> bool:
        return isinstance(node, ConvLayer | Dense)

    def silent(node: Any) -> Any:
        return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), node) if is_linear(node) else node

    examples.results(jax.tree.map(silent, surgery.replaced(model, watched), is_leaf=is_linear))
    raw = {path for path, w in watched.items() if any(seen.varies for seen in w.record.inputs)}
    for w in watched.values():
        w.record.clear()
    return raw


def _steps_back(
    forms: dict[str, list[_LayerForm]], by_layer: dict[str, float], tried: Any, tolerance: float
) -> list[str]:
    """Return the order in which to move layers on to their next forms."""
    steps = []
    for path, own in forms.items():
        errors = [by_layer[path], *(tried({path: n}) for n in range(1, len(own) - 1)), 0.0]
        rank = (True, math.inf)
        for n in range(len(own) - 1):
            # Errors add up as squares. A step never comes before the one that leads to it.
            gain = min(errors[n], 1e9) ** 2 - min(errors[n + 1], 1e9) ** 2
            rank = min(rank, (errors[n] > tolerance, gain / (own[n + 1].cost - own[n].cost)))
            steps.append((rank, path))
    return [path for _, path in sorted(steps, key=lambda step: step[0], reverse=True)]


def _forms(watched: Recorder, is_raw: bool, time: float, space: float) -> list[_LayerForm]:
    """Return the layer's forms, from the fastest to the one in floats.

    The raw input gets no fixed range, since new inputs leave it far sooner than any later one.
    """
    layer, record = watched.layer, watched.record
    rounded = in_int8(layer, record.stacked(seen.mean for seen in record.inputs))
    fastest, has_range = None, not is_raw and all(seen.varies for seen in record.inputs)
    if type(layer) is Dense:
        fastest, rounded = rounded, layer.quantized()
    elif type(layer) is Conv2d and _has_fast_products(layer) and has_range:
        inputs, outputs = (
            record.stacked(seen.best_range() for seen in side)
            for side in (record.inputs, record.outputs)
        )
        weight = Calibrated.of(rounded.weight, inputs, outputs if record.keeps_outputs else None)
        fastest = rounded.replace(weight=jax.device_put(weight))
    ranges = getattr(fastest, "weight", None)
    ranges = (
        (ranges.input_range, ranges.output_range)
        if isinstance(ranges, Calibrated)
        else (None, None)
    )

    def form(own: Any, cost: float) -> _LayerForm:
        weight = own.weight
        if isinstance(weight, Int8Weight):
            weight = in_floats(jax.device_get(weight)).astype(layer.weight.dtype)
        bias = None if own.bias is None else np.asarray(own.bias, layer.bias.dtype)
        switch = None if fastest is None else np.full(record.stack, own is fastest)
        trial = _Trial(own.replace(weight=weight, bias=bias), switch, *ranges)
        return _LayerForm(own, jax.device_put(trial), cost)

    slow = [form(rounded, time), form(layer, time + space)]
    return slow if fastest is None else [form(fastest, 0), *slow]


def _has_fast_products(conv: Any) -> bool:
    """Depthwise layers and short sums over a window are faster in floats."""
    *_, height, width, inputs, _ = conv.weight.shape
    terms = height * width * inputs
    is_long = terms >= 48 or (terms == inputs >= 16)
    return is_long and terms <= MAX_TERMS and (conv.groups == 1 or inputs >= 8)


class _Trial(StandInLayer):
    """Any form of a layer in floats, with a switch that is an array, so one compile tries all."""

    rounds_input: Any
    input_range: Any
    output_range: Any

    def _as_read(self, x: Array) -> Array:
        if self.input_range is None:
            return x
        return jnp.where(self.rounds_input, rounded_within(x, self.input_range), x)

    def apply(self, x: Array) -> Array:
        if type(self.layer) is Dense:
            return self.layer.apply(jnp.where(self.rounds_input, fake_quantize(x), x))
        y = self.layer.apply(self._as_read(x))
        if self.output_range is None:
            return y
        return jnp.where(self.rounds_input, rounded_within(y, self.output_range), y)


def _summed(model: Layer) -> Iterator[str]:
    """Yield the paths of the layers whose results go into a block's sum.

    Other runtimes add int8 to int8 much faster, and can do so only if the model rounds there.
    """
    for _, block in walk(placed(model)):
        if follows_plan(block) and (plan := block._plan()).add:
            for branch in plan.path, links(plan.shortcut):
                yield from [path_along(c._way) for c in list(_working(branch))[-1:] if c._way]


def _working(chain: Any) -> Iterator[Any]:
    for link in chain:
        if follows_plan(link) and not (plan := link._plan()).add:
            yield from _working(plan.path)
        elif not isinstance(link, FoldedNorm | Dropout):
            yield link
