"""`Taps` for a symbolic size, whose tables are computed when the program runs."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._ops.windows.taps import cubic_weights


class SymbolicTaps(NamedTuple):
    """Two tables with a column for each output. Without `weights`, the taps only copy."""

    sources: Array
    weights: Array | None
    inputs: Any
    is_transposed: bool = False

    @classmethod
    def nearest(cls, inputs: Any, outputs: Any) -> "SymbolicTaps":
        step = jnp.asarray(inputs, jnp.float32) / jnp.asarray(outputs, jnp.float32)
        at = jnp.arange(outputs).astype(jnp.float32) * step
        return cls(jnp.minimum(at.astype(jnp.int32), inputs - 1)[None], None, inputs)

    @classmethod
    def interpolating(
        cls, inputs: Any, outputs: Any, cubic: bool, align_corners: bool
    ) -> "SymbolicTaps":
        unit = jnp.maximum(outputs - 1, 1) if align_corners else 2 * outputs
        step, start = (inputs - 1, 0) if align_corners else (2 * inputs, inputs - outputs)
        left, rest = _divided(outputs, step, start, unit)
        offsets = (jnp.arange(-1, 3) if cubic else jnp.arange(2))[:, None]
        d = jnp.abs(rest - offsets * unit).astype(float) / jnp.asarray(unit, float)
        weights = jnp.where(d <= 1, *cubic_weights(d)) if cubic else 1 - d
        return cls(jnp.clip(left + offsets, 0, inputs - 1), weights, inputs)

    @classmethod
    def averaging(cls, inputs: Any, outputs: Any) -> "SymbolicTaps":
        starts, _ = _divided(outputs, inputs, 0, outputs)
        stops, _ = _divided(outputs, inputs, inputs + outputs - 1, outputs)
        sources = starts + jnp.arange((inputs + 2 * outputs - 2) // outputs)[:, None]
        weights = (sources < stops).astype(float) / (stops - starts).astype(float)
        return cls(jnp.minimum(sources, inputs - 1), weights, inputs)

    @property
    def growth(self) -> float:
        return 1  # It is not known.

    def transposed(self) -> "SymbolicTaps":
        return self._replace(is_transposed=not self.is_transposed)

    def apply(self, x: Array, axis: int) -> Array:
        places = (slice(None),) * axis + (self.sources,)
        if self.is_transposed:
            terms = self._weighted(jnp.expand_dims(x, axis), axis)
            zeros = jnp.zeros((*x.shape[:axis], self.inputs, *x.shape[axis + 1 :]), x.dtype)
            return zeros.at[places].add(terms, mode="promise_in_bounds")
        terms = self._weighted(x.at[places].get(mode="promise_in_bounds"), axis)
        return terms.squeeze(axis) if self.weights is None else terms.sum(axis)

    def _weighted(self, terms: Array, axis: int) -> Array:
        if self.weights is None:
            return terms
        others = [i for i in range(terms.ndim) if i not in (axis, axis + 1)]
        weights = jnp.expand_dims(self.weights.astype(terms.dtype), others)
        return jnp.where(weights != 0, terms * weights, 0)


def _divided(count: Any, step: Any, start: Any, unit: Any) -> tuple[Array, Array]:
    """Return `divmod(i * step + start, unit)` for each `i` below `count`, as rows.

    The product may overflow int32. What is left after a guess in floats is small, so it is exact
    even where both of its terms wrap around.
    """
    i, step, unit = jnp.arange(count)[None], jnp.asarray(step), jnp.asarray(unit)
    guess = (i.astype(float) * (step.astype(float) / unit.astype(float))).astype(i.dtype)
    more, rest = jnp.divmod(i * step + start - guess * unit, unit)
    return guess + more, rest
