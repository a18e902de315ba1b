"""Per-channel mean and variance that are accurate at any offset, from one pass over the data.

The pass sums `x - shift` and its square, where the shift is the mean of a sample. A sample of one
value in k lies within sqrt(k) standard deviations of the true mean, whatever the data, and that
bounds what can cancel.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, export, lax
from jax.lax import stop_gradient

from custom_kernels.formula import Formula, Results
from jaxops._autodiff.collectives import pooled, pooled_max
from jaxops._dtypes import cast, compute_dtype, widen
from jaxops._sweep.sweeper import Sweeper, along

_MAX_THINNING = 64
_MIN_SAMPLE = 64  # With this many values, one outlier among them costs no digits.


class Moments(NamedTuple):
    """The mean is `shift + correction`. Adding the two in float32 would lose the digits again."""

    shift: Array
    correction: Array
    variance: Array
    n_values: Array


def masked(values: Array, mask: Array | None) -> Array:
    return values if mask is None else jnp.where(mask, values, 0)


def centred(x: Array, shift: Array, mask: Array | None) -> Array:
    return masked(cast(x, shift.dtype) - shift, mask)


def _batch_norm_statistics(x: Array, shift: Array, mask: Array | None = None) -> Results:
    deviation = centred(x, shift, mask)
    return {}, {"first": deviation, "second": deviation * deviation}


def batch_moments(
    x: Array, mask: Array | None, sweep: Sweeper, axis_name: Hashable | None
) -> Moments:
    axes = tuple(i for i in range(x.ndim) if i != sweep.channel_axis)
    local_count = _count(x, mask, axes)
    count = pooled(local_count, axis_name)
    shift = _shift(stop_gradient(x), mask, axes, local_count / jnp.maximum(count, 1), axis_name)
    _, sums = sweep(
        Formula.of(_batch_norm_statistics), x.shape, {"x": x, "mask": mask}, {"shift": shift}
    )
    first, second = (
        pooled(sums[k], axis_name) / jnp.maximum(count, 1) for k in ("first", "second")
    )
    variance = second - first * first
    # An overflowed variance would quietly normalise everything to zero.
    variance = jnp.where(variance == jnp.inf, jnp.nan, jnp.where(variance < 0, 0, variance))
    if mask is not None:
        variance = jnp.where(count == 0, 1, variance)  # With eps = 0 it would be divided by.
    return Moments(shift, first, variance, count)


def _count(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Array:
    """Return the number of values in each channel, or one number that holds for all."""
    dtype = compute_dtype(x.dtype)
    if mask is None:
        return math.prod((jnp.asarray(x.shape[i]).astype(dtype) for i in axes), start=1)  # type: ignore[return-value]
    return jnp.broadcast_to(mask, x.shape).sum(axes, dtype=jnp.uint32).astype(dtype)


def _shift(
    x: Array, mask: Array | None, axes: tuple[int, ...], share: Array, axis_name: Hashable | None
) -> Array:
    """Estimate the mean. `share` is this device's part of all the values."""
    # A mask might hide the whole of a sample, so it costs passes over everything.
    sample = widen(_sample(x, axes) if mask is None else x)
    where = None if mask is None else jnp.broadcast_to(mask, x.shape)
    mean = sample.sum(axes, where=where) / jnp.maximum(_count(sample, mask, axes), 1)
    low = sample.min(axes, where=where, initial=jnp.inf)
    high = sample.max(axes, where=where, initial=-jnp.inf)
    if axis_name is not None:
        mean = pooled(mean * share, axis_name)
        high, minus_low = pooled_max(jnp.stack([high, -low]), axis_name)
        low = -minus_low
    # The clip makes the shift of a constant channel exact, so that it normalises to exactly 0.
    return jnp.where(low <= high, jnp.clip(mean, low, high), 0)


def _sample(x: Array, axes: tuple[int, ...]) -> Array:
    """Thin out `x`, starting from the last axis, since the first is the one that gets sharded."""
    fixed = [i for i in axes if not export.is_symbolic_dim(x.shape[i])]
    thinning = min(_MAX_THINNING, math.prod(x.shape[i] for i in fixed) // _MIN_SAMPLE)
    spec = jax.typeof(x).sharding.spec
    for axis in reversed(fixed):
        step = min(thinning, x.shape[axis])
        if step > 1 and spec[axis] is None:
            x = lax.slice_in_dim(x, step // 2, None, step, axis)
            thinning = -(-thinning // step)
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def tied_to_input(
    x: Array, mask: Array | None, moments: Moments, axis: int, axis_name: Hashable | None
) -> tuple[Array, Array]:
    """Return the correction and variance of `moments` as differentiable functions of `x`."""
    return moments.correction, moments.variance


@tied_to_input.defjvp
def _moment_tangents(axis: int, axis_name: Hashable | None, primals: Any, tangents: Any) -> Any:
    x, mask, moments = primals
    correction, variance = tied_to_input(x, mask, moments, axis, axis_name)
    mask = None if mask is None else jnp.broadcast_to(mask, x.shape)
    shift = along(moments.shift, axis, x.ndim)
    deviation = centred(x, shift, mask) - along(correction, axis, x.ndim)
    dx = masked(widen(tangents[0]), mask)

    def mean(values: Array) -> Array:
        total = values.sum([i for i in range(x.ndim) if i != axis])
        return pooled(total, axis_name) / jnp.maximum(moments.n_values, 1)

    return (correction, variance), (mean(dx), 2 * mean(deviation * dx))
