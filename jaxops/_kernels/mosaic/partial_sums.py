"""Adding up, through XLA, the sums that a kernel's blocks have written."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.mosaic.tiling import Tiling


def finished(tiling: Tiling, buffers: list[list[Array]]) -> list[Array]:
    """Return the outputs, from the arrays of `tiling.buffer_types`. Alike sums share a launch."""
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
