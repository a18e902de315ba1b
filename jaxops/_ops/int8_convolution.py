"""The convolution that multiplies in int8."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxops._core import checks, compat
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.barriers import barrier
from jaxops._core.dtypes import cast, compute_dtype, is_float, widen
from jaxops._core.platforms import by_platform
from jaxops._core.settings import is_plain
from jaxops._kernels.choice import Implementation, choose
from jaxops._kernels.sweeper import Sweeper
from jaxops._ops.convolution import conv2d
from jaxops._ops.int8 import Calibrated, Quantized, checked_quantized, dequantize, quantize
from jaxops._ops.linalg import matmul_product
from jaxops._ops.scale_factor import _scale
from jaxops._ops.windows.borders import PaddingMode, padded
from jaxops._ops.windows.convolving import Convolution
from jaxops._ops.windows.geometry import Padding, Pair
from jaxops._ops.windows.native import Plain

_OP = "hybrid_conv2d"
MAX_TERMS = (2**31 - 1) // (128 * 128)  # A longer sum could overflow int32.


def hybrid_conv2d(
    x: ArrayLike,
    w: ArrayLike | Quantized | Calibrated,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    padding_mode: PaddingMode = "zeros",
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    implementation: Implementation | None = None,
) -> Array:
    """`conv2d`, with the products taken in int8 and summed in int32. The result has x's dtype.

    `x` is float and is quantised example by example, so examples do not affect each other. `w` is a
    `Quantized` with one scale or one per output channel, or floats, which are quantised per output
    channel. A `Calibrated` filter brings a fixed range for x, which saves a pass over it.

    An example has one scale, so a channel that is under 1/254 of its largest value becomes 0.
    Normalise channels that are in different units.

    Gradient: straight through the rounding, so that of `conv2d`.

    >>> x, w = jnp.array([1.0, 127.0]).reshape(1, 1, 2, 1), jnp.array([127.0, 2.0])
    >>> print(jaxops.hybrid_conv2d(x, w.reshape(1, 2, 1, 1), jnp.array([0.5])).ravel())
    [381.5]
    """
    x = checks.floats(_OP, "x", x)
    geometry = stride, padding, padding_mode, dilation, groups
    y = _hybrid_conv2d(x, w, bias, *geometry, channel_axis, implementation)
    return with_nans_of(x, y) if isinstance(w, Calibrated) else y


def with_nans_of(x: Any, results: Any, further_inputs: Any = ()) -> Any:
    """Give NaN for each example whose x is not finite, which a fixed range would hide.

    In further inputs only a NaN counts, since a bias for attention may well hold -inf.
    """

    def is_floats(array: Any) -> bool:
        return hasattr(array, "dtype") and is_float(array.dtype)

    def sums(tree: Any) -> list[Array]:
        arrays = (jnp.atleast_1d(a) for a in jax.tree.leaves(tree) if is_floats(a))
        return [widen(a).sum(range(1, a.ndim)) for a in arrays]

    flags = [*map(jnp.isfinite, sums(x)), *(~jnp.isnan(total) for total in sums(further_inputs))]

    def marked(y: Any) -> Any:
        for is_finite in flags if is_floats(y) else ():
            is_finite = is_finite if is_finite.shape == y.shape[:1] else is_finite.all()
            y = jnp.where(jnp.expand_dims(is_finite, range(is_finite.ndim, y.ndim)), y, jnp.nan)
        return y

    return jax.tree.map(marked, results)


def _hybrid_conv2d(
    x: Array,
    w: Any,
    bias: ArrayLike | None,
    stride: Pair,
    padding: Padding,
    padding_mode: PaddingMode = "zeros",
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    implementation: Implementation | None = None,
) -> Array:
    values, scale, sums, input_range, output_range = _checked_filter(w)
    geometry = (stride, padding, dilation, groups)
    given = Convolution.checked(_OP, x.shape, values.shape, *geometry, channel_axis, None)
    axis, outputs = given.windows.channel_axis, given.y_shape[given.windows.channel_axis]
    _check_sizes(values.shape, scale, 0 if axis == 1 else 3)
    if axis == 1 and isinstance(w, Calibrated):
        raise ValueError(f"{_OP}: a Calibrated filter is HWIO, so channel_axis must be -1, got 1")
    if axis == 1:
        x, values = jnp.moveaxis(x, 1, -1), values.transpose(2, 3, 1, 0)
    conv = Convolution.checked(_OP, x.shape, values.shape, *geometry, -1, None)
    x, conv = padded(_OP, x, conv, padding_mode)
    scale = None if scale is None else jnp.broadcast_to(scale.ravel(), (outputs,))
    # Chosen here, since JAX may trace the rule after a default_implementation block has ended.
    sweep = Sweeper(_OP, choose(_OP, implementation, x), 3)
    y = _int8_convolution(x, values, scale, sums, input_range, conv=conv, sweep=sweep)
    if bias is not None:
        y += cast(checks.per_channel(_OP, "bias", bias, y, 3), y.dtype)[None, None, None]
    y = y if output_range is None else rounded_within(y, output_range)
    return jnp.moveaxis(cast(y, x.dtype), -1, axis)


def calibrated_conv2d(x: Array, w: Calibrated, bias: Array | None, **options: Any) -> Array:
    """Give `hybrid_conv2d`'s values, through floats wherever int8 products would not pay.

    It does not look for NaNs, since a model does that once for all of its layers.
    """

    def in_int8(x: Array) -> Array:
        return _hybrid_conv2d(x, w, bias, **options)

    def through_floats(x: Array) -> Array:
        weight = cast(dequantize(Quantized(w.values, w.scale)), x.dtype)
        offset = None if bias is None else cast(bias, x.dtype)
        y = conv2d(rounded_within(x, w.input_range), weight, offset, **options)
        return y if w.output_range is None else rounded_within(y, w.output_range)

    # On a GPU, a window's weights move fewer bytes than in float16, and the sums move more: cuDNN
    # scales them itself only if all channels share one constant scale.
    sizes = (x.size + math.prod(jax.eval_shape(in_int8, x).shape)) * x.dtype.itemsize
    is_windowed = options["groups"] == 1 and w.values.shape[:2] != (1, 1)
    is_lighter = is_windowed and not is_symbolic_dim(sizes) and w.values.size >= sizes
    return by_platform(
        x,
        cpu=in_int8 if compat.cpu_is_fast_in_int8() else through_floats,
        cuda=in_int8 if is_lighter else through_floats,
        default=through_floats,
    )


def _checked_filter(w: Any) -> tuple[Array, Any, Any, Any, Any]:
    """Return the fields of a `Calibrated`, with `None` for those that `w` lacks."""
    if isinstance(w, Quantized):
        return *checked_quantized(_OP, "w", w), None, None, None
    if isinstance(w, Calibrated):
        values, scale = checked_quantized(_OP, "w", Quantized(w.values, w.scale))
        sums = checks.array(_OP, "w.sums", w.sums)
        checks.has_shape(_OP, "w.sums", sums, values.shape[-1:])
        output_range = None if w.output_range is None else _checked_range("output", w.output_range)
        return values, scale, sums, _checked_range("input", w.input_range), output_range
    w = checks.array(_OP, "w", w)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(f"{_OP}: w must be floats or Quantized(values, scale), got {w.dtype}")
    return w, None, None, None, None


def _checked_range(side: str, ends: Any) -> Array:
    ends = checks.floats(_OP, f"w.{side}_range", ends)
    checks.has_shape(_OP, f"w.{side}_range", ends, (2,))
    return ends


def _check_sizes(shape: tuple[int, ...], scale: Any, outputs: int) -> None:
    if scale is not None and scale.size not in (1, lax.broadcast_to_rank(scale, 4).shape[outputs]):
        raise ValueError(
            f"{_OP}: w must have one scale or one per output channel, got a scale of shape "
            f"{scale.shape}; use quantize(w, axis={tuple(i for i in range(4) if i != outputs)})"
        )
    if (inputs := math.prod(shape) // shape[outputs]) > MAX_TERMS:
        raise ValueError(
            f"{_OP}: w must have at most {MAX_TERMS:,} weights for each output channel, or int32 "
            f"could overflow, got {inputs:,}"
        )


def grid(ends: Array, dtype: Any) -> tuple[Array, Array]:
    """Return the step and the place of 0 with which int8 covers a range, and 0 exactly."""
    low, high = cast(jnp.minimum(ends[0], 0), dtype), cast(jnp.maximum(ends[1], 0), dtype)
    step = jnp.where(high > low, (high - low) / 255, 1)
    # A symmetric range puts 0 just between two levels, which no compiler's rounding may decide.
    return step, jnp.round(-low / step + 1e-3) - 128


def _on_grid(x: Array, step: Array, zero: Array) -> Array:
    if is_plain() or step.dtype != jnp.float32:
        return jnp.clip(jnp.round(widen(x) * (1 / step)) + zero, -128, 127).astype(jnp.int8)
    # The low bits of this sum are the rounded value, in half the time that converting takes.
    shifted = jnp.clip(widen(x) * (1 / step), -128 - zero, 127 - zero) + np.float32(3 << 22)
    steps = lax.bitcast_convert_type(shifted, jnp.int32) + zero.astype(jnp.int32)
    # Stored, or each reader would work it out again from arrays four times as large.
    return by_platform(steps.astype(jnp.int8), cpu=barrier, default=lambda q: q)


def _rounded(x: Array, ends: Array) -> Array:
    step, zero = grid(ends, compute_dtype(x.dtype))
    return cast((_on_grid(x, step, zero).astype(step.dtype) - zero) * step, x.dtype)


rounded_within = differentiable(_rounded, lambda _, g: (g, None), name="rounded_within")
"""x as int8 holds it within a range. The gradient goes straight through."""


class _Integers(Plain):
    """A convolution of int8 into int32, for images and filters that have their channels last."""

    def sums(self, x: Array, w: Array, zero: Array) -> Array:
        """The padding holds `zero`."""
        slides, pixels = self.windows.slides, x.shape[1] * x.shape[2]
        x = lax.pad(
            x,
            zero,
            self.windows.arranged((0, 0, 0), *[(s.before, s.after, 0) for s in slides], (0, 0, 0)),
        )
        if is_symbolic_dim(pixels) or pixels < self.windows.cells:
            # XLA would swap a filter with a smaller map, and its CPU code for that fails in int8.
            x = by_platform(x, cpu=barrier, default=lambda x: x)
        if self.groups == 1:
            if self.windows.cells == 1:
                x = x[:, :: slides[0].stride, :: slides[1].stride]
                return matmul_product(x, w[0, 0], dtype=jnp.int32, precision=None)
            # The instructions take four channels at a time, and XLA is slow with fewer.
            more = (0, -x.shape[3] % 4)
            x, w = jnp.pad(x, [(0, 0)] * 3 + [more]), jnp.pad(w, [(0, 0), (0, 0), more, (0, 0)])
        return lax.conv_general_dilated(
            x,
            w,
            [s.stride for s in slides],
            "VALID",
            rhs_dilation=[s.dilation for s in slides],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
            preferred_element_type=jnp.int32,
            out_sharding=self._sharding_of_result(x, w),
        )


def _product(
    x: Array, w: Array, scale: Any, sums: Any, ends: Any, *, conv: Convolution, sweep: Sweeper
) -> Array:
    if scale is None:
        w, scale = quantize(w, axis=(0, 1, 2))
    integers = _Integers(conv.windows, conv.groups, None)
    if ends is None:
        examples = quantize(x, axis=(1, 2, 3))
        acc = integers.sums(examples.values, w, jnp.int8(0))
        # cuDNN returns its sums only as floats, which is what the scale-factor op makes of them.
        acc = by_platform(
            acc, cuda=lambda a: a.astype(jnp.float32).astype(jnp.int32), default=lambda a: a
        )
        rows = jnp.broadcast_to(examples.scale[..., 0], acc.shape[:-1])
        return _scale(acc, rows, scale.ravel(), sweep=sweep)
    step, zero = grid(ends, compute_dtype(x.dtype))
    acc = integers.sums(_on_grid(x, step, zero), w, zero.astype(jnp.int8))
    offset = (zero.astype(jnp.int32) * sums).astype(step.dtype)[None, None, None]
    return (acc.astype(step.dtype) - offset) * (step * cast(scale, step.dtype))[None, None, None]


def _straight_through(saved: Any, g: Array, *, conv: Convolution, **_: Any) -> tuple[Any, ...]:
    x, w, scale, _, _ = saved
    dw = conv.filter_gradient(x, g, like=w)
    if scale is None:
        return conv.data_gradient(w, g, like=x), dw, None, None, None
    values = w.astype(g.dtype)
    dx = conv.data_gradient(values * cast(scale, g.dtype)[None, None, None], g, like=x)
    return dx, None, (dw * values).sum((0, 1, 2)), None, None


def _product_forward(*arrays: Any, **options: Any) -> tuple[Array, Any]:
    # Through the op, so that higher derivatives go straight through the rounding as well.
    return _int8_convolution(*arrays, **options), arrays


_int8_convolution = differentiable(_product, _straight_through, forward=_product_forward, name=_OP)
