"""Max and average pooling, and their backward passes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import cast, float_result_type
from jaxops._core.platforms import by_platform
from jaxops._ops.windows.averages import averages, shares
from jaxops._ops.windows.geometry import Padding, Pair, Windows, image_channel_axis
from jaxops._ops.windows.maxima import maxima, maxima_alone, searches_again
from jaxops._ops.windows.routing import route, search_and_route


def max_pool(
    x: ArrayLike,
    window: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """The maximum of each window. Padding is ignored.

    `x` is `(N, H, W, C)`, or `(N, C, H, W)` with `channel_axis=1`; the result has `(P, Q)` in place
    of `(H, W)`. `window` and `stride` are an int or `(h, w)`, and the stride defaults to the
    window. `padding` is that too, or `((top, bottom), (left, right))`, "SAME" or "VALID". With
    `ceil_mode`, as in PyTorch, a last window may hang over the edge if it starts before the image
    ends.

    Sequences `(N, W, C)` and volumes `(N, D, H, W, C)` work too, with an option for each of their
    spatial axes. A sequence's `padding` is that of `conv1d`.

    Gradient: `max_pool_backward`.

    >>> x = jnp.array([1.0, 3.0, 2.0]).reshape(1, 1, 3, 1)
    >>> print(jaxops.max_pool(x, (1, 2), stride=1).ravel())
    [3. 3.]
    """
    x, windows = _checked("max_pool", x, window, stride, padding, ceil_mode, channel_axis)
    return _max_pool(x, windows=windows, relu=False)


def relu_max_pool(
    x: ArrayLike,
    window: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """`relu(max_pool(x))` in one pass, with `max_pool`'s shapes and options.

    Gradient: `relu_max_pool_backward`.

    >>> x = jnp.array([-1.0, -3.0, 2.0, 1.0]).reshape(1, 1, 4, 1)
    >>> print(jaxops.relu_max_pool(x, (1, 2)).ravel())
    [0. 2.]
    """
    x, windows = _checked("relu_max_pool", x, window, stride, padding, ceil_mode, channel_axis)
    return _relu_max_pool(x, windows=windows, relu=True)


def avg_pool(
    x: ArrayLike,
    window: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """Each window's sum over its area, padding included, with `max_pool`'s shapes and options.

    What hangs over the padding because of `ceil_mode` is not part of the area.

    Gradient: `avg_pool_backward`.

    >>> print(jaxops.avg_pool(jnp.ones((1, 32, 32, 1), jnp.bfloat16), 32).item())
    1.0
    """
    x, windows = _checked("avg_pool", x, window, stride, padding, ceil_mode, channel_axis)
    return _avg_pool(cast(x, float_result_type(x)), windows=windows)


def max_pool_backward(
    x: ArrayLike,
    g: ArrayLike,
    window: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """The gradient of `max_pool`: each `g` goes to its window's first maximum in row-major order.

    Overlapping windows add. `g` has the shape of the pooled array, and the result has x's.

    Gradient: the same routing, transposed, for `g`, and 0 for `x`.

    >>> x, g = jnp.array([1.0, 3.0, 2.0]).reshape(1, 1, 3, 1), jnp.array([[[[10.0], [1.0]]]])
    >>> print(jaxops.max_pool_backward(x, g, (1, 2), stride=1).ravel())
    [ 0. 11.  0.]
    """
    x, windows = _checked("max_pool_backward", x, window, stride, padding, ceil_mode, channel_axis)
    g = _checked_gradient("max_pool_backward", x, g, windows)
    with jax.named_scope("max_pool_backward"):
        return _find_and_route(x, g, windows, False)


def relu_max_pool_backward(
    x: ArrayLike,
    g: ArrayLike,
    window: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """`max_pool_backward`, with the same shapes, but nothing from windows with no positive cell.

    Gradient: the same routing, transposed, for `g`, and 0 for `x`.

    >>> x = jnp.array([-1.0, -3.0, 2.0, 1.0]).reshape(1, 1, 4, 1)
    >>> print(jaxops.relu_max_pool_backward(x, jnp.ones((1, 1, 2, 1)), (1, 2)).ravel())
    [0. 0. 1. 0.]
    """
    x, windows = _checked(
        "relu_max_pool_backward", x, window, stride, padding, ceil_mode, channel_axis
    )
    g = _checked_gradient("relu_max_pool_backward", x, g, windows)
    with jax.named_scope("relu_max_pool_backward"):
        return _find_and_route(x, g, windows, True)


def avg_pool_backward(
    x: ArrayLike,
    g: ArrayLike,
    window: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """The gradient of `avg_pool`: every cell of a window gets `g` over the window's area.

    `g` has the shape of the pooled array, and the result has x's. The values of `x` are not read.

    Gradient: `avg_pool` for `g`, and 0 for `x`.

    >>> x, g = jnp.ones((1, 1, 2, 1)), jnp.ones((1, 1, 1, 1))
    >>> print(jaxops.avg_pool_backward(x, g, (1, 2)).ravel())
    [0.5 0.5]
    """
    x, windows = _checked("avg_pool_backward", x, window, stride, padding, ceil_mode, channel_axis)
    return _avg_pool_backward(
        _checked_gradient("avg_pool_backward", x, g, windows), windows=windows
    )


def _checked(
    op: str,
    x: ArrayLike,
    window: Pair,
    stride: Pair | None,
    padding: Padding,
    ceil_mode: bool,
    channel_axis: int,
) -> tuple[Array, Windows]:
    x = checks.array(op, "x", x)
    if x.dtype == bool:
        raise TypeError(f"{op}: x must hold numbers, got bool")
    axis = image_channel_axis(op, "x", x.shape, channel_axis, rank=None)
    stride = window if stride is None else stride
    ceil_mode = checks.flag(op, "ceil_mode", ceil_mode)
    return x, Windows.checked(op, x.shape, axis, window, stride, padding, ceil_mode=ceil_mode)


def _checked_gradient(op: str, x: Array, g: ArrayLike, windows: Windows) -> Array:
    g = checks.array(op, "g", g)
    checks.has_shape(op, "g", g, windows.output_shape(x.shape[0], x.shape[windows.channel_axis]))
    return cast(g, float_result_type(x, g))


class _Found(NamedTuple):
    position: Array
    x: Array | None
    """Kept only if the gradient `searches_again`."""
    y: Array | None


def _find(x: Array, **options: Any) -> tuple[Array, _Found]:
    # Through the op, so that higher derivatives break ties as the first one does.
    y, position = _search(x, **options)
    if not searches_again(x):
        return y, _Found(position, None, None)
    return y, _Found(position, x, y if options["relu"] else None)


def _max_backward(found: _Found, g: Array, *, windows: Windows, **_: Any) -> tuple[Array]:
    def saved(found: _Found, g: Array) -> Array:
        return route(found.position, g, windows)

    def native(found: Any, g: Array) -> Array:
        passed = g if found.y is None else jnp.where(found.y <= 0, 0, g)
        return search_and_route(lax.stop_gradient(found.x), passed, windows)

    if found.x is None:
        return (saved(found, g),)
    return (by_platform(found, g, cpu=saved, cuda=saved, plain=saved, default=native),)


def _search_forward(x: Array, **options: Any) -> tuple[tuple[Array, Array], _Found]:
    y, found = _find(x, **options)
    return (y, found.position), found


@functools.partial(jax.jit, static_argnums=(2, 3))
def _find_and_route(x: Array, g: Array, windows: Windows, relu: bool) -> Array:
    return _max_backward(_find(x, windows=windows, relu=relu)[1], g, windows=windows)[0]


_search = differentiable(maxima, _max_backward, forward=_search_forward, has_aux=True)
_max_pool, _relu_max_pool = (
    differentiable(maxima_alone, _max_backward, forward=_find, name=name)
    for name in ("max_pool", "relu_max_pool")
)
# The forward pass goes through the op, so that higher derivatives use this gradient too.
_avg_pool: Callable[..., Array] = differentiable(
    averages,
    lambda _, g, windows: (shares(g, windows=windows),),
    forward=lambda x, windows: (_avg_pool(x, windows=windows), None),
    linear=True,
    name="avg_pool",
)
_avg_pool_backward = differentiable(
    shares,
    lambda _, h, windows: (averages(h, windows=windows),),
    linear=True,
    name="avg_pool_backward",
)
