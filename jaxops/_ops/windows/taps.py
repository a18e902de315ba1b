"""Resampling one axis: each output is a weighted sum of a few inputs, known while tracing.

The transpose is such a sum too, so neither pass scatters. Only the inputs that count are read. A
product with the whole matrix would carry one NaN along its row.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.compat import folds_gathers_soundly
from jaxops._core.sharding import explicit_sharding

_CUBIC = -0.75  # PyTorch's constant in Keys's kernel.
_MAX_UNROLLED = 32  # XLA fuses separate terms into one loop, but stores those of one long sum.


class Taps(NamedTuple):
    """Two tables with a row for each output. A weight of 0 marks a place that is not in use."""

    sources: np.ndarray
    weights: np.ndarray
    inputs: int

    @classmethod
    def nearest(cls, inputs: int, outputs: int) -> "Taps":
        # PyTorch's float32 rounding decides which pixel an output on a boundary takes.
        at = np.arange(outputs, dtype=np.float32) * (np.float32(inputs) / np.float32(outputs))
        sources = np.minimum(at.astype(np.int64), inputs - 1)
        return cls(sources[:, None], np.ones((outputs, 1)), inputs)

    @classmethod
    def interpolating(cls, inputs: int, outputs: int, cubic: bool, align_corners: bool) -> "Taps":
        """Blend two neighbours, or four if `cubic`. Past an end, the end's pixel stands in."""
        # In integers, so that an output that falls on a pixel gives the others no weight at all.
        i, unit = np.arange(outputs)[:, None], max(outputs - 1, 1) if align_corners else 2 * outputs
        at = i * (inputs - 1) if align_corners else (2 * i + 1) * inputs - outputs
        sources = at // unit + (np.arange(-1, 3) if cubic else np.arange(2))
        d = np.abs(at - sources * unit) / unit
        weights = np.where(d <= 1, *cubic_weights(d)) if cubic else 1 - d
        return cls._summed(i, sources.clip(0, inputs - 1), weights, outputs, inputs)

    @classmethod
    def averaging(cls, inputs: int, outputs: int) -> "Taps":
        i = np.arange(outputs)[:, None]
        starts, stops = i * inputs // outputs, -(-(i + 1) * inputs // outputs)
        sources = starts + np.arange((stops - starts).max())
        return cls._summed(i, sources, (sources < stops) / (stops - starts), outputs, inputs)

    @property
    def growth(self) -> float:
        return len(self.sources) / self.inputs

    def transposed(self) -> "Taps":
        outputs = len(self.sources)
        rows = np.arange(outputs)[:, None]
        return self._summed(self.sources, rows, self.weights, self.inputs, outputs)

    @classmethod
    def _summed(
        cls, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, outputs: int, inputs: int
    ) -> "Taps":
        """Tabulate the entries of a sparse matrix, adding those that are in one place."""
        used = weights != 0
        places, place_of = np.unique((rows * inputs + columns)[used], return_inverse=True)
        rows, columns = np.divmod(places, inputs)
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        shape = (outputs, slots.max() + 1)
        table = cls(np.zeros(shape, np.int64), np.zeros(shape), inputs)
        table.sources[rows, slots] = columns
        table.weights[rows, slots] = np.bincount(place_of, weights[used])
        return table

    def apply(self, x: Array, axis: int) -> Array:
        """Resample `axis` of x, which holds floats unless the taps only copy."""
        if axis and not folds_gathers_soundly():
            return jnp.moveaxis(self.apply(jnp.moveaxis(x, axis, 0), 0), 0, axis)
        slots = self.sources.shape[1]
        if slots <= _MAX_UNROLLED:
            terms = (
                _weighted(x, axis, *slot)
                for slot in zip(self.sources.T, self.weights.T, strict=True)
            )
            return functools.reduce(lax.add, terms)
        every = _weighted(x, axis, self.sources.ravel(), self.weights.ravel())
        return every.reshape(*x.shape[:axis], *self.sources.shape, *x.shape[axis + 1 :]).sum(
            axis + 1
        )


def cubic_weights(d: Any) -> tuple[Any, Any]:
    """Return the weight of a pixel at the distance `d`: if that is at most 1, and if it is more."""
    return ((_CUBIC + 2) * d * d - d - 1) * (d - 1), _CUBIC * (d - 1) * (d - 2) ** 2


def _weighted(x: Array, axis: int, sources: np.ndarray, weights: np.ndarray) -> Array:
    picked = x.at[(slice(None),) * axis + (sources.astype(np.int32),)].get(
        mode="promise_in_bounds",
        wrap_negative_indices=False,
        out_sharding=explicit_sharding(jax.typeof(x)),
    )
    if (weights == 1).all():
        return picked
    weights = np.expand_dims(weights.astype(x.dtype), [i for i in range(x.ndim) if i != axis])
    return picked * weights if weights.all() else jnp.where(weights != 0, picked * weights, 0)
