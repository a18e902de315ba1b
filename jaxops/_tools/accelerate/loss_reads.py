"""Finding what a program computes from each row of logits that their statistics also give."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._ops.losses.statistics import LogitStats
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Equation, Value
from jaxops._tools.accelerate.logits import FoundLogits, earliest, operands_of
from jaxops._tools.accelerate.logsumexp import along_classes, exponent_of, is_logsumexp, maximum_of
from jaxops._tools.accelerate.loss_labels import FoundLabels, OneHot, PerRow, gathered_labels
from jaxops._tools.accelerate.views import constant


class Mix(NamedTuple):
    """A value as a sum of `z - max`, and each row's `max` and `log_sum`, with these factors."""

    shifted: int
    max: int
    log_sum: int

    def of(self, shifted: Any, stats: LogitStats, count: int = 1) -> Any:
        """Return its sum over `count` classes, given that of `z - max`."""
        terms = (shifted, count * stats.max, count * stats.log_sum)
        return sum(factor * term for factor, term in zip(self, terms, strict=True) if factor)


_LOGITS, _SHIFTED, _LOGSUMEXP = Mix(1, 1, 0), Mix(1, 0, 0), Mix(0, 1, 1)
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class Read(NamedTuple):
    value: Value
    compute: Callable[[LogitStats, Array, Arrays], Array]
    """Gives its numbers from the statistics, the rows that have a class, and the `inputs`."""
    extra: str | None = None
    """The optional statistic that it needs."""
    labels: FoundLabels | None = None
    inputs: tuple[Value, ...] = ()


class LogitReader:
    """Goes through a program once, and collects the `reads` of the logits that `z` holds."""

    def __init__(self, flow: Dataflow, z: Value) -> None:
        self.logits = FoundLogits.of(z)
        self._size, self._classes = z.aval.size, z.aval.shape[-1]
        self.mixes: dict[Value, Mix] = {}
        self.reads: list[Read] = []
        self.looks_like_a_loss = False  # Whether anything picks from such an array, or weighs it.
        for equation in flow.equations:
            if equation.depth <= self.logits.source.depth:
                continue
            if equation.name in ("gather", "mul", "select_n", "dot_general"):
                self.looks_like_a_loss |= any(map(self._is_full, equation.inputs))
            if equation.name in _READERS:
                self.reads += _READERS[equation.name](self, equation)
            elif (
                equation.call
                and _LOGITS in map(self._mix, equation.inputs)
                and is_logsumexp(flow, equation)
            ):
                self.mixes[equation.outputs[0]] = _LOGSUMEXP
                self.reads += [
                    Read(equation.outputs[0], lambda stats, *_: stats.max + stats.log_sum)
                ]

    def _is_full(self, value: Value) -> bool:
        shape = getattr(value.aval, "shape", ())
        return bool(shape[-1:] == (self._classes,) and math.prod(shape) == self._size)

    def _mix(self, value: Value) -> Mix | None:
        is_full = self._is_full(value)
        if is_full and FoundLogits.of(value) == self.logits:
            return _LOGITS
        return self.mixes.get(earliest(value, keeps_classes=is_full))

    def _maximum(self, equation: Equation) -> Iterator[Read]:
        (value,) = equation.outputs
        if (z := maximum_of(value)) and self._mix(z) == _LOGITS:
            self.mixes[value] = Mix(0, 1, 0)
            yield Read(value, lambda stats, *_: stats.max)

    def _log_sum(self, equation: Equation) -> Iterator[Read]:
        (value,) = equation.outputs
        if (x := exponent_of(equation)) and self._is_full(x) and self._mix(x) == _SHIFTED:
            self.mixes[value] = Mix(0, 0, 1)
            yield Read(value, lambda stats, *_: stats.log_sum)

    def _signed_sum(self, equation: Equation) -> Iterator[Read]:
        (value,) = equation.outputs
        shapes = [value.aval.shape]
        if self._is_full(value):
            shapes += [(*value.aval.shape[:-1], 1), ()]
        mixes = [self._mix(x) if x.aval.shape in shapes else None for x in equation.inputs]
        if None not in mixes:
            self.mixes[value] = Mix(*map(int, np.dot(_SIGNS[equation.name], np.array(mixes))))
        yield from ()

    def _square(self, equation: Equation) -> Iterator[Read]:
        base, *others = equation.inputs
        power = {"square": 2, "integer_pow": equation.params.get("y")}.get(equation.name)
        if equation.name == "pow":
            power = constant(others[0])
        (value,) = equation.outputs
        is_square = power == 2 or (equation.name == "mul" and others == [base])
        if is_square and value.aval.shape == base.aval.shape and self._mix(base) == _LOGSUMEXP:
            yield Read(value, lambda stats, *_: stats.squared, "squared")

    def _argmax(self, equation: Equation) -> Iterator[Read]:
        z = along_classes(equation, "argmax")
        # A soft cap keeps the order. The statistics count in floats.
        uncapped = self.logits._replace(soft_cap=None)
        if z and self._classes <= 2**24 and FoundLogits.of(z) in (self.logits, uncapped):
            yield Read(equation.outputs[0], lambda stats, *_: stats.argmax, "argmax")

    def _gather(self, equation: Equation) -> Iterator[Read]:
        operand = equation.inputs[0]
        if self._is_full(operand) and (mix := self._mix(operand)):
            fill = equation.params["fill_value"]
            fill = np.nan if fill is None else fill
            if labels := gathered_labels(equation):

                def compute(stats: LogitStats, has_class: Array, _: Arrays) -> Array:
                    return jnp.where(has_class, mix.of(stats.picked, stats), fill)

                yield Read(equation.outputs[0], compute, labels=labels)

    def _weighted_sum(self, equation: Equation) -> Iterator[Read]:
        (terms,), axes = equation.inputs, equation.params["axes"]
        if not self._is_full(terms) or terms.aval.ndim - 1 not in axes:
            return
        factors = [*self._factors(terms)]
        mixes = [factor for factor in factors if isinstance(factor, Mix)]
        targets = [factor for factor in factors if isinstance(factor, OneHot)]
        rows = [factor for factor in factors if isinstance(factor, PerRow)]
        labels = {target.labels for target in targets} - {None}
        if None in factors or len(mixes) != 1 or len(labels) > 1:
            return
        off, on = (math.prod(float(target.levels[i]) for target in targets) for i in (0, 1))
        mix, classes, shape = mixes[0], self._classes, terms.aval.shape[:-1]

        def compute(stats: LogitStats, has_class: Array, arrays: Arrays) -> Array:
            sums = jnp.zeros_like(stats.picked)
            if on != off:
                sums += (on - off) * jnp.where(has_class, mix.of(stats.picked, stats), 0)
            if off:
                sums += off * mix.of(stats.total, stats, classes)
            for row in rows:
                sums *= row.read(arrays, sums.shape).astype(sums.dtype)
            return sums.reshape(shape).sum([axis for axis in axes if axis < len(shape)])

        inputs, extra = tuple(row.view.value for row in rows), "total" if off else None
        yield Read(equation.outputs[0], compute, extra, next(iter(labels), None), inputs)

    def _factors(self, value: Value) -> Iterator[Any]:
        """Yield a full-size product's factors, with `None` for one that is of no known kind."""
        if found := self._mix(value) or OneHot.of(value, self._size):
            yield found
            return
        value = earliest(value)
        factors, cases = operands_of(value, "mul", "neg"), operands_of(value, "select_n")
        if len(factors) == 1:
            yield OneHot(None, np.full(2, -1))
        elif len(cases) == 3 and constant(cases[1]) == 0 and OneHot.of(cases[0], self._size):
            factors = cases[::2]
        elif not factors:
            yield None
        for factor in factors:
            if row := PerRow.of(factor, value.aval.shape):
                yield row
            else:
                yield from self._factors(factor) if self._is_full(factor) else [None]


_READERS = {
    "stop_gradient": LogitReader._maximum,
    "log": LogitReader._log_sum,
    **dict.fromkeys(_SIGNS, LogitReader._signed_sum),
    **dict.fromkeys(("square", "integer_pow", "pow", "mul"), LogitReader._square),
    "argmax": LogitReader._argmax,
    "gather": LogitReader._gather,
    "reduce_sum": LogitReader._weighted_sum,
}
