"""A convolution with its arguments checked, and its three passes."""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array

from jaxops._core import checks
from jaxops._core.autodiff.trilinear import Operands, Role, run_pass
from jaxops._core.dtypes import cast, float_result_type, widen
from jaxops._core.platforms import by_platform
from jaxops._core.settings import current_fast_math
from jaxops._core.sharding import reshard_like
from jaxops._ops.windows.geometry import Padding, Pair, Windows, image_channel_axis, layouts
from jaxops._ops.windows.passes import ConvolutionPasses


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
        x_shape = windows.input_shape(self.x_shape[0], self.x_shape[windows.channel_axis])
        return dataclasses.replace(self, windows=windows, x_shape=x_shape)

    @property
    def layouts(self) -> tuple[str, str]:
        """The names of the image's axes and of the filter's."""
        return layouts(self.windows.rank, self.windows.channel_axis)

    def before_a_norm(self) -> "Convolution":
        """Return the convolution for a result that only a norm over its pixels will read.

        That norm mixes all pixels and keeps no zero or sign, so faster rounding cannot be seen.
        """
        return dataclasses.replace(self, fast_math=True)

    def apply(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        """Convolve, and add a `(K,)` bias."""
        return self._run("y", {"x": x, "w": w}, bias)

    def data_gradient(
        self, w: Array, g: Array, like: Array | None = None, bias: Array | None = None
    ) -> Array:
        """Return x's gradient, sharded as `like`. A transposed convolution adds a `(C,)` bias."""
        dx = self._run("x", {"w": w, "y": g}, bias)
        return dx if like is None else reshard_like(dx, jax.typeof(like))

    def filter_gradient(self, x: Array, g: Array, like: Array | None = None) -> Array:
        """Return w's gradient, sharded as `like`."""
        dw = self._run("w", {"x": x, "y": g})
        return dw if like is None else reshard_like(dw, jax.typeof(like))

    def _run(self, result: Role, operands: Operands, bias: Array | None = None) -> Array:
        dtype = float_result_type(*jax.tree.leaves((operands, bias)))
        passes = ConvolutionPasses(self.windows, self.groups, dtype, self.precision, self.fast_math)
        run = functools.partial(run_pass, passes)

        def biased(operands: Operands, bias: Array | None) -> Array:
            y = by_platform(result, operands, plain=passes.plainly, default=run)
            shape = self.windows.arranged(*[1] * (y.ndim - 1), -1)
            return y if bias is None else cast(y + bias.reshape(shape), dtype)

        arrays = jax.tree.map(lambda a: cast(a, dtype), (operands, bias))
        if bias is None or dtype.itemsize >= 4:
            return biased(*arrays)
        # cuDNN adds the bias before it rounds the sums. A CPU does so if they are in float32.
        return by_platform(
            *arrays, cpu=lambda *arrays: biased(*jax.tree.map(widen, arrays)), default=biased
        )
