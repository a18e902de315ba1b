"""A learned factor for each channel."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from jaxops._core.dtypes import cast, widen
from jaxops.nn.layers import checks as check
from jaxops.nn.layers import initial
from jaxops.nn.layers.base import Stateless


class LayerScale(Stateless):
    """Multiply each channel, on the last axis, by a learned factor, as ConvNeXt's blocks do.

    >>> print(jaxops.nn.LayerScale.init(2, 0.5)(jnp.array([[2.0, 6.0]]))[0])
    [[1. 3.]]
    """

    scale: Array

    @classmethod
    def init(
        cls,
        channels: int,
        value: float = 1e-5,
        *,
        weight_init: Initializer | None = None,
        key: Array | None = None,
    ) -> Self:
        """Start with `value` for every channel. A small one makes a new block nearly a shortcut.

        `weight_init` takes its place, and needs `key` if it draws random numbers.
        """
        check.sizes(cls, channels=channels)
        return cls(initial.scale(cls, channels, weight_init, key, value))

    def apply(self, x: Array) -> Array:
        scale = check.like_input(self, x, self.scale)
        if x.shape[-1:] != scale.shape:
            raise ValueError(
                f"{check.name(self)}: x must have {scale.shape[-1]} channels on its last axis, "
                f"got shape {x.shape}"
            )
        # Widened before it is broadcast, so that its gradient is summed in float32.
        return x * cast(jnp.broadcast_to(widen(scale), x.shape), x.dtype)
