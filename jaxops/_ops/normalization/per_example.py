"""Group, layer and RMS norm, whose statistics come from one example at a time.

As in batch norm, the mean is kept as a shift and a small correction, whose float32 sum would lose
the digits of a large mean.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, export, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.barriers import barrier
from jaxops._core.dtypes import cast, compute_dtype, float_result_type, widen
from jaxops._core.platforms import by_platform
from jaxops._core.sums import sum_together
from jaxops._kernels.call import as_kernels
from jaxops._kernels.choice import Implementation, choose, in_formula
from jaxops._kernels.formulas.activation_table import ActivationRule
from jaxops._kernels.traced import as_arithmetic, in_fused_function
from jaxops._ops.activation_lookup import ActivationLike, lookup
from jaxops._ops.normalization.clips import CLIPS
from jaxops._ops.normalization.moments import estimate_mean

_SAMPLE_SIZE = 8  # For each example, so it is kept small.

zero_on_overflow = jax.make_user_context(False)
"""Whether an infinite variance normalises to zero, as in the code that `accelerate` replaces."""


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
    return _along_rows("layer_norm", x, scale, bias, eps, implementation)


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
    return _along_rows("rms_norm", x, scale, None, eps, implementation)


def _along_rows(
    op: str,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    eps: ArrayLike,
    implementation: Implementation | None,
) -> Array:
    x = checks.array(op, "x", x)
    if not x.ndim:
        raise ValueError(f"{op}: x must have rank 1 or more, got shape {x.shape}")
    x, *others = _checked(op, x, scale, bias, eps, x.ndim - 1)
    arrays = jax.tree.leaves(others)
    choice = choose(op, implementation, x, saves_passes=True, others=arrays, sums_rows=True)
    if choice == "xla":
        return _of_rows(x, *others, op=op)
    return _KERNELS[op](x, *others, op=op, choice=choice)


def _of_rows(x: Array, *others: Any, op: str) -> Array:
    groups = _Groups(
        count=1,
        channel_axis=x.ndim - 1,
        spatial=(),
        centred=op == "layer_norm",
        in_kernel=in_formula.value,
        fused_dtype=x.dtype if in_fused_function.value else None,
    )
    normalize = functools.partial(_OPS[op], groups=groups, activation=None)
    return as_arithmetic(normalize, x.dtype, x, *others)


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
    return _OPS[op](
        *_checked(op, x, scale, bias, eps, axis),
        groups=_Groups(groups, axis, tuple(i for i in range(1, x.ndim) if i != axis)),
        activation=None if activation is None else lookup(op, activation),
    )


def _checked(
    op: str, x: Array, scale: ArrayLike | None, bias: ArrayLike | None, eps: ArrayLike, axis: int
) -> tuple[Any, ...]:
    """Return x, the scale and the bias lined up with it, and eps."""
    x = cast(x, float_result_type(x))

    def lined_up(name: str, value: ArrayLike | None, default: float) -> Array:
        value = jnp.full(x.shape[axis], default, x.dtype) if value is None else value
        vector = checks.per_channel(op, name, value, x, axis)
        return lax.expand_dims(vector, [i for i in range(x.ndim) if i != axis])

    scale, bias = lined_up("scale", scale, 1), lined_up("bias", bias, 0)
    return x, scale, None if op == "rms_norm" else bias, checks.bounded(op, "eps", eps)


@dataclasses.dataclass(frozen=True)
class _Groups:
    """The values that share statistics: a run of channels, at every place on the `spatial` axes.

    Only per-channel arrays are ever split into groups, so passes over x keep its layout.
    """

    count: int
    channel_axis: int
    spatial: tuple[int, ...]
    centred: bool = True
    in_kernel: bool = False
    fused_dtype: Any = None
    """Inside a fused function, x is not in memory. It is worked out from arrays of this dtype."""
    zero_on_overflow: bool = dataclasses.field(default_factory=lambda: zero_on_overflow.value)

    @property
    def are_rows(self) -> bool:
        return self.count == 1 and not self.spatial

    def sums(self, first: Array, second: Array, axes: tuple[int, ...], **cost: bool) -> list[Array]:
        """Sum both terms in one pass."""
        sums = sum_together({"first": first, "second": second}, axes, **cost)
        first, second = (lax.expand_dims(sums[name], axes) for name in ("first", "second"))
        if axes and not self.centred:
            # Only the second is needed, but a CPU would store the term of a lone sum.
            second = by_platform(first, second, cpu=lambda a, b: b + 0 * a, default=lambda _, b: b)
        return [first, second]

    def means(self, first: Array, second: Array, x: Array) -> list[Array]:
        """Return each group's two means, from its channels' sums over the places in x."""
        axis, dtype = self.channel_axis, first.dtype
        if self.are_rows:
            channels = jnp.asarray(x.shape[axis]).astype(dtype)
            return [_stored_on_a_cpu(a / channels) for a in self.sums(first, second, (axis,))]
        places = math.prod(jnp.asarray(x.shape[i]).astype(dtype) for i in self.spatial)
        means = (self._split(a).mean(axis + 1, keepdims=True) / places for a in (first, second))
        return [self._for_each_channel(mean, first) for mean in means]

    def moments(self, x: Array, shift: Array | None) -> tuple[Array | None, Array]:
        """Return the mean and the variance of `x - shift`, or without a shift its mean square."""
        deviation = _less(widen(x), shift)
        squares = deviation * deviation
        if shift is None and squares.dtype == (self.fused_dtype or x.dtype):
            # With nothing to convert or to broadcast, a CPU's library is faster.
            return None, _stored_on_a_cpu(squares.mean(-1, keepdims=True))
        first, second = self.sums(deviation, squares, self.spatial)
        first, second = self.means(first, second, x)
        if shift is None:
            return None, second
        return first, second - jnp.where(second == jnp.inf, 0, first * first)

    def estimate(self, x: Array) -> Array:
        """Return roughly each group's mean, and exactly that of a constant group."""
        if self.in_kernel:  # It holds the whole row, and cannot slice it.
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
        return _stored_on_a_cpu(lax.collapse(per_group, self.channel_axis, self.channel_axis + 2))


def _one_along(x: Array, axis: int) -> Array:
    # Explicit sharding refuses to slice a sharded axis.
    if jax.typeof(x).sharding.spec[axis] is not None:
        return x.max(axis, keepdims=True)
    return x[(slice(None),) * axis + (slice(1),)]


def _stored_on_a_cpu(x: Array) -> Array:
    """A statistic that is merged into a pass over x keeps that pass from being vectorised."""
    return by_platform(x, cpu=barrier, default=lambda x: x)


def _less(a: Array, b: Array | None) -> Array:
    return a if b is None else a - b


class _Kept(NamedTuple):
    x: Array
    scale: Array
    bias: Array | None
    shift: Array | None
    correction: Array | None
    inv_std: Array

    @property
    def x_hat(self) -> Array:
        return _less(_less(widen(self.x), self.shift), self.correction) * self.inv_std

    @property
    def z(self) -> Array:
        """The activation's input."""
        scaled = self.x_hat * self.scale
        return scaled if self.bias is None else scaled + self.bias


def _forward(
    x: Array, *parameters: Any, groups: _Groups, activation: ActivationRule | None
) -> tuple[Array, _Kept]:
    scale, bias, eps = jax.tree.map(lambda a: cast(a, compute_dtype(x.dtype)), parameters)
    shift = groups.estimate(x) if groups.centred else None
    correction, variance = groups.moments(x, shift)
    variance = jnp.where(variance < 0, 0, variance)
    if not groups.zero_on_overflow:  # That would pass in silence, so it becomes NaN.
        variance = jnp.where(variance == jnp.inf, variance * 0, variance)
    kept = _Kept(x, scale, bias, shift, correction, 1 / jnp.sqrt(variance + eps))
    z = kept.z
    return cast(activation.value(z) if activation else z, x.dtype), kept


def _backward(
    kept: _Kept, g: Array, *, groups: _Groups, activation: ActivationRule | None
) -> tuple[Array, ...]:
    slope_of = CLIPS.get(activation, activation)

    def x_hat_and_dz(x: Array) -> tuple[Array, Array]:
        at = kept._replace(x=x)
        return at.x_hat, slope_of.pull_back(widen(g), at.z) if slope_of else widen(g)

    # Behind barriers, each pass reads x afresh. XLA would store what they share in float32.
    x = barrier(kept.x) if groups.fused_dtype is None else kept.x
    x_hat, dz = x_hat_and_dz(x)
    dbias, dscale = groups.sums(dz, dz * x_hat, groups.spatial, costly=activation is not None)
    intercept, slope = groups.means(kept.scale * dbias, kept.scale * dscale, g)
    deps = -0.5 * kept.inv_std * kept.inv_std * kept.scale * dscale
    if groups.are_rows:
        cheap = activation is None and groups.fused_dtype is None
        dbias, dscale = groups.sums(dbias, dscale, tuple(range(groups.channel_axis)), cheap=cheap)
    x_hat, dz = x_hat_and_dz(barrier(x) if groups.spatial else x)
    dx = _less(kept.scale * dz, intercept if groups.centred else None) - x_hat * slope
    return dx * kept.inv_std, dscale, dbias, deps


def _normalize(*arrays: Any, groups: _Groups, activation: ActivationRule | None) -> Array:
    return _forward(*arrays, groups=groups, activation=activation)[0]


_OPS = {
    name: differentiable(_normalize, _backward, forward=_forward, name=name)
    for name in ("layer_norm", "rms_norm", "group_norm")
}
_KERNELS = {name: as_kernels(name, _of_rows) for name in ("layer_norm", "rms_norm")}
