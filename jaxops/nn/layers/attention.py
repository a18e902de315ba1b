"""Multi-head attention."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from jaxops._core import checks
from jaxops._core.settings import Implementation
from jaxops._ops.attention.dot_product import attention, checked_band, checked_mask, positive_number
from jaxops._ops.attention.rotary import rotary
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Stateless, static
from jaxops.nn.layers.calls import draws_nothing
from jaxops.nn.layers.dense import Dense


class Attention(Stateless):
    """`jaxops.attention` between four dense layers.

    `x` is `(N, ..., C)`, and every position on the axes in between attends to every other, so the
    same layer serves sequences and images. Called as `layer(x, state, context)`, it attends to the
    positions of `context` instead. `causal` and `window` are the op's. The keys and values have
    `kv_heads` heads, or `heads` if that is `None`. With a `rotary_base`, the queries and the keys
    go through `jaxops.rotary`.

    `mask=` is true where a position may be seen. It has rank 4, and broadcasts to
    `(N, heads, positions of x, positions of context)`. A position that may see nothing gathers
    zeros. Padding that sees nothing and that nothing sees can hold anything, even NaN.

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
    kv_heads: int | None = static(None)
    window: int | None = static(None)
    rotary_base: float | None = static(None)
    implementation: Implementation | None = static(None, saved=False)

    def __check_init__(self) -> None:
        name = check.name(self)
        check.layers(self, "queries", "keys", "values", "output")
        check.implementation(self)
        _check_heads(name, self.heads, self.kv_heads)
        checked_band(name, self.causal, self.window)
        if self.rotary_base is not None:
            positive_number(name, "rotary_base", self.rotary_base)

    @classmethod
    def init(
        cls,
        key: Array,
        features: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        context_features: int | None = None,
        causal: bool = False,
        window: int | None = None,
        rotary_base: float | None = None,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        output_init: Initializer | None = None,
        implementation: Implementation | None = None,
    ) -> Self:
        """Draw the dense layers as `Dense.init` does, and the last with `output_init` if given."""
        name, seen = cls.__name__, features if context_features is None else context_features
        check.sizes(cls, features=features, heads=heads, context_features=seen)
        _check_heads(name, heads, kv_heads)
        if features % heads:
            raise ValueError(f"{name}: heads must divide {features} features, got {heads}")
        if rotary_base is not None and features // heads % 2:
            raise ValueError(
                f"{name}: rotary_base needs an even number of features in a head, "
                f"got {features // heads}"
            )
        shared = (seen, features // heads * (kv_heads or heads))
        shapes = [(features, features), shared, shared, (features, features)]
        inits = [weight_init] * 3 + [output_init or weight_init]
        queries, keys, values, output = (
            Dense.init(own, *shape, use_bias=use_bias, weight_init=init)
            for own, shape, init in zip(jax.random.split(key, 4), shapes, inits, strict=True)
        )
        kv_heads = None if kv_heads == heads else kv_heads  # So that checkpoints see one setting.
        settings = (heads, causal, kv_heads, window, rotary_base, implementation)
        return cls(queries, keys, values, output, *settings)

    def apply(self, x: Array, context: Array | None = None, mask: Array | None = None) -> Array:
        name, context = check.name(self), x if context is None else context
        for argument, array in ("x", x), ("context", context):
            checks.floats(name, argument, array)
            if array.ndim < 3 or array.shape[0] != x.shape[0]:
                raise ValueError(
                    f"{name}: {argument} must have shape (N, ..., C) with x's N and at "
                    f"least one axis of positions, got {array.shape}"
                )
        positions = (_positions(x), _positions(context))
        if mask is not None:
            mask = checked_mask(name, mask)
            checks.has_rank(name, "mask", mask.shape, 4)
            checks.broadcasts_to(name, "mask", mask, (x.shape[0], self.heads, *positions))
        # The op hides a NaN from the results, but not from the gradients of the layers before it.
        sees, is_seen = checked_band(name, self.causal, self.window).in_use(mask, *positions)
        x, context = _only(sees, x), _only(is_seen, context.astype(x.dtype))
        q = _by_head(self.queries(x)[0], self.heads)
        k, v = (
            _by_head(dense(context)[0], self.kv_heads or self.heads)
            for dense in (self.keys, self.values)
        )
        if self.rotary_base is not None:
            q, k = rotary(q, base=self.rotary_base), rotary(k, base=self.rotary_base)
        options: Any = {"causal": self.causal, "window": self.window}
        y = attention(q, k, v, mask=mask, implementation=self.implementation, **options)
        return self.output(y.reshape(*x.shape[:-1], self.heads * y.shape[-1]))[0]

    @draws_nothing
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


def _check_heads(name: str, heads: int, kv_heads: int | None) -> None:
    checks.integer(name, "heads", heads, 1)
    if kv_heads is not None and heads % checks.integer(name, "kv_heads", kv_heads, 1):
        raise ValueError(f"{name}: kv_heads must divide {heads} heads, got {kv_heads}")


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(x.shape[0], _positions(x), heads, x.shape[-1] // heads)


def _only(used: Array | None, x: Array) -> Array:
    """Zero the positions that no head uses."""
    if used is None:
        return x
    used = jnp.broadcast_to(used.any(2), (x.shape[0], _positions(x)))
    return jnp.where(used.reshape(*x.shape[:-1], 1), x, 0)


def _positions(x: Array) -> int:
    return math.prod(x.shape[1:-1])
