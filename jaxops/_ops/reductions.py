"""Reductions over axes, and comparison of whole arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import cast, is_float, widen

Axis = int | Sequence[int] | None


def sum(x: ArrayLike, axis: Axis = None) -> Array:
    """The sum over `axis`, which is removed from the shape. `None` sums everything to a 0-d array.

    Integers narrower than 32 bits give the default integer type and never wrap: a sum that could
    overflow 32 bits needs `jax_enable_x64`, and is refused without it.

    Gradient: `g` for every element that was summed.

    >>> print(jaxops.sum(jnp.array([[1.0, 2.0], [3.0, 4.0]]), axis=0))
    [4. 6.]
    """
    x = checks.array("sum", "x", x)
    axes = checks.axes("sum", axis, x.shape)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.itemsize < 4:
        terms, total = math.prod(x.shape[i] for i in axes), jax.eval_shape(jnp.sum, x).dtype
        checks.integer_total("sum", f"x of {x.dtype}", terms, [x], total)
    return _sum(x, axes=axes)


def min(x: ArrayLike, axis: Axis = None) -> Array:
    """The smallest value over `axis`, which is removed from the shape and must not be empty.

    Gradient: `g`, shared equally among the smallest elements.

    >>> print(jax.grad(jaxops.min)(jnp.array([1.0, 1.0, 3.0])))
    [0.5 0.5 0. ]
    """
    return _checked_extreme("min", jnp.min, x, axis)


def max(x: ArrayLike, axis: Axis = None) -> Array:
    """The largest value over `axis`, which is removed from the shape and must not be empty.

    Gradient: `g`, shared equally among the largest elements.

    >>> print(jaxops.max(jnp.array([[1.0, 5.0], [3.0, 4.0]]), axis=1))
    [5. 4.]
    """
    return _checked_extreme("max", jnp.max, x, axis)


def equals(a: ArrayLike, b: ArrayLike, tol: ArrayLike) -> Array:
    """Whether `a == b` or `|a - b| <= tol` holds everywhere, as a 0-d boolean.

    The shapes broadcast, and `tol` is 0-d. NaN equals nothing. There is no gradient.

    >>> print(jaxops.equals(jnp.array([1.0, jnp.inf]), jnp.array([1.5, jnp.inf]), 0.5))
    True
    """
    a, b = checks.broadcastable("equals", a=a, b=b)
    tol = checks.bounded("equals", "tol", tol)
    if is_float(a.dtype) or is_float(b.dtype):
        dtype = jnp.result_type(a, b)
        a, b = jnp.broadcast_arrays(widen(cast(a, dtype)), widen(cast(b, dtype)))
        return jnp.all((a == b) | (jnp.abs(a - b) <= cast(tol, a.dtype)))
    # No one integer type holds both sides, so measure the distance above 0 and below it apart.
    unsigned = jnp.dtype("uint64" if 8 in (a.itemsize, b.itemsize) else "uint32")
    above, below = (
        jnp.maximum(p, q) - jnp.minimum(p, q)
        for p, q in zip(
            *(_either_side(x, unsigned) for x in jnp.broadcast_arrays(a, b)), strict=True
        )
    )
    tol = jnp.maximum(tol, 0).astype(unsigned)
    return jnp.all((above <= tol) & (below <= tol - above))


def _either_side(x: Array, unsigned: Any) -> tuple[Array, Array]:
    """Return how far each integer lies above 0, and how far below."""
    is_negative, bits = x < jnp.zeros((), x.dtype), x.astype(unsigned)
    return jnp.where(is_negative, 0, bits), jnp.where(is_negative, -bits, 0)


def _total(x: Array, *, axes: tuple[int, ...]) -> Array:
    total = jnp.sum(widen(x), axes)
    return cast(total, x.dtype) if is_float(x.dtype) else total


def _sum_backward(saved: Any, g: Array, *, axes: tuple[int, ...]) -> tuple[Array]:
    return (jnp.broadcast_to(lax.expand_dims(widen(g), axes), saved[0].shape),)


_sum = differentiable(_total, _sum_backward, name="sum")


def _checked_extreme(op: str, pick: Callable[..., Array], x: ArrayLike, axis: Axis) -> Array:
    x = checks.array(op, "x", x)
    axes = checks.axes(op, axis, x.shape)
    if any(x.shape[i] == 0 for i in axes):
        raise ValueError(f"{op}: x must not be empty along axes {axes}, got shape {x.shape}")
    return _EXTREMES[op](x, pick=pick, axes=axes)


def _pick(x: Array, *, pick: Callable[..., Array], axes: tuple[int, ...]) -> Array:
    return pick(x, axes)


def _extreme_forward(x: Array, **options: Any) -> tuple[Array, Array]:
    y = _pick(x, **options)
    return y, (x == lax.expand_dims(y, options["axes"])) | jnp.isnan(x)


def _extreme_backward(chosen: Array, g: Array, *, axes: tuple[int, ...], **_: Any) -> tuple[Array]:
    g = lax.expand_dims(widen(g), axes)
    return (jnp.where(chosen, g / chosen.sum(axes, dtype=g.dtype, keepdims=True), 0),)


_EXTREMES = {
    name: differentiable(_pick, _extreme_backward, forward=_extreme_forward, name=name)
    for name in ("min", "max")
}
