"""A learned vector for each whole number."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from jaxops._core import checks
from jaxops._core.dtypes import widen
from jaxops.nn.layers import checks as check
from jaxops.nn.layers import initial
from jaxops.nn.layers.base import Stateless, static


class Embedding(Stateless):
    """Look up rows of `weight`: integers of any shape gain a last axis of features.

    The result has the weight's dtype, or `dtype`, which is how mixed precision starts when no input
    is a float. A number that is negative or too large gives NaNs.

    >>> layer = jaxops.nn.Embedding.init(jax.random.key(0), 10, 4)
    >>> print(layer(jnp.array([[3, 9]]))[0].shape)
    (1, 2, 4)
    """

    weight: Array
    dtype: Any = static(None, saved=False)

    def __check_init__(self) -> None:
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"{check.name(self)}: dtype must be a float dtype, got {self.dtype}")

    @classmethod
    def init(
        cls,
        key: Array,
        count: int,
        features: int,
        *,
        dtype: Any = None,
        weight_init: Initializer | None = None,
    ) -> Self:
        """Draw `count` rows with `weight_init`, or from the standard normal distribution."""
        check.sizes(cls, count=count, features=features)
        if weight_init is None:
            return cls(initial.normal(key, (count, features), 1), dtype)
        return cls(initial.chosen(cls, weight_init, key, (count, features)), dtype)

    def apply(self, x: Array) -> Array:
        x = checks.array(check.name(self), "x", x)
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"{check.name(self)}: x must have an integer dtype, got {x.dtype}")
        weight = jnp.asarray(self.weight)
        # A narrow dtype may be unable to hold the number of rows.
        x = x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
        is_known = (x >= 0) & (x < len(weight))
        rows = jnp.where(is_known[..., None], _rows(weight, x), jnp.nan)
        return rows.astype(weight.dtype if self.dtype is None else self.dtype)


@jax.custom_jvp
def _rows(weight: Array, ids: Array) -> Array:
    return weight.at[ids].get(mode="clip")


@_rows.defjvp
def _rows_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The gradient is the transpose of this, so it adds up a row's uses in float32."""
    weight, ids = primals
    return _rows(weight, ids), widen(tangents[0]).at[ids].get(mode="clip").astype(weight.dtype)
