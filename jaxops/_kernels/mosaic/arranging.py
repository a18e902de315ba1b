"""Giving a kernel the shape in which it runs best: flat, or row by row."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._kernels.kernel import Kernel
from jaxops._kernels.mosaic.flat import run_flat
from jaxops._kernels.mosaic.launch import launch
from jaxops._kernels.mosaic.tiling import Tiling, vector_length
from jaxops._kernels.mosaic.tuning import MOST_INDEX, THREADS

_LEAST_STRIP = 64  # Channels. Narrower strips would use only part of each line of the cache.


def run_on_gpu(kernel: Kernel, *operands: Array) -> list[Array]:
    """Return the kernel's outputs."""
    merged = _merged(kernel)
    arrays = merged.as_operands(operands)
    return kernel.as_outputs(
        (kernel.tuning.flat and run_flat(merged, arrays)) or _in_rows(merged, arrays)
    )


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


def _in_rows(kernel: Kernel, operands: list[Array]) -> list[Array]:
    *shape, channels = kernel.shape
    strip = math.gcd(channels, THREADS * vector_length(kernel))
    is_elementwise = not kernel.reduces and all(len(shape) in x.axes for x in kernel.outputs)
    if is_elementwise and _LEAST_STRIP <= strip < channels:  # Blocks can share such a row.
        kernel = kernel.reshaped(
            [*shape, channels // strip, strip], [*range(len(shape) + 1), len(shape)]
        )
        operands = kernel.as_operands(operands)
    tiling = Tiling.of_rows(kernel)
    axis, rows = tiling.tile_axis, tiling.rows
    if rows % tiling.height and kernel.in_place:  # The last tile would read what is overwritten.
        return _in_rows(dataclasses.replace(kernel, in_place=None), operands)
    padding = [(0, size - own) for size, own in zip(tiling.shape, kernel.shape, strict=True)]
    pairs = zip(operands, kernel.operands, strict=True)
    padded = [jnp.pad(a, padding) if axis in spec.axes else a for a, spec in pairs]
    outputs = launch(tiling, padded)
    return [lax.slice_in_dim(a, 0, min(rows, a.shape[axis]), axis=axis) for a in outputs]
