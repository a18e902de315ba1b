"""Bringing images to a given size, by interpolating or by averaging."""

import dataclasses
from typing import Any, Literal, get_args

import jax
from jax import Array
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import cast, float_result_type, widen
from jaxops._ops.windows.averages import averages, shares
from jaxops._ops.windows.geometry import (
    Pair,
    Slide,
    Windows,
    image_channel_axis,
    per_axis,
    spatial_axes,
    spatial_sizes,
)
from jaxops._ops.windows.symbolic_taps import SymbolicTaps
from jaxops._ops.windows.taps import Taps

ResizeMethod = Literal["nearest", "bilinear", "bicubic"]
"""How `resize` fills in between pixels."""


_TapsByAxis = dict[int, Taps | SymbolicTaps]


def resize(
    x: ArrayLike,
    size: Pair,
    *,
    method: ResizeMethod = "bilinear",
    align_corners: bool = False,
    channel_axis: int = -1,
) -> Array:
    """Interpolate to `size`, with the values of PyTorch's `interpolate`.

    `x` is `(N, W, C)`, `(N, H, W, C)` or `(N, D, H, W, C)`, or has its channels second with
    `channel_axis=1`. `size` is an int, or one for each spatial axis. Sizes may be symbolic.

    Along an axis that goes from n pixels to m, "nearest" copies pixel `floor(i * n / m)` to output
    i, and keeps any dtype. "bilinear" blends the two pixels around `(i + 0.5) * n / m - 0.5`, and
    "bicubic" the four. With `align_corners` that place is `i * (n - 1) / (m - 1)`. Unlike
    `jax.image.resize`, it does not smooth before it shrinks; `adaptive_avg_pool` does.

    Gradient: each `g` goes to the pixels that its output blends, with the same weights.

    >>> x = jnp.array([0.0, 4.0]).reshape(1, 2, 1)
    >>> print(jaxops.resize(x, 4).ravel(), jaxops.resize(x, 5, align_corners=True).ravel())
    [0. 1. 3. 4.] [0. 1. 2. 3. 4.]
    """
    x, change = _checked("resize", x, size, channel_axis)
    align_corners = checked_method("resize", method, align_corners)
    x = x if method == "nearest" else cast(x, float_result_type(x))
    return _resize(x, change=change, method=method, align_corners=align_corners)


def adaptive_avg_pool(x: ArrayLike, size: Pair, *, channel_axis: int = -1) -> Array:
    """Average down to `size`, as PyTorch does, with the shapes of `resize`.

    Along an axis that goes from n pixels to m, output i is the mean of the pixels from
    `floor(i * n / m)` up to, but not including, `ceil((i + 1) * n / m)`.

    Gradient: `g` over its window's area, to every cell. Overlapping windows add.

    >>> print(jaxops.adaptive_avg_pool(jnp.array([0.0, 2.0, 8.0]).reshape(1, 3, 1), 2).ravel())
    [1. 5.]
    """
    x, change = _checked("adaptive_avg_pool", x, size, channel_axis)
    return _adaptive_avg_pool(cast(x, float_result_type(x)), change=change)


def checked_method(op: str, method: ResizeMethod, align_corners: bool) -> bool:
    """Check the two options together, and return `align_corners` as a Python bool."""
    if not isinstance(method, str) or method not in get_args(ResizeMethod):
        raise ValueError(f'{op}: method must be "nearest", "bilinear" or "bicubic", got {method!r}')
    if checks.flag(op, "align_corners", align_corners) and method == "nearest":
        raise ValueError(f'{op}: align_corners must be False with method="nearest", got True')
    return bool(align_corners)


@dataclasses.dataclass(frozen=True)
class _Change:
    """The old and the new size of each spatial axis."""

    sizes: tuple[tuple[int, int], ...]
    channel_axis: int

    def by_axis(self) -> dict[int, tuple[int, int]]:
        axes = spatial_axes(len(self.sizes) + 2, self.channel_axis)
        return {axis: (n, m) for axis, (n, m) in zip(axes, self.sizes, strict=True) if n != m}

    def even_windows(self) -> Windows | None:
        """Return the windows that tile the image, if every new size divides the old one."""
        if any(is_symbolic_dim(n // m) or n % m for n, m in self.sizes):
            return None
        slides = (Slide(n, n // m, n // m, 1, 0, 0) for n, m in self.sizes)
        return Windows(tuple(slides), self.channel_axis)


def _checked(op: str, x: ArrayLike, size: Pair, channel_axis: int) -> tuple[Array, _Change]:
    x = checks.array(op, "x", x)
    axis = image_channel_axis(op, "x", x.shape, channel_axis, rank=None)
    old = spatial_sizes(op, x.shape, axis)
    new = per_axis(op, "size", size, 1, len(old), symbolic=True)
    return x, _Change(tuple(zip(old, new, strict=True)), axis)


def _resampled(x: Array, taps: _TapsByAxis) -> Array:
    """Take the axes that shrink most first, which keeps what lies in between small."""
    for axis in sorted(taps, key=lambda axis: taps[axis].growth):
        x = taps[axis].apply(x, axis)
    return x


def _gradient(g: Array, taps: _TapsByAxis) -> tuple[Array]:
    return (_resampled(widen(g), {axis: t.transposed() for axis, t in taps.items()}),)


def _kind(sizes: tuple[int, int]) -> type[Taps | SymbolicTaps]:
    return SymbolicTaps if any(map(is_symbolic_dim, sizes)) else Taps


def _resize_taps(change: _Change, method: ResizeMethod, align_corners: bool) -> _TapsByAxis:
    return {
        axis: _kind(sizes).nearest(*sizes)
        if method == "nearest"
        else _kind(sizes).interpolating(*sizes, method == "bicubic", align_corners)
        for axis, sizes in change.by_axis().items()
    }


def _resized(x: Array, *, change: _Change, method: ResizeMethod, align_corners: bool) -> Array:
    def run(x: Array) -> Array:
        taps = _resize_taps(change, method, align_corners)
        return cast(_resampled(x if method == "nearest" else widen(x), taps), x.dtype)

    # The inner call's name tells a converter the options, which the tables do not show.
    run.__name__ = method + "_align_corners" * align_corners
    return jax.jit(run)(x)


def _pool_taps(change: _Change) -> _TapsByAxis:
    return {axis: _kind(sizes).averaging(*sizes) for axis, sizes in change.by_axis().items()}


def _pooled(x: Array, *, change: _Change) -> Array:
    if windows := change.even_windows():
        return averages(x, windows=windows)
    return cast(_resampled(widen(x), _pool_taps(change)), x.dtype)


def _pooled_backward(_: Any, g: Array, *, change: _Change) -> tuple[Array]:
    if windows := change.even_windows():
        return (shares(g, windows=windows),)
    return _gradient(g, _pool_taps(change))


_resize = differentiable(
    _resized,
    lambda _, g, **options: _gradient(g, _resize_taps(**options)),
    linear=True,
    name="resize",
)
_adaptive_avg_pool = differentiable(
    _pooled, _pooled_backward, linear=True, name="adaptive_avg_pool"
)
