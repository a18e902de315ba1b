"""Textbook formulas in NumPy float64: the truth for tests and benchmarks. Channels come last."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

Function = Callable[[np.ndarray], np.ndarray]


def _weighted_by(cdf: Function, pdf: Function) -> tuple[Function, Function]:
    """Return `z * cdf(z)` and its slope, with their limits at the infinities."""

    def near(z: np.ndarray) -> np.ndarray:
        return np.clip(z, -1e4, 1e4)

    return (
        lambda z: np.maximum(z, -1e4) * cdf(near(z)),
        lambda z: cdf(near(z)) + near(z) * pdf(near(z)),
    )


def _logistic_pdf(z: np.ndarray) -> np.ndarray:
    return special.expit(z) * special.expit(-z)


def _gelu_logit(z: np.ndarray) -> np.ndarray:
    return np.sqrt(8 / np.pi) * (z + 0.044715 * z**3)


def leaky_relu(slope: float) -> tuple[Function, Function]:
    return lambda z: np.where(z < 0, slope * z, z), lambda z: np.where(z >= 0, 1, slope)


EXACT_GELU = _weighted_by(special.ndtr, lambda z: np.exp(-z * z / 2) / np.sqrt(2 * np.pi))

ACTIVATIONS: dict[Any, tuple[Function, Function]] = {
    None: (lambda z: z, np.ones_like),
    "relu": (lambda z: np.maximum(z, 0), lambda z: 1.0 * (z > 0)),
    "sigmoid": (special.expit, _logistic_pdf),
    "tanh": (np.tanh, lambda z: np.cosh(np.clip(z, -300, 300)) ** -2),
    "hard_tanh": (lambda z: np.clip(z, -1, 1), lambda z: 1.0 * (np.abs(z) < 1)),
    "softplus": (lambda z: np.logaddexp(0, z), special.expit),
    "abs": (np.abs, np.sign),
    "silu": _weighted_by(special.expit, _logistic_pdf),
    "gelu": _weighted_by(
        lambda z: special.expit(_gelu_logit(z)),
        lambda z: _logistic_pdf(_gelu_logit(z)) * np.sqrt(8 / np.pi) * (1 + 3 * 0.044715 * z**2),
    ),
    "gelu_exact": EXACT_GELU,
    "relu6": (lambda z: np.clip(z, 0, 6), lambda z: 1.0 * ((z > 0) & (z < 6))),
    "leaky_relu": leaky_relu(0.01),
    "hard_sigmoid": (lambda z: np.clip(z + 3, 0, 6) / 6, lambda z: (np.abs(z) < 3) / 6),
    "hard_swish": _weighted_by(lambda z: np.clip(z + 3, 0, 6) / 6, lambda z: (np.abs(z) < 3) / 6),
}
"""Each activation's value and slope. The functions below take a name, or such a pair."""


def value_and_slope(activation: Any) -> tuple[Function, Function]:
    return activation if isinstance(activation, tuple) else ACTIVATIONS[activation]


def f64(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def relative_error(got: Any, want: Any) -> float:
    """Return `|got - want| / |want|` in the 2-norm, or `|got|` where `want` is all zero."""
    return float(np.linalg.norm(f64(got) - f64(want)) / (np.linalg.norm(f64(want)) or 1.0))


def bias_activation(g: Any, x: Any, bias: Any, activation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return y and the gradients of x and bias."""
    value, slope = value_and_slope(activation)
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
    activation: Any = None,
    mask: Any = True,
    running: tuple[Any, Any] | None = None,
    eps: float = 1e-5,
) -> tuple[Any, tuple[Any, ...]]:
    """Return y and the gradients of x, scale, bias and any residual. `running` means evaluation."""
    value, slope = value_and_slope(activation)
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


def row_norm(
    g: Any, x: Any, scale: Any, *, centred: bool, eps: float
) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """Return layer norm's or RMS norm's `scale * x_hat`, and the gradients of x and scale."""
    g, x, scale = f64(g), f64(x), f64(scale)
    x = x - x.mean(-1, keepdims=True) if centred else x
    size = np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    # The chain rule, step by step: through the division, through the size, through the centring.
    dsize = -(g * scale * x).sum(-1, keepdims=True) / size**2
    dx = g * scale / size + dsize * x / (size * x.shape[-1])
    dx = dx - dx.mean(-1, keepdims=True) if centred else dx
    return scale * x / size, (dx, summed_to(g * x / size, scale.shape))


def layer_norm(g: Any, x: Any, scale: Any, bias: Any, *, eps: float) -> Any:
    y, gradients = row_norm(g, x, scale, centred=True, eps=eps)
    return y + f64(bias), (*gradients, summed_to(f64(g), np.shape(bias)))


def add_and_layer_norm(g: Any, x: Any, scale: Any, bias: Any, skip: Any, *, eps: float) -> Any:
    """The norm reads the sum as it is returned, rounded."""
    total = np.asarray(f64(x) + f64(skip)).astype(x.dtype)
    y, (dx, *others) = layer_norm(g[1], total, scale, bias, eps=eps)
    return (f64(total), y), (dx + f64(g[0]), *others)


def glu(g: Any, gate: Any, x: Any, activation: str = "silu") -> Any:
    value, slope = (f(f64(gate)) for f in ACTIVATIONS[activation])
    return value * f64(x), (f64(g) * f64(x) * slope, f64(g) * value)


def summed_to(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Undo the broadcasting of an array of `shape`."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


def scale_factor(acc: Any, scale: Any, multiplier: Any) -> np.ndarray:
    return f64(acc) * f64(scale)[..., None] * f64(multiplier)
