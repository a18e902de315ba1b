"""Watching a layer while examples run, and choosing the ranges to which its values are rounded."""

import dataclasses
import functools
import threading
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops.nn.layers.base import Stateless, static

_BINS, _MOST_VALUES = 1024, 1 << 21
_SHARES = np.geomspace(1, 1 / 8, 25)


@dataclasses.dataclass(eq=False)
class Seen:
    """Histograms of the values that came by, which leave out zeros since those stay exact."""

    centers: list[np.ndarray] = dataclasses.field(default_factory=list)
    counts: list[np.ndarray] = dataclasses.field(default_factory=list)
    sums: Any = 0.0
    rows: int = 0
    lowest: Any = np.inf
    highest: Any = -np.inf

    def add(self, x: np.ndarray) -> None:
        rows = np.asarray(x, np.float32).reshape(-1, x.shape[-1])
        self.sums, self.rows = self.sums + rows.sum(0, np.float64), self.rows + len(rows)
        low, high = rows.min(0, initial=np.inf), rows.max(0, initial=-np.inf)
        self.lowest, self.highest = np.minimum(self.lowest, low), np.maximum(self.highest, high)
        ends = np.float64([low.min(initial=0), high.max(initial=0)])
        if np.isfinite(ends).all() and ends.any():
            stride = rows.size // _MOST_VALUES + 1
            values = rows[::stride]
            counts, edges = np.histogram(values[values != 0], _BINS, tuple(ends))
            self.centers += [(edges[1:] + edges[:-1]) / 2, ends]
            self.counts += [counts * stride, np.abs(np.sign(ends))]

    @property
    def mean(self) -> np.ndarray:
        return self.sums / max(self.rows, 1)

    @property
    def varies(self) -> bool:
        """Whether some channel had more than one value, beyond the noise of rounding."""
        return bool(np.any(self.highest - self.lowest > 1e-5 * np.abs(self.highest)))

    def best_range(self) -> np.ndarray:
        """Return the range with the least squared error: a narrower one rounds less but clips."""
        if not self.centers:
            return np.zeros(2, np.float32)
        at, counts = np.concatenate(self.centers), np.concatenate(self.counts)
        lows, highs = _SHARES * at.min(), _SHARES * at.max()
        below = (lows[:, None] - at).clip(0) ** 2 @ counts
        above = (at - highs[:, None]).clip(0) ** 2 @ counts
        rounding = counts.sum() * ((highs - lows[:, None]) / 255) ** 2 / 12
        low, high = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
        return np.float32([lows[low], highs[high]])


@dataclasses.dataclass(eq=False)
class Record:
    """What one layer read and gave, for each layer of a stack if a scan runs it."""

    stack: tuple[int, ...]
    keeps_outputs: bool

    def __post_init__(self) -> None:
        self._lock = threading.Lock()  # JAX cannot order callbacks on several devices.
        self.clear()

    def clear(self) -> None:
        self.products = 0
        self.inputs, self.outputs = ([Seen() for _ in np.ndindex(self.stack)] for _ in range(2))

    def stacked(self, values: Any) -> np.ndarray:
        return np.float32(list(values)).reshape(*self.stack, -1)

    def note(self, products: int, index: Any, x: Any, y: Any) -> None:
        with self._lock:
            self.products += products
            self.inputs[int(index)].add(np.asarray(x))
            if y is not None:
                self.outputs[int(index)].add(np.asarray(y))


class StandInLayer(Stateless):
    """Takes the place of a convolution or dense layer in floats while examples run."""

    layer: Any

    @property
    def _axes(self) -> int:
        return self.layer._axes


class Recorder(StandInLayer):
    """A callback reaches the values also under a scan, a vmap or a condition."""

    index: Any
    record: Record = static()

    @classmethod
    def of(cls, layer: Any, keeps_outputs: bool) -> "Recorder":
        stack = layer.weight.shape[: -2 - getattr(layer, "_axes", 0)]
        index = np.arange(np.prod(stack, dtype=int)).reshape(stack)
        return cls(layer, index, Record(stack, keeps_outputs))

    def apply(self, x: Array) -> Array:
        y = self.layer.apply(x)
        products = y.size // y.shape[-1] * self.layer.weight.size
        jax.debug.callback(
            functools.partial(self.record.note, products),
            self.index,
            x,
            y if self.record.keeps_outputs else None,
        )
        return y
