"""A convolution and its batch norm as one op."""

from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._kernels.choice import Implementation
from jaxops._ops.activation_lookup import ActivationLike
from jaxops._ops.normalization.arguments import checked_mask, checked_residual
from jaxops._ops.normalization.batch import NormOptions
from jaxops._ops.normalization.folding import running
from jaxops._ops.normalization.folding.unit import OP, Unit
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._ops.windows.geometry import Padding, Pair


class _Options(NormOptions, total=False):
    stride: Pair
    padding: Padding
    dilation: Pair
    groups: int
    precision: lax.PrecisionLike


@overload
def conv_batch_norm(
    x: ArrayLike,
    w: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    *,
    training: bool,
    fork: Literal[False] = False,
    **options: Unpack[_Options],
) -> tuple[Array, RunningStats]: ...


@overload
def conv_batch_norm(
    x: ArrayLike,
    w: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    *,
    training: bool,
    fork: Literal[True],
    **options: Unpack[_Options],
) -> tuple[tuple[Array, Array], RunningStats]: ...


@overload
def conv_batch_norm(
    x: ArrayLike,
    w: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    *,
    training: bool,
    fork: bool,
    **options: Unpack[_Options],
) -> tuple[Array | tuple[Array, Array], RunningStats]: ...


def conv_batch_norm(
    x: ArrayLike,
    w: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    *,
    training: bool,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-5,
    unbiased: bool = False,
    activation: ActivationLike | None = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    channel_axis: int = -1,
    axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
    fork: bool = False,
) -> tuple[Any, RunningStats]:
    """`batch_norm(conv2d(x, w.astype(x.dtype)), ...)`, with the keywords and shapes of both.

    In half precision on a GPU, where that pays, the norm is folded into the filter, and the
    convolution's own output is never written to memory. Keep `w` in float32 beside such an `x`: a
    half-precision filter is not folded, since it would be rounded a second time.

    Gradient: that of the two ops, with `dw` in w's dtype. When folded, it comes from the products
    `x.T @ x` and `x.T @ dz`, where `dz` is the gradient at the activation's input.

    >>> x, w = jnp.array([1.0, 3.0]).reshape(1, 1, 2, 1), jnp.array([[[[2.0, -5.0]]]])
    >>> one, stats = jnp.ones(2), jaxops.RunningStats.init(2)
    >>> y, stats = jaxops.conv_batch_norm(x, w, one, one, stats, training=True, decay=0.0)
    >>> print(y.round(3).ravel(), stats.mean, stats.var)
    [0. 2. 2. 0.] [  4. -10.] [ 4. 25.]
    """
    unit = Unit.checked(
        x,
        w,
        scale,
        bias,
        stats,
        training=training,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        precision=precision,
        decay=decay,
        eps=eps,
        unbiased=unbiased,
        activation=activation,
        channel_axis=channel_axis,
        axis_name=axis_name,
        implementation=implementation,
        fork=fork,
    )
    y = unit.output_type
    return running.apply(unit, checked_residual(OP, residual, y), checked_mask(OP, mask, y))
