"""An ungrouped convolution's passes as one matrix product between shifted copies.

The taps of the last axes are copies of x, and those of the first axes copies of y. Sharing them
out like that takes R + S copies in place of R * S.
"""

import dataclasses
import itertools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.compat import cpu_multiplies_bfloat16
from jaxops._core.dtypes import compute_dtype, widen
from jaxops._ops.windows.cpu.copies import Along, added_into_place, windows_of
from jaxops._ops.windows.cpu.job import Form, Job, Run
from jaxops._ops.windows.cpu.storing import unfused, when_ready
from jaxops._ops.windows.shifts import MAX_UNROLLED

_PIXELS_PER_PRODUCT = 512  # So that both factors stay in the cache.


@dataclasses.dataclass(frozen=True)
class Products(Form):
    split: int
    """How many axes have their taps on y's side."""

    @classmethod
    def best(cls, job: Job, run: Run) -> "Products":
        """Return the split that copies the least. An axis with a stride stays on x's side."""
        free = itertools.takewhile(lambda s: s.stride == 1 and s.window <= MAX_UNROLLED, job.slides)
        splits = (cls(job, run, split) for split in range(len(list(free)) + 1))
        return min(splits, key=lambda form: form.factors + (job.weights if form.split else 0))

    @property
    def factors(self) -> int:
        """The size of one example's two factors."""
        job, first, last = self.job, self.job.slides[: self.split], self.job.slides[self.split :]
        pixels = math.prod([s.size for s in first] + [s.steps for s in last])
        of_x, of_y = (math.prod(s.window for s in slides) for slides in (last, first))
        return pixels * (of_x * job.inputs + of_y * job.outputs)

    @property
    def copies(self) -> int:
        """Copies that are no larger than the images gain nothing from being cut up."""
        return self.factors if self.factors > 1.1 * self.job.elements else 0

    def convolve(self, x: Array, w: Array) -> Array:
        y = times(windows_of(x, self._on_x), self._matrix(w))
        return added_into_place(y, self._on_y) if self.split else y

    def data_gradient(self, w: Array, g: Array) -> Array:
        dx = times(windows_of(g, self._on_y), self._matrix(w), transposed=True)
        return added_into_place(dx, self._on_x) if self._on_x else dx

    def filter_gradient(self, x: Array, g: Array) -> Array:
        job = self.job
        if job.windows.cells > 1:
            x, g = when_ready(x, g)
        dw = outer_sum(windows_of(x, self._on_x), windows_of(g, self._on_y), job.batch is not None)
        first, last = job.window[: self.split], job.window[self.split :]
        dw = dw.reshape(*last, job.inputs, *first, job.outputs)
        dw = jnp.moveaxis(dw, range(len(last) + 1, dw.ndim - 1), range(self.split))
        return lax.rev(dw, range(self.split))

    def _matrix(self, w: Array) -> Array:
        """A row for each copy and channel of x, and a column for each of y."""
        first = range(self.split)
        w = jnp.moveaxis(lax.rev(w, first), first, range(-self.split - 1, -1))
        return w.reshape(math.prod(w.shape[: -self.split - 1]), -1)

    @property
    def _on_x(self) -> Along:
        along = {axis: s for axis, s in enumerate(self.job.slides, 1) if axis > self.split}
        return {} if all(slide.is_identity for slide in along.values()) else along

    @property
    def _on_y(self) -> Along:
        return {axis: s.reversed() for axis, s in enumerate(self.job.slides[: self.split], 1)}


def _factor(a: Array) -> Array:
    """Products of bfloat16 are fast on CPUs that have them, but older JAX fails on some."""
    return a if a.dtype == jnp.bfloat16 and cpu_multiplies_bfloat16() else widen(a)


def _dot(a: Array, b: Array, axes: tuple[int, int], stack: int) -> Array:
    numbers = (((axes[0],), (axes[1],)), (tuple(range(stack)),) * 2)
    return lax.dot_general(a, b, numbers, preferred_element_type=compute_dtype(a.dtype))


def times(x: Array, matrix: Array, transposed: bool = False) -> Array:
    """Return `x @ matrix`, or `x @ matrix.T`, for a batch of images or for stacks of both."""
    stack = matrix.ndim - 2

    def product(x: Array, matrix: Array) -> Array:
        flat = _dot(lax.collapse(x, stack, -1), matrix, (stack + 1, stack + transposed), stack)
        return flat.reshape(*x.shape[:-1], flat.shape[-1])

    # Reshaped in the open, x would be computed once for each shape in which it is used.
    return unfused(product, _factor(x), _factor(matrix))


def outer_sum(a: Array, b: Array, may_cut_batch: bool, stack: int = 0) -> Array:
    """Return `a.T @ b` over all the pixels of two batches of images, or of two stacks of them.

    It is a sum of products over pieces, which the cores can share and whose factors fit the cache.
    """
    narrow, wide = a.shape[-1], b.shape[-1]
    if narrow > wide:
        return outer_sum(b, a, may_cut_batch, stack).mT
    pixels = math.prod(a.shape[stack + (not may_cut_batch) : -1])
    rows = max(n for n in range(1, _PIXELS_PER_PRODUCT + 1) if pixels % n == 0)
    # The pieces' results should be smaller than the images.
    is_cut = rows >= 32 and rows * (narrow + wide) >= 1.5 * narrow * wide

    def product(a: Array, b: Array) -> Array:
        pieces = (-1, rows) if is_cut else (-1,)
        a, b = (factor.reshape(*a.shape[:stack], *pieces, factor.shape[-1]) for factor in (a, b))
        return _dot(a, b, (a.ndim - 2, a.ndim - 2), a.ndim - 2)

    products = unfused(product, _factor(a), _factor(b))
    return products.sum(-3) if is_cut else products
