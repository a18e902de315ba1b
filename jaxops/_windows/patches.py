"""A convolution's passes as products of patches, where XLA would split a convolution wrongly.

Before JAX 0.12.2, XLA's partitioner gives wrong numbers or crashes on two kinds of convolution with
groups, including the groups that vmap makes. It takes one whose window does not really slide for
a matrix product, and forgets the groups. And on a mesh with several axes, it adds up a filter's
gradient over all of them.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._compat import vary, varying_axes
from jaxops._sharding import explicit_sharding
from jaxops._windows.geometry import Windows
from jaxops._windows.native import Native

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
        w = _sharded_only_on(w, ())
        filters = w.reshape(*w.shape[:3], self.groups, w.shape[3] // self.groups)
        y = jnp.einsum("nprqsgi,rsigo->npqgo", self._patches(x), filters, precision=self.precision)
        return jnp.moveaxis(lax.collapse(y, 3, 5), 3, self.windows.channel_axis)

    def data_gradient(self, w: Array, g: Array) -> Array:
        height, width = self.windows.slides
        shape = self.windows.arranged(g.shape[0], height.size, width.size, self.groups * w.shape[2])
        g = _sharded_only_on(g, (0,))
        x = jnp.zeros(shape, g.dtype, out_sharding=explicit_sharding(jax.typeof(g)))
        return jax.vjp(lambda x: self.convolve(x, w), vary(x, varying_axes(g)))[1](g)[0]

    def filter_gradient(self, x: Array, g: Array) -> Array:
        patches, unsharded = self._patches(x), jax.core.ShapedArray((1,) * 5, x.dtype)
        dw = jnp.einsum(
            "nprqsgi,npqgo->rsigo",
            patches,
            self._in_groups(g),
            precision=self.precision,
            out_sharding=explicit_sharding(unsharded, patches, g),
        )
        return lax.collapse(dw, 3, 5)

    def _in_groups(self, images: Array) -> Array:
        last = jnp.moveaxis(_sharded_only_on(images, (0,)), self.windows.channel_axis, 3)
        return last.reshape(*last.shape[:3], self.groups, last.shape[3] // self.groups)

    def _patches(self, x: Array) -> Array:
        """Return `(N, P, R, Q, S, groups, C / groups)`."""
        none, (rows, columns) = (0, 0, 0), ((s.before, s.after, 0) for s in self.windows.slides)
        x = lax.pad(self._in_groups(x), jnp.zeros((), x.dtype), [none, rows, columns, none, none])
        for axis, slide in zip((1, 3), self.windows.slides, strict=True):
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
