"""Giving a kernel the shape in which it runs best, and finishing the sums of its blocks."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import cast
from jaxops._kernels.kernel import ArraySpec, Kernel
from jaxops._kernels.mosaic.launch import launch
from jaxops._kernels.mosaic.tiling import Tiling, vector_length
from jaxops._kernels.mosaic.tuning import MOST_INDEX, THREADS

_LEAST_FOLDS = 16  # With fewer, the repeated values for each channel are a large part of the data.
_LEAST_STRIP = 64


def run_on_gpu(kernel: Kernel, *operands: Array) -> list[Array]:
    """Return the kernel's outputs."""
    merged = _merged(kernel)
    arrays = _shaped(operands, merged.operands, merged)
    outputs = (kernel.tuning.flat and _flat(merged, arrays)) or _in_rows(merged, arrays)
    return _shaped(outputs, kernel.outputs, kernel)


def _shaped(arrays: Sequence[Array], specs: Sequence[ArraySpec], kernel: Kernel) -> list[Array]:
    pairs = zip(arrays, specs, strict=True)
    return [cast(a, spec.dtype).reshape(spec.type_in(kernel.shape).shape) for a, spec in pairs]


def _merged(kernel: Kernel) -> Kernel:
    """Join neighbouring axes that every array treats alike. At least two axes remain."""
    specs, last = kernel.operands + kernel.outputs, len(kernel.shape) - 1

    def role(axis: int) -> object:
        is_row = axis == last and (kernel.reduces or not kernel.tuning.flat)
        return is_row or [(axis in spec.axes, axis in spec.summed) for spec in specs]

    shape: list[int] = []
    origins: list[int] = []
    for axis, size in enumerate(kernel.shape):
        if origins and role(axis) == role(origins[-1]) and shape[-1] * size <= MOST_INDEX:
            shape[-1] *= size
        elif size > 1 or axis == last:
            shape.append(size)
            origins.append(axis)
    return kernel.reshaped(shape, origins) if len(shape) > 1 else _one_row(kernel, shape[0])


def _one_row(kernel: Kernel, size: int) -> Kernel:
    """Every output varies along the new axis, and is summed over it if over anything."""
    row = kernel.reshaped([1, size], [-1, len(kernel.shape) - 1])
    outputs = tuple(
        spec._replace(axes=(0, *spec.axes), summed=(0, *spec.summed) if old.summed else ())
        for spec, old in zip(row.outputs, kernel.outputs, strict=True)
    )
    operands = tuple(
        spec._replace(axes=(0, *spec.axes)) if spec.axes else spec for spec in row.operands
    )
    return dataclasses.replace(row, operands=operands, outputs=outputs)


def _flat(kernel: Kernel, operands: list[Array]) -> list[Array] | None:
    """Run over the flat array, where each thread can take a few neighbouring elements.

    So many rows are folded into one that it is a whole number of tiles. A block that walks down
    those rows sees the same channel in each register, and so keeps its values and its sums there.
    """
    # Rows of eight, whose booleans are packed into a byte, are one thread's elements already.
    rank, specs = len(kernel.shape), kernel.operands + kernel.outputs
    has_row_values = kernel.reduces or any(x.axes and rank - 1 not in x.axes for x in specs)
    in_eights = has_row_values and kernel.shape[-1] == 8
    if kernel.reduces and not in_eights:
        return None
    if rank == 2 and (in_eights or kernel.shape[0] == 1):  # It has no channels.
        axis, rank = 0 if in_eights else 1, rank + in_eights
        kernel = kernel.reshaped([kernel.shape[axis], 1, 8][:rank], [axis, axis, 1][:rank])
        operands = _shaped(operands, kernel.operands, kernel)
    row, channel = rank - 2 - in_eights, rank - 1 - in_eights
    *examples, rows, channels = kernel.shape[: channel + 1]
    vector = 8 if in_eights else vector_length(kernel)
    tile = THREADS * (1 if in_eights else vector)
    fold = tile // math.gcd(tile, channels)
    folds, left = divmod(rows, fold)
    has_tail = (
        bool(left) and not (examples or kernel.in_place) and rows * channels <= MOST_INDEX // 8
    )
    if (
        any(
            row in spec.axes and channel not in spec.axes
            for spec in kernel.operands + kernel.outputs
        )
        or any(spec.summed and row not in spec.summed for spec in kernel.outputs)
        or (fold > 1 and folds < _LEAST_FOLDS)
        or (left and not has_tail)
        or (examples and not in_eights)  # Each would have its own tile of sums in every block.
    ):
        return None

    columns = fold * channels // tile
    wide = kernel.with_float32_sums() if fold > 1 else kernel
    folded = wide.reshaped(
        [*examples, folds, columns, THREADS, vector], [*range(row + 1), channel, channel, rank - 1]
    )
    period = max(1, THREADS * channels // tile) if columns == 1 and fold > 1 else None
    tiling = Tiling(folded, row + 2, row, 1, vector, True, period)
    is_table = [
        fold > 1 and channel in spec.axes and row not in spec.axes for spec in kernel.operands
    ]
    tables = [i for i, flag in enumerate(is_table) if flag]
    arrays = [jnp.repeat(a, fold, row) if i in tables else a for i, a in enumerate(operands)]
    outputs = _finished(tiling, launch(tiling, arrays, tables, wide.output_types))

    for i, spec in enumerate(kernel.outputs):
        if spec.summed and channel not in spec.summed:
            *outer, _, _ = (shape := spec.type_in(kernel.shape).shape)[: channel + 1]
            outputs[i] = outputs[i].reshape(*outer, -1, *shape[channel:]).sum(row, keepdims=True)
    outputs = _shaped(outputs, wide.outputs, kernel)
    if left:  # XLA writes these rows in place. To pad instead would copy the arrays.
        start = rows - left
        tails = wide.reshaped([left, *kernel.shape[1:]]).through_xla(
            *(a[start:] if len(a) == rows else a for a in operands)
        )
        outputs = [
            a + tail if spec.summed else lax.dynamic_update_slice_in_dim(a, tail, start, 0)
            for a, tail, spec in zip(outputs, tails, kernel.outputs, strict=True)
        ]
    return outputs


def _in_rows(kernel: Kernel, operands: list[Array]) -> list[Array]:
    *shape, channels = kernel.shape
    strip = math.gcd(channels, THREADS * vector_length(kernel))
    is_elementwise = not kernel.reduces and all(len(shape) in x.axes for x in kernel.outputs)
    if is_elementwise and _LEAST_STRIP <= strip < channels:  # Blocks can share such a row.
        kernel = kernel.reshaped(
            [*shape, channels // strip, strip], [*range(len(shape) + 1), len(shape)]
        )
        operands = _shaped(operands, kernel.operands, kernel)
    tiling = Tiling.of_rows(kernel)
    axis, rows = tiling.tile_axis, tiling.rows
    if rows % tiling.height and kernel.in_place:  # The last tile would read what is overwritten.
        return _in_rows(dataclasses.replace(kernel, in_place=None), operands)
    padding = [(0, size - own) for size, own in zip(tiling.shape, kernel.shape, strict=True)]
    pairs = zip(operands, kernel.operands, strict=True)
    padded = [jnp.pad(a, padding) if axis in spec.axes else a for a, spec in pairs]
    outputs = _finished(tiling, launch(tiling, padded))
    return [lax.slice_in_dim(a, 0, min(rows, a.shape[axis]), axis=axis) for a in outputs]


def _finished(tiling: Tiling, buffers: list[list[Array]]) -> list[Array]:
    """Add up what the blocks have summed. Alike sums share one launch."""
    alike: dict[object, list[int]] = {}
    for i, spec in enumerate(tiling.kernel.outputs):
        alike.setdefault((spec.axes, spec.summed, buffers[i][0].dtype), []).append(i)
    outputs = {}
    for places in alike.values():
        summed = tiling.kernel.outputs[places[0]].summed
        groups = zip(*(buffers[i] for i in places), strict=True)
        # Repeated channels hold zeros, so they can be summed over or cut off.
        parts = [_summed(list(group), summed) for group in groups]
        for i, (first, *rest) in zip(places, zip(*parts, strict=True), strict=True):
            outputs[i] = first
            if rest and first.ndim - 1 in summed:
                outputs[i] = first + rest[0]
            elif rest:
                last = rest[0][..., tiling.stretches[-1].repeated :]
                outputs[i] = jnp.concatenate([first, last], axis=-1)
    return [outputs[i] for i in range(len(outputs))]


def _summed(arrays: list[Array], axes: tuple[int, ...]) -> list[Array]:
    if all(arrays[0].shape[axis] == 1 for axis in axes):
        return arrays
    zeros = [np.float32(0)] * len(arrays)
    totals = lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), axes)
    return list(map(functools.partial(lax.expand_dims, dimensions=axes), totals))
