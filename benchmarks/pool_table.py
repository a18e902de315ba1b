"""Pools from real networks, as jaxops' ops and as plain `lax`."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jax import Array, ShapeDtypeStruct, lax

import jaxops


class Pool(NamedTuple):
    kind: Literal["max", "avg"]
    x: tuple[int, ...]
    window: int
    stride: int
    padding: int = 0
    channel_axis: int = -1

    def types(self, dtype: Any) -> tuple[ShapeDtypeStruct]:
        return (ShapeDtypeStruct(self.x, dtype),)

    def op(self) -> Callable[[Array], Array]:
        pool = jaxops.max_pool if self.kind == "max" else jaxops.avg_pool
        return lambda x: pool(
            x, self.window, stride=self.stride, padding=self.padding, channel_axis=self.channel_axis
        )

    def plain(self) -> Callable[[Array], Array]:
        """Return the pool as Flax writes it."""
        axes = len(self.x) - 2

        def arranged(spatial: object, other: object) -> list:
            inner = [spatial] * axes
            return [other, other, *inner] if self.channel_axis == 1 else [other, *inner, other]

        pads = arranged((self.padding, self.padding), (0, 0))
        walk = (arranged(self.window, 1), arranged(self.stride, 1), pads)
        if self.kind == "max":
            return lambda x: lax.reduce_window(x, -math.inf, lax.max, *walk)
        return lambda x: lax.reduce_window(x, 0.0, lax.add, *walk) / self.window**axes


POOLS = {
    "ResNet max 3/2": Pool("max", (16, 56, 56, 64), 3, 2, 1),
    "ResNet max 3/2, channels first": Pool("max", (16, 64, 56, 56), 3, 2, 1, 1),
    "VGG max 2/2": Pool("max", (16, 56, 56, 64), 2, 2),
    "GoogLeNet max 3/1": Pool("max", (16, 28, 28, 192), 3, 1, 1),
    "YOLO max 5/1": Pool("max", (8, 20, 20, 256), 5, 1, 2),
    "YOLO max 13/1": Pool("max", (8, 20, 20, 128), 13, 1, 6),
    "YOLO max 13/1, channels first": Pool("max", (8, 128, 20, 20), 13, 1, 6, 1),
    "max 8/8": Pool("max", (16, 64, 64, 64), 8, 8),
    "max 32/32": Pool("max", (16, 64, 64, 64), 32, 32),
    "max 32/32, channels first": Pool("max", (16, 64, 64, 64), 32, 32, 0, 1),
    "max 16/4": Pool("max", (8, 64, 64, 32), 16, 4),
    "max 32/3": Pool("max", (8, 64, 64, 32), 32, 3),
    "text max over 512 steps": Pool("max", (32, 512, 256), 512, 512),
    "text max over 509 steps, channels first": Pool("max", (32, 256, 509), 509, 509, 0, 1),
    "audio max 512/1": Pool("max", (8, 2048, 8), 512, 1),
    "audio max 441/147": Pool("max", (8, 8820, 32), 441, 147),
    "3-D U-Net max 2/2": Pool("max", (8, 16, 32, 32, 32), 2, 2),
    "I3D max 3/2": Pool("max", (8, 16, 28, 28, 32), 3, 2, 1),
    "DenseNet avg 2/2": Pool("avg", (16, 56, 56, 64), 2, 2),
    "DenseNet avg 2/2, channels first": Pool("avg", (16, 64, 56, 56), 2, 2, 0, 1),
    "Inception avg 3/1": Pool("avg", (16, 35, 35, 192), 3, 1, 1),
    "ShuffleNet avg 3/2": Pool("avg", (16, 56, 56, 64), 3, 2, 1),
    "global avg 7": Pool("avg", (32, 7, 7, 2048), 7, 7),
    "SSIM avg 11/1, channels first": Pool("avg", (8, 3, 128, 128), 11, 1, 0, 1),
    "PSPNet avg 30/30": Pool("avg", (8, 60, 60, 128), 30, 30),
    "avg 32/8": Pool("avg", (8, 64, 64, 32), 32, 8),
    "audio avg 512/1": Pool("avg", (8, 2048, 8), 512, 1),
    "3-D avg 3/1": Pool("avg", (8, 8, 28, 28, 32), 3, 1, 1),
}
