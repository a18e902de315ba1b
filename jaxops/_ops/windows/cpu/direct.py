"""XLA's own convolution, in the one shape that it runs fast wherever it stands.

That is an ungrouped value over two axes, from NHWC and HWIO. XLA brings other layouts into that
shape only outside loops, and is many times slower with groups, three axes or a spread-out input.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import widen
from jaxops._ops.windows.cpu.copies import padded
from jaxops._ops.windows.cpu.job import Form
from jaxops._ops.windows.geometry import Slide


class Direct(Form):
    def convolve(self, x: Array, w: Array) -> Array:
        slides = self.job.slides
        if len(slides) == 1:
            as_rows = self.job.but(slides=(Slide(1, 1, 1, 1, 0, 0), *slides))
            return Direct(as_rows, self.run).convolve(jnp.expand_dims(x, 1), w[None]).squeeze(1)
        crops = {axis: (min(s.before, 0), min(s.after, 0)) for axis, s in enumerate(slides, 1)}
        if any(s.size + min(s.before, 0) + min(s.after, 0) < 1 for s in slides):
            crops = {axis: (s.before, s.after) for axis, s in enumerate(slides, 1)}
        return lax.conv_general_dilated(
            widen(padded(x, crops)),
            widen(w),
            window_strides=[s.stride for s in slides],
            padding=[
                (s.before - crops[i][0], s.after - crops[i][1]) for i, s in enumerate(slides, 1)
            ],
            rhs_dilation=[s.dilation for s in slides],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
