"""Convolution layers."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self, TypedDict, Unpack

import numpy as np
from jax import Array
from jax.nn.initializers import Initializer

from jaxops._core import checks
from jaxops._ops import convolution
from jaxops._ops.int8 import Calibrated, Quantized
from jaxops._ops.int8_convolution import calibrated_conv2d, rounded_within, with_nans_of
from jaxops._ops.windows.borders import PaddingMode, checked_mode
from jaxops._ops.windows.geometry import Padding, Pair, Windows, per_axis
from jaxops.nn.layers import checks as check
from jaxops.nn.layers import initial
from jaxops.nn.layers.base import Stateless, static
from jaxops.nn.layers.calls import is_in_a_call


class _WindowOptions(TypedDict, total=False):
    stride: Pair
    padding: Padding
    dilation: Pair


class ConvOptions(_WindowOptions, total=False):
    """`stride`, `padding`, `dilation` and `padding_mode`, which a convolution's `init` passes on.

    >>> options = jaxops.nn.ConvOptions(stride=2, padding=1)
    >>> print(jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 3, **options))
    Conv2d(weight=f32[3,3,3,8], stride=2, padding=1)
    """

    padding_mode: PaddingMode


class ConvTransposeOptions(_WindowOptions, total=False):
    """`stride`, `padding`, `dilation` and `output_padding`, for a transposed convolution's `init`.

    >>> options = jaxops.nn.ConvTransposeOptions(stride=2, output_padding=1)
    >>> print(jaxops.nn.ConvTranspose2d.init(jax.random.key(0), 3, 8, 3, **options))
    ConvTranspose2d(weight=f32[3,3,8,3], stride=2, output_padding=1)
    """

    output_padding: Pair


class ConvLayer(Stateless):
    """What all six share. Each states its op and its number of spatial axes."""

    _axes: ClassVar[int]
    _op: ClassVar[Any]

    weight: Array | Quantized | Calibrated
    bias: Array | None = None
    stride: Pair = static(1)
    padding: Padding = static(0)
    dilation: Pair = static(1)
    groups: int = static(1)

    def __check_init__(self) -> None:
        check.windows(self, self._axes, 1, self.stride, self.dilation)
        checks.integer(check.name(self), "groups", self.groups, 1)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the op."""
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    def apply(self, x: Array) -> Array:
        return type(self)._op(*self._operands(x), **self.options)

    def _operands(self, x: Array) -> tuple[Array, Array, Array | None]:
        x, weight = check.after_input(x, self.weight)
        bias = None if self.bias is None else check.like_input(self, x, self.bias)
        return x, check.like_input(self, x, weight), bias

    @classmethod
    def _checked_window(cls, inputs: int, outputs: int, window: Pair, groups: int) -> list[int]:
        check.sizes(cls, in_channels=inputs, out_channels=outputs, groups=groups)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"{cls.__name__}: groups must divide {inputs} input and {outputs} output "
                f"channels, got {groups}"
            )
        return per_axis(cls.__name__, "window", window, 1, cls._axes)


class _Correlation(ConvLayer):
    _: KW_ONLY
    padding_mode: PaddingMode = static("zeros")

    def __check_init__(self) -> None:
        super().__check_init__()
        checked_mode(check.name(self), self.padding_mode)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the op. With zeros for padding, they suit `conv_batch_norm` too."""
        mode = {} if self.padding_mode == "zeros" else {"padding_mode": self.padding_mode}
        return super().options | mode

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
        weight_init: Initializer | None = None,
        **options: Unpack[ConvOptions],
    ) -> Self:
        """Draw the weight with `weight_init`, or from He's normal distribution."""
        sizes = cls._checked_window(in_channels, out_channels, window, groups)
        check.options(cls, dict(options), ConvOptions)
        shape = (*sizes, in_channels // groups, out_channels)
        if weight_init is None:
            weight = initial.normal(key, shape, math.sqrt(2 / math.prod(shape[:-1])))
        else:
            weight = initial.chosen(cls, weight_init, key, shape)
        bias = initial.full(out_channels, 0) if use_bias else None
        return cls(weight, bias, groups=groups, **options)


class Conv2d(_Correlation):
    """`conv2d` with an HWIO `weight`, which may be `Quantized`, or `Calibrated` for int8 products.

    Make one with `init(key, in_channels, out_channels, window, *, use_bias=False, groups=1,
    weight_init=None, stride=1, padding=0, dilation=1, padding_mode="zeros")`. `weight_init` is one
    of `jax.nn.initializers`; by default the weight comes from He's normal distribution.

    >>> layer = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 3, padding=1, padding_mode="reflect")
    >>> print(layer(jnp.ones((2, 5, 5, 3)))[0].shape)
    (2, 5, 5, 8)
    """

    _axes, _op = 2, convolution.conv2d

    def _as_read(self, x: Array) -> Array:
        if not isinstance(self.weight, Calibrated):
            return x
        return rounded_within(x, self.weight.input_range)

    def apply(self, x: Array) -> Array:
        if not isinstance(self.weight, Calibrated):
            return super().apply(x)
        x = checks.floats(check.name(self), "x", x)
        y = calibrated_conv2d(x, self.weight, self.bias, **self.options)
        return y if is_in_a_call() else with_nans_of(x, y)


class Conv1d(_Correlation):
    """`conv1d` on `(N, W, C)`, with a `weight` of `(window, C / groups, K)`. `init` is `Conv2d`'s.

    >>> layer = jaxops.nn.Conv1d.init(jax.random.key(0), 3, 8, 4, padding="CAUSAL")
    >>> print(layer(jnp.ones((2, 5, 3)))[0].shape)
    (2, 5, 8)
    """

    _axes, _op = 1, convolution.conv1d


class Conv3d(_Correlation):
    """`conv3d` on `(N, D, H, W, C)`, with a DHWIO `weight`. `init` is `Conv2d`'s.

    >>> layer = jaxops.nn.Conv3d.init(jax.random.key(0), 3, 8, (1, 3, 3))
    >>> print(layer(jnp.ones((2, 4, 5, 5, 3)))[0].shape)
    (2, 4, 3, 3, 8)
    """

    _axes, _op = 3, convolution.conv3d


class Transposed(ConvLayer):
    output_padding: Pair = static(0)

    def __check_init__(self) -> None:
        super().__check_init__()
        shape = (1, *[1 << 20] * self._axes, 1)
        geometry = (self.stride, self.padding, self.dilation, self.output_padding)
        Windows.leading_to(check.name(self), shape, self._axes + 1, 1, *geometry)

    def apply(self, x: Array) -> Array:
        options = self.options | {"output_padding": self.output_padding}
        return type(self)._op(*self._operands(x), **options)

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
        weight_init: Initializer | None = None,
        **options: Unpack[ConvTransposeOptions],
    ) -> Self:
        """Draw the weight from He's normal distribution, for the inputs that reach one output.

        A `weight_init` sees the layer's inputs and outputs on the axes where it expects them.
        """
        sizes = cls._checked_window(in_channels, out_channels, window, groups)
        check.options(cls, dict(options), ConvTransposeOptions)
        bias = initial.full(out_channels, 0) if use_bias else None
        layer = cls(None, bias, groups=groups, **options)  # type: ignore[arg-type]
        if weight_init is not None:
            drawn = initial.chosen(
                cls, weight_init, key, (*sizes, in_channels // groups, out_channels)
            )
            by_group = drawn.reshape(*drawn.shape[:-1], groups, -1).swapaxes(-1, -3)
            return layer.replace(weight=by_group.reshape(*sizes, -1, in_channels))
        overlap = np.prod(np.maximum(np.divide(sizes, layer.stride), 1))
        deviation = math.sqrt(2 * groups / (overlap * in_channels))
        shape = (*sizes, out_channels // groups, in_channels)
        return layer.replace(weight=initial.normal(key, shape, deviation))


class ConvTranspose2d(Transposed):
    """`conv_transpose2d`, with a `weight` of `(R, S, out_channels / groups, in_channels)`.

    `init` is `Conv2d`'s, with `output_padding=0` in place of `padding_mode`.

    >>> layer = jaxops.nn.ConvTranspose2d.init(jax.random.key(0), 3, 8, 2, stride=2)
    >>> print(layer(jnp.ones((2, 5, 5, 3)))[0].shape)
    (2, 10, 10, 8)
    """

    _axes, _op = 2, convolution.conv_transpose2d


class ConvTranspose1d(Transposed):
    """`conv_transpose1d` on `(N, W, C)`, and otherwise as `ConvTranspose2d`.

    >>> layer = jaxops.nn.ConvTranspose1d.init(jax.random.key(0), 3, 8, 4, stride=2, padding=1)
    >>> print(layer(jnp.ones((2, 5, 3)))[0].shape)
    (2, 10, 8)
    """

    _axes, _op = 1, convolution.conv_transpose1d


class ConvTranspose3d(Transposed):
    """`conv_transpose3d` on `(N, D, H, W, C)`, and otherwise as `ConvTranspose2d`.

    >>> layer = jaxops.nn.ConvTranspose3d.init(jax.random.key(0), 3, 8, 2, stride=2)
    >>> print(layer(jnp.ones((2, 2, 3, 3, 3)))[0].shape)
    (2, 4, 6, 6, 8)
    """

    _axes, _op = 3, convolution.conv_transpose3d
