"""Argument checks. Each message names the op, the argument, what was expected and what came."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.core import max_dim
from jax.dtypes import canonicalize_dtype
from jax.typing import ArrayLike

from jaxops._core.dtypes import is_float


def array(op: str, name: str, value: ArrayLike) -> Array:
    """Return `value` as a real array."""
    if not (
        isinstance(value, Array | np.ndarray | np.generic | int | float | complex)
        or hasattr(value, "__jax_array__")
    ):
        raise TypeError(f"{op}: {name} must be an array or a scalar, got {type(value).__name__}")
    x = jnp.asarray(value)
    if not (is_float(x.dtype) or jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool):
        raise TypeError(f"{op}: {name} must be real, got {x.dtype}")
    return x


def floats(op: str, name: str, value: ArrayLike) -> Array:
    x = array(op, name, value)
    if not is_float(x.dtype):
        raise TypeError(f"{op}: {name} must have a float dtype, got {x.dtype}; cast it with astype")
    return x


def scalar(op: str, name: str, value: ArrayLike) -> Array:
    x = array(op, name, value)
    if x.ndim:
        raise ValueError(f"{op}: {name} must be a scalar, got shape {x.shape}")
    return x


def bounded(op: str, name: str, value: ArrayLike, most: float = math.inf) -> Array:
    """Return a scalar from 0 to `most`. A JAX array may be traced, so its value goes unchecked."""
    x = scalar(op, name, value)
    if not isinstance(value, Array) and not 0 <= np.asarray(value, float) <= most:
        wanted = "at least 0" if most == math.inf else f"between 0 and {most}"
        raise ValueError(f"{op}: {name} must be {wanted}, got {value}")
    return x


def broadcastable(op: str, **values: ArrayLike) -> list[Array]:
    """Return the values as arrays, having checked that they broadcast together."""
    arrays = {name: array(op, name, value) for name, value in values.items()}
    try:
        jnp.broadcast_shapes(*(x.shape for x in arrays.values()))
    except ValueError:
        shapes = " and ".join(f"{name} of shape {x.shape}" for name, x in arrays.items())
        raise ValueError(f"{op}: shapes must broadcast together, got {shapes}") from None
    return list(arrays.values())


def broadcasts_to(op: str, name: str, x: Array, shape: tuple[int, ...]) -> None:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"{op}: {name} must broadcast to shape {shape}, got {x.shape}")


def has_shape(op: str, name: str, x: Array, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {shape}, got {x.shape}")


def has_rank(op: str, name: str, shape: tuple[int, ...], rank: int) -> None:
    if len(shape) != rank:
        raise ValueError(f"{op}: {name} must have rank {rank}, got shape {shape}")


def integer(op: str, name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be a Python int, got {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{op}: {name} must be at least {minimum}, got {number}")
    return number


def shape(op: str, name: str, value: Any) -> tuple[Any, ...]:
    """Return one size, or a sequence of them, as a tuple. Sizes may be symbolic."""
    sizes = value if np.iterable(value) else (value,)
    return tuple(n if export.is_symbolic_dim(n) else integer(op, name, n, 0) for n in sizes)


def class_names(op: str, names: Any) -> list[str]:
    if isinstance(names, str | set | frozenset | Mapping):
        raise TypeError(
            f"{op}: class_names must be a sequence in the order of the logits, "
            f"got a {type(names).__name__}"
        )
    return [str(name) for name in names]


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"{op}: {name} must be a Python bool (under jit, list it in static_argnames), "
            f"got {value!r}"
        )
    return bool(value)


def axis(op: str, name: str, value: Any, shape: tuple[int, ...]) -> int:
    """Return the axis as a non-negative number."""
    number = integer(op, name, value)
    if not -len(shape) <= number < len(shape):
        raise ValueError(f"{op}: {name} must be an axis of an array of shape {shape}, got {value}")
    return number % len(shape)


def axes(op: str, value: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes that an `axis` argument selects: one, several, or all for `None`."""
    if value is None:
        return tuple(range(len(shape)))
    listed = value if isinstance(value, tuple | list) else (value,)
    found = tuple(sorted(axis(op, "axis", a, shape) for a in listed))
    if len(set(found)) != len(found):
        raise ValueError(f"{op}: axis must name each axis once, got {value}")
    return found


def per_channel(op: str, name: str, value: ArrayLike, x: Any, channel_axis: int) -> Array:
    """Return one value per channel as `(C,)`. It may come with unit axes that line up with x."""
    vector, channels = array(op, name, value), x.shape[channel_axis]
    aligned = tuple(channels if i == channel_axis else 1 for i in range(x.ndim))
    if vector.shape != (channels,) and (1,) * (x.ndim - vector.ndim) + vector.shape != aligned:
        raise ValueError(
            f"{op}: {name} must have shape ({channels},), one value for each channel on axis "
            f"{channel_axis} of shape {x.shape}, got {vector.shape}"
        )
    return vector.reshape(channels)


def integer_total(op: str, what: str, terms: Any, factors: Sequence[Array], dtype: Any) -> np.dtype:
    """Return a dtype that holds any sum of `terms` products of such integer `factors`.

    It is `dtype` if that does, or else int64 if that is enabled.
    """
    ranges = [
        (0, 1) if x.dtype == bool else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
        for x in factors
    ]
    products = [math.prod(corner) for corner in itertools.product(*ranges)]
    most = 0
    for total in (jnp.dtype(dtype), canonicalize_dtype(np.int64)):
        limits = jnp.iinfo(total)
        fitting = min((limits.max if p > 0 else limits.min) // p for p in products if p)
        if max_dim(terms, fitting) == fitting:  # `terms` may be symbolic.
            return total
        most = max(most, fitting)
    raise ValueError(
        f"{op}: {what} could overflow {jnp.dtype(dtype)}, which is safe for a sum of at most "
        f"{most:,} terms, got {terms}; cast to a float dtype, or enable jax_enable_x64 for int64, "
        "or cast to int32 if the values are known to be small"
    )
