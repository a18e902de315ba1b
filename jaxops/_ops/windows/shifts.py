"""Building a windowed op from shifted slices, which XLA fuses into one loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxops._core.sharding import explicit_sharding
from jaxops._ops.windows.geometry import Slide

MAX_UNROLLED = 64


@dataclasses.dataclass(frozen=True)
class Blocks:
    """An axis cut into blocks, so that block b lies only in the windows `b + shift`."""

    slide: Slide
    length: int
    count: int
    shifts: range

    @classmethod
    def by_stride(cls, slide: Slide) -> "Blocks":
        first = -((slide.reach - 1 - slide.before) // slide.stride)
        shifts = range(first, (slide.before + slide.stride - 1) // slide.stride + 1)
        length = slide.stride if is_symbolic_dim(slide.size) else min(slide.stride, slide.size)
        return cls(slide, length, -(-slide.size // slide.stride), shifts)

    @classmethod
    def of(cls, slide: Slide) -> "Blocks":
        """Cut by the stride, or not at all if there are fewer windows than one block would meet."""
        blocks = cls.by_stride(slide)
        if not is_symbolic_dim(slide.size) and slide.steps < len(blocks.shifts):
            return cls(slide, slide.size, 1, range(slide.steps))
        return blocks

    def offsets(self, shift: int, axis: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where a block's cells lie in its window at `shift`, and whether they do."""
        start = self.slide.before - shift * self.slide.stride
        offset = np.arange(self.length) + start
        offset = np.expand_dims(offset, [i for i in range(rank) if i != axis])
        return offset, (offset >= 0) & (offset < self.slide.reach)

    def joined(self, x: Array, axis: int) -> Array:
        """Merge the cells on `axis` with their blocks on the axis before it."""
        merged = lax.collapse(x, axis - 1, axis + 1)
        crop = [(0, 0, 0)] * merged.ndim
        crop[axis - 1] = (0, self.slide.size - merged.shape[axis - 1], 0)
        return lax.pad(merged, jnp.zeros((), x.dtype), crop)


def take(
    x: Array,
    axes: Sequence[int],
    starts: Sequence[Any],
    counts: Sequence[int],
    strides: Sequence[int] | None = None,
    fill: float = 0,
) -> Array:
    """Slice adjacent `axes`, with `fill` for whatever lies outside `x`. Starts may be traced."""
    slices = list(zip(axes, starts, counts, strides or [1] * len(axes), strict=True))
    filler = jnp.array(fill, x.dtype)
    if isinstance(starts[0], int) and not any(is_symbolic_dim(x.shape[i]) for i in axes):
        # One slice and then one pad fuse into their consumer; a padded input would be copied.
        begins, ends, steps, pads = [0] * x.ndim, list(x.shape), [1] * x.ndim, [(0, 0, 0)] * x.ndim
        for axis, start, count, stride in slices:
            wanted = range(start, start + count * stride, stride)
            inside = wanted[len(range(start, 0, stride)) : len(range(start, ends[axis], stride))]
            begins[axis], ends[axis] = (inside[0], inside[-1] + 1) if inside else (0, 0)
            before = (inside[0] - start) // stride if inside else 0
            steps[axis], pads[axis] = stride, (before, count - before - len(inside), 0)
        return lax.pad(lax.slice(x, begins, ends, steps), filler, pads)
    # One gather for all the axes: one for each would copy whole rows to keep a few cells of them.
    index: list[Any] = [slice(None)] * x.ndim
    found = jnp.ones((1,) * x.ndim, bool)
    for axis, start, count, stride in slices:
        at = start + stride * jnp.arange(count, dtype=jnp.int32)
        index[axis] = lax.expand_dims(at, [i for i, other in enumerate(axes) if other != axis])
        inside_x = (at >= 0) & (at < x.shape[axis])
        found &= lax.expand_dims(inside_x, [i for i in range(x.ndim) if i != axis])
    sharding = explicit_sharding(jax.typeof(x))
    return jnp.where(found, x.at[tuple(index)].get(mode="clip", out_sharding=sharding), filler)


def unravel(index: Any, sizes: Sequence[int]) -> list[Any]:
    """Return the coordinates of a row-major `index`, which may be an array."""
    coordinates = [index]
    for size in sizes[:0:-1]:
        coordinates[:1] = divmod(coordinates[0], size)
    return coordinates
