"""A convolution and its two transposes, each as one call of `lax.conv_general_dilated`.

Filters go to XLA in the images' own layout, OHWI beside NHWC. Every convolution that JAX derives
from these then has operands and a result whose layouts differ by at most one swap of axes. Before
JAX 0.12.2, XLA's partitioner gives wrong numbers for a grouped convolution whose layouts differ by
more, and vmap turns an HWIO filter's gradient into just that.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops import _checks
from jaxops._dtypes import cast, float_result_type, widen
from jaxops._sharding import explicit_sharding
from jaxops._windows.geometry import Padding, Pair, Windows, image_channel_axis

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

    @classmethod
    def checked(
        cls,
        op: str,
        x_shape: tuple[int, ...],
        w_shape: tuple[int, ...],
        stride: Pair,
        padding: Padding,
        dilation: Pair,
        groups: int,
        channel_axis: int,
        precision: Any,
        names: tuple[str, str] = ("x", "w"),
        rank: int = 4,
    ) -> "Convolution":
        """At rank 3 the shapes are of sequences, and the result is for images of one row."""
        axis = image_channel_axis(op, names[0], x_shape, channel_axis, rank)
        _checks.has_rank(op, names[1], w_shape, rank)
        groups = _checks.integer(op, "groups", groups, 1)
        layout, spatial = "OIHW" if axis == 1 else "HWIO", "HW"[4 - rank :]
        given = layout.replace("HW", spatial)
        size = {"H": 1} | dict(zip(given, w_shape, strict=True))
        if size["I"] * groups != x_shape[axis] or size["O"] % groups or 0 in w_shape:
            raise ValueError(
                f"{op}: {names[1]} must be a non-empty {given} filter for the {x_shape[axis]} "
                f"channels of an input of shape {x_shape}, with I = channels / groups and O a "
                f"multiple of groups={groups}, got shape {w_shape}"
            )
        window = [size[name] for name in spatial]
        windows = Windows.checked(op, x_shape, axis, window, stride, padding, dilation)
        return cls._of(windows, x_shape[0], tuple(size[n] for n in layout), groups, precision)

    @classmethod
    def checked_transposed(
        cls,
        op: str,
        y_shape: tuple[int, ...],
        w_shape: tuple[int, ...],
        stride: Pair,
        padding: Padding,
        output_padding: Pair,
        dilation: Pair,
        groups: int,
        channel_axis: int,
        precision: Any,
    ) -> "Convolution":
        """Return the convolution whose output has `y_shape`, which the op calls x."""
        axis = image_channel_axis(op, "x", y_shape, channel_axis)
        _checks.has_rank(op, "w", w_shape, 4)
        groups = _checks.integer(op, "groups", groups, 1)
        size = dict(zip("OIHW" if axis == 1 else "HWIO", w_shape, strict=True))
        if size["O"] != y_shape[axis] or size["O"] % groups or 0 in w_shape:
            wanted = "(C, K / groups, R, S)" if axis == 1 else "(R, S, K / groups, C)"
            raise ValueError(
                f"{op}: w must be a non-empty {wanted} filter, where C is the {y_shape[axis]} "
                f"channels of x and a multiple of groups={groups}, got shape {w_shape}"
            )
        window = (size["H"], size["W"])
        windows = Windows.leading_to(
            op, y_shape, axis, window, stride, padding, dilation, output_padding
        )
        return cls._of(windows, y_shape[0], w_shape, groups, precision)

    @classmethod
    def _of(
        cls, windows: Windows, batch: int, w_shape: tuple[int, ...], groups: int, precision: Any
    ) -> "Convolution":
        outputs, inputs = w_shape[:2] if windows.channel_axis == 1 else w_shape[:1:-1]
        x_shape = windows.arranged(batch, windows.height.size, windows.width.size, inputs * groups)
        y_shape = windows.output_shape(batch, outputs)
        return cls(windows, x_shape, w_shape, y_shape, groups, precision)

    @property
    def layouts(self) -> tuple[str, str]:
        """The names of the image's axes and of the filter's."""
        return ("NHWC", "HWIO") if self.windows.channel_axis == 3 else ("NCHW", "OIHW")

    def apply(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        """Convolve, and add a `(K,)` bias."""
        return _by_platform(self._apply, self._apply, x, w, *(() if bias is None else (bias,)))

    def data_gradient(
        self, w: Array, g: Array, like: Array | None = None, bias: Array | None = None
    ) -> Array:
        """Return x's gradient, sharded as `like`. A transposed convolution adds a `(C,)` bias."""
        sharding = None if like is None else explicit_sharding(jax.typeof(like), w, g)
        gradient = functools.partial(self._data_gradient, sharding)
        return _by_platform(gradient, gradient, w, g, *(() if bias is None else (bias,)))

    def filter_gradient(self, x: Array, g: Array, like: Array | None = None) -> Array:
        """Return w's gradient, sharded as `like`."""
        wanted = jax.core.ShapedArray(self.w_shape, x.dtype) if like is None else jax.typeof(like)
        gradient = functools.partial(self._filter_gradient, explicit_sharding(wanted, x, g))
        return _by_platform(gradient, gradient, x, g)

    @property
    def _xla_layouts(self) -> tuple[str, str]:
        return ("NHWC", "OHWI") if self.windows.channel_axis == 3 else ("NCHW", "OIHW")

    def _apply(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        slides, (image, filter_) = self.windows.slides, self._xla_layouts
        y = lax.conv_general_dilated(
            x,
            _rearranged(w, self.layouts[1], filter_),
            window_strides=[s.stride for s in slides],
            padding=[(s.before, s.after) for s in slides],
            rhs_dilation=[s.dilation for s in slides],
            dimension_numbers=(image, filter_, image),
            feature_group_count=self.groups,
            precision=self.precision,
        )
        return self._biased(y, bias)

    def _data_gradient(self, sharding: Any, w: Array, g: Array, bias: Array | None = None) -> Array:
        """Slide the flipped filter, with its in and out channels exchanged, over a spread-out g."""
        slides, (image, filter_) = self.windows.slides, self._xla_layouts
        w = _rearranged(w, self.layouts[1], "HWIO")
        if self.groups > 1:
            height, width, inputs, outputs = w.shape
            split = w.reshape(height, width, inputs, self.groups, outputs // self.groups)
            w = split.swapaxes(2, 3).reshape(height, width, inputs * self.groups, -1)
        dx = lax.conv_general_dilated(
            g,
            lax.rev(_rearranged(w, "HWIO", filter_), self.windows.axes),
            window_strides=(1, 1),
            padding=[s.transposed_padding for s in slides],
            lhs_dilation=[s.stride for s in slides],
            rhs_dilation=[s.dilation for s in slides],
            dimension_numbers=(image, filter_.translate(_SWAP_IN_AND_OUT), image),
            feature_group_count=self.groups,
            precision=self.precision,
            out_sharding=sharding,
        )
        return self._biased(dx, bias)

    def _filter_gradient(self, sharding: Any, x: Array, g: Array) -> Array:
        """Slide g over x as a filter, so that the batch is the axis that gets summed."""
        slides, (image, filter_) = self.windows.slides, self._xla_layouts
        if sharding is not None:
            spec = dict(zip(self.layouts[1], sharding.spec, strict=True))
            sharding = jax.NamedSharding(sharding.mesh, jax.P(*(spec[name] for name in filter_)))
        dw = lax.conv_general_dilated(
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
            precision=self.precision,
            out_sharding=sharding,
        )
        return _rearranged(dw, filter_, self.layouts[1])

    def _biased(self, y: Array, bias: Array | None) -> Array:
        return y if bias is None else y + bias.reshape(self.windows.arranged(1, 1, 1, -1))


def _rearranged(w: Array, layout: str, wanted: str) -> Array:
    return jnp.transpose(w, [layout.index(name) for name in wanted])


def _by_platform(cpu: Callable[..., Array], default: Callable[..., Array], *arrays: Array) -> Array:
    """Promote the arrays to one float dtype, and call the function that suits the platform."""
    dtype = float_result_type(*arrays)
    promoted = [cast(a, dtype) for a in arrays]
    if dtype.itemsize >= 4 and cpu == default:
        return default(*promoted)
    # Accelerators accumulate half precision in float32 by themselves; XLA's CPU code may not.
    return lax.platform_dependent(
        *promoted, cpu=lambda *args: cast(cpu(*map(widen, args)), dtype), default=default
    )
