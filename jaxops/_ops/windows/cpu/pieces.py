"""Running a job a piece at a time, so that a form's copies stay small."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff.trilinear import Operands, Role
from jaxops._core.dtypes import compute_dtype
from jaxops._ops.windows.cpu.job import Form, Job, Run
from jaxops._ops.windows.shifts import Blocks


@dataclasses.dataclass(frozen=True)
class _Cut:
    """Piece i of an array starts at `start + i * step`, which may lie outside the array."""

    start: int
    step: int
    length: int

    def of(self, a: Array, i: Array, axis: int, pieces: int) -> Array:
        at = self.start + i * self.step
        if self.start >= 0 and self.start + (pieces - 1) * self.step + self.length <= a.shape[axis]:
            return lax.dynamic_slice_in_dim(a, at, self.length, axis)
        places = at + jnp.arange(self.length, dtype=jnp.int32)
        others = [other for other in range(a.ndim) if other != axis]
        is_inside = lax.expand_dims((places >= 0) & (places < a.shape[axis]), others)
        return jnp.where(is_inside, jnp.take(a, places, axis, mode="clip"), 0)


def in_pieces(form: Form, operands: Operands, pieces: int) -> Array:
    """Cut the batch, or the first axis of a single example, into about so many pieces."""
    job = form.job
    assert job.batch
    if job.batch > 1:
        length = _even_length(job.batch, pieces)
        cut, piece = _Cut(0, length, length), job.but(batch=length)
        return _looped(piece, operands, {"x": cut, "y": cut}, 0, job.batch, form.run)

    slide, *others = job.slides
    size = slide.size if job.result == "x" else slide.steps
    strides = -(-size // slide.stride) if job.result == "x" else size
    # Neighbouring bands overlap by a window, which should be the smaller part of each.
    pieces = min(pieces, strides * slide.stride // (2 * slide.reach), strides)
    if pieces < 2:
        return form(operands)
    length = _even_length(strides, pieces)
    step = length * slide.stride
    if job.result == "x":
        shifts = Blocks.by_stride(slide).shifts
        x, y = _Cut(0, step, step), _Cut(shifts.start, length, length + max(len(shifts), 1) - 1)
    else:
        x, y = _Cut(-slide.before, step, step - slide.stride + slide.reach), _Cut(0, length, length)
    before = slide.before + x.start - y.start * slide.stride
    band = dataclasses.replace(slide, size=x.length, before=before).with_steps(y.length)
    return _looped(job.but(slides=(band, *others)), operands, {"x": x, "y": y}, 1, size, form.run)


def _even_length(size: int, pieces: int) -> int:
    """Prefer a length that divides `size`, if one is near."""
    most = max(size // pieces, 1)
    return next((n for n in range(most, most // 2, -1) if size % n == 0), most)


def _looped(
    piece: Job, operands: Operands, cuts: dict[Role, _Cut], axis: int, size: int, run: Run
) -> Array:
    count = -(-size // cuts["x" if piece.result == "x" else "y"].step)

    def one(i: Array) -> Array:
        parts = {
            role: cuts[role].of(a, i, axis, count) for role, a in operands.items() if role != "w"
        }
        return run(piece, operands | lax.optimization_barrier(parts))

    indices = jnp.arange(count, dtype=jnp.int32)
    if piece.result == "w":
        shape = (*piece.window, piece.inputs, piece.groups * piece.outputs)
        zeros = jnp.zeros(shape, compute_dtype(piece.dtype))
        return lax.scan(lambda total, i: (total + one(i), None), zeros, indices)[0]
    results = lax.map(lambda i: one(i).astype(piece.dtype), indices)
    joined = lax.collapse(jnp.moveaxis(results, 0, axis), axis, axis + 2)
    return lax.slice_in_dim(joined, 0, size, axis=axis)
