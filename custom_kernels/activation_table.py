"""Each activation's value and derivative, written once for XLA and the kernels.

The kernels have no `log1p` or `expm1`, and a T4 has no NaN-propagating `maximum`, so the formulas
use `where`. Every comparison is arranged so that NaN passes through.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Activation(NamedTuple):
    """One row of the table. It has either a `slope` or a `gate`."""

    value: Callable[[Array], Array]
    slope: Callable[[Array], Array] | None = None
    gate: Callable[[Array], Array] | None = None
    """For slopes that are only ever 1 or 0: true where it is 1. One bit is then all to save."""

    def pull_back(self, g: Array, z: Array) -> Array:
        """Return the gradient at the input `z`, given the gradient `g` at the output."""
        if self.gate:
            return self.through_gate(self.gate(z), g)
        assert self.slope
        return g * self.slope(z)

    def through_gate(self, gate: Array, g: Array) -> Array:
        return jnp.where(gate, g, 0)

    @property
    def only_selects(self) -> bool:
        """Whether `through_gate` gives g's own values or 0, which g's dtype then holds exactly."""
        return self.gate is not None


def _decay(z: Array) -> Array:
    """Return exp(-|z|). It branches as its callers do, so their higher derivatives hold at 0."""
    return jnp.exp(jnp.where(z < 0, z, -z))


def _sigmoid(z: Array) -> Array:
    e = _decay(z)
    return jnp.where(z < 0, e, 1) / (1 + e)


def _sigmoid_slope(z: Array) -> Array:
    # y * (1 - y) is 0 as soon as y rounds to 1.
    e = _decay(z)
    return e / ((1 + e) * (1 + e))


def _log1p_below_one(e: Array) -> Array:
    if e.dtype == jnp.float64:
        return jnp.log1p(e)
    # The series of 2 atanh(s). With s at most 1/3, eight terms exhaust float32.
    s = e / (2 + e)
    square = s * s
    series = 2 / 15 * square + 2 / 13
    for odd in (11, 9, 7, 5, 3, 1):
        series = series * square + 2 / odd
    return s * series


ACTIVATIONS = {
    "relu": Activation(lambda z: jnp.where(z <= 0, 0, z), gate=lambda z: z > 0),
    "sigmoid": Activation(_sigmoid, _sigmoid_slope),
    "tanh": Activation(jnp.tanh, lambda z: 4 * _sigmoid_slope(2 * z)),
    "hard_tanh": Activation(
        lambda z: jnp.where(z <= -1, -1, jnp.where(z >= 1, 1, z)), gate=lambda z: jnp.abs(z) < 1
    ),
    "softplus": Activation(
        lambda z: jnp.where(z < 0, 0, z) + _log1p_below_one(_decay(z)), _sigmoid
    ),
    "abs": Activation(
        lambda z: jnp.where(z == 0, 0, jnp.abs(z)),
        lambda z: jnp.where(z > 0, 1, jnp.where(z < 0, -1, jnp.where(z == 0, 0, z))),
    ),
}
