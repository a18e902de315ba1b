"""Multi-head attention."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from jaxops._core import checks
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Stateless, static
from jaxops.nn.layers.dense import Dense


class Attention(Stateless):
    """`jax.nn.dot_product_attention` between four dense layers.

    `x` is `(N, ..., C)`, and every position on the axes in between attends to every other, so the
    same layer serves sequences and images. Called as `layer(x, state, context)`, it attends to the
    positions of `context` instead. With `causal`, position i sees only positions up to i.

    `mask=` is true where a position may be seen. It has rank 4, and broadcasts to
    `(N, heads, positions of x, positions of context)`. A position that may see nothing gathers
    zeros, and a part of `context` that nothing may see can hold anything, even NaN.

    >>> layer = jaxops.nn.Attention.init(jax.random.key(0), 8, heads=2)
    >>> print(layer(jnp.ones((2, 4, 4, 8)))[0].shape)
    (2, 4, 4, 8)
    """

    only_calls_parts = True

    queries: Any
    keys: Any
    values: Any
    output: Any
    heads: int = static()
    causal: bool = static(False)

    def __check_init__(self) -> None:
        check.layers(self, "queries", "keys", "values", "output")
        checks.integer(check.name(self), "heads", self.heads, 1)
        checks.flag(check.name(self), "causal", self.causal)

    @classmethod
    def init(
        cls,
        key: Array,
        features: int,
        heads: int,
        *,
        context_features: int | None = None,
        causal: bool = False,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        output_init: Initializer | None = None,
    ) -> Self:
        """Draw the dense layers as `Dense.init` does, and the last with `output_init` if given."""
        seen = features if context_features is None else context_features
        check.sizes(cls, features=features, heads=heads, context_features=seen)
        if features % heads:
            raise ValueError(f"{cls.__name__}: heads must divide {features} features, got {heads}")
        inputs, inits = (features, seen, seen, features), [weight_init] * 3
        queries, keys, values, output = (
            Dense.init(own, size, features, use_bias=use_bias, weight_init=init)
            for own, size, init in zip(
                jax.random.split(key, 4), inputs, [*inits, output_init or weight_init], strict=True
            )
        )
        return cls(queries, keys, values, output, heads, causal)

    def apply(self, x: Array, context: Array | None = None, mask: Array | None = None) -> Array:
        context = x if context is None else context
        for name, array in ("x", x), ("context", context):
            checks.floats(check.name(self), name, array)
            if array.ndim < 3 or array.shape[0] != x.shape[0]:
                raise ValueError(
                    f"{check.name(self)}: {name} must have shape (N, ..., C) with x's N and at "
                    f"least one axis of positions, got {array.shape}"
                )
        context = context.astype(x.dtype)
        if mask is not None:
            mask = self._checked_mask(mask, x, context)
            # A weight of 0 would not hide a NaN.
            is_seen = jnp.broadcast_to(mask.any((1, 2)), (x.shape[0], _positions(context)))
            context = jnp.where(is_seen.reshape(*context.shape[:-1], 1), context, 0)
        inputs = (self.queries, x), (self.keys, context), (self.values, context)
        q, k, v = (self._by_head(dense(array)[0]) for dense, array in inputs)
        y = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=self.causal)
        if mask is not None:
            # Where everything is hidden, JAX averages all of it.
            y = jnp.where(mask.any(3, keepdims=True).swapaxes(1, 2), y, 0)
        return self.output(y.reshape(*x.shape[:-1], self.heads * y.shape[-1]))[0]

    def __call__(
        self,
        x: Any,
        state: Any = None,
        context: Array | None = None,
        *,
        training: bool = False,
        axis_name: AxisName = None,
        key: Array | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, Any]:
        if hasattr(state, "shape"):
            raise TypeError(
                f"{check.name(self)}: state must not be an array; a context comes after it, as in "
                "layer(x, None, context)"
            )
        return self._opened(state, training)[0].apply(x, context, mask), state

    def _by_head(self, x: Array) -> Array:
        return x.reshape(x.shape[0], _positions(x), self.heads, x.shape[-1] // self.heads)

    def _checked_mask(self, mask: Array, x: Array, context: Array) -> Array:
        """Return the mask less what `causal` hides."""
        shape = (x.shape[0], self.heads, _positions(x), _positions(context))
        mask = checks.array(name := check.name(self), "mask", mask)
        if mask.dtype != jnp.bool:
            raise TypeError(f"{name}: mask must be bool, got {mask.dtype}")
        checks.has_rank(name, "mask", mask.shape, 4)
        checks.broadcasts_to(name, "mask", mask, shape)
        return mask & jnp.tri(*shape[2:], dtype=bool)[None, None] if self.causal else mask


def _positions(x: Array) -> int:
    return math.prod(x.shape[1:-1])
