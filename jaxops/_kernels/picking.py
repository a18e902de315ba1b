"""Picking one element of each row by a label, as a masked sum. Kernels have no gather."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def picked_from_rows(gather: Any, x: Array, indices: Array) -> Array | None:
    """Return the result of the equation `gather`, or `None` if it gathers in any other way."""
    numbers, (result,) = gather.params["dimension_numbers"], gather.outvars
    *leading, classes = x.shape
    rows = [axis for axis, size in enumerate(leading) if size != 1]
    if (
        numbers.start_index_map != (x.ndim - 1,)
        or math.prod(gather.params["slice_sizes"]) != 1
        or [size for size in indices.shape[:-1] if size != 1] != [leading[axis] for axis in rows]
        or x.dtype == jnp.bool_
    ):
        return None
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    paired = sorted((axis, own) for axis, own in pairs if axis in rows)
    own_rows = [axis for axis, size in enumerate(indices.shape[:-1]) if size != 1]
    if paired != list(zip(rows, own_rows, strict=True)):
        return None

    labels = indices.reshape(*leading, 1).astype(jnp.int32)
    clipped = jnp.clip(labels, 0, classes - 1)
    is_picked = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == clipped
    picked = jnp.where(is_picked, x, 0).sum(-1, keepdims=True, dtype=x.dtype)
    if gather.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        picked = jnp.where(
            labels == clipped, picked, jnp.asarray(gather.params["fill_value"], x.dtype)
        )
    return picked.reshape(result.aval.shape)
