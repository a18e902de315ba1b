"""2-D convolution and its two backward passes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._autodiff.rule import differentiable
from jaxops._dtypes import cast, compute_dtype, float_result_type, widen
from jaxops._sweep.sweeper import along
from jaxops._windows.convolving import Convolution
from jaxops._windows.geometry import Padding, Pair, Windows, image_channel_axis


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Zero-padded cross-correlation: `y[..., k] = sum(window of x * w[..., k]) + bias[k]`.

    With `channel_axis=-1`, `x` is `(N, H, W, C)`, `w` is `(R, S, C / groups, K)` and the result
    `(N, P, Q, K)`. With `channel_axis=1` they are `(N, C, H, W)`, `(K, C / groups, R, S)` and
    `(N, K, P, Q)`. `bias` is `(K,)`. `stride` and `dilation` are an int or `(h, w)`; `padding` is
    that too, or "SAME" or "VALID".

    Gradient: `conv2d_backward_data`, `conv2d_backward_filter`, and `g` summed for the bias.

    >>> print(jaxops.conv2d(jnp.ones((1, 2, 3, 1)), jnp.ones((2, 2, 1, 1)), jnp.ones(1)).ravel())
    [5. 5.]
    """
    op = "conv2d"
    x, w = _checks.array(op, "x", x), _checks.array(op, "w", w)
    conv = _checked(
        op, x.shape, w.shape, stride, padding, dilation, groups, channel_axis, precision
    )
    if bias is not None:
        output = jax.ShapeDtypeStruct(conv.y_shape, x.dtype)
        bias = _checks.per_channel(op, "bias", bias, output, conv.windows.channel_axis)
    return _conv2d(x, w, bias, conv=conv)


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
    w, g = _checks.array(op, "w", w), _checks.array(op, "g", g)
    input_shape = _checks.shape(op, "input_shape", input_shape)
    options = (stride, padding, dilation, groups, channel_axis, precision)
    conv = _checked(op, input_shape, w.shape, *options, names=("input_shape", "w"))
    _checks.has_shape(op, "g", g, conv.y_shape)
    return _backward_data(w, g, conv=conv)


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
    x, g = _checks.array(op, "x", x), _checks.array(op, "g", g)
    filter_shape = _checks.shape(op, "filter_shape", filter_shape)
    options = (stride, padding, dilation, groups, channel_axis, precision)
    conv = _checked(op, x.shape, filter_shape, *options, names=("x", "filter_shape"))
    _checks.has_shape(op, "g", g, conv.y_shape)
    return _backward_filter(x, g, conv=conv)


def _checked(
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
) -> Convolution:
    axis = image_channel_axis(op, names[0], x_shape, channel_axis)
    _checks.has_rank(op, names[1], w_shape, 4)
    groups = _checks.integer(op, "groups", groups, 1)
    layout = "HWIO" if axis == 3 else "OIHW"
    size = dict(zip(layout, w_shape, strict=True))
    if size["I"] * groups != x_shape[axis] or size["O"] % groups or 0 in w_shape:
        raise ValueError(
            f"{op}: {names[1]} must be a non-empty {layout} filter for the {x_shape[axis]} "
            f"channels of an input of shape {x_shape}, with I = channels / groups and O a multiple "
            f"of groups={groups}, got shape {w_shape}"
        )
    windows = Windows.checked(op, x_shape, axis, (size["H"], size["W"]), stride, padding, dilation)
    y_shape = windows.output_shape(x_shape[0], size["O"])
    return Convolution(windows, x_shape, w_shape, y_shape, groups, precision)


def _value(x: Array, w: Array, bias: Array | None, *, conv: Convolution) -> Array:
    if bias is None:
        return conv.apply(x, w)
    dtype = float_result_type(x, w, bias)
    # The bias is added before the one rounding.
    y = conv.apply(cast(x, compute_dtype(dtype)), cast(w, compute_dtype(dtype)))
    return cast(y + along(cast(bias, y.dtype), conv.windows.channel_axis, 4), dtype)


def _gradients(saved: Any, g: Array, *, conv: Convolution) -> tuple[Array, Array, Array]:
    x, w, _ = saved
    dbias = widen(g).sum([i for i in range(4) if i != conv.windows.channel_axis])
    return conv.data_gradient(w, g, like=x), conv.filter_gradient(x, g, like=w), dbias


def _data_gradient(w: Array, g: Array, *, conv: Convolution) -> Array:
    return conv.data_gradient(w, g)


def _data_gradient_backward(saved: Any, h: Array, *, conv: Convolution) -> tuple[Array, Array]:
    w, g = saved
    return _backward_filter(h, g, conv=conv), _conv2d(h, w, None, conv=conv)


def _filter_gradient(x: Array, g: Array, *, conv: Convolution) -> Array:
    return conv.filter_gradient(x, g)


def _filter_gradient_backward(saved: Any, h: Array, *, conv: Convolution) -> tuple[Array, Array]:
    x, g = saved
    return _backward_data(h, g, conv=conv), _conv2d(x, h, None, conv=conv)


_conv2d = differentiable(_value, _gradients)
_backward_data = differentiable(_data_gradient, _data_gradient_backward)
_backward_filter = differentiable(_filter_gradient, _filter_gradient_backward)
