"""Attention and rotary positions in NumPy's float64."""

import numpy as np


def attention(q, k, v, mask=True, bias=0.0, causal=False, window=None, scale=None, soft_cap=None):
    """Complex arguments work too, for derivatives by a complex step."""
    q, k, v, bias = (
        np.asarray(x, np.result_type(np.float64, np.asarray(x))) for x in (q, k, v, bias)
    )
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (k, v))
    scores = q.swapaxes(1, 2) @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    scores = (soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + bias
    behind = np.subtract.outer(np.arange(q.shape[1]), np.arange(k.shape[2]))
    visible = mask & (behind >= 0 if causal else True) & (abs(behind) < (window or np.inf))
    visible = visible & (bias.real != -np.inf)
    top = np.where(visible, scores.real, -1e300).max(3, keepdims=True)
    weights = np.exp(np.where(visible, scores - top, -1e4))
    totals = weights.sum(3, keepdims=True)
    return (weights / np.where(totals == 0, 1, totals) @ v).swapaxes(1, 2)


def rotary(x, positions=None, base=10_000.0, interleaved=False):
    """Each pair is a complex number, which a factor of size 1 turns."""
    x, half = np.asarray(x, np.float64), x.shape[-1] // 2
    positions = np.arange(x.shape[1]) if positions is None else positions
    first = np.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    angles = positions[..., None, None] / base ** (np.arange(half) / half)
    turned, y = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles), np.empty_like(x)
    y[..., first], y[..., second] = turned.real, turned.imag
    return y
