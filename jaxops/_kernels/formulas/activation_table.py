"""Each activation's value and derivative, written once for XLA and the kernels.

Every comparison is arranged so that NaN passes through, and no infinity meets a zero.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._kernels.special import decay, log1p_below_one, normal_cdf, normal_pdf


class ActivationRule(NamedTuple):
    """One row of the table. It has either a `slope` or a `gate`."""

    value: Callable[[Array], Array]
    slope: Callable[[Array], Array] | None = None
    gate: Callable[[Array], Array] | None = None
    """For slopes that are only ever 1 or `leak`: true where it is 1. One bit is all to save."""
    leak: float = 0.0
    obstacle: str | None = None
    """The primitive, in the value or the slope, that keeps it from being a kernel."""
    usual: Callable[[Array], Array] | None = None
    """The formula that others write and converters know, which is not guarded at the extremes."""
    bounds: tuple[float, float] | None = None
    """Set if all that it does is clip to them."""

    def pull_back(self, g: Array, z: Array) -> Array:
        """Return the gradient at the input `z`, given the gradient `g` at the output."""
        if self.gate:
            return self.through_gate(self.gate(z), g)
        assert self.slope
        return g * self.slope(z)

    def through_gate(self, gate: Array, g: Array) -> Array:
        return jnp.where(gate, g, self.leak * g if self.leak else 0)

    @property
    def only_selects(self) -> bool:
        """Whether `through_gate` gives g's own values or 0, which g's dtype then holds exactly."""
        return self.gate is not None and not self.leak


_SATURATED = 1000  # From here on exp(-z) is 0, even in float64.


def _floored(z: Array) -> Array:
    return jnp.where(z < -_SATURATED, -_SATURATED, z)


def _clipped(z: Array) -> Array:
    return jnp.where(z > _SATURATED, _SATURATED, _floored(z))


def _sigmoid(z: Array) -> Array:
    e = decay(z)
    return jnp.where(z < 0, e, 1) / (1 + e)


def _sigmoid_slope(z: Array) -> Array:
    # y * (1 - y) is 0 as soon as y rounds to 1.
    e = decay(z)
    return e / ((1 + e) * (1 + e))


def _weighted_slope(u: Array, z_du: Array) -> Array:
    """Return the slope of z * sigmoid(u), given z times the slope of u."""
    e = decay(u)
    larger = 1 / (1 + e)
    smaller = e * larger
    return jnp.where(u < 0, smaller, larger) + z_du * (smaller * larger)


def _silu_slope(z: Array) -> Array:
    return _weighted_slope(z, _clipped(z))


# (1 + tanh(v)) / 2 is sigmoid(2 v), which does not cancel in the left tail.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _tanh_gelu(z: Array) -> Array:
    return _floored(z) * _sigmoid(z * (_LINEAR + _CUBIC * (z * z)))


def _tanh_gelu_slope(z: Array) -> Array:
    z = _clipped(z)
    return _weighted_slope(z * (_LINEAR + _CUBIC * (z * z)), z * (_LINEAR + 3 * _CUBIC * (z * z)))


def _exact_gelu_slope(z: Array) -> Array:
    z = _clipped(z)
    return normal_cdf(z) + z * normal_pdf(z)


_TANH_GELU = ActivationRule(_tanh_gelu, _tanh_gelu_slope, usual=jax.nn.gelu)
_EXACT_GELU = ActivationRule(
    lambda z: _floored(z) * normal_cdf(z),
    _exact_gelu_slope,
    usual=functools.partial(jax.nn.gelu, approximate=False),
)


def gelu(approximate: bool) -> ActivationRule:
    return _TANH_GELU if approximate else _EXACT_GELU


@functools.cache  # Equal rows share compiled code.
def leaky_relu(negative_slope: float) -> ActivationRule:
    return ActivationRule(
        lambda z: jnp.where(z < 0, negative_slope * z if negative_slope else 0, z),
        gate=lambda z: z >= 0,
        leak=negative_slope,
    )


ACTIVATIONS = {
    "relu": ActivationRule(
        lambda z: jnp.where(z <= 0, 0, z),
        gate=lambda z: z > 0,
        usual=jax.nn.relu,
        bounds=(0, math.inf),
    ),
    "sigmoid": ActivationRule(_sigmoid, _sigmoid_slope, usual=jax.nn.sigmoid),
    "tanh": ActivationRule(jnp.tanh, lambda z: 4 * _sigmoid_slope(2 * z), usual=jnp.tanh),
    "hard_tanh": ActivationRule(
        lambda z: jnp.where(z <= -1, -1, jnp.where(z >= 1, 1, z)),
        gate=lambda z: jnp.abs(z) < 1,
        usual=lambda z: jnp.clip(z, -1, 1),
        bounds=(-1, 1),
    ),
    "softplus": ActivationRule(
        lambda z: jnp.where(z < 0, 0, z) + log1p_below_one(decay(z)),
        _sigmoid,
        usual=jax.nn.softplus,
    ),
    "abs": ActivationRule(
        lambda z: jnp.where(z == 0, 0, jnp.abs(z)),
        lambda z: jnp.where(z > 0, 1, jnp.where(z < 0, -1, jnp.where(z == 0, 0, z))),
        usual=jnp.abs,
    ),
    "silu": ActivationRule(lambda z: _floored(z) * _sigmoid(z), _silu_slope, usual=jax.nn.silu),
    "gelu": gelu(True),
    "gelu_exact": gelu(False),
    "relu6": ActivationRule(
        lambda z: jnp.where(z <= 0, 0, jnp.where(z >= 6, 6, z)),
        gate=lambda z: (z > 0) & (z < 6),
        usual=jax.nn.relu6,
        bounds=(0, 6),
    ),
    "leaky_relu": leaky_relu(0.01),
    "hard_sigmoid": ActivationRule(
        lambda z: jnp.where(z <= -3, 0, jnp.where(z >= 3, 1, (z + 3) * (1 / 6))),
        lambda z: jnp.where(jnp.abs(z) < 3, 1 / 6, jnp.where(jnp.abs(z) >= 3, 0, z)),
        usual=jax.nn.hard_sigmoid,
    ),
    "hard_swish": ActivationRule(
        lambda z: jnp.where(z <= -3, 0, jnp.where(z >= 3, z, z * (z + 3) * (1 / 6))),
        lambda z: jnp.where(z <= -3, 0, jnp.where(z >= 3, 1, (z + 1.5) * (1 / 3))),
        usual=jax.nn.hard_swish,
    ),
}
ActivationName = Literal[
    "abs",
    "gelu",
    "gelu_exact",
    "hard_sigmoid",
    "hard_swish",
    "hard_tanh",
    "leaky_relu",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
]
"""The table's keys, for type checkers, which cannot read them from it."""
