"""Sums, maxima and minima along a row, in the instructions that every card has.

Mosaic's maximum of floats needs one that a T4 lacks. So floats are compared as integers that have
the same order, in which NaN is the largest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_INT32 = np.iinfo(np.int32)


class Reduction(NamedTuple):
    """`leave(along_rows(enter(x)))`, where stretches of a row are put together with `join`."""

    neutral: Any
    join: Callable[[Array, Array], Array]
    along_rows: Callable[[Array], Array]
    enter: Callable[[Array], Array] = lambda x: x
    leave: Callable[[Array], Array] = lambda x: x

    @classmethod
    def of(cls, step: Any) -> "Reduction":
        if step.primitive.name == "reduce_sum":
            return cls(step.dtype.type(0), lax.add, lambda x: lax.reduce_sum(x, (1,)))
        largest = cls(np.int32(_INT32.min), lax.max, lambda x: lax.reduce_max(x, (1,)))
        match step.primitive.name, step.dtype.kind:
            case "reduce_max", "f":
                return largest._replace(enter=_as_key, leave=_as_float)
            case "reduce_min", "f":
                return largest._replace(enter=lambda x: _as_key(-x), leave=lambda k: -_as_float(k))
            case "reduce_min", _:
                return largest._replace(enter=lax.bitwise_not, leave=lax.bitwise_not)
        return largest


def _mirrored(bits: Array) -> Array:
    """A negative float's bits grow as it falls."""
    return jnp.where(bits < 0, bits ^ _INT32.max, bits)


def _as_key(x: Array) -> Array:
    return jnp.where(x == x, _mirrored(lax.bitcast_convert_type(x, jnp.int32)), _INT32.max)


def _as_float(key: Array) -> Array:
    return lax.bitcast_convert_type(_mirrored(key), jnp.float32)
