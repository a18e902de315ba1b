"""Explicit sharding, where an array's sharding is part of its type."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array


def explicit_sharding(like: Any, *operands: Array) -> jax.NamedSharding | None:
    """Return the sharding of the type `like`, for a result computed from `operands`.

    It is `None` where none of them is explicitly sharded.
    """
    for sharding in (like.sharding, *(jax.typeof(x).sharding for x in operands)):
        if any(sharding.spec):
            return jax.NamedSharding(sharding.mesh, like.sharding.spec)
    return None


def reshard_like(x: Array, like: Any) -> Array:
    """Give `x` the explicit sharding of the type `like`."""
    sharding = explicit_sharding(like, x)
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def without_explicit_sharding(function: Callable[..., Any], like: Array) -> Callable[..., Any]:
    """Let `function` use ops that have no sharding rule. Its results are sharded as `like` is."""
    sharding = explicit_sharding(jax.typeof(like))
    if sharding is None:
        return function
    # So that no residual has the inner mesh, which JAX 0.7 cannot hand out of a branch.
    return jax.checkpoint(
        jax.sharding.auto_axes(function, out_sharding=sharding), prevent_cse=False
    )


def replicated(x: Array) -> Array:
    return reshard_like(x, jax.core.ShapedArray(x.shape, x.dtype))
