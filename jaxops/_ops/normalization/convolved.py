"""A convolution and its batch norm as one op."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxops._ops.normalization.arguments import checked_mask, checked_residual
from jaxops._ops.normalization.folding import running
from jaxops._ops.normalization.folding.conv_bn import OP, ConvBN
from jaxops._ops.normalization.running_stats import RunningStats


def conv_batch_norm(
    x: ArrayLike,
    w: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    *,
    training: bool,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    **options: Any,
) -> tuple[Array, RunningStats]:
    """`batch_norm(conv2d(x, w.astype(x.dtype)), ...)`, with the keywords and shapes of both.

    The `options` are all of `batch_norm`'s, and `stride`, `padding`, `dilation`, `groups` and
    `precision` for the convolution.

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
    layer = ConvBN.checked(x, w, scale, bias, stats, training=training, **options)
    y = layer.output_type
    result: Any = running.apply(layer, checked_residual(OP, residual, y), checked_mask(OP, mask, y))
    return result
