"""Turning an int32 accumulator back into floats."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import compute_dtype, widen
from jaxops._kernels.choice import Implementation, choose
from jaxops._kernels.formulas import scale_factor as kernels
from jaxops._kernels.sweeper import Sweeper


def multiply_scale_factor(
    acc: ArrayLike,
    scale: ArrayLike,
    multiplier: ArrayLike = 1.0,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`acc * (scale * multiplier)`, with one scale per row.

    `acc` is int32 `(..., n)`, `scale` is float `(...)` or `(..., 1)`, and `multiplier` is a scalar
    or `(n,)`. The result has `scale`'s dtype. The product is formed in float32, in an order
    that overflows or underflows only where the true result does.

    Gradient: `g * acc * multiplier` summed over each row for `scale`, and `g * acc * scale` summed
    over the rows for `multiplier`.

    >>> acc = jnp.array([[100_000, -50_000]], jnp.int32)
    >>> print(jaxops.multiply_scale_factor(acc, jnp.array([0.001], jnp.float16)).tolist())
    [[100.0625, -50.03125]]
    """
    op = "multiply_scale_factor"
    acc, scale = checks.array(op, "acc", acc), checks.floats(op, "scale", scale)
    multiplier = checks.array(op, "multiplier", multiplier)
    if acc.dtype != jnp.int32:
        raise TypeError(f"{op}: acc must be int32, got {acc.dtype}")
    if acc.ndim == 0:
        raise ValueError(f"{op}: acc must have rank 1 or more, got shape ()")
    rows = acc.shape[:-1]
    if scale.shape not in (rows, (*rows, 1)):
        raise ValueError(
            f"{op}: scale must have shape {rows} or {(*rows, 1)}, one value for each row of acc "
            f"with shape {acc.shape}, got {scale.shape}"
        )
    checks.broadcasts_to(op, "multiplier", multiplier, acc.shape[-1:])
    sweep = Sweeper(op, choose(op, implementation, acc, scale.dtype), acc.ndim - 1)
    return _scale(acc, scale.reshape(rows), multiplier, sweep=sweep)


def _per_column(multiplier: Array, acc: Array, scale: Array) -> Array:
    return jnp.broadcast_to(multiplier.astype(compute_dtype(scale.dtype)), acc.shape[-1:])


def _multiply_scale_factor(acc: Array, scale: Array, multiplier: Array, *, sweep: Sweeper) -> Array:
    return kernels.multiply(sweep, acc, scale, _per_column(multiplier, acc, scale))


def _backward(saved: Any, g: Array, **_: Any) -> tuple[None, Array, Array]:
    acc, scale, multiplier = saved
    product = widen(g) * acc.astype(compute_dtype(g.dtype))
    columns = jnp.expand_dims(_per_column(multiplier, acc, scale), range(scale.ndim))
    return None, (product * columns).sum(axis=-1), product * widen(scale)[..., None]


_scale = differentiable(_multiply_scale_factor, _backward, name="multiply_scale_factor")
