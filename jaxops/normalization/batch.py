"""Batch normalisation: the public calls, their checks, and the running statistics."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._activation_lookup import lookup
from jaxops._compat import varying_axes
from jaxops._dtypes import cast, compute_dtype, float_result_type
from jaxops._sweep.choice import Implementation, choose
from jaxops._sweep.sweeper import Sweeper
from jaxops.normalization.moments import Moments, tied_to_input
from jaxops.normalization.passes import Kept, Mode, gradients, inverse_std, normalize
from jaxops.normalization.running_stats import (
    RunningStats,
    checked_stats,
    update_rate,
    updated_stats,
)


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
    activation: str | None = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    channel_axis: int = -1,
    axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
    fork: bool = False,
) -> tuple[Any, RunningStats]:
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
            normalise with `stats` and return them unchanged.
        decay: The weight of the old running value.
        unbiased: Store the variance times n / (n - 1), as PyTorch does.
        activation: One of the names that `bias_activation` takes.
        residual: Broadcasts to `x`.
        mask: Boolean, and broadcasts to `x`. Where it is false, x is ignored whatever it holds,
            and y and dx are 0. A channel with nothing left keeps its statistics.
        axis_name: A mapped or sharded axis, or a tuple of them, to pool the statistics over.
        fork: Return `(y, y)` in place of `y`, one for each of two consumers. The backward kernel
            then adds their gradients as it reads them, which saves two passes over memory.

    >>> x, stats = jnp.array([[1.0], [2.0], [3.0], [4.0]]), jaxops.RunningStats.init(1)
    >>> y, stats = jaxops.batch_norm(x, jnp.ones(1), jnp.zeros(1), stats, training=True)
    >>> with jnp.printoptions(precision=3):
    ...     print(y.ravel(), stats.mean, stats.var)
    [-1.342 -0.447  0.447  1.342] [0.25] [1.025]
    """
    op = "batch_norm"
    x, mode = _input_and_mode(op, x, training, channel_axis, axis_name, implementation)
    row = None if activation is None else lookup(op, activation)
    mode = dataclasses.replace(mode, activation=row, fork=_checks.flag(op, "fork", fork))
    if residual is not None:
        residual = _checks.floats(op, "residual", residual)
        _checks.broadcasts_to(op, "residual", residual, x.shape)
        residual = cast(residual, compute_dtype(x.dtype)) if residual.itemsize > 4 else residual
    mask = _checked_mask(op, mask, x)
    return _run(x, scale, bias, stats, residual, mask, decay, eps, unbiased, mode)[:2]


def batch_norm_forward(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    *,
    training: bool,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-5,
    unbiased: bool = False,
    mask: ArrayLike | None = None,
    channel_axis: int = -1,
    axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, RunningStats, BatchNormSaved]:
    """`batch_norm` without activation or residual, for callers who drive the passes themselves.

    Shapes, options and gradient are `batch_norm`'s. The third result is for `batch_norm_backward`.

    >>> x, one, stats = jnp.array([[1.0], [5.0]]), jnp.ones(1), jaxops.RunningStats.init(1)
    >>> y, stats, saved = jaxops.batch_norm_forward(x, one, 0 * one, stats, training=True, eps=0.0)
    >>> print(y.ravel(), saved.mean, saved.inv_std)
    [-1.  1.] [3.] [0.5]
    """
    op = "batch_norm_forward"
    x, mode = _input_and_mode(op, x, training, channel_axis, axis_name, implementation)
    mask = _checked_mask(op, mask, x)
    y, stats, moments = _run(x, scale, bias, stats, None, mask, decay, eps, unbiased, mode)
    shift, correction, variance, count = moments
    if mode.training:
        correction, variance = tied_to_input(x, mask, moments, mode.sweep.channel_axis, axis_name)
    # The barrier keeps XLA from simplifying the rounding error of the sum to zero.
    mean = lax.optimization_barrier(shift + correction)
    inv_std = inverse_std(variance, jnp.asarray(eps))
    remainder = correction - lax.optimization_barrier(mean - shift)
    saved = BatchNormSaved(mean, inv_std, remainder, count, mask, mode.training, mode.axis_name)
    return y, stats, saved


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
    x, mode = _input_and_mode(op, x, saved.training, channel_axis, saved.axis_name, implementation)
    g = _checks.floats(op, "g", g)
    _checks.has_shape(op, "g", g, x.shape)
    vector = _channel_vector(op, "scale", scale, x, mode)
    _channel_vector(op, "saved.mean", saved.mean, x, mode)
    dtype = compute_dtype(x.dtype)
    kept = Kept(
        x,
        scale=cast(vector, dtype),
        shift=cast(saved.mean, dtype),
        correction=cast(saved.correction, dtype),
        inv_std=cast(saved.inv_std, dtype),
        n_values=cast(saved.count, dtype),
        mask=_checked_mask(op, saved.mask, x),
    )
    dx, dscale, dbias, _ = _jitted_gradients(kept, cast(g, dtype) if g.itemsize > 4 else g, mode)
    # As under jax.grad, a parameter that shard_map replicates gets the sum over the shards.
    if shards := tuple(sorted(varying_axes(dscale) - varying_axes(vector), key=str)):
        dscale, dbias = lax.psum((dscale, dbias), shards)
    shape, dtype = jnp.shape(scale), float_result_type(vector)
    return dx, cast(dscale, dtype).reshape(shape), cast(dbias, dtype).reshape(shape)


_jitted_gradients = jax.jit(gradients, static_argnums=2)


def _input_and_mode(
    op: str,
    x: ArrayLike,
    training: bool,
    channel_axis: int,
    axis_name: Hashable | None,
    implementation: Implementation | None,
) -> tuple[Array, Mode]:
    x = _checks.floats(op, "x", x)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must have rank 2 or more, got shape {x.shape}")
    axis = _checks.axis(op, "channel_axis", channel_axis, x.shape)
    training = _checks.flag(op, "training", training)
    if training:
        count = _parts(op, axis_name)
        for size in x.shape[:axis] + x.shape[axis + 1 :]:
            count *= size
        if not export.is_symbolic_dim(count) and count < 2:
            raise ValueError(
                f"{op}: training needs more than one value per channel in x, got shape {x.shape} "
                f"with channels on axis {axis}; use a larger batch, axis_name, or training=False"
            )
    choice = choose(op, implementation, x, saves_passes=axis == x.ndim - 1)
    return x, Mode(Sweeper(op, choice, axis), training, axis_name)


def _parts(op: str, axis_name: Hashable | None) -> int:
    try:
        return 1 if axis_name is None else lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"{op}: axis_name must name an axis of a vmap or shard_map, got {axis_name!r}"
        ) from None


def _checked_mask(op: str, mask: ArrayLike | None, x: Array) -> Array | None:
    if mask is None:
        return None
    mask = _checks.array(op, "mask", mask)
    if mask.dtype != bool:
        raise TypeError(f"{op}: mask must be boolean, got {mask.dtype}")
    _checks.broadcasts_to(op, "mask", mask, x.shape)
    return mask


def _channel_vector(op: str, name: str, value: ArrayLike, x: Array, mode: Mode) -> Array:
    assert mode.sweep.channel_axis is not None
    return _checks.per_channel(op, name, value, x, mode.sweep.channel_axis)


def _run(
    x: Array,
    scale: ArrayLike,
    bias: ArrayLike,
    stats: RunningStats,
    residual: Array | None,
    mask: Array | None,
    decay: ArrayLike,
    eps: ArrayLike,
    unbiased: bool,
    mode: Mode,
) -> tuple[Any, RunningStats, Moments]:
    op = mode.sweep.op
    scale, bias = (
        _channel_vector(op, n, a, x, mode) for n, a in (("scale", scale), ("bias", bias))
    )
    stats = checked_stats(op, stats, scale.shape)
    unbiased = _checks.flag(op, "unbiased", unbiased)
    rate = update_rate(op, decay)
    eps = _checks.bounded(op, "eps", eps)

    y, moments = normalize(x, scale, bias, residual, eps, mask, *stats, mode=mode)
    if mode.training:
        return y, updated_stats(stats, moments, rate, unbiased), moments
    mean, var = (cast(a, compute_dtype(x.dtype)) for a in stats)
    return y, stats, Moments(mean, jnp.zeros_like(mean), var, moments.n_values)
