"""Holding every element to float64, where a norm would hide the tails."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxops
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from tests.support import reference
from tests.support.reference import f64

_MAGNITUDES = [0, 1e-30, 1e-7, 1e-3, 0.59, 0.61, 1, 3, 5, 6, 9.02, 12, 17, 20, 43, 80, 88.8, 104]
_MAGNITUDES += [6e4, 1e20, 3e38, np.inf]
HARD = np.array([np.nan, *_MAGNITUDES, *(-v for v in _MAGNITUDES)])

# Each kind of `activation=` argument, with its float64 value and slope.
FUSED = {name: (name, reference.ACTIVATIONS[name]) for name in ACTIVATIONS} | {
    "exact gelu": (functools.partial(jaxops.gelu, approximate=False), reference.EXACT_GELU),
    "leaky_relu 0.2": (
        functools.partial(jaxops.leaky_relu, negative_slope=0.2),
        reference.leaky_relu(0.2),
    ),
}


def _mish_slope(z):
    t = np.tanh(np.logaddexp(z, 0))
    return t + z * (1 - t * t) * special.expit(z)


MISH = (jax.nn.mish, (lambda z: z * np.tanh(np.logaddexp(z, 0)), _mish_slope))


def alone(activation):
    """Return the op for one of the arguments in `FUSED`, or `None` if it can only be fused."""
    return getattr(jaxops, activation, None) if isinstance(activation, str) else activation


def sensitivity(function, z):
    """Return |z * function'(z)|: how far a relative change of z moves the result.

    It is the smaller of the two sides, so that a jump excuses nothing.
    """
    step = 2.0**-20
    with np.errstate(all="ignore"):
        changes = [abs(function(z * (1 + s)) - function(z)) for s in (step, -step)]
    return np.nan_to_num(np.minimum(*changes) / step, posinf=0)


def expect(what, got, want, size=0.0):
    """Allow one rounding to `got`'s dtype, and a few float32 ones of `want` and of `size`."""
    assert got.shape == want.shape, f"{what}: shape {got.shape}, not {want.shape}"
    with np.errstate(all="ignore"):
        info, rounded, got = jnp.finfo(got.dtype), f64(want.astype(got.dtype)), f64(got)
        # XLA's CPU code flushes subnormals, which a formula may go on to multiply by hundreds.
        floor = max(float(info.smallest_subnormal), 2.0**-116)
        rounding = float(info.eps) / 2 * abs(want)
        allowed = rounding + 2.0**-20 * (abs(want) + size) + floor
        good = (got == rounded) | np.isnan(got) & np.isnan(want)
        good |= np.isfinite(want) & (abs(got - want) <= allowed)
    first = np.argmin(good)
    assert good.all(), (
        f"{what}: {(~good).sum()} wrong; flat {first} is {got.flat[first]}, not {want.flat[first]}"
    )
