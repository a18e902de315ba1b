"""Convolution layers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypedDict, Unpack

import numpy as np
from jax import Array

from jaxops import _checks
from jaxops._windows.convolving import Convolution
from jaxops._windows.geometry import Padding, Pair
from jaxops.convolution import conv1d, conv2d, conv_transpose2d
from jaxops.int8 import Quantized
from jaxops.nn.layers import checks as check
from jaxops.nn.layers import initial
from jaxops.nn.layers.base import Stateless, static


class ConvOptions(TypedDict, total=False):
    """The settings that the `init` of `Conv1d` and `Conv2d` passes on to the layer.

    >>> options = jaxops.nn.ConvOptions(stride=2, padding=1)
    >>> print(jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 3, **options))
    Conv2d(weight=f32[3,3,3,8], stride=2, padding=1)
    """

    stride: Pair
    padding: Padding
    dilation: Pair


class ConvTransposeOptions(ConvOptions, total=False):
    """The settings that `ConvTranspose2d.init` passes on to the layer.

    >>> options = jaxops.nn.ConvTransposeOptions(stride=2, output_padding=1)
    >>> print(jaxops.nn.ConvTranspose2d.init(jax.random.key(0), 3, 8, 3, **options))
    ConvTranspose2d(weight=f32[3,3,8,3], stride=2, output_padding=1)
    """

    output_padding: Pair


class ConvLayer(Stateless):
    _axes: ClassVar[int] = 2
    _is_made_by_init = True

    weight: Array | Quantized
    bias: Array | None = None
    stride: Pair = static(1)
    padding: Padding = static(0)
    dilation: Pair = static(1)
    groups: int = static(1)

    def __check_init__(self) -> None:
        check.windows(self, self._axes, 1, self.stride, self.dilation)
        _checks.integer(check.name(self), "groups", self.groups, 1)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the op."""
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    def _parameters(self, x: Array) -> tuple[Array, Array | None]:
        weight = check.like_input(self, x, self.weight)
        return weight, None if self.bias is None else check.like_input(self, x, self.bias)

    @classmethod
    def _checked_window(cls, inputs: int, outputs: int, window: Any, groups: int) -> list[int]:
        check.sizes(cls, in_channels=inputs, out_channels=outputs)
        if (
            _checks.integer(cls.__name__, "groups", groups) < 1
            or inputs % groups
            or outputs % groups
        ):
            raise ValueError(
                f"{cls.__name__}: groups must divide {inputs} input and {outputs} output "
                f"channels, got {groups}"
            )
        sizes = window if isinstance(window, Sequence) else [window] * cls._axes
        if len(sizes) != cls._axes:
            wanted = "an int or a (height, width) pair" if cls._axes == 2 else "an int"
            raise ValueError(f"{cls.__name__}: window must be {wanted}, got {window!r}")
        return [_checks.integer(cls.__name__, "window", size, 1) for size in sizes]


class _Correlation(ConvLayer):
    @classmethod
    def init(
        cls,
        key: Array,
        in_channels: int,
        out_channels: int,
        window: Pair,
        *,
        use_bias: bool = False,
        groups: int = 1,
        **options: Unpack[ConvOptions],
    ) -> Self:
        """Draw the weight from He's normal distribution. A bias starts at 0."""
        sizes = cls._checked_window(in_channels, out_channels, window, groups)
        check.options(cls, dict(options), ConvOptions)
        shape = (*sizes, in_channels // groups, out_channels)
        weight = initial.normal(key, shape, math.sqrt(2 / math.prod(shape[:-1])))
        bias = initial.full(out_channels, 0) if use_bias else None
        return cls(weight, bias, groups=groups, **options)


class Conv2d(_Correlation):
    """`conv2d` with an HWIO `weight`, which may be `Quantized`.

    Make one with `init(key, in_channels, out_channels, window, *, use_bias=False, groups=1,
    stride=1, padding=0, dilation=1)`, which draws the weight from He's normal distribution.

    >>> layer = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 3, padding=1)
    >>> print(layer(jnp.ones((2, 5, 5, 3)))[0].shape)
    (2, 5, 5, 8)
    """

    def apply(self, x: Array) -> Array:
        return conv2d(x, *self._parameters(x), **self.options)


class Conv1d(_Correlation):
    """`conv1d` on `(N, W, C)`, with a `weight` of `(window, C / groups, K)`. `init` is `Conv2d`'s.

    >>> layer = jaxops.nn.Conv1d.init(jax.random.key(0), 3, 8, 4, padding="CAUSAL")
    >>> print(layer(jnp.ones((2, 5, 3)))[0].shape)
    (2, 5, 8)
    """

    _axes: ClassVar[int] = 1

    def apply(self, x: Array) -> Array:
        return conv1d(x, *self._parameters(x), **self.options)


class ConvTranspose2d(ConvLayer):
    """`conv_transpose2d`, with a `weight` of `(R, S, out_channels / groups, in_channels)`.

    >>> layer = jaxops.nn.ConvTranspose2d.init(jax.random.key(0), 3, 8, 2, stride=2)
    >>> print(layer(jnp.ones((2, 5, 5, 3)))[0].shape)
    (2, 10, 10, 8)
    """

    output_padding: Pair = static(0)

    def __check_init__(self) -> None:
        super().__check_init__()
        geometry = (self.stride, self.padding, self.output_padding, self.dilation)
        x_shape, w_shape = (1, 1 << 20, 1 << 20, 1), (1, 1, 1, 1)
        Convolution.checked_transposed(check.name(self), x_shape, w_shape, *geometry, 1, -1, None)

    @classmethod
    def init(
        cls,
        key: Array,
        in_channels: int,
        out_channels: int,
        window: Pair,
        *,
        use_bias: bool = False,
        groups: int = 1,
        **options: Unpack[ConvTransposeOptions],
    ) -> Self:
        """Draw the weight from He's normal distribution, for the inputs that reach one output."""
        sizes = cls._checked_window(in_channels, out_channels, window, groups)
        check.options(cls, dict(options), ConvTransposeOptions)
        bias = initial.full(out_channels, 0) if use_bias else None
        layer = cls(None, bias, groups=groups, **options)  # type: ignore[arg-type]
        overlap = np.prod(np.maximum(np.divide(sizes, layer.stride), 1))
        deviation = math.sqrt(2 * groups / (overlap * in_channels))
        shape = (*sizes, out_channels // groups, in_channels)
        return layer.replace(weight=initial.normal(key, shape, deviation))

    def apply(self, x: Array) -> Array:
        return conv_transpose2d(
            x, *self._parameters(x), output_padding=self.output_padding, **self.options
        )
