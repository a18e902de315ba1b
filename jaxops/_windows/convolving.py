"""A checked convolution, whose three passes run the way that suits each platform."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxops import _checks
from jaxops._dtypes import cast, float_result_type, widen
from jaxops._sharding import reshard_like
from jaxops._sweep.default import is_plain
from jaxops._windows import patches
from jaxops._windows.cpu.choice import best_on_cpu
from jaxops._windows.geometry import Padding, Pair, Windows, image_channel_axis
from jaxops._windows.native import Native, rearranged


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

        def run(way: Native, x: Array, w: Array, bias: Array | None) -> Array:
            return self._biased(way.convolve(x, rearranged(w, self.layouts[1], "HWIO")), bias)

        return self._by_platform(run, x, w, bias)

    def data_gradient(
        self, w: Array, g: Array, like: Array | None = None, bias: Array | None = None
    ) -> Array:
        """Return x's gradient, sharded as `like`. A transposed convolution adds a `(C,)` bias."""

        def run(way: Native, w: Array, g: Array, bias: Array | None) -> Array:
            return self._biased(way.data_gradient(rearranged(w, self.layouts[1], "HWIO"), g), bias)

        dx = self._by_platform(run, w, g, bias)
        return dx if like is None else reshard_like(dx, jax.typeof(like))

    def filter_gradient(self, x: Array, g: Array, like: Array | None = None) -> Array:
        """Return w's gradient, sharded as `like`."""

        def run(way: Native, x: Array, g: Array) -> Array:
            return rearranged(way.filter_gradient(x, g), "HWIO", self.layouts[1])

        dw = self._by_platform(run, x, g)
        return dw if like is None else reshard_like(dw, jax.typeof(like))

    def _biased(self, y: Array, bias: Array | None) -> Array:
        return y if bias is None else y + bias.reshape(self.windows.arranged(1, 1, 1, -1))

    def _by_platform(self, run: Callable[..., Array], *arrays: Array | None) -> Array:
        """Promote the arrays to one float dtype, and call `run` with the platform's best way."""
        present = jax.tree.leaves(arrays)
        dtype = float_result_type(*present)
        promoted = jax.tree.map(lambda a: cast(a, dtype), arrays)
        options = (self.windows, self.groups, self.precision)
        if is_plain():
            return run(Native(*options), *promoted)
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
