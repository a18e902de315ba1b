"""The part of the scores that `causal` and `window` leave, which is known while tracing."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim


class Band(NamedTuple):
    """Query i sees the keys from `i - before` to `i + after`. `None` is no limit."""

    before: int | None = None
    after: int | None = None

    def within(self, other: "Band") -> "Band":
        limits = ([n for n in pair if n is not None] for pair in zip(self, other, strict=True))
        return Band(*(min(given, default=None) for given in limits))

    def keys_of(self, queries: slice, keys: Any) -> slice:
        """Return the range that holds all that some queries see, out of that many `keys`."""
        stop = keys if self.after is None else min_dim(keys, queries.stop + self.after)
        start = 0 if self.before is None else max_dim(0, queries.start - self.before)
        return slice(min_dim(start, stop), stop)

    def applied(self, mask: Array | None, queries: slice, keys: slice) -> Array | None:
        """Return a rank 4 `mask` over those ranges, less what lies outside the band."""
        if self == Band():
            return mask
        shape = (1, 1, queries.stop - queries.start, keys.stop - keys.start)
        row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (2, 3))
        ahead = column - row + (keys.start - queries.start)
        mask = jnp.ones(shape, bool) if mask is None else mask
        mask = mask if self.after is None else mask & (ahead <= self.after)
        return mask if self.before is None else mask & (ahead >= -self.before)

    def in_use(self, mask: Array | None, queries: Any, keys: Any) -> tuple[Any, Any]:
        """Tell which queries see a key and which keys are seen, each as `(N, positions, heads)`.

        Axes may have size 1, and either answer is `None` if it is known to be all of them.
        """
        every_query, every_key = slice(0, queries), slice(0, keys)
        if mask is None and (self == Band() or queries == keys):
            return None, None
        visible = self.applied(mask, every_query, every_key)
        assert visible is not None
        return visible.any(3).swapaxes(1, 2), visible.any(2).swapaxes(1, 2)
