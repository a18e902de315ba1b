"""Special functions from arithmetic, `exp` and `log`, which is what a kernel has.

The polynomials are minimax fits in relative error, good to about one float32 rounding.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

# log(1 + e) / e, for e from 0 to 1.
_LOG1P = (
    *(-0.00324404608, 0.0198515981, -0.0569598791, 0.106037007, -0.153056277),
    *(0.196759552, -0.249541378, 0.33329963, -0.499999025, 1.0),
)
# normal_cdf(-a) * exp(a * a / 2) / t in t = 1 / (1 + 5 a / 16), for a from 0 to 14.5.
_NORMAL_TAIL = (
    *(-0.0190280762, 0.0914449922, -0.151104033, 0.0742937718, -0.00252771735),
    *(0.0555269619, 0.0900962622, 0.111881966, 0.124750514, 0.124665353),
)


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def decay(z: Array) -> Array:
    """Return exp(-|z|). It branches as its callers do, so their higher derivatives hold at 0."""
    return jnp.exp(jnp.where(z < 0, z, -z))


def log1p_below_one(e: Array) -> Array:
    """Return log(1 + e) for e from 0 to 1."""
    return jnp.log1p(e) if e.dtype == jnp.float64 else e * _polynomial(_LOG1P, e)


def log1p(x: Array) -> Array:
    s = x / (2 + x)
    twice_atanh = s * _polynomial([2 / odd for odd in range(15, 0, -2)], s * s)
    return jnp.where(jnp.abs(x) < 0.5, twice_atanh, jnp.log(1 + x))


def expm1(x: Array) -> Array:
    series = x * _polynomial([1 / math.factorial(n) for n in range(8, 0, -1)], x)
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.exp(x) - 1)


def _bell(z: Array) -> Array:
    """Return exp(-z * z / 2). The exponent is rounded anyway, and `exp2` is one GPU instruction."""
    return jnp.exp2(-0.5 / math.log(2) * z * z)


def normal_pdf(z: Array) -> Array:
    return _bell(z) * (2 * math.pi) ** -0.5


def normal_cdf(z: Array) -> Array:
    if z.dtype == jnp.float64:
        return 0.5 * lax.erfc(z * -math.sqrt(0.5))
    t = 1 / (1 + 5 / 16 * jnp.where(z < 0, -z, z))
    tail = _bell(z) * (t * _polynomial(_NORMAL_TAIL, t))
    return jnp.where(z < 0, tail, 1 - tail)
