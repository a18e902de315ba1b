"""A convolution and its batch norm, with their arguments checked."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.dtypes import cast
from jaxops._core.settings import Default, default_for
from jaxops._ops.convolution import convolve
from jaxops._ops.normalization.arguments import NormArguments
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._ops.windows.convolving import Convolution
from jaxops._ops.windows.geometry import Padding, Pair

OP = "conv_batch_norm"


class ConvBN(NamedTuple):
    x: Array
    w: Array
    conv: Convolution
    norm: NormArguments
    default: Default
    """What its `implementation=` stands for, which also says where to fold."""

    @classmethod
    def checked(
        cls,
        x: ArrayLike,
        w: ArrayLike,
        scale: ArrayLike,
        bias: ArrayLike,
        stats: RunningStats,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        precision: lax.PrecisionLike = None,
        channel_axis: int = -1,
        **options: Any,
    ) -> "ConvBN":
        x, w = checks.floats(OP, "x", x), checks.array(OP, "w", w)
        conv = Convolution.checked(
            OP, x.shape, w.shape, stride, padding, dilation, groups, channel_axis, precision
        )
        y = _output_type(x, conv)
        norm = NormArguments.checked(
            OP, y, scale, bias, stats, channel_axis=channel_axis, **options
        )
        return cls(x, w, conv, norm, default_for(OP, options.get("implementation")))

    @property
    def output_type(self) -> jax.ShapeDtypeStruct:
        return _output_type(self.x, self.conv)

    @property
    def inputs(self) -> int:
        return self.x.shape[self.norm.mode.channel_axis]

    @property
    def is_pointwise(self) -> bool:
        windows = self.conv.windows
        return windows.cells == 1 and self.conv.groups == 1 and not windows.is_padded

    def rows(self) -> Array:
        """Return the pixels that a pointwise convolution reads, with their channels last."""
        height, width = self.conv.windows.slides
        x = jnp.moveaxis(self.x, self.norm.mode.channel_axis, -1)
        return lax.slice(x, (0,) * 4, x.shape, (1, height.stride, width.stride, 1))

    def matrix(self) -> Array:
        """Return a pointwise filter with a row for each input channel."""
        return self.w[:, :, 0, 0].T if self.norm.mode.channel_axis == 1 else self.w[0, 0]

    def convolved(self, *, exactly: bool = False) -> Array:
        conv = self.conv.before_a_norm() if self.norm.mode.training and not exactly else self.conv
        return convolve(self.x, cast(self.w, self.x.dtype), None, conv=conv)


def _output_type(x: Array, conv: Convolution) -> jax.ShapeDtypeStruct:
    sharding = jax.typeof(x).sharding
    return jax.ShapeDtypeStruct(
        conv.y_shape, x.dtype, sharding=sharding if any(sharding.spec) else None
    )
