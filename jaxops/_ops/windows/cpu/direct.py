"""XLA's own convolution, in the one shape that it runs fast wherever it stands.

That is an ungrouped value over one or two axes, with the channels last. XLA brings other layouts
into that shape only outside loops, and is many times slower with groups or three axes.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import widen
from jaxops._ops.windows.cpu.copies import padded
from jaxops._ops.windows.cpu.job import Form
from jaxops._ops.windows.cpu.storing import stored_in_order
from jaxops._ops.windows.geometry import Slide, layouts


class Direct(Form):
    def convolve(self, x: Array, w: Array) -> Array:
        slides = self.job.slides
        if len(slides) == 2:
            return _convolved(x, w, slides)
        # As an image of one row, a sequence gets XLA's faster code.
        as_rows = (Slide(1, 1, 1, 1, 0, 0), *slides)
        return _convolved(jnp.expand_dims(x, 1), w[None], as_rows).squeeze(1)

    def filter_gradient(self, x: Array, g: Array) -> Array:
        """Slide g over x as a filter, with the examples as the channels that get summed."""
        slides = [
            Slide(s.size, s.steps, s.dilation, s.stride, s.before, 0).with_steps(s.window)
            for s in self.job.slides
        ]
        x, g = lax.optimization_barrier((x, g))  # A transpose is fast only with nothing fused in.
        x, g = map(stored_in_order, (x.swapaxes(0, -1), jnp.moveaxis(g, 0, -2)))
        return jnp.moveaxis(lax.optimization_barrier(_convolved(x, g, slides)), 0, -2)


def _convolved(x: Array, w: Array, slides: Sequence[Slide]) -> Array:
    crops = {axis: (min(s.before, 0), min(s.after, 0)) for axis, s in enumerate(slides, 1)}
    if any(s.size + min(s.before, 0) + min(s.after, 0) < 1 for s in slides):
        crops = {axis: (s.before, s.after) for axis, s in enumerate(slides, 1)}
    image, filter_ = layouts(x.ndim, -1)
    return lax.conv_general_dilated(
        widen(padded(x, crops)),
        widen(w),
        window_strides=[s.stride for s in slides],
        padding=[(s.before - crops[i][0], s.after - crops[i][1]) for i, s in enumerate(slides, 1)],
        rhs_dilation=[s.dilation for s in slides],
        dimension_numbers=(image, filter_, image),
    )
