"""Group norm and layer norm, whose statistics come from one example at a time.

As in batch norm, the mean is kept as a shift and a small correction, whose float32 sum would lose
the digits of a large mean.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, export, lax
from jax.typing import ArrayLike

from custom_kernels.activation_table import Activation
from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.barriers import barrier
from jaxops._core.dtypes import cast, float_result_type, widen
from jaxops._core.fusing.call import as_kernels
from jaxops._core.sweeps.choice import Implementation, choose, in_formula
from jaxops._core.sweeps.sums import sum_together
from jaxops._ops.activation_lookup import ActivationLike, lookup
from jaxops._ops.normalization.clips import CLIPS
from jaxops._ops.normalization.moments import estimate_mean

_SAMPLE_SIZE = 8  # For each example, so it is kept small.


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    eps: ArrayLike = 1e-5,
    implementation: Implementation | None = None,
) -> Array:
    """`y = scale * x_hat + bias`, where `x_hat = (x - mean) / sqrt(var + eps)` over the last axis.

    `x` is `(..., C)`. `scale` and `bias` are `(C,)`, or `None` to leave them out. The result has
    x's shape and dtype.

    Gradient: `dbias = sum(g)`, `dscale = sum(g * x_hat)` and, with `h = g * scale`,
    `dx = (h - mean(h) - x_hat * mean(h * x_hat)) / sqrt(var + eps)`.

    >>> x = jnp.array([10_000_001.0, 10_000_002.0])
    >>> print(jaxops.layer_norm(x, jnp.ones(2), jnp.zeros(2), eps=0.0))
    [-1.  1.]
    """
    op = "layer_norm"
    x = checks.array(op, "x", x)
    if not x.ndim:
        raise ValueError(f"{op}: x must have rank 1 or more, got shape {x.shape}")
    arrays = _checked(op, x, scale, bias, eps, x.ndim - 1)
    choice = choose(op, implementation, arrays[0], saves_passes=True, others=arrays)
    groups = _Groups(1, x.ndim - 1, (), sampled=choice == "xla" and not in_formula.value)
    if choice == "xla" or not x.size:
        return _layer_norm(*arrays, groups=groups, activation=None)
    return _layer_norm_kernels(*arrays, groups=groups, activation=None, choice=choice)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    *,
    eps: ArrayLike = 1e-6,
    implementation: Implementation | None = None,
) -> Array:
    """`y = scale * x_hat`, where `x_hat = x / sqrt(mean(x**2) + eps)` over the last axis.

    `x` is `(..., C)`. `scale` is `(C,)`, or `None` to leave it out. The result has x's shape and
    dtype.

    Gradient: `dscale = sum(g * x_hat)` and, with `h = g * scale`,
    `dx = (h - x_hat * mean(h * x_hat)) / sqrt(mean(x**2) + eps)`.

    >>> print(jaxops.rms_norm(jnp.array([3.0, -3.0]), jnp.array([1.0, 2.0]), eps=0.0))
    [ 1. -2.]
    """
    op = "rms_norm"
    x = checks.array(op, "x", x)
    if not x.ndim:
        raise ValueError(f"{op}: x must have rank 1 or more, got shape {x.shape}")
    x, scale, _, eps = _checked(op, x, scale, None, eps, x.ndim - 1)
    choice = choose(op, implementation, x, saves_passes=True, others=[scale])
    if choice == "xla" or not x.size:
        return _rms_norm(x, scale, eps)
    return _rms_norm_kernels(x, scale, eps, choice=choice)


def _rms_parts(x: Array, scale: Array, eps: Array) -> tuple[Array, Array, Array]:
    x = widen(x)
    inv_rms = 1 / jnp.sqrt((x * x).mean(-1, keepdims=True) + cast(eps, x.dtype))
    return x * inv_rms, cast(scale, x.dtype), inv_rms


def _rms_value(x: Array, scale: Array, eps: Array) -> Array:
    x_hat, scale, _ = _rms_parts(x, scale, eps)
    return cast(x_hat * scale, x.dtype)


def _rms_backward(saved: tuple[Array, ...], g: Array) -> tuple[Array, Array, Array]:
    x_hat, scale, inv_rms = _rms_parts(*saved)
    h = widen(g) * scale
    dx = (h - x_hat * (h * x_hat).mean(-1, keepdims=True)) * inv_rms
    return dx, widen(g) * x_hat, -0.5 * inv_rms * inv_rms * h * x_hat


_rms_norm = differentiable(_rms_value, _rms_backward, name="rms_norm")
_rms_norm_kernels = as_kernels("rms_norm", _rms_norm)


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    groups: int,
    eps: ArrayLike = 1e-5,
    activation: ActivationLike | None = None,
    channel_axis: int = -1,
) -> Array:
    """`y = activation(scale * x_hat + bias)`, with x normalised in groups of channels.

    The first axis of `x` is the batch, and `channel_axis` has C channels in `groups` runs of equal
    length. `x_hat = (x - mean) / sqrt(var + eps)`, with the mean and variance of one run in one
    example, over all the other axes. `groups=C` is instance norm. `scale` and `bias` are `(C,)`, or
    `None` to leave them out. The result has x's shape and dtype.

    Gradient: `layer_norm`'s within each group, from the gradient at the activation's input.

    >>> x = jnp.array([[1.0, 3.0, 50.0, 10.0]])
    >>> print(jaxops.group_norm(x, jnp.ones(4), jnp.zeros(4), groups=2, eps=0.0, activation="relu"))
    [[0. 1. 1. 0.]]
    """
    op = "group_norm"
    x = checks.array(op, "x", x)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must have rank 2 or more, got shape {x.shape}; add a batch axis")
    axis = checks.axis(op, "channel_axis", channel_axis, x.shape)
    if not axis:
        raise ValueError(
            f"{op}: channel_axis must not be the first axis, which is the batch, got "
            f"{channel_axis} for shape {x.shape}; for one example, pass x[None]"
        )
    groups = checks.integer(op, "groups", groups, 1)
    if x.shape[axis] % groups:
        raise ValueError(
            f"{op}: groups must divide the {x.shape[axis]} channels on axis {axis} of shape "
            f"{x.shape}, got {groups}"
        )
    return _group_norm(
        *_checked(op, x, scale, bias, eps, axis),
        groups=_Groups(groups, axis, tuple(i for i in range(1, x.ndim) if i != axis)),
        activation=None if activation is None else lookup(op, activation),
    )


def _checked(
    op: str, x: Array, scale: ArrayLike | None, bias: ArrayLike | None, eps: ArrayLike, axis: int
) -> tuple[Array, Array, Array, Array]:
    """Return x, the scale and the bias lined up with it, and eps."""
    x = cast(x, float_result_type(x))

    def lined_up(name: str, value: ArrayLike | None, default: float) -> Array:
        value = jnp.full(x.shape[axis], default, x.dtype) if value is None else value
        vector = checks.per_channel(op, name, value, x, axis)
        return lax.expand_dims(vector, [i for i in range(x.ndim) if i != axis])

    return (
        x,
        lined_up("scale", scale, 1),
        lined_up("bias", bias, 0),
        checks.bounded(op, "eps", eps),
    )


@dataclasses.dataclass(frozen=True)
class _Groups:
    """The values that share statistics: a run of channels, at every place on the `spatial` axes.

    Only per-channel arrays are ever split into groups, so passes over x keep its layout.
    """

    count: int
    channel_axis: int
    spatial: tuple[int, ...]
    sampled: bool = True

    def totals(self, first: Array, second: Array, costly: bool = False) -> list[Array]:
        """Sum both terms for each channel of each example, in one pass."""
        sums = sum_together({"first": first, "second": second}, self.spatial, costly=costly)
        return [lax.expand_dims(sums[name], self.spatial) for name in ("first", "second")]

    def mean(self, totals: Array, x: Array) -> Array:
        """Return each group's mean, from its channels' `totals` over the places in x."""
        places = math.prod(jnp.asarray(x.shape[i]).astype(totals.dtype) for i in self.spatial)
        means = self._split(totals).mean(self.channel_axis + 1, keepdims=True) / places
        return self._for_each_channel(means, totals)

    def estimate(self, x: Array) -> Array:
        """Return roughly each group's mean, and exactly that of a constant group."""
        if not self.sampled:
            x = widen(lax.stop_gradient(x))
            rough = x.mean(-1, keepdims=True)
            return rough + (x - rough).mean(-1, keepdims=True)
        if self.spatial:
            of_example = functools.partial(
                estimate_mean, mask=None, channel_axis=self.channel_axis - 1, places=_SAMPLE_SIZE
            )
            x = lax.expand_dims(jax.vmap(of_example)(x).mean, self.spatial)
        runs, axis = self._split(widen(lax.stop_gradient(x))), self.channel_axis + 1
        member, size = _one_along(runs, axis), runs.shape[axis]
        if jax.typeof(runs).sharding.spec[axis] is None and not export.is_symbolic_dim(size):
            # The mean of any 36th of the values is within 6 deviations of the mean of all.
            runs = lax.slice_in_dim(runs, 0, min(size, max(size // 36, _SAMPLE_SIZE)), axis=axis)
        return self._for_each_channel(member + (runs - member).mean(axis, keepdims=True), x)

    def _split(self, x: Array) -> Array:
        axis = self.channel_axis
        return x.reshape(
            *x.shape[:axis], self.count, x.shape[axis] // self.count, *x.shape[axis + 1 :]
        )

    def _for_each_channel(self, per_group: Array, like: Array) -> Array:
        if self.count > 1:
            per_group = jnp.broadcast_to(per_group, self._split(like).shape)
        return lax.collapse(per_group, self.channel_axis, self.channel_axis + 2)


def _one_along(x: Array, axis: int) -> Array:
    # Explicit sharding refuses to slice a sharded axis.
    if jax.typeof(x).sharding.spec[axis] is not None:
        return x.max(axis, keepdims=True)
    return x[(slice(None),) * axis + (slice(1),)]


class _Kept(NamedTuple):
    x: Array
    scale: Array
    bias: Array
    shift: Array
    correction: Array
    inv_std: Array

    @property
    def x_hat(self) -> Array:
        return (widen(self.x) - self.shift - self.correction) * self.inv_std


def _forward(
    x: Array,
    scale: Array,
    bias: Array,
    eps: Array,
    *,
    groups: _Groups,
    activation: Activation | None,
) -> tuple[Array, _Kept]:
    wide = widen(x)
    scale, bias, eps = (cast(a, wide.dtype) for a in (scale, bias, eps))
    shift = groups.estimate(x)
    deviation = wide - shift
    first, second = groups.totals(deviation, deviation * deviation)
    correction = groups.mean(first, x)
    variance = groups.mean(second, x) - correction * correction
    # An overflowed variance would quietly normalise everything to zero, so it becomes NaN.
    variance = jnp.where(variance == jnp.inf, variance * 0, jnp.where(variance < 0, 0, variance))
    inv_std = 1 / jnp.sqrt(variance + eps)
    kept = _Kept(x, scale, bias, shift, correction, inv_std)
    z = kept.x_hat * scale + bias
    return cast(activation.value(z) if activation else z, x.dtype), kept


def _backward(
    kept: _Kept, g: Array, *, groups: _Groups, activation: Activation | None
) -> tuple[Array, Array, Array, Array]:
    slope_of = CLIPS.get(activation, activation)

    def x_hat_and_dz(x: Array) -> tuple[Array, Array]:
        x_hat, wide = kept._replace(x=x).x_hat, widen(g)
        return x_hat, slope_of.pull_back(wide, x_hat * kept.scale + kept.bias) if slope_of else wide

    # Behind barriers, each pass reads x afresh. XLA would store what they share in float32.
    x = barrier(kept.x)
    x_hat, dz = x_hat_and_dz(x)
    dbias, dscale = groups.totals(dz, dz * x_hat, costly=activation is not None)
    intercept, slope = (groups.mean(kept.scale * total, g) for total in (dbias, dscale))
    x_hat, dz = x_hat_and_dz(barrier(x) if groups.spatial else x)
    dx = (dz * kept.scale - intercept - x_hat * slope) * kept.inv_std
    return dx, dscale, dbias, -0.5 * kept.inv_std * kept.inv_std * kept.scale * dscale


def _normalize(*arrays: Array, groups: _Groups, activation: Activation | None) -> Array:
    return _forward(*arrays, groups=groups, activation=activation)[0]


_layer_norm = differentiable(_normalize, _backward, forward=_forward, name="layer_norm")
_group_norm = differentiable(_normalize, _backward, forward=_forward, name="group_norm")
_layer_norm_kernels = as_kernels("layer_norm", _layer_norm)
