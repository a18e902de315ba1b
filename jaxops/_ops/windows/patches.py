"""A convolution's passes as products of patches, where XLA would split a convolution wrongly.

Before JAX 0.12.2, XLA's partitioner gives wrong numbers or crashes on two kinds of convolution with
groups, including the groups that vmap makes. It takes one whose window does not really slide for
a matrix product, and forgets the groups. And on a mesh with several axes, it adds up a filter's
gradient over all of them.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.compat import splits_grouped_convolutions_soundly
from jaxops._ops.windows.geometry import Windows
from jaxops._ops.windows.native import Native


def are_needed(windows: Windows, groups: int, is_stacked: bool, split_axes: int) -> bool:
    """`is_stacked` says that vmap will make groups, and `split_axes` is the target's."""
    if splits_grouped_convolutions_soundly() or not (groups > 1 or is_stacked):
        return False
    is_still = all(1 in (slide.window, slide.steps, slide.size) for slide in windows.slides)
    return (split_axes > 0 and is_still) or (split_axes > 1 and groups > 1)


class Patches(Native):
    def convolve(self, x: Array, w: Array) -> Array:
        patches, filters, result = self._subscripts
        y = jnp.einsum(
            f"{patches},{filters}->{result}",
            self._patches(x),
            self._split(w),
            precision=self.precision,
        )
        return jnp.moveaxis(lax.collapse(y, x.ndim - 1), -1, self.windows.channel_axis)

    def data_gradient(self, w: Array, g: Array) -> Array:
        shape = self.windows.input_shape(g.shape[0], self.groups * w.shape[-2])
        return jax.vjp(lambda x: self.convolve(x, w), jnp.zeros(shape, g.dtype))[1](g)[0]

    def filter_gradient(self, x: Array, g: Array) -> Array:
        patches, filters, result = self._subscripts
        factors = (self._patches(x), self._in_groups(g))
        dw = jnp.einsum(f"{patches},{result}->{filters}", *factors, precision=self.precision)
        return lax.collapse(dw, x.ndim - 1)

    @property
    def _subscripts(self) -> tuple[str, str, str]:
        """Einsum's names for the axes of the patches, the filter and the result, all in groups."""
        steps = "pqr"[: len(self.windows.slides)]
        both = "".join(step + step.upper() for step in steps)
        return f"n{both}gi", f"{steps.upper()}igo", f"n{steps}go"

    def _split(self, a: Array) -> Array:
        return a.reshape(*a.shape[:-1], self.groups, a.shape[-1] // self.groups)

    def _in_groups(self, images: Array) -> Array:
        return self._split(jnp.moveaxis(images, self.windows.channel_axis, -1))

    def _patches(self, x: Array) -> Array:
        """Return `(N, P, R, Q, S, groups, C / groups)`, with steps and taps for each axis."""
        none, pads = (0, 0, 0), ((s.before, s.after, 0) for s in self.windows.slides)
        x = lax.pad(self._in_groups(x), jnp.zeros((), x.dtype), [none, *pads, none, none])
        for axis, slide in zip((1, 3, 5), self.windows.slides, strict=False):
            starts = range(0, slide.reach, slide.dilation)
            taps = [lax.slice_in_dim(x, at, at + slide.span, slide.stride, axis) for at in starts]
            x = jnp.stack(taps, axis + 1)
        return x
