"""Picking one element of each row by a label, as a masked sum. Kernels have no gather."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def picked_from_rows(gather: Any, x: Array, indices: Array) -> Array | None:
    """Return the result of the equation `gather`, or `None` if it gathers in any other way."""
    (result,), classes = gather.outvars, x.shape[-1]
    if gather.params["dimension_numbers"].start_index_map != (x.ndim - 1,) or x.dtype == jnp.bool_:
        return None
    if indices.size == 1 and tuple(gather.params["slice_sizes"]) == (*x.shape[:-1], 1):
        labels = indices.reshape([1] * x.ndim).astype(jnp.int32)  # One label serves every row.
    elif _has_a_label_for_each_row(gather.params, x.shape[:-1], indices.shape[:-1]):
        labels = indices.reshape(*x.shape[:-1], 1).astype(jnp.int32)
    else:
        return None
    clipped = jnp.clip(labels, 0, classes - 1)
    is_picked = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == clipped
    picked = jnp.where(is_picked, x, 0).sum(-1, keepdims=True, dtype=x.dtype)
    if gather.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        picked = jnp.where(
            labels == clipped, picked, jnp.asarray(gather.params["fill_value"], x.dtype)
        )
    return picked.reshape(result.aval.shape)


def _has_a_label_for_each_row(params: Any, rows: tuple[int, ...], labels: tuple[int, ...]) -> bool:
    numbers = params["dimension_numbers"]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    paired = sorted((axis, own) for axis, own in pairs if rows[axis] != 1)
    wanted = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (rows, labels))
    return math.prod(params["slice_sizes"]) == 1 and paired == list(itertools.zip_longest(*wanted))
