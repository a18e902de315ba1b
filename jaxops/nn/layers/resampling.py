"""Layers that change an image's size: the pools, upsampling and flattening."""

import math
from dataclasses import KW_ONLY
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxops import _checks
from jaxops._dtypes import cast, widen
from jaxops._windows.geometry import Padding, Pair
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import Stateless, static
from jaxops.pooling import avg_pool, max_pool


class _Pool(Stateless):
    window: Pair = static(2)
    stride: Pair | None = static(None)
    padding: Padding = static(0)
    _: KW_ONLY
    ceil_mode: bool = static(False)

    def __check_init__(self) -> None:
        check.windows(self, 2, self.window, self.window if self.stride is None else self.stride)
        _checks.flag(check.name(self), "ceil_mode", self.ceil_mode)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the op."""
        return {"stride": self.stride, "padding": self.padding, "ceil_mode": self.ceil_mode}


class MaxPool(_Pool):
    """`max_pool` as a layer: `MaxPool(window=2, stride=None, padding=0, *, ceil_mode=False)`.

    >>> print(jaxops.nn.MaxPool(2)(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 2, 2, 3)
    """

    def apply(self, x: Array) -> Array:
        return max_pool(x, self.window, **self.options)


class AvgPool(_Pool):
    """`avg_pool` as a layer, with the settings of `MaxPool`.

    >>> print(jaxops.nn.AvgPool(2, ceil_mode=True)(jnp.ones((1, 5, 5, 3)))[0].shape)
    (1, 3, 3, 3)
    """

    def apply(self, x: Array) -> Array:
        return avg_pool(x, self.window, **self.options)


class GlobalAvgPool(Stateless):
    """The mean over height and width: `(N, H, W, C)` gives `(N, C)`.

    >>> print(jaxops.nn.GlobalAvgPool()(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 3)
    """

    def apply(self, x: Array) -> Array:
        _checks.has_rank("GlobalAvgPool", "x", x.shape, 4)
        return jnp.mean(x, axis=(1, 2))


class Flatten(Stateless):
    """All axes but the first become one.

    >>> print(jaxops.nn.Flatten()(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 48)
    """

    def apply(self, x: Array) -> Array:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Upsample(Stateless):
    """Enlarge images `(N, H, W, C)` or sequences `(N, W, C)` by a whole `scale`, or one per axis.

    "nearest" repeats each pixel. "bilinear" interpolates between the pixels' centres, as
    `jax.image.resize` does, and PyTorch with `align_corners=False`.

    >>> x = jnp.array([0.0, 4.0]).reshape(1, 2, 1)
    >>> print(jaxops.nn.Upsample(2)(x)[0].ravel(), jaxops.nn.Upsample(2, "bilinear")(x)[0].ravel())
    [0. 0. 4. 4.] [0. 1. 3. 4.]
    """

    scale: Pair = static(2)
    method: Literal["nearest", "bilinear"] = static("nearest")

    def __check_init__(self) -> None:
        scales = _checks.shape("Upsample", "scale", self.scale)
        if len(scales) not in (1, 2) or 0 in scales:
            raise ValueError(
                f"Upsample: scale must be a positive int or a pair of them, got {self.scale!r}"
            )
        if self.method not in ("nearest", "bilinear"):
            raise ValueError(
                f'Upsample: method must be "nearest" or "bilinear", got {self.method!r}'
            )

    def apply(self, x: Array) -> Array:
        x, scales = (
            _checks.array("Upsample", "x", x),
            _checks.shape("Upsample", "scale", self.scale),
        )
        if x.ndim != 3 or len(scales) == 2:
            _checks.has_rank("Upsample", "x", x.shape, 4)
        by_axis = list(enumerate(scales * ((x.ndim - 2) // len(scales)), 1))
        if self.method == "nearest":
            for axis, scale in by_axis:
                x = jnp.repeat(x, scale, axis)
            return x
        check.floats(self, x)
        y = widen(x)
        for axis, scale in by_axis:
            y = _interpolated(y, scale, axis)
        return cast(y, x.dtype)


def _interpolated(x: Array, scale: int, axis: int) -> Array:
    """Blend neighbours only. `jax.image.resize` multiplies whole rows, which spreads a NaN."""

    def part(start: int | None, stop: int | None) -> Array:
        return lax.slice_in_dim(x, start, stop, axis=axis)

    before = jnp.concatenate([part(None, 1), part(None, -1)], axis)
    after = jnp.concatenate([part(1, None), part(-1, None)], axis)
    offsets = [(2 * phase + 1 - scale) / (2 * scale) for phase in range(scale)]
    phases = [(1 - abs(t)) * x + abs(t) * (before if t < 0 else after) if t else x for t in offsets]
    return lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)
