"""A convolution and its two transposes, each as one call of `lax.conv_general_dilated`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._dtypes import cast, float_result_type
from jaxops._sharding import explicit_sharding
from jaxops._windows.geometry import Windows

_SWAP_BATCH_AND_CHANNELS = str.maketrans("NC", "CN")
_SWAP_IN_AND_OUT = str.maketrans("IO", "OI")


@dataclasses.dataclass(frozen=True)
class Convolution:
    windows: Windows
    x_shape: tuple[int, ...]
    w_shape: tuple[int, ...]
    y_shape: tuple[int, ...]
    groups: int
    precision: Any

    @property
    def layouts(self) -> tuple[str, str]:
        """The names of the image's axes and of the filter's."""
        return ("NHWC", "HWIO") if self.windows.channel_axis == 3 else ("NCHW", "OIHW")

    def apply(self, x: Array, w: Array) -> Array:
        slides, (image, filter_) = self.windows.slides, self.layouts
        return self._convolve(
            x,
            w,
            window_strides=[s.stride for s in slides],
            padding=[(s.before, s.after) for s in slides],
            rhs_dilation=[s.dilation for s in slides],
            dimension_numbers=(image, filter_, image),
            feature_group_count=self.groups,
        )

    def data_gradient(self, w: Array, g: Array, like: Array | None = None) -> Array:
        """Slide the flipped filter, with its in and out channels exchanged, over a spread-out g."""
        slides, (image, filter_) = self.windows.slides, self.layouts
        w = lax.rev(w, [filter_.index("H"), filter_.index("W")])
        if self.groups > 1:
            hwio = jnp.einsum(f"{filter_}->HWIO", w)
            height, width, inputs, outputs = hwio.shape
            split = hwio.reshape(height, width, inputs, self.groups, outputs // self.groups)
            w, filter_ = (
                split.swapaxes(2, 3).reshape(height, width, inputs * self.groups, -1),
                "HWIO",
            )
        return self._convolve(
            g,
            w,
            window_strides=(1, 1),
            padding=[s.transposed_padding for s in slides],
            lhs_dilation=[s.stride for s in slides],
            rhs_dilation=[s.dilation for s in slides],
            dimension_numbers=(image, filter_.translate(_SWAP_IN_AND_OUT), image),
            feature_group_count=self.groups,
            out_sharding=None if like is None else explicit_sharding(jax.typeof(like), w, g),
        )

    def filter_gradient(self, x: Array, g: Array, like: Array | None = None) -> Array:
        """Slide g over x as a filter, so that the batch is the axis that gets summed."""
        slides, (image, filter_) = self.windows.slides, self.layouts
        wanted = jax.core.ShapedArray(self.w_shape, x.dtype) if like is None else jax.typeof(like)
        return self._convolve(
            x,
            g,
            window_strides=[s.dilation for s in slides],
            padding=[(s.before, s.span + s.reach - 1 - s.before - s.size) for s in slides],
            rhs_dilation=[s.stride for s in slides],
            dimension_numbers=(
                image.translate(_SWAP_BATCH_AND_CHANNELS),
                image.translate(str.maketrans("NC", "IO")),
                filter_.translate(str.maketrans("IO", "NC")),
            ),
            batch_group_count=self.groups,
            out_sharding=explicit_sharding(wanted, x, g),
        )

    def _convolve(self, lhs: Array, rhs: Array, **options: Any) -> Array:
        dtype = float_result_type(lhs, rhs)

        def convolve(a: Array, b: Array) -> Array:
            return lax.conv_general_dilated(a, b, precision=self.precision, **options)

        def through_float32(a: Array, b: Array) -> Array:
            return convolve(a.astype(jnp.float32), b.astype(jnp.float32)).astype(dtype)

        lhs, rhs = cast(lhs, dtype), cast(rhs, dtype)
        if dtype.itemsize >= 4:
            return convolve(lhs, rhs)
        # Accelerators accumulate half precision in float32 by themselves; XLA's CPU code may not.
        return lax.platform_dependent(lhs, rhs, cpu=through_float32, default=convolve)
