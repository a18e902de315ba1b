"""Batch normalisation: the public calls, their checks, and the running statistics."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.compat import varying_axes
from jaxops._core.dtypes import cast, compute_dtype, float_result_type
from jaxops._core.platforms import by_platform
from jaxops._kernels.choice import Implementation
from jaxops._ops.activation_lookup import ActivationLike
from jaxops._ops.normalization.arguments import (
    NormArguments,
    checked_mask,
    checked_mode,
    checked_residual,
    refuse_keywords,
)
from jaxops._ops.normalization.moments import tied_to_input
from jaxops._ops.normalization.passes import NormResiduals, gradients, inverse_std
from jaxops._ops.normalization.running_stats import RunningStats


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BatchNormSaved:
    """What `batch_norm_forward` hands to `batch_norm_backward`.

    `mean` and `inv_std`, which is `1 / sqrt(variance + eps)`, are `(C,)`. `correction` is the part
    of the mean that `mean` is too coarse to hold.

    >>> x, one, stats = jnp.array([[1.0], [3.0]]), jnp.ones(1), jaxops.RunningStats.init(1)
    >>> saved = jaxops.batch_norm_forward(x, one, one, stats, training=True, eps=0.0)[2]
    >>> print(saved.mean, saved.inv_std)
    [2.] [1.]
    """

    mean: Array
    inv_std: Array
    correction: Array
    count: Array
    mask: Array | None
    training: bool = dataclasses.field(metadata={"static": True})
    axis_name: Hashable | None = dataclasses.field(metadata={"static": True})


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    *,
    training: bool,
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
) -> tuple[Array, RunningStats]:
    """`y = activation(scale * x_hat + bias + residual)`.

    Here `x_hat = (x - mean) / sqrt(var + eps)`, with the mean and variance of each channel.
    `x` has rank 2 or more, with C channels on `channel_axis`; `scale` and `bias` are `(C,)`.
    Returns `y`, with x's shape and dtype, and the new statistics, which carry no gradient.

    Gradient: with `dz` the gradient at the activation's input, `dresidual = dz`, `dbias = sum(dz)`
    and `dscale = sum(dz * x_hat)`. In training,
    `dx = scale / sqrt(var + eps) * (dz - (dbias + x_hat * dscale) / n)`; in evaluation the last
    term is absent.

    Args:
        training: Normalise with the batch's mean and variance and update `stats`, or else
            normalise with `stats` and return them unchanged. A channel whose mean or variance
            is not finite keeps its statistics.
        decay: The weight of the old running value.
        unbiased: Store the variance times n / (n - 1), as PyTorch does.
        activation: A name or an elementwise function, as for `bias_activation`.
        residual: Broadcasts to `x`.
        mask: Boolean, and broadcasts to `x`. Where it is false, x is ignored whatever it holds,
            and y and dx are 0. A channel with nothing left keeps its statistics.
        axis_name: A mapped or sharded axis, or a tuple of them, whose parts share their statistics.
        fork: Return `(y, y)` in place of `y`, one for each of two consumers. The backward kernel
            then adds their gradients as it reads them, which saves two passes over memory.

    >>> x, stats = jnp.array([[1.0], [2.0], [3.0], [4.0]]), jaxops.RunningStats.init(1)
    >>> y, stats = jaxops.batch_norm(x, jnp.ones(1), jnp.zeros(1), stats, training=True)
    >>> with jnp.printoptions(precision=3):
    ...     print(y.ravel(), stats.mean, stats.var)
    [-1.342 -0.447  0.447  1.342] [0.25] [1.025]
    """
    op = "batch_norm"
    x = checks.floats(op, "x", x)
    norm = NormArguments.checked(
        op,
        x,
        scale,
        bias,
        stats,
        training=training,
        decay=decay,
        eps=eps,
        unbiased=unbiased,
        activation=activation,
        channel_axis=channel_axis,
        axis_name=axis_name,
        implementation=implementation,
        fork=fork,
        _has_residual=residual is not None,
    )
    y: Any  # With `fork` it is a pair, which unpacks and indexes as an `Array` does.
    y, moments = norm.apply(x, checked_residual(op, residual, x), checked_mask(op, mask, x))
    return y, norm.stats_after(moments)


def batch_norm_forward(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    *,
    training: bool,
    mask: ArrayLike | None = None,
    **options: Any,
) -> tuple[Array, RunningStats, BatchNormSaved]:
    """`batch_norm` without activation or residual, for callers who drive the passes themselves.

    Shapes and gradient are `batch_norm`'s, and so are the `options`: `decay`, `eps`, `unbiased`,
    `channel_axis`, `axis_name` and `implementation`. The third result is for `batch_norm_backward`.

    >>> x, one, stats = jnp.array([[1.0], [5.0]]), jnp.ones(1), jaxops.RunningStats.init(1)
    >>> y, stats, saved = jaxops.batch_norm_forward(x, one, 0 * one, stats, training=True, eps=0.0)
    >>> print(y.ravel(), saved.mean, saved.inv_std)
    [-1.  1.] [3.] [0.5]
    """
    op = "batch_norm_forward"
    x = checks.floats(op, "x", x)
    refuse_keywords(op, options.keys() & {"activation", "fork"})
    norm = NormArguments.checked(op, x, scale, bias, stats, training=training, **options)
    mode, mask = norm.mode, checked_mask(op, mask, x)
    y, moments = norm.apply(x, None, mask)
    assert isinstance(y, Array)
    shift, correction, variance, count = moments
    if mode.training:
        correction, variance = tied_to_input(x, mask, moments, mode.channel_axis, mode.axis_name)
    else:
        shift, variance = (cast(a, compute_dtype(x.dtype)) for a in norm.stats)
        correction = jnp.zeros_like(shift)
    mean = _rounded(shift + correction)
    inv_std = inverse_std(variance, norm.eps)
    remainder = correction - _rounded(mean - shift)
    saved = BatchNormSaved(mean, inv_std, remainder, count, mask, mode.training, mode.axis_name)
    return y, norm.stats_after(moments), saved


def _rounded(x: Array) -> Array:
    """Round `x` to its own dtype, so that XLA cannot simplify a sum's rounding error to zero."""
    info = jnp.finfo(x.dtype)
    return by_platform(
        x, plain=lambda x: x, default=lambda x: lax.reduce_precision(x, info.nexp, info.nmant)
    )


def batch_norm_backward(
    x: ArrayLike,
    g: ArrayLike,
    scale: ArrayLike,
    saved: BatchNormSaved,
    *,
    channel_axis: int = -1,
    implementation: Implementation | None = None,
) -> tuple[Array, Array, Array]:
    """Return `(dx, dscale, dbias)` for `batch_norm_forward`, as `jax.grad` would.

    `g` has x's shape. The formulas are `batch_norm`'s, for the mode that `saved` records. `dscale`
    and `dbias` have `scale`'s dtype. Its own gradient is JAX's derivative of those formulas.

    >>> x, one, stats = jnp.array([[1.0], [5.0]]), jnp.ones(1), jaxops.RunningStats.init(1)
    >>> saved = jaxops.batch_norm_forward(x, one, one, stats, training=True, eps=0.0)[2]
    >>> dx, dscale, dbias = jaxops.batch_norm_backward(x, jnp.array([[0.0], [2.0]]), one, saved)
    >>> print(dscale, dbias)
    [2.] [2.]
    """
    op = "batch_norm_backward"
    if not isinstance(saved, BatchNormSaved):
        raise TypeError(
            f"{op}: saved must be the third result of batch_norm_forward, "
            f"got {type(saved).__name__}"
        )
    x = checks.floats(op, "x", x)
    options: Any = {"channel_axis": channel_axis, "implementation": implementation}
    mode = checked_mode(op, x, training=saved.training, axis_name=saved.axis_name, **options)
    g = checks.floats(op, "g", g)
    checks.has_shape(op, "g", g, x.shape)
    vector = checks.per_channel(op, "scale", scale, x, mode.channel_axis)
    checks.per_channel(op, "saved.mean", saved.mean, x, mode.channel_axis)
    dtype = compute_dtype(x.dtype)
    kept = NormResiduals(
        x,
        scale=cast(vector, dtype),
        shift=cast(saved.mean, dtype),
        correction=cast(saved.correction, dtype),
        inv_std=cast(saved.inv_std, dtype),
        n_values=cast(saved.count, dtype),
        mask=checked_mask(op, saved.mask, x),
    )
    dx, dscale, dbias, _ = _jitted_gradients(kept, cast(g, dtype) if g.itemsize > 4 else g, mode)
    # As under jax.grad, a parameter that shard_map replicates gets the sum over the shards.
    if shards := tuple(sorted(varying_axes(dscale) - varying_axes(vector), key=str)):
        dscale, dbias = lax.psum((dscale, dbias), shards)
    shape, dtype = jnp.shape(scale), float_result_type(vector)
    return dx, cast(dscale, dtype).reshape(shape), cast(dbias, dtype).reshape(shape)


_jitted_gradients = jax.named_call(jax.jit(gradients, static_argnums=2), name="batch_norm_backward")
