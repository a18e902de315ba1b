"""Cross-entropy with integer labels, of given logits or of a linear head."""

import functools
import math
import numbers
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import jitted_op
from jaxops._core.dtypes import cast, compute_dtype, float_result_type
from jaxops._core.settings import Implementation, is_plain
from jaxops._kernels.choice import choose
from jaxops._ops.losses.chunks import ChunkedHead, automatically_sharded, chunk_count
from jaxops._ops.losses.statistics import LogitPasses, LogitStats, logit_stats

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    soft_cap: float | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`loss = logsumexp(logits) - logits[label]`, for each row.

    `logits` is `(..., classes)` and may hold `-inf`. `labels` is `(...)`, of integers. The result
    has the labels' shape, in float32 or wider. A row with a negative label is ignored: its loss and
    its gradient are 0, whatever it holds. A label beyond the last class gives NaN.

    Gradient: `g * (softmax(logits) - one_hot(labels))`, without the options.

    Args:
        label_smoothing: The share of the target that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2`, which keeps the logits from drifting.
        soft_cap: First turns the logits into `soft_cap * tanh(logits / soft_cap)`.

    >>> logits = jnp.log(jnp.array([[0.5, 0.5], [0.9, 0.1], [0.3, 0.7]]))
    >>> print(jaxops.cross_entropy(logits, jnp.array([0, 1, -1])).round(2))
    [0.69 2.3  0.  ]
    """
    op = "cross_entropy"
    logits = checks.array(op, "logits", logits)
    if not logits.ndim or logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits must have a last axis of classes, got shape {logits.shape}")
    logits = cast(logits, float_result_type(logits))
    labels = _checked_labels(op, labels, "logits", logits)
    terms = _checked_terms(op, label_smoothing, z_loss)
    passes = _passes(op, terms, soft_cap, implementation, logits)
    return _cross_entropy(logits, labels, *terms, passes=passes)


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    soft_cap: float | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`cross_entropy(x @ w + bias, labels)`, with only about 1 GiB of logits in memory at a time.

    `x` is `(..., features)`, `w` is `(features, classes)`, `labels` is `(...)` and `bias` is
    `(classes,)`. Pass a tied embedding table as `table.T`, which does not copy it. The options
    after `reduction` are those of `cross_entropy`.

    Gradient: that of the product and of `cross_entropy`. For a sum or a mean, each chunk of rows
    makes its gradients while its logits are at hand. With `"none"`, large logits are made twice.

    Args:
        weights: A factor for each row's loss, with the labels' shape.
        reduction: `"mean"`, `"sum"`, or `"none"` for each row's loss. The mean divides by the total
            weight of the rows that are not ignored, and is 0 if there are none.

    >>> x, table = jnp.ones((2, 3, 8)), jnp.zeros((100, 8))
    >>> labels = jnp.array([[5, 7, -1], [9, -1, -1]])
    >>> print(f"{jaxops.linear_cross_entropy(x, table.T, labels):.3f}")  # log(100)
    4.605
    """
    op = "linear_cross_entropy"
    x, w = checks.array(op, "x", x), checks.array(op, "w", w)
    if not x.ndim or w.ndim != 2 or w.shape[0] != x.shape[-1] or w.shape[1] == 0:
        raise ValueError(
            f"{op}: x must be (..., features) and w (features, classes), got shapes {x.shape} and "
            f"{w.shape}; pass an embedding table as table.T"
        )
    labels = _checked_labels(op, labels, "x", x)
    if bias is not None:
        checks.has_shape(op, "bias", bias := checks.array(op, "bias", bias), w.shape[1:])
    if weights is not None:
        checks.has_shape(
            op, "weights", weights := checks.array(op, "weights", weights), labels.shape
        )
    if reduction not in get_args(Reduction):
        raise ValueError(f"{op}: reduction must be one of {get_args(Reduction)}, got {reduction!r}")
    dtype = float_result_type(x, w)
    terms = _checked_terms(op, label_smoothing, z_loss)
    count = (
        1 if is_plain() else chunk_count(labels.size, w.shape[1], dtype, *map(jax.typeof, (x, w)))
    )
    chunk = jax.ShapeDtypeStruct((labels.size // count, w.shape[1]), dtype)
    head = ChunkedHead(_passes(op, terms, soft_cap, implementation, chunk, x, w), count, dtype)
    return _linear_cross_entropy(
        x, w, bias, labels, weights, *terms, head=head, reduction=reduction
    )


def _checked_labels(op: str, labels: ArrayLike, name: str, rows: Array) -> Array:
    labels = checks.array(op, "labels", labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"{op}: labels must be integers, got {labels.dtype}; pass each row's class, not a "
            "one-hot row"
        )
    if labels.shape != rows.shape[:-1]:
        raise ValueError(
            f"{op}: labels must have shape {rows.shape[:-1]}, one class for each row of {name} of "
            f"shape {rows.shape}, got {labels.shape}"
        )
    return labels


def _checked_terms(op: str, label_smoothing: ArrayLike, z_loss: ArrayLike) -> list[Array | None]:
    """Return both, or `None` for one that is known to be 0."""
    given = (("label_smoothing", label_smoothing, 1), ("z_loss", z_loss, math.inf))
    return [
        None
        if isinstance(value, numbers.Real) and not value
        else checks.bounded(op, name, value, most)
        for name, value, most in given
    ]


def _passes(
    op: str,
    terms: list[Any],
    soft_cap: Any,
    implementation: Implementation | None,
    logits: Any,
    *others: Array,
) -> LogitPasses:
    if soft_cap is not None and not (
        isinstance(soft_cap, numbers.Real) and 0 < float(soft_cap) < math.inf
    ):
        raise ValueError(
            f"{op}: soft_cap must be a positive Python number or None, got {soft_cap!r}"
        )
    extras = (
        name for name, term in zip(("total", "squared"), terms, strict=True) if term is not None
    )
    choice = choose(op, implementation, logits, saves_passes=True, others=others)
    return LogitPasses(None if soft_cap is None else float(soft_cap), frozenset(extras), choice)


def as_int32(labels: Array, classes: Any) -> Array:
    """Convert labels such that none wraps around into the classes, or out of them."""
    if labels.dtype.itemsize < 4 or labels.dtype == jnp.int32:
        return labels.astype(jnp.int32)
    return jnp.where(labels < 0, -1, jnp.minimum(labels, classes).astype(jnp.int32))


def _losses(stats: LogitStats, labels: Array, classes: Any, smoothing: Any, z_loss: Any) -> Array:
    dtype, target = stats.picked.dtype, stats.picked
    if smoothing is not None:
        total = jnp.where((smoothing == 0) & jnp.isinf(stats.total), 0, stats.total)
        share = smoothing.astype(dtype)
        target = (1 - share) * target + share * total / jnp.asarray(classes, dtype)
    losses = stats.log_sum - target
    if z_loss is not None:
        losses += z_loss.astype(dtype) * stats.squared
    # The root is NaN beyond the last class. A literal NaN would always trip `jax.debug_nans`.
    losses *= jnp.sqrt(jnp.where(labels < classes, 1, -1).astype(dtype))
    return jnp.where(labels < 0, 0, losses)


def _of_logits(logits: Array, labels: Array, *terms: Any, passes: LogitPasses) -> Array:
    classes = logits.shape[-1]
    labels = as_int32(labels, classes)
    return _losses(logit_stats(logits, None, labels, passes=passes), labels, classes, *terms)


def _of_head(
    x: Array,
    w: Array,
    bias: Array | None,
    labels: Array,
    weights: Array | None,
    *terms: Any,
    head: ChunkedHead,
    reduction: Reduction,
) -> Array:
    classes, wide = w.shape[1], compute_dtype(head.dtype)
    labels = as_int32(labels, classes)
    # A NaN in an ignored row would reach the weight's gradient.
    x, w = jnp.where(labels[..., None] < 0, 0, cast(x, head.dtype)), cast(w, head.dtype)
    shares = jnp.where(labels < 0, 0, 1 if weights is None else weights.astype(wide)).astype(wide)
    if reduction == "mean":
        total = shares.sum()
        shares = jnp.where(total == 0, 0, shares / jnp.where(total == 0, 1, total))

    def reduced(stats: LogitStats) -> Array:
        losses = _losses(stats, labels, classes, *terms)
        # A row of no weight may well have a class that -inf forbids, such as that of padding.
        losses = shares * jnp.where((shares == 0) & jnp.isinf(losses), 0, losses)
        return losses if reduction == "none" else losses.sum()

    if head.count == 1:
        logits = head.product(x, w, (x.ndim - 1, 0))
        return reduced(logit_stats(logits, bias, labels, passes=head.passes))
    if reduction == "none":
        return reduced(head.stats(x, w, bias, labels))
    return head.loss(reduced, x, w, bias, labels)[0]


def _with_any_sharding(*arrays: Any, head: ChunkedHead, reduction: Reduction) -> Array:
    run = functools.partial(_of_head, head=head, reduction=reduction)
    rows = tuple(jax.typeof(arrays[0]).sharding.spec)[:-1] if reduction == "none" else ()
    return automatically_sharded(run, jax.P(*rows), *arrays)


_cross_entropy = jitted_op("cross_entropy", _of_logits)
_linear_cross_entropy = jitted_op("linear_cross_entropy", _with_any_sharding)
