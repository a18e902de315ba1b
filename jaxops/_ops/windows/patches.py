"""A convolution's passes as products of patches, where XLA would split a convolution wrongly.

Before JAX 0.12.2, XLA's partitioner gives wrong numbers or crashes on two kinds of convolution with
groups, including the groups that vmap makes. It takes one whose window does not really slide for
a matrix product, and forgets the groups. And on a mesh with several axes, it adds up a filter's
gradient over all of them.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.compat import vary, varying_axes
from jaxops._core.sharding import explicit_sharding
from jaxops._ops.windows.geometry import Windows
from jaxops._ops.windows.native import Native

_FIRST_SOUND_JAX = (0, 12, 2)


def are_needed(windows: Windows, groups: int, arrays: list[Array], *, on_cpu: bool) -> bool:
    """Tell whether a program for the CPU, or else for an accelerator, needs patches."""
    if jax.__version_info__ >= _FIRST_SOUND_JAX:
        return False
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    axes = max(
        sum(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())
        for mesh in meshes
    )
    if all(mesh.empty for mesh in meshes) and on_cpu == (jax.default_backend() == "cpu"):
        # Tracing does not see jit's in_shardings, so allow for any mesh of these devices.
        axes = jax.device_count() // 2
    is_still = all(1 in (slide.window, slide.steps, slide.size) for slide in windows.slides)
    return (axes > 0 and is_still) or (axes > 1 and groups > 1)


class Patches(Native):
    def convolve(self, x: Array, w: Array) -> Array:
        (patches, filters, result), w = self._subscripts, _sharded_only_on(w, ())
        y = jnp.einsum(
            f"{patches},{filters}->{result}",
            self._patches(x),
            self._split(w),
            precision=self.precision,
        )
        return jnp.moveaxis(lax.collapse(y, x.ndim - 1), -1, self.windows.channel_axis)

    def data_gradient(self, w: Array, g: Array) -> Array:
        shape = self.windows.input_shape(g.shape[0], self.groups * w.shape[-2])
        g = _sharded_only_on(g, (0,))
        x = jnp.zeros(shape, g.dtype, out_sharding=explicit_sharding(jax.typeof(g)))
        return jax.vjp(lambda x: self.convolve(x, w), vary(x, varying_axes(g)))[1](g)[0]

    def filter_gradient(self, x: Array, g: Array) -> Array:
        patches, filters, result = self._subscripts
        of_x, unsharded = self._patches(x), jax.core.ShapedArray((1,) * len(filters), x.dtype)
        dw = jnp.einsum(
            f"{patches},{result}->{filters}",
            of_x,
            self._in_groups(g),
            precision=self.precision,
            out_sharding=explicit_sharding(unsharded, of_x, g),
        )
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
        images = _sharded_only_on(images, (0,))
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


def _sharded_only_on(x: Array, axes: tuple[int, ...]) -> Array:
    sharding = explicit_sharding(jax.typeof(x))
    if sharding is None:
        return x
    spec = (name if axis in axes else None for axis, name in enumerate(sharding.spec))
    return jax.sharding.reshard(x, jax.NamedSharding(sharding.mesh, jax.P(*spec)))
