"""The passes over the logits: a few values from each row, and their gradient.

Every form of cross-entropy is a little arithmetic on these values, which JAX can differentiate.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff.rule import differentiable
from jaxops._core.barriers import barrier
from jaxops._core.dtypes import cast, widen
from jaxops._core.platforms import by_platform
from jaxops._core.sharding import explicit_sharding
from jaxops._kernels.call import as_kernels
from jaxops._kernels.choice import Choice


class LogitStats(NamedTuple):
    """One value of each kind for each row `z` of logits. Those that nobody asked for are `None`.

    The maximum is kept apart from the others, which would lose digits beside a large one. It has no
    gradient, since it cancels in any loss.
    """

    max: Any
    log_sum: Any
    """`log(sum(exp(z - max)))`."""
    picked: Any
    """`z[label] - max`. It means nothing for a label beyond the last class."""
    total: Any = None
    """`sum(z - max)`, for label smoothing."""
    squared: Any = None
    """`logsumexp(z) ** 2`. With this among them, a z-loss too is linear in these values."""
    argmax: Any = None
    """As a float."""


@dataclasses.dataclass(frozen=True)
class LogitPasses:
    """What the passes compute, and what runs them."""

    soft_cap: float | None = None
    extras: frozenset[str] = frozenset()
    """The optional fields of `LogitStats` that are wanted."""
    choice: Choice = "xla"

    def run(self, formula: Callable[..., Any], *arrays: Any) -> Any:
        if self.choice == "xla":
            return formula(*arrays, passes=self)
        return _KERNELS[formula](*arrays, passes=self, choice=self.choice)

    def filled(self, value: Any) -> LogitStats:
        """Return `value` in every wanted field."""
        return LogitStats(value, value, value, **dict.fromkeys(self.extras, value))


def _classes(z: Array) -> Array:
    return lax.expand_dims(jnp.arange(z.shape[-1], dtype=jnp.int32), range(z.ndim - 1))


def _where(condition: Array, z: Array, labels: Array) -> Array:
    """Return `z` or 0. JAX would lift constant zeros out of a loop, and store them at full size."""
    return jnp.where(condition, z, cast(0 * labels, z.dtype)[..., None])


def _biased(logits: Array, bias: Array | None) -> Array:
    z = widen(logits)
    return z if bias is None else z + lax.expand_dims(cast(bias, z.dtype), range(z.ndim - 1))


def _capped(z: Array, cap: float | None) -> Array:
    return z if cap is None else cap * jnp.tanh(z / cap)


def _picked(z: Array, top: Array, labels: Array, passes: LogitPasses) -> Array:
    """Return `z[label] - top`."""

    # This suits any sharding, and a GPU does it in the pass that sums the exponentials.
    def compared(z: Array, top: Array, labels: Array) -> Array:
        return _where(_classes(z) == labels[..., None], z - top[..., None], labels).sum(-1)

    def gathered(z: Array, top: Array, labels: Array) -> Array:
        return jnp.take_along_axis(z, labels[..., None], -1, mode="clip")[..., 0] - top

    if passes.choice != "xla" or explicit_sharding(jax.typeof(z), labels):
        return compared(z, top, labels)
    return by_platform(z, top, labels, cpu=gathered, default=compared)


def _statistics(
    logits: Array, bias: Array | None, labels: Array, *, passes: LogitPasses
) -> LogitStats:
    z, cap = _biased(logits, bias), passes.soft_cap
    largest = lax.stop_gradient(z).max(-1)
    top = _capped(largest, cap)
    log_sum = jnp.log(jnp.exp(_capped(z, cap) - top[..., None]).sum(-1))
    picked = _picked(z, top, labels, passes)
    stats = LogitStats(top, log_sum, picked if cap is None else _capped(picked + top, cap) - top)
    if "total" in passes.extras:
        # Negated twice, or XLA would store the capped logits for both sums.
        stats = stats._replace(total=-(_capped(-z, cap) + top[..., None]).sum(-1))
    if "squared" in passes.extras:
        stats = stats._replace(squared=jnp.square(top + log_sum))
    if "argmax" in passes.extras:
        from_end = cast(_classes(z) - z.shape[-1], z.dtype)
        first = _where(~(z < largest[..., None]), from_end, labels).min(-1)
        stats = stats._replace(argmax=first + z.shape[-1])
    return jax.tree.map(lambda a: jnp.where(labels < 0, 0, a), stats)


def _gradient(
    logits: Array,
    bias: Array | None,
    labels: Array,
    stats: LogitStats,
    g: LogitStats,
    *,
    passes: LogitPasses,
) -> Array:
    is_used = labels[..., None] >= 0
    z, cap = _where(is_used, _biased(logits, bias), labels), passes.soft_cap
    softmax = jnp.exp(_capped(z, cap) - stats.max[..., None] - stats.log_sum[..., None])
    factor = g.log_sum
    if g.squared is not None:
        factor += 2 * (stats.max + stats.log_sum) * g.squared
    dz = factor[..., None] * softmax
    dz += _where(_classes(z) == labels[..., None], g.picked[..., None], labels)
    if g.total is not None:
        dz += g.total[..., None]
    if cap is not None:
        dz *= 1 - jnp.square(jnp.tanh(z / cap))
    return cast(_where(is_used, dz, labels), logits.dtype)


def _both(
    logits: Array, bias: Array | None, labels: Array, g: LogitStats, *, passes: LogitPasses
) -> tuple[LogitStats, Array]:
    stats = _statistics(logits, bias, labels, passes=passes)
    return stats, _gradient(logits, bias, labels, stats, g, passes=passes)


_KERNELS = {
    formula: as_kernels("cross_entropy", formula, overwrites=0)
    for formula in (_statistics, _gradient, _both)
}


def _value(*arrays: Any, passes: LogitPasses) -> LogitStats:
    return passes.run(_statistics, *arrays)


def _forward(*arrays: Any, passes: LogitPasses) -> tuple[LogitStats, Any]:
    # Through the op, so that higher derivatives too use the rule, which skips ignored rows.
    stats = logit_stats(*arrays, passes=passes)
    return stats, (*arrays, stats)


def _backward(saved: Any, g: LogitStats, *, passes: LogitPasses) -> tuple[Any, ...]:
    logits, bias, labels, stats = saved
    # XLA would store what both passes share. A barrier on the logits would keep it from writing
    # the gradient over them.
    labels, stats = barrier((labels, stats))
    dlogits = passes.run(_gradient, logits, bias, labels, stats, g)
    return dlogits, dlogits, None


logit_stats = differentiable(_value, _backward, forward=_forward, name="cross_entropy")
"""`logit_stats(logits, bias, labels, passes=...)`. A row with a negative label gives zeros."""


def stats_and_gradient(
    logits: Array, bias: Array | None, labels: Array, g: LogitStats, passes: LogitPasses
) -> tuple[LogitStats, Array]:
    """Return the statistics and the logits' gradient, which a kernel makes in one pass."""
    if passes.choice != "xla":
        return passes.run(_both, logits, bias, labels, g)
    stats, saved = _forward(logits, bias, labels, passes=passes)
    return stats, _backward(saved, g, passes=passes)[0]
