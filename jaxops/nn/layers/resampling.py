"""Layers that change the size of sequences, images or volumes: pools, resizing, flattening."""

import math
from dataclasses import KW_ONLY
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import checks
from jaxops._ops.pooling import avg_pool, max_pool
from jaxops._ops.resampling import ResizeMethod, adaptive_avg_pool, checked_method, resize
from jaxops._ops.windows.geometry import Padding, Pair, image_channel_axis, per_axis
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import Stateless, static


class _PoolLayer(Stateless):
    window: Pair = static(2)
    stride: Pair | None = static(None)
    padding: Padding = static(0)
    _: KW_ONLY
    ceil_mode: bool = static(False)

    def __check_init__(self) -> None:
        axes = _axes_of(self.window, self.stride, self.padding)
        check.windows(self, axes, self.window, self.window if self.stride is None else self.stride)
        checks.flag(check.name(self), "ceil_mode", self.ceil_mode)

    def _canonical(self) -> Self:
        return self.replace(stride=self.window) if self.stride is None else self

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the op."""
        return {"stride": self.stride, "padding": self.padding, "ceil_mode": self.ceil_mode}


class MaxPool(_PoolLayer):
    """`max_pool` as a layer: `MaxPool(window=2, stride=None, padding=0, *, ceil_mode=False)`.

    Like all the pools, it takes `(N, W, C)`, `(N, H, W, C)` and `(N, D, H, W, C)`.

    >>> print(jaxops.nn.MaxPool(2)(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 2, 2, 3)
    """

    def apply(self, x: Array) -> Array:
        return max_pool(x, self.window, **self.options)


class AvgPool(_PoolLayer):
    """`avg_pool` as a layer, with the settings of `MaxPool`.

    >>> print(jaxops.nn.AvgPool(2, ceil_mode=True)(jnp.ones((1, 5, 5, 3)))[0].shape)
    (1, 3, 3, 3)
    """

    def apply(self, x: Array) -> Array:
        return avg_pool(x, self.window, **self.options)


class AdaptiveAvgPool(Stateless):
    """`adaptive_avg_pool` as a layer: any input gives `size`, an int or one for each spatial axis.

    >>> print(jaxops.nn.AdaptiveAvgPool((2, 3))(jnp.ones((1, 5, 7, 4)))[0].shape)
    (1, 2, 3, 4)
    """

    size: Pair = static()

    def __check_init__(self) -> None:
        per_axis(check.name(self), "size", self.size, 1, _axes_of(self.size))

    def apply(self, x: Array) -> Array:
        return adaptive_avg_pool(x, self.size)


class GlobalAvgPool(Stateless):
    """The mean over the one, two or three spatial axes: `(N, ..., C)` gives `(N, C)`.

    >>> print(jaxops.nn.GlobalAvgPool()(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 3)
    """

    def apply(self, x: Array) -> Array:
        return jnp.mean(x, spatial_axes(self, x))


class Flatten(Stateless):
    """All axes but the first become one.

    >>> print(jaxops.nn.Flatten()(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 48)
    """

    def apply(self, x: Array) -> Array:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Upsample(Stateless):
    """`resize` as a layer: by a whole `scale`, which is 2 by default, or else to `size`.

    Either is an int, or one for each of the one to three spatial axes. `method` is "nearest",
    "bilinear" or "bicubic", with PyTorch's values.

    >>> x = jnp.array([0.0, 4.0]).reshape(1, 2, 1)
    >>> print(jaxops.nn.Upsample(2)(x)[0].ravel(), jaxops.nn.Upsample(2, "bilinear")(x)[0].ravel())
    [0. 0. 4. 4.] [0. 1. 3. 4.]
    >>> print(jaxops.nn.Upsample(size=5, method="bilinear", align_corners=True)(x)[0].ravel())
    [0. 1. 2. 3. 4.]
    """

    scale: Pair | None = static(None)
    method: ResizeMethod = static("nearest")
    _: KW_ONLY
    size: Pair | None = static(None)
    align_corners: bool = static(False)

    def __post_init__(self) -> None:
        if self.scale is None and self.size is None:
            object.__setattr__(self, "scale", 2)

    def __check_init__(self) -> None:
        if self.scale is not None and self.size is not None:
            raise ValueError(
                f"Upsample: scale must be None if there is a size, got {self.scale} and {self.size}"
            )
        name, value = ("scale", self.scale) if self.size is None else ("size", self.size)
        per_axis("Upsample", name, value, 1, _axes_of(value))
        checked_method("Upsample", self.method, self.align_corners)

    def apply(self, x: Array) -> Array:
        x, size = checks.array("Upsample", "x", x), self.size
        old = [x.shape[axis] for axis in spatial_axes(self, x)]
        if self.method != "nearest":
            check.floats(self, x)
        if size is None:
            scales = per_axis("Upsample", "scale", self.scale, 1, len(old))
            size = [n * scale for n, scale in zip(old, scales, strict=True)]
            if self.method == "nearest":
                # `resize` misses some pixels as PyTorch does, such as at a scale of 41.
                for axis, scale in enumerate(scales, 1):
                    x = jnp.repeat(x, scale, axis)
                return x
        return resize(x, size, method=self.method, align_corners=self.align_corners)


def spatial_axes(layer: Stateless, x: Array) -> tuple[int, ...]:
    return tuple(range(1, image_channel_axis(check.name(layer), "x", x.shape, -1, rank=None)))


def _axes_of(*settings: Any) -> int:
    """Return how many spatial axes the settings are for. Where any number will do, that is 1."""
    counts = (len(list(s)) for s in settings if np.iterable(s) and not isinstance(s, str))
    return min(max(next(counts, 1), 1), 3)
