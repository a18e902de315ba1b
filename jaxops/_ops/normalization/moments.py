"""Per-channel mean and variance that are accurate at any offset, from one pass over the data.

The pass sums `x - shift` and its square, where the shift is an estimate of the mean. Little then
cancels, as long as the shift is within a few standard deviations of the mean.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.lax import stop_gradient

from jaxops._core.autodiff.collectives import pmax, psum
from jaxops._core.dtypes import compute_dtype, widen
from jaxops._core.platforms import by_platform
from jaxops._kernels.formulas.batch_norm import centred, masked, statistics
from jaxops._kernels.sweeper import Sweeper, along


class Moments(NamedTuple):
    """The mean is `shift + correction`. Adding the two in float32 would lose the digits again."""

    shift: Array
    correction: Array
    variance: Array
    n_values: Array

    @classmethod
    def fixed(cls, mean: Array, variance: Array, dtype: Any) -> "Moments":
        mean = mean.astype(dtype)
        return cls(mean, jnp.zeros_like(mean), variance.astype(dtype), jnp.ones((), dtype))


class Estimate(NamedTuple):
    """Each channel's approximate mean, and the extremes of the values that it came from."""

    mean: Array
    low: Array
    high: Array

    @classmethod
    def clipped(cls, mean: Array, low: Array, high: Array) -> "Estimate":
        """The clip makes a constant channel's mean exact, so that it normalises to exactly 0."""
        return cls(jnp.where(low <= high, jnp.clip(mean, low, high), 0), low, high)


def batch_moments(
    x: Array, mask: Array | None, sweep: Sweeper, axis_name: Hashable | None, keep_inf: bool
) -> Moments:
    assert sweep.channel_axis is not None
    local_count = count_values(x, mask, sweep.channel_axis)
    count = psum(local_count, axis_name)
    estimate = estimate_mean(x, mask, sweep.channel_axis)
    if axis_name is not None:
        estimate = _over_devices(estimate, local_count / jnp.maximum(count, 1), axis_name)
    shift = estimate.mean
    first, second = (
        psum(total, axis_name) / jnp.maximum(count, 1)
        for total in statistics(sweep, x, shift, mask)
    )
    variance = sound_variance(second - first * first)
    if keep_inf:
        variance = jnp.where(jnp.isinf(second), second, variance)
    if mask is not None:
        variance = jnp.where(count == 0, 1, variance)  # With eps = 0 it would be divided by.
    return Moments(shift, first, variance, count)


def moments_over_axis(own: Moments, axis_name: Hashable | None) -> tuple[Moments, Array | None]:
    """Combine the moments of equal shards. Also return this one's mean less the total's."""
    if axis_name is None:
        return own, None
    total = psum(own.n_values, axis_name)
    shift, share = pmax(stop_gradient(own.shift), axis_name), own.n_values / total
    mean = own.shift - shift + own.correction
    correction = psum(mean, axis_name) * share
    excess = mean - correction
    variance = psum(own.variance + excess * excess, axis_name) * share
    return Moments(shift, correction, sound_variance(variance), total), excess


def sound_variance(variance: Array) -> Array:
    """Round up to 0, and turn infinity, which would quietly normalise everything to 0, into NaN."""
    # No NaN is written out, since jax.debug_nans would report it.
    return jnp.where(variance < 0, 0, variance) + 0 * stop_gradient(variance)


def other_axes(x: Array, channel_axis: int) -> tuple[int, ...]:
    return tuple(i for i in range(x.ndim) if i != channel_axis)


def count_values(x: Array, mask: Array | None, channel_axis: int) -> Array:
    """Return the number of values in each channel, or one number that holds for all."""
    dtype, axes = compute_dtype(x.dtype), other_axes(x, channel_axis)
    if mask is None:
        return math.prod((jnp.asarray(x.shape[i]).astype(dtype) for i in axes), start=1)  # type: ignore[return-value]
    return jnp.broadcast_to(mask, x.shape).sum(axes, dtype=jnp.uint32).astype(dtype)


def estimate_mean(x: Array, mask: Array | None, channel_axis: int, places: int = 128) -> Estimate:
    x, axes = stop_gradient(x), other_axes(x, channel_axis)
    size = math.prod(x.shape[i] for i in axes)
    # A mask might hide the whole of a sample, so it costs a pass over everything.
    if mask is None and (export.is_symbolic_dim(size) or size > places):
        sample = widen(_sample(x, channel_axis, places))
        total, low, high = _total_and_extremes(sample)
        # Without its extremes, a sample that hits a rare spike is as good as any other.
        mean = (total - low - high) / (places - 2)
    else:
        x, where = widen(x), None if mask is None else jnp.broadcast_to(mask, x.shape)
        low = x.min(axes, where=where, initial=jnp.inf)
        high = x.max(axes, where=where, initial=-jnp.inf)
        mean = x.sum(axes, where=where) / jnp.maximum(count_values(x, mask, channel_axis), 1)
    return Estimate.clipped(mean, low, high)


def _total_and_extremes(sample: Array) -> tuple[Array, Array, Array]:
    def apart(sample: Array) -> tuple[Array, Array, Array]:
        return sample.sum(0), sample.min(0), sample.max(0)

    def merged(a: Any, b: Any) -> tuple[Array, Array, Array]:
        return lax.add(a[0], b[0]), lax.min(a[1], b[1]), lax.max(a[2], b[2])

    # As one reduction, or XLA compiles and launches two kernels for them on a GPU.
    starts = tuple(map(sample.dtype.type, (0, np.inf, -np.inf)))
    return by_platform(
        sample, plain=apart, default=lambda a: lax.reduce((a,) * 3, starts, merged, (0,))
    )


def _over_devices(estimate: Estimate, share: Array, axis_name: Hashable) -> Estimate:
    """`share` is this device's part of all the values."""
    high, minus_low = pmax(jnp.stack([estimate.high, -estimate.low]), axis_name)
    return Estimate.clipped(psum(estimate.mean * share, axis_name), -minus_low, high)


def _sample(x: Array, channel_axis: int, count: int) -> Array:
    """Return `(count, C)` values from fixed random places.

    Any regular grid would line up with some pattern of stripes or borders.
    """
    draws = np.random.default_rng(0).integers(2**31, size=(x.ndim, count), dtype=np.int32)
    sizes = (jnp.asarray(n, jnp.int32) if export.is_symbolic_dim(n) else n for n in x.shape)
    places = tuple(slice(None) if i == channel_axis else draws[i] % n for i, n in enumerate(sizes))
    # Indexing leaves a leading channel axis where it is, and moves any other to the end.
    sharding, leads = jax.typeof(x).sharding, channel_axis == 0
    channels = sharding.spec[channel_axis]
    spec = jax.P(channels, None) if leads else jax.P(None, channels)
    sample = x.at[places].get(
        mode="promise_in_bounds",
        out_sharding=jax.NamedSharding(sharding.mesh, spec) if any(sharding.spec) else None,
    )
    return sample.T if leads else sample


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
        return psum(total, axis_name) / jnp.maximum(moments.n_values, 1)

    return (correction, variance), (mean(dx), 2 * mean(deviation * dx))
