"""Forms that turn a job into simpler ones."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff.trilinear import Operands
from jaxops._ops.windows.cpu.copies import windows_of
from jaxops._ops.windows.cpu.job import Form, Job
from jaxops._ops.windows.cpu.storing import stored_in_order

_FEW_GROUPS = 4


class Flipped(Form):
    """The input's gradient as an ordinary convolution of g, with the filter flipped."""

    def data_gradient(self, w: Array, g: Array) -> Array:
        job, none = self.job, (0, 0, 0)
        gaps = [(0, 0, slide.stride - 1) for slide in job.slides]
        w = lax.rev(w, range(len(gaps))).reshape(*job.window, job.inputs, job.groups, job.outputs)
        slides = [slide.reversed() for slide in job.slides]
        flipped = job.but(result="y", slides=slides, inputs=job.outputs, outputs=job.inputs)
        spread = lax.pad(g, jnp.zeros((), g.dtype), [none, *gaps, none])
        return self.run(flipped, {"x": spread, "w": lax.collapse(w.swapaxes(-1, -3), -2)})


class Planes(Form):
    """A convolution over volumes as one over images, with a window's planes as channels."""

    @property
    def copies(self) -> int:
        return self.job.slides[0].steps * self._images.elements

    def convolve(self, x: Array, w: Array) -> Array:
        w = lax.collapse(jnp.moveaxis(w, 0, 2), 2, 4)
        y = self.run(self._images, {"x": self._planes(x), "w": w})
        return y.reshape(x.shape[0], self.job.slides[0].steps, *y.shape[1:])

    def filter_gradient(self, x: Array, g: Array) -> Array:
        dw = self.run(self._images, {"x": self._planes(x), "y": lax.collapse(g, 0, 2)})
        return jnp.moveaxis(dw.reshape(*dw.shape[:2], -1, self.job.inputs, dw.shape[3]), 2, 0)

    def _planes(self, x: Array) -> Array:
        return lax.collapse(lax.optimization_barrier(windows_of(x, {1: self.job.slides[0]})), 0, 2)

    @property
    def _images(self) -> Job:
        job, (depth, *slides) = self.job, self.job.slides
        batch = job.batch and job.batch * depth.steps
        return job.but(slides=slides, inputs=depth.window * job.inputs, batch=batch)


class EachGroup(Form):
    """One ungrouped convolution for each group."""

    @property
    def copies(self) -> int:
        return self.job.elements // 2  # Pieces gain no speed here, so wait for large images.

    def __call__(self, operands: Operands) -> Array:
        count, one = self.job.groups, jax.jit(functools.partial(self.run, self.job.but(groups=1)))
        if count <= _FEW_GROUPS:
            parts = zip(*(jnp.split(a, count, -1) for a in operands.values()), strict=True)
            groups = (dict(zip(operands, part, strict=True)) for part in parts)
            return jnp.concatenate([one(lax.optimization_barrier(group)) for group in groups], -1)

        def stacked(a: Array) -> Array:
            split = a.reshape(*a.shape[:-1], count, a.shape[-1] // count)
            return stored_in_order(jnp.moveaxis(split, -2, 0))

        results = lax.map(one, jax.tree.map(stacked, operands))
        return lax.collapse(jnp.moveaxis(results, 0, -2), -2)
