"""A convolution and its two transposes, each as one call of `lax.conv_general_dilated`.

Filters go to XLA in the images' own layout, OHWI beside NHWC. Every convolution that JAX derives
from these then has operands and a result whose layouts differ by at most one swap of axes. Before
JAX 0.12.2, XLA's partitioner gives wrong numbers for a grouped convolution whose layouts differ by
more, and vmap turns an HWIO filter's gradient into just that.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff.trilinear import Operands, Role
from jaxops._core.sharding import explicit_sharding, replicated
from jaxops._ops.windows.geometry import Windows, layouts


@dataclasses.dataclass(frozen=True)
class Native:
    """The three passes, on arrays of one dtype. Filters come and go as HWIO, or WIO or DHWIO."""

    windows: Windows
    groups: int
    precision: Any

    @property
    def filter_layout(self) -> str:
        return layouts(self.windows.rank, -1)[1]

    def run(self, result: Role, operands: Operands) -> Array:
        """Run one pass, with the filter in the layout that the user has."""
        given = layouts(self.windows.rank, self.windows.channel_axis)[1]
        if result == "w":
            dw = self.filter_gradient(operands["x"], operands["y"])
            return rearranged(dw, self.filter_layout, given)
        w = rearranged(operands["w"], given, self.filter_layout)
        if result == "y":
            return self.convolve(operands["x"], w)
        return self.data_gradient(w, operands["y"])

    def convolve(self, x: Array, w: Array) -> Array:
        slides, (image, filter_) = self.windows.slides, self._layouts
        return lax.conv_general_dilated(
            x,
            rearranged(w, self.filter_layout, filter_),
            window_strides=[s.stride for s in slides],
            padding=[(s.before, s.after) for s in slides],
            rhs_dilation=[s.dilation for s in slides],
            dimension_numbers=(image, filter_, image),
            feature_group_count=self.groups,
            precision=self.precision,
            out_sharding=self._sharding_of_result(x, w),
        )

    def data_gradient(self, w: Array, g: Array) -> Array:
        """Slide the flipped filter, with its in and out channels exchanged, over a spread-out g."""
        slides, (image, filter_) = self.windows.slides, self._layouts
        w = replicated(w)
        if self.groups > 1:
            inputs, outputs = map(self.filter_layout.index, "IO")
            groups = (self.groups, w.shape[outputs] // self.groups)
            split = w.reshape(*w.shape[:outputs], *groups, *w.shape[outputs + 1 :])
            w = lax.collapse(jnp.moveaxis(split, outputs, inputs), inputs, inputs + 2)
        spatial = [axis for axis, name in enumerate(filter_) if name not in "IO"]
        return lax.conv_general_dilated(
            g,
            lax.rev(rearranged(w, self.filter_layout, filter_), spatial),
            window_strides=[1] * len(slides),
            padding=[s.transposed_padding for s in slides],
            lhs_dilation=[s.stride for s in slides],
            rhs_dilation=[s.dilation for s in slides],
            dimension_numbers=(image, _renamed(filter_, "IO", "OI"), image),
            feature_group_count=self.groups,
            precision=self.precision,
            out_sharding=self._sharding_of_result(g, w),
        )

    def filter_gradient(self, x: Array, g: Array) -> Array:
        """Slide g over x as a filter, so that the batch is the axis that gets summed."""
        slides, (image, filter_) = self.windows.slides, self._layouts
        unsharded = jax.core.ShapedArray((1,) * x.ndim, x.dtype)
        dw = lax.conv_general_dilated(
            x,
            g,
            window_strides=[s.dilation for s in slides],
            padding=[(s.before, s.span + s.reach - 1 - s.before - s.size) for s in slides],
            rhs_dilation=[s.stride for s in slides],
            dimension_numbers=(
                _renamed(image, "NC", "CN"),
                _renamed(image, "NC", "IO"),
                _renamed(filter_, "IO", "NC"),
            ),
            batch_group_count=self.groups,
            precision=self.precision,
            out_sharding=explicit_sharding(unsharded, x, g),
        )
        return rearranged(dw, filter_, self.filter_layout)

    def _sharding_of_result(self, image: Array, w: Array) -> jax.NamedSharding | None:
        """Shard the pixels as the image's, and the channels as w's outputs, if JAX cannot tell."""
        spec, axis = list(jax.typeof(image).sharding.spec), self.windows.channel_axis
        of_w = jax.typeof(w).sharding
        if spec[axis] is None and not any(of_w.spec):
            return None
        spec[axis] = None
        of_outputs = of_w.spec[self.filter_layout.index("O")]
        if not set(jax.tree.leaves(spec)) & set(jax.tree.leaves(of_outputs)):
            spec[axis] = of_outputs
        mesh = of_w.mesh if any(of_w.spec) else jax.typeof(image).sharding.mesh
        return jax.NamedSharding(mesh, jax.P(*spec))

    @property
    def _layouts(self) -> tuple[str, str]:
        """The layouts in which XLA gets the images and the filter."""
        image = layouts(self.windows.rank, self.windows.channel_axis)[0]
        return image, _renamed(image, "NC", "OI")


class Plain(Native):
    """The same passes on the filter as the user laid it out, which is what converters expect."""

    @property
    def filter_layout(self) -> str:
        return self._layouts[1]

    @property
    def _layouts(self) -> tuple[str, str]:
        return layouts(self.windows.rank, self.windows.channel_axis)


def rearranged(w: Array, layout: str, wanted: str) -> Array:
    return jnp.transpose(w, [layout.index(name) for name in wanted])


def _renamed(layout: str, old: str, new: str) -> str:
    return layout.translate(str.maketrans(old, new))
