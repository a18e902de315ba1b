"""Rotary positions: turning pairs of features by angles that grow along the sequence."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import cast, compute_dtype, widen
from jaxops._ops.attention.dot_product import positive_number


def rotary(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    base: float = 10_000.0,
    interleaved: bool = False,
) -> Array:
    """Turn pair i of each head's features by the angle `position * base ** (-2 * i / features)`.

    `x` is `(batch, positions, heads, features)`, with or without the batch. `positions` broadcasts
    to `(batch, positions)`, and is 0, 1, 2 and so on by default. Feature i is paired with feature
    `i + features // 2`, as in Hugging Face's Llama, or with `interleaved` with its neighbour. The
    angles are float32 even in half precision, which cannot tell far positions apart.

    Gradient: `g`, turned back by the same angles.

    >>> x = jnp.array([1.0, 0.0]).reshape(1, 1, 1, 2)
    >>> print(jaxops.rotary(x, jnp.array([1])).ravel().round(3))
    [0.54  0.841]
    """
    op = "rotary"
    x = checks.floats(op, "x", x)
    if x.ndim not in (3, 4) or x.shape[-1] % 2:
        raise ValueError(
            f"{op}: x must have shape (batch, positions, heads, features), with or without the "
            f"batch and with an even number of features, got {x.shape}"
        )
    positions = jnp.arange(x.shape[-3]) if positions is None else positions
    positions = checks.array(op, "positions", positions)
    checks.broadcasts_to(op, "positions", positions, x.shape[:-2])
    exponents = np.arange(0, x.shape[-1], 2) / max(x.shape[-1], 1)
    rates = (positive_number(op, "base", base) ** -exponents).astype(compute_dtype(x.dtype))
    positions = jnp.expand_dims(positions, [*range(x.ndim - 2 - positions.ndim), -2, -1])
    angles = positions.astype(rates.dtype) * np.expand_dims(rates, tuple(range(x.ndim - 1)))
    return _turn(x, angles, interleaved=checks.flag(op, "interleaved", interleaved))


def _pairs(x: Array, interleaved: bool) -> tuple[Array, Array]:
    half = x.shape[-1] // 2
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return widen(a), widen(b)


def _rotary(x: Array, angles: Array, *, interleaved: bool) -> Array:
    (a, b), cos, sin = _pairs(x, interleaved), jnp.cos(angles), jnp.sin(angles)
    turned = [cast(a * cos - b * sin, x.dtype), cast(b * cos + a * sin, x.dtype)]
    return jnp.stack(turned, -1).reshape(x.shape) if interleaved else jnp.concatenate(turned, -1)


def _backward(saved: Any, g: Array, *, interleaved: bool) -> tuple[Array, Array]:
    x, angles = saved
    dx = _rotary(widen(g), -angles, interleaved=interleaved)
    (a, b), (da, db) = _pairs(x, interleaved), _pairs(dx, interleaved)
    return dx, db * a - da * b


_turn = differentiable(_rotary, _backward, name="rotary")
