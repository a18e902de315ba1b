"""Squeeze-and-excite."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from jaxops._core.dtypes import cast, widen
from jaxops._ops.activation_lookup import ActivationLike
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import Stateless, static
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.functions import activated
from jaxops.nn.layers.resampling import spatial_axes


class SqueezeExcite(Stateless):
    """`x * gate(expand(activation(reduce(mean))))`, with the mean over the spatial axes.

    `reduce` and `expand` are 1 x 1 convolutions, to `hidden` channels and back. They see the mean
    as one pixel, so the same layer serves sequences, images and volumes.

    >>> layer = jaxops.nn.SqueezeExcite.init(jax.random.key(0), 8, 2)
    >>> print(layer(jnp.ones((2, 4, 4, 8)))[0].shape)
    (2, 4, 4, 8)
    """

    only_calls_parts = True

    reduce: Conv2d
    expand: Conv2d
    activation: ActivationLike = static("relu")
    gate: ActivationLike = static("sigmoid")

    def __check_init__(self) -> None:
        check.layers(self, "reduce", "expand")
        check.activation(self)
        check.activation(self, "gate")

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        hidden: int,
        *,
        activation: ActivationLike = "relu",
        gate: ActivationLike = "sigmoid",
        weight_init: Initializer | None = None,
    ) -> Self:
        """Draw both convolutions as `Conv2d.init` does, with biases."""
        check.sizes(cls, channels=channels, hidden=hidden)
        first, second = jax.random.split(key)
        reduce = Conv2d.init(first, channels, hidden, 1, use_bias=True, weight_init=weight_init)
        expand = Conv2d.init(second, hidden, channels, 1, use_bias=True, weight_init=weight_init)
        return cls(reduce, expand, activation, gate)

    def apply(self, x: Array) -> Array:
        axes = spatial_axes(self, x)
        check.floats(self, x)
        mean = jnp.mean(x, axes, keepdims=True)
        pixel = mean.reshape(x.shape[0], *[1] * getattr(self.reduce, "_axes", 2), x.shape[-1])
        # These arrays have one pixel, which is too little for a kernel.
        hidden = activated(self.reduce(pixel)[0], self.activation, "xla")
        gate = activated(self.expand(hidden)[0], self.gate, "xla")
        # Widened before it is broadcast, so that its gradient is summed in float32.
        return cast(widen(x) * widen(gate).reshape(*mean.shape[:-1], gate.shape[-1]), x.dtype)
