"""A checked convolution, whose three passes run the way that suits each platform."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import checks
from jaxops._core.dtypes import cast, float_result_type, widen
from jaxops._core.settings import current_fast_math, is_plain
from jaxops._core.sharding import reshard_like
from jaxops._ops.windows import patches
from jaxops._ops.windows.cpu.forms import best_on_cpu
from jaxops._ops.windows.geometry import Padding, Pair, Slide, Windows, image_channel_axis, layouts
from jaxops._ops.windows.native import Native, Plain, rearranged


@dataclasses.dataclass(frozen=True)
class Convolution:
    windows: Windows
    x_shape: tuple[int, ...]
    w_shape: tuple[int, ...]
    y_shape: tuple[int, ...]
    groups: int
    precision: Any
    fast_math: bool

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
        axis = image_channel_axis(op, names[0], x_shape, channel_axis, rank)
        checks.has_rank(op, names[1], w_shape, rank)
        groups = checks.integer(op, "groups", groups, 1)
        given = layouts(rank, axis)[1]
        size = dict(zip(given, w_shape, strict=True))
        if size["I"] * groups != x_shape[axis] or size["O"] % groups or 0 in w_shape:
            raise ValueError(
                f"{op}: {names[1]} must be a non-empty {given} filter for the {x_shape[axis]} "
                f"channels of an input of shape {x_shape}, with I = channels / groups and O a "
                f"multiple of groups={groups}, got shape {w_shape}"
            )
        window = [size[name] for name in given if name not in "IO"]
        windows = Windows.checked(op, x_shape, axis, window, stride, padding, dilation)
        return cls._of(windows, x_shape[0], w_shape, groups, precision)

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
        rank: int = 4,
    ) -> "Convolution":
        """Return the convolution whose output has `y_shape`, which the op calls x."""
        axis = image_channel_axis(op, "x", y_shape, channel_axis, rank)
        checks.has_rank(op, "w", w_shape, rank)
        groups = checks.integer(op, "groups", groups, 1)
        given = layouts(rank, axis)[1]
        size = dict(zip(given, w_shape, strict=True))
        if size["O"] != y_shape[axis] or size["O"] % groups or 0 in w_shape:
            taps = ", ".join("TRS"[2 - rank :])
            wanted = f"(C, K / groups, {taps})" if axis == 1 else f"({taps}, K / groups, C)"
            raise ValueError(
                f"{op}: w must be a non-empty {wanted} filter, where C is the {y_shape[axis]} "
                f"channels of x and a multiple of groups={groups}, got shape {w_shape}"
            )
        window = tuple(size[name] for name in given if name not in "IO")
        windows = Windows.leading_to(
            op, y_shape, axis, window, stride, padding, dilation, output_padding
        )
        return cls._of(windows, y_shape[0], w_shape, groups, precision)

    @classmethod
    def _of(
        cls, windows: Windows, batch: int, w_shape: tuple[int, ...], groups: int, precision: Any
    ) -> "Convolution":
        outputs, inputs = w_shape[:2] if windows.channel_axis == 1 else w_shape[::-1][:2]
        x_shape = windows.input_shape(batch, inputs * groups)
        y_shape = windows.output_shape(batch, outputs)
        if precision is None:  # A rule may be traced after the default's context has ended.
            precision = jax.config.jax_default_matmul_precision
        return cls(windows, x_shape, w_shape, y_shape, groups, precision, current_fast_math.value)

    def after_padding(self) -> "Convolution":
        """Return the same convolution, for an x that already has its padding."""
        windows = self.windows.after_padding()
        return self._of(windows, self.x_shape[0], self.w_shape, self.groups, self.precision)

    @property
    def layouts(self) -> tuple[str, str]:
        """The names of the image's axes and of the filter's."""
        return layouts(self.windows.rank, self.windows.channel_axis)

    def apply(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        """Convolve, and add a `(K,)` bias."""
        if row := _OneRow.of(self):
            return row.conv.apply(row.image(x), row.filter(w), bias).squeeze(row.image_axis)

        def run(way: Native, x: Array, w: Array, bias: Array | None) -> Array:
            return self._biased(way.convolve(x, self._filter_for(way, w)), bias)

        return self._by_platform(run, x, w, bias)

    def data_gradient(
        self, w: Array, g: Array, like: Array | None = None, bias: Array | None = None
    ) -> Array:
        """Return x's gradient, sharded as `like`. A transposed convolution adds a `(C,)` bias."""

        def run(way: Native, w: Array, g: Array, bias: Array | None) -> Array:
            return self._biased(way.data_gradient(self._filter_for(way, w), g), bias)

        if row := _OneRow.of(self):
            dx = row.conv.data_gradient(row.filter(w), row.image(g), bias=bias)
            dx = dx.squeeze(row.image_axis)
        else:
            dx = self._by_platform(run, w, g, bias)
        return dx if like is None else reshard_like(dx, jax.typeof(like))

    def filter_gradient(self, x: Array, g: Array, like: Array | None = None) -> Array:
        """Return w's gradient, sharded as `like`."""

        def run(way: Native, x: Array, g: Array) -> Array:
            return rearranged(way.filter_gradient(x, g), way.filter_layout, self.layouts[1])

        if row := _OneRow.of(self):
            dw = row.conv.filter_gradient(row.image(x), row.image(g)).squeeze(row.filter_axis)
        else:
            dw = self._by_platform(run, x, g)
        return dw if like is None else reshard_like(dw, jax.typeof(like))

    def _filter_for(self, way: Native, w: Array) -> Array:
        return rearranged(w, self.layouts[1], way.filter_layout)

    def _biased(self, y: Array, bias: Array | None) -> Array:
        shape = self.windows.arranged(*[1] * (y.ndim - 1), -1)
        return y if bias is None else y + bias.reshape(shape)

    def _by_platform(self, run: Callable[..., Array], *arrays: Array | None) -> Array:
        """Promote the arrays to one float dtype, and call `run` with the platform's best way."""
        present = jax.tree.leaves(arrays)
        dtype = float_result_type(*present)
        promoted = jax.tree.map(lambda a: cast(a, dtype), arrays)
        options = (self.windows, self.groups, self.precision)
        if is_plain():
            return run(Plain(*options), *promoted)
        needs_patches = patches.are_needed(self.windows, self.groups, present, on_cpu=False)
        default = patches.Patches if needs_patches else Native
        on_cpu = best_on_cpu(self, present)
        if dtype.itemsize >= 4 and on_cpu is default:
            return run(default(*options), *promoted)
        # Accelerators accumulate half precision in float32 by themselves; XLA's CPU code may not.
        return lax.platform_dependent(
            *promoted,
            cpu=lambda *args: cast(run(on_cpu(*options), *jax.tree.map(widen, args)), dtype),
            default=functools.partial(run, default(*options)),
        )


@dataclasses.dataclass(frozen=True)
class _OneRow:
    """A 1-D convolution as one over images of one row, which the CPU's fast paths know."""

    conv: Convolution
    image_axis: int
    filter_axis: int

    @classmethod
    def of(cls, conv: Convolution) -> "_OneRow | None":
        if len(conv.windows.slides) > 1 or is_plain():
            return None
        axis = 1 if conv.windows.channel_axis == 1 else 3
        windows = Windows((Slide(1, 1, 1, 1, 0, 0), *conv.windows.slides), axis)
        in_image, in_filter = (layout.index("H") for layout in layouts(4, axis))
        w_shape = (*conv.w_shape[:in_filter], 1, *conv.w_shape[in_filter:])
        lifted = Convolution._of(windows, conv.x_shape[0], w_shape, conv.groups, conv.precision)
        return cls(lifted, in_image, in_filter)

    def image(self, x: Array) -> Array:
        return jnp.expand_dims(x, self.image_axis)

    def filter(self, w: Array) -> Array:
        return jnp.expand_dims(w, self.filter_axis)
