"""Textbook formulas in NumPy float64: the truth for tests and benchmarks. Channels come last."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

Function = Callable[[np.ndarray], np.ndarray]

ACTIVATIONS: dict[str | None, tuple[Function, Function]] = {
    None: (lambda z: z, np.ones_like),
    "relu": (lambda z: np.maximum(z, 0), lambda z: 1.0 * (z > 0)),
    "sigmoid": (special.expit, lambda z: special.expit(z) * special.expit(-z)),
    "tanh": (np.tanh, lambda z: np.cosh(np.clip(z, -300, 300)) ** -2),
    "hard_tanh": (lambda z: np.clip(z, -1, 1), lambda z: 1.0 * (np.abs(z) < 1)),
    "softplus": (lambda z: np.logaddexp(0, z), special.expit),
    "abs": (np.abs, np.sign),
}
"""Each activation's value and slope."""


def f64(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def relative_error(got: Any, want: Any) -> float:
    """Return `|got - want| / |want|` in the 2-norm, or `|got|` where `want` is all zero."""
    return float(np.linalg.norm(f64(got) - f64(want)) / (np.linalg.norm(f64(want)) or 1.0))


def bias_activation(g: Any, x: Any, bias: Any, activation: str) -> tuple[Any, tuple[Any, ...]]:
    """Return y and the gradients of x and bias."""
    value, slope = ACTIVATIONS[activation]
    z = f64(x) + f64(bias)
    dx = f64(g) * slope(z)
    return value(z), (dx, dx.sum(tuple(range(dx.ndim - 1))))


def moments(x: Any, mask: Any = True) -> tuple[np.ndarray, np.ndarray]:
    x, axes = f64(x), tuple(range(np.ndim(x) - 1))
    where = np.broadcast_to(mask, x.shape)
    return x.mean(axes, where=where), x.var(axes, where=where)


def batch_norm(
    g: Any,
    x: Any,
    scale: Any,
    bias: Any,
    residual: Any = None,
    *,
    activation: str | None = None,
    mask: Any = True,
    running: tuple[Any, Any] | None = None,
    eps: float = 1e-5,
) -> tuple[Any, tuple[Any, ...]]:
    """Return y and the gradients of x, scale, bias and any residual. `running` means evaluation."""
    value, slope = ACTIVATIONS[activation]
    axes, mask = tuple(range(np.ndim(x) - 1)), np.broadcast_to(mask, np.shape(x))
    mean, var = moments(x, mask) if running is None else map(f64, running)
    std = np.sqrt(var + eps)
    x_hat = np.where(mask, (f64(x) - mean) / std, 0)
    z = f64(scale) * x_hat + f64(bias) + (0 if residual is None else f64(residual))
    dz = np.where(mask, f64(g) * slope(z), 0)
    dx_hat = dz * f64(scale)
    if running is None:
        dx_hat = (
            dx_hat - dx_hat.mean(axes, where=mask) - x_hat * (dx_hat * x_hat).mean(axes, where=mask)
        )
    grads = (np.where(mask, dx_hat / std, 0), (dz * x_hat).sum(axes), dz.sum(axes))
    return np.where(mask, value(z), 0), grads if residual is None else (*grads, dz)


def scale_factor(acc: Any, scale: Any, multiplier: Any) -> np.ndarray:
    return f64(acc) * f64(scale)[..., None] * f64(multiplier)
