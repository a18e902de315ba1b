"""Convolution along one, two or three axes, its transpose, and its two backward passes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import widen
from jaxops._ops.windows.borders import PaddingMode, padded
from jaxops._ops.windows.convolving import Convolution
from jaxops._ops.windows.geometry import Padding, Pair


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    padding_mode: PaddingMode = "zeros",
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Cross-correlation: `y[..., k] = sum(window of x * w[..., k]) + bias[k]`.

    With `channel_axis=-1`, `x` is `(N, H, W, C)`, `w` is `(R, S, C / groups, K)` and the result
    `(N, P, Q, K)`. With `channel_axis=1` they are `(N, C, H, W)`, `(K, C / groups, R, S)` and
    `(N, K, P, Q)`. `bias` is `(K,)`. `stride` and `dilation` are an int or `(h, w)`; `padding` is
    that too, or `((top, bottom), (left, right))`, "SAME" or "VALID".

    `padding_mode` fills the padding as in PyTorch. Two pixels in front of `a b c d` are `0 0` with
    "zeros", `c b` with "reflect", `a a` with "replicate", and `c d` with "circular".

    Gradient: `conv2d_backward_data`, `conv2d_backward_filter`, and `g` summed for the bias. The
    padding's gradient goes to the pixels that it repeats.

    >>> print(jaxops.conv2d(jnp.ones((1, 2, 3, 1)), jnp.ones((2, 2, 1, 1)), jnp.ones(1)).ravel())
    [5. 5.]
    """
    options = (stride, padding, dilation, groups, channel_axis, precision)
    return _convolved(2, x, w, bias, padding_mode, options)


def conv1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    padding_mode: PaddingMode = "zeros",
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """`conv2d` along one axis: `y[n, t, k] = sum(window of x[n] * w[..., k]) + bias[k]`.

    With `channel_axis=-1`, `x` is `(N, W, C)`, `w` is `(S, C / groups, K)` and the result
    `(N, Q, K)`. With `channel_axis=1` they are `(N, C, W)`, `(K, C / groups, S)` and `(N, K, Q)`.
    `padding` is an int, `(before, after)`, "SAME", "VALID" or "CAUSAL". The last pads in front
    only, so that no output depends on a later input.

    Gradient: as `conv2d`'s.

    >>> x = jnp.array([1.0, 2.0, 4.0]).reshape(1, 3, 1)
    >>> print(jaxops.conv1d(x, jnp.ones((2, 1, 1)), padding="CAUSAL").ravel())
    [1. 3. 6.]
    """
    options = (stride, padding, dilation, groups, channel_axis, precision)
    return _convolved(1, x, w, bias, padding_mode, options)


def conv3d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    padding_mode: PaddingMode = "zeros",
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """`conv2d` along three axes: `y[..., k] = sum(window of x * w[..., k]) + bias[k]`.

    With `channel_axis=-1`, `x` is `(N, D, H, W, C)` and `w` is `(T, R, S, C / groups, K)`. With
    `channel_axis=1` they are `(N, C, D, H, W)` and `(K, C / groups, T, R, S)`. Where `conv2d` takes
    a pair, this takes a triple.

    Gradient: as `conv2d`'s.

    >>> print(jaxops.conv3d(jnp.ones((1, 2, 2, 3, 1)), jnp.ones((2, 2, 2, 1, 1))).ravel())
    [8. 8.]
    """
    options = (stride, padding, dilation, groups, channel_axis, precision)
    return _convolved(3, x, w, bias, padding_mode, options)


def conv_transpose2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """The transpose of `conv2d` with the same filter and options, plus a bias, as in PyTorch.

    Each pixel of `x` adds a weighted copy of the filter to the result, one stride from the next.
    With `channel_axis=-1`, `x` is `(N, H, W, C)`, `w` is `(R, S, K / groups, C)` and the result
    `(N, P, Q, K)`. With `channel_axis=1` they are `(N, C, H, W)`, `(C, K / groups, R, S)` and
    `(N, K, P, Q)`. `bias` is `(K,)`.

    `padding` is cut from the result and `output_padding` is added at its end, so
    `P = (H - 1) * stride + (R - 1) * dilation + 1 - before - after + output_padding`.
    "SAME" gives `P = H * stride + output_padding`.

    Gradient: `conv2d` for `x`, `conv2d_backward_filter` for `w`, and `g` summed for the bias.

    >>> x = jnp.array([1.0, 10.0]).reshape(1, 1, 2, 1)
    >>> w = jnp.array([1.0, 2.0, 3.0]).reshape(1, 3, 1, 1)
    >>> print(jaxops.conv_transpose2d(x, w, stride=(1, 2)).ravel())
    [ 1.  2. 13. 20. 30.]
    """
    options = (stride, padding, output_padding, dilation, groups, channel_axis, precision)
    return _convolved_transposed(2, x, w, bias, options)


def conv_transpose1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """`conv_transpose2d` along one axis: the transpose of `conv1d`, plus a bias.

    With `channel_axis=-1`, `x` is `(N, W, C)` and `w` is `(S, K / groups, C)`. With
    `channel_axis=1` they are `(N, C, W)` and `(C, K / groups, S)`. `padding` is an int,
    `(before, after)`, "SAME" or "VALID".

    Gradient: as `conv_transpose2d`'s.

    >>> x, w = jnp.array([1.0, 10.0]).reshape(1, 2, 1), jnp.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
    >>> print(jaxops.conv_transpose1d(x, w, stride=2).ravel())
    [ 1.  2. 13. 20. 30.]
    """
    options = (stride, padding, output_padding, dilation, groups, channel_axis, precision)
    return _convolved_transposed(1, x, w, bias, options)


def conv_transpose3d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """`conv_transpose2d` along three axes: the transpose of `conv3d`, plus a bias.

    With `channel_axis=-1`, `x` is `(N, D, H, W, C)` and `w` is `(T, R, S, K / groups, C)`. With
    `channel_axis=1` they are `(N, C, D, H, W)` and `(C, K / groups, T, R, S)`. Where
    `conv_transpose2d` takes a pair, this takes a triple.

    Gradient: as `conv_transpose2d`'s.

    >>> x, w = jnp.ones((1, 2, 3, 4, 8)), jnp.ones((2, 2, 2, 5, 8))
    >>> print(jaxops.conv_transpose3d(x, w, stride=2).shape)
    (1, 4, 6, 8, 5)
    """
    options = (stride, padding, output_padding, dilation, groups, channel_axis, precision)
    return _convolved_transposed(3, x, w, bias, options)


def conv2d_backward_data(
    w: ArrayLike,
    g: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """The gradient of `conv2d` for its input: each `g` spreads the filter over its window.

    `g` has the shape of `conv2d`'s result, and the result has `input_shape`.

    Gradient: `conv2d_backward_filter` for `w`, and `conv2d` for `g`.

    >>> w, g = jnp.ones((1, 2, 1, 1)), jnp.ones((1, 1, 2, 1))
    >>> print(jaxops.conv2d_backward_data(w, g, (1, 1, 3, 1)).ravel())
    [1. 2. 1.]
    """
    op = "conv2d_backward_data"
    w, g = checks.array(op, "w", w), checks.array(op, "g", g)
    input_shape = checks.shape(op, "input_shape", input_shape)
    options = (stride, padding, dilation, groups, channel_axis, precision)
    conv = Convolution.checked(op, input_shape, w.shape, *options, names=("input_shape", "w"))
    checks.has_shape(op, "g", g, conv.y_shape)
    return _backward_data(w, g, None, conv=conv)


def conv2d_backward_filter(
    x: ArrayLike,
    g: ArrayLike,
    filter_shape: Sequence[int],
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """The gradient of `conv2d` for its filter: the sum of all windows, each weighted by its `g`.

    `g` has the shape of `conv2d`'s result, and the result has `filter_shape`.

    Gradient: `conv2d_backward_data` for `x`, and `conv2d` for `g`.

    >>> x, g = jnp.arange(3.0).reshape(1, 1, 3, 1), jnp.ones((1, 1, 2, 1))
    >>> print(jaxops.conv2d_backward_filter(x, g, (1, 2, 1, 1)).ravel())
    [1. 3.]
    """
    op = "conv2d_backward_filter"
    x, g = checks.array(op, "x", x), checks.array(op, "g", g)
    filter_shape = checks.shape(op, "filter_shape", filter_shape)
    options = (stride, padding, dilation, groups, channel_axis, precision)
    conv = Convolution.checked(op, x.shape, filter_shape, *options, names=("x", "filter_shape"))
    checks.has_shape(op, "g", g, conv.y_shape)
    return _backward_filter(x, g, conv=conv)


def _convolved(
    axes: int,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None,
    mode: PaddingMode,
    options: tuple[Pair, Padding, Pair, int, int, Any],
) -> Array:
    op = f"conv{axes}d"
    x, w = checks.array(op, "x", x), checks.array(op, "w", w)
    conv = Convolution.checked(op, x.shape, w.shape, *options, rank=axes + 2)
    bias = _checked_bias(op, bias, conv.y_shape, conv.windows.channel_axis)
    x, conv = padded(op, x, conv, mode)
    return _CONVOLUTIONS[axes](x, w, bias, conv=conv)


def _convolved_transposed(
    axes: int,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None,
    options: tuple[Pair, Padding, Pair, Pair, int, int, Any],
) -> Array:
    op = f"conv_transpose{axes}d"
    x, w = checks.array(op, "x", x), checks.array(op, "w", w)
    conv = Convolution.checked_transposed(op, x.shape, w.shape, *options, rank=axes + 2)
    bias = _checked_bias(op, bias, conv.x_shape, conv.windows.channel_axis)
    return _TRANSPOSES[axes](w, x, bias, conv=conv)


def _checked_bias(
    op: str, bias: ArrayLike | None, shape: tuple[int, ...], channel_axis: int
) -> Array | None:
    if bias is None:
        return None
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return checks.per_channel(op, "bias", bias, result, channel_axis)


def _value(x: Array, w: Array, bias: Array | None, *, conv: Convolution) -> Array:
    return conv.apply(x, w, bias)


def _bias_gradient(g: Array, conv: Convolution) -> Array:
    return widen(g).sum((0, *conv.windows.axes))


def _gradients(saved: Any, g: Array, *, conv: Convolution) -> tuple[Array, Array, Array]:
    x, w, _ = saved
    dx, dw = conv.data_gradient(w, g, like=x), conv.filter_gradient(x, g, like=w)
    return dx, dw, _bias_gradient(g, conv)


def _data_gradient(w: Array, g: Array, bias: Array | None, *, conv: Convolution) -> Array:
    return conv.data_gradient(w, g, bias=bias)


def _data_gradient_backward(saved: Any, h: Array, *, conv: Convolution) -> tuple[Array, ...]:
    w, g, _ = saved
    return conv.filter_gradient(h, g, like=w), conv.apply(h, w), _bias_gradient(h, conv)


def _filter_gradient(x: Array, g: Array, *, conv: Convolution) -> Array:
    return conv.filter_gradient(x, g)


def _filter_gradient_backward(saved: Any, h: Array, *, conv: Convolution) -> tuple[Array, Array]:
    x, g = saved
    return conv.data_gradient(h, g, like=x), conv.apply(x, h)


_CONVOLUTIONS = {
    n: differentiable(_value, _gradients, linear=True, name=f"conv{n}d") for n in (1, 2, 3)
}
_TRANSPOSES = {
    n: differentiable(
        _data_gradient, _data_gradient_backward, linear=True, name=f"conv_transpose{n}d"
    )
    for n in (1, 2, 3)
}
convolve = _CONVOLUTIONS[2]
_backward_data = differentiable(
    _data_gradient, _data_gradient_backward, name="conv2d_backward_data"
)
_backward_filter = differentiable(
    _filter_gradient, _filter_gradient_backward, name="conv2d_backward_filter"
)
