"""Reductions over axes, and comparison of whole arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._autodiff.rule import differentiable
from jaxops._dtypes import cast, is_float, widen

Axis = int | Sequence[int] | None


def sum(x: ArrayLike, axis: Axis = None) -> Array:
    """The sum over `axis`, which is removed from the shape. `None` sums everything to a 0-d array.

    Gradient: `g` for every element that was summed.

    >>> print(jaxops.sum(jnp.array([[1.0, 2.0], [3.0, 4.0]]), axis=0))
    [4. 6.]
    """
    x = _checks.array("sum", "x", x)
    return _sum(x, axes=_checks.axes("sum", axis, x.shape))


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
    a, b = _checks.broadcastable("equals", a=a, b=b)
    tol = _checks.bounded("equals", "tol", tol)
    dtype = jnp.result_type(a, b)
    a, b = jnp.broadcast_arrays(widen(cast(a, dtype)), widen(cast(b, dtype)))
    if is_float(dtype):
        return jnp.all((a == b) | (jnp.abs(a - b) <= cast(tol, a.dtype)))
    # The distance between two integers always fits the unsigned type of their width.
    unsigned = jnp.dtype("uint64" if dtype.itemsize == 8 else "uint32")
    distance = jnp.maximum(a, b).astype(unsigned) - jnp.minimum(a, b).astype(unsigned)
    return jnp.all(distance <= jnp.maximum(tol, 0).astype(unsigned))


def _total(x: Array, *, axes: tuple[int, ...]) -> Array:
    total = jnp.sum(widen(x), axes)
    return cast(total, x.dtype) if is_float(x.dtype) else total


def _sum_backward(saved: Any, g: Array, *, axes: tuple[int, ...]) -> tuple[Array]:
    return (jnp.broadcast_to(lax.expand_dims(widen(g), axes), saved[0].shape),)


_sum = differentiable(_total, _sum_backward)


def _checked_extreme(op: str, pick: Callable[..., Array], x: ArrayLike, axis: Axis) -> Array:
    x = _checks.array(op, "x", x)
    axes = _checks.axes(op, axis, x.shape)
    if any(x.shape[i] == 0 for i in axes):
        raise ValueError(f"{op}: x must not be empty along axes {axes}, got shape {x.shape}")
    return _extreme(x, pick=pick, axes=axes)


def _pick(x: Array, *, pick: Callable[..., Array], axes: tuple[int, ...]) -> Array:
    return pick(x, axes)


def _extreme_forward(x: Array, **options: Any) -> tuple[Array, Array]:
    y = _pick(x, **options)
    return y, (x == lax.expand_dims(y, options["axes"])) | jnp.isnan(x)


def _extreme_backward(chosen: Array, g: Array, *, axes: tuple[int, ...], **_: Any) -> tuple[Array]:
    g = lax.expand_dims(widen(g), axes)
    return (jnp.where(chosen, g / chosen.sum(axes, dtype=g.dtype, keepdims=True), 0),)


_extreme = differentiable(_pick, _extreme_backward, forward=_extreme_forward)
