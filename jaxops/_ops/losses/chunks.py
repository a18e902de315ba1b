"""The statistics of `x @ w + bias`, from a few rows of logits at a time.

A gradient needs the logits again, which costs a fourth product. A scalar loss that is linear in the
statistics avoids that: its slopes are known beforehand, so each chunk makes its gradients at once.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from jaxops._core.autodiff.rule import differentiable
from jaxops._core.compat import vary, varying_axes
from jaxops._core.dtypes import compute_dtype, widen
from jaxops._ops.losses.statistics import LogitPasses, LogitStats, logit_stats, stats_and_gradient
from jaxops._ops.wide_product import wide_product

CHUNK_BYTES = 1.2 * 2**30
"""On each device. Every chunk reads and writes all of the weight's gradient, so they are few."""


def automatically_sharded(function: Callable[..., Any], specs: Any, *args: Any) -> Any:
    """Explicit sharding has no rule for a product over a sharded axis, or for cutting chunks."""
    shardings = (jax.typeof(a).sharding for a in jax.tree.leaves(args))
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return function(*args)
    results = jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
    return jax.sharding.auto_axes(function, out_sharding=results)(*args)


def chunk_count(rows: Any, classes: Any, dtype: Any, *types: Any) -> int:
    """Return how many chunks the logits need, if they are spread over the mesh of these types."""
    size = rows * classes * jnp.dtype(dtype).itemsize
    if export.is_symbolic_dim(size):
        return 1
    return max(min(math.ceil(size / _devices(*types) / CHUNK_BYTES), rows), 1)


def thrifty_chunk_count(rows: Any, classes: Any, dtype: Any, x: Any, w: Any) -> int:
    """Return fewer, or 1, where the weight's float32 gradient would cost what the chunks save."""
    if (count := chunk_count(rows, classes, dtype, x, w)) == 1:
        return 1
    most = rows // (2 * x.shape[-1] * _devices(x, w))  # Chunks that are as large as that gradient.
    return min(count, most) if most >= 4 else 1


def _devices(*types: Any) -> int:
    meshes = [jax.sharding.get_abstract_mesh(), *(like.sharding.mesh for like in types)]
    return max(
        math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        for mesh in meshes
    )


@dataclasses.dataclass(frozen=True)
class ChunkedHead:
    """Its methods take `x` as `(..., features)`, `w` as `(features, classes)`, bias and labels."""

    passes: LogitPasses
    count: int
    dtype: Any
    """That of the product."""
    precision: Any = None

    def stats(self, *arrays: Any) -> LogitStats:
        known, _ = _all_chunks(lax.stop_gradient(arrays), None, self)
        return _with_gradient(*arrays, *known, head=self)

    def loss(
        self, of_stats: Callable[[LogitStats], Array], *arrays: Any
    ) -> tuple[Array, LogitStats]:
        """Return `of_stats(stats)`, which must be a scalar and affine, and the statistics."""
        zeros = self.passes.filled(jnp.zeros_like(arrays[-1], compute_dtype(self.dtype)))
        offset, slopes = jax.value_and_grad(of_stats)(vary(zeros, varying_axes(arrays)))
        total, known = _weighted_sum(*arrays, *slopes, head=self)
        stats = _with_gradient(*arrays, *known, head=self)
        return (offset + total).astype(offset.dtype), stats

    def product(self, a: Array, b: Array, axes: tuple[int, int], **options: Any) -> Array:
        numbers: Any = (([axes[0]], [axes[1]]), ([], []))
        return lax.dot_general(a, b, numbers, self.precision, **options)

    def wide_product(self, a: Array, b: Array, axes: tuple[int, int]) -> Array:
        return wide_product(functools.partial(self.product, axes=axes), a, b, self.dtype)


def _all_chunks(
    arrays: Sequence[Any], g: LogitStats | None, head: ChunkedHead
) -> tuple[LogitStats, Any]:
    """Return the statistics. Given their gradient, also return those of x, w and the bias."""
    run = functools.partial(_in_chunks, head=head)
    specs = jax.tree.map(lambda a: jax.typeof(a).sharding.spec, (*arrays[:3],))
    rows = head.passes.filled(jax.P(*tuple(specs[0])[:-1]))
    return automatically_sharded(run, (rows, g and specs), *arrays, g)


def _in_chunks(
    x: Array, w: Array, bias: Any, labels: Array, g: LogitStats | None, *, head: ChunkedHead
) -> tuple[LogitStats, Any]:
    rows = labels.size
    step = 8 * _devices(jax.typeof(x), jax.typeof(w))
    length = -(-rows // (head.count * step)) * step

    # A chunk takes every `count`th row, so it is sharded as the rows are.
    def split(a: Array, fill: int = 0) -> Array:
        a = a.reshape(rows, *a.shape[labels.ndim :])
        padding = [(0, length * head.count - rows)] + [(0, 0)] * (a.ndim - 1)
        a = jnp.pad(a, padding, constant_values=fill)
        return a.reshape(length, head.count, *a.shape[1:]).swapaxes(0, 1)

    def joined(*parts: Array) -> Array:
        a = lax.collapse(jnp.stack(parts, 1), 0, 2)
        return a[:rows].reshape(*labels.shape, *a.shape[1:])

    unit = _unit(g, head.dtype) if g else 1
    chunks = (split(x), split(labels, -1), jax.tree.map(lambda a: split(a / unit), g))
    results: list[Any] = []
    sums: Any = None
    # Not a scan, for which XLA would copy a transposed table and fill the sums with zeros.
    for i in range(head.count):
        chunk = jax.tree.map(operator.itemgetter(i), chunks)
        if results:  # One chunk must end before the next begins.
            chunk, results[-1], sums = lax.optimization_barrier((chunk, results[-1], sums))
        result, sums = _one_chunk(w, bias, *chunk, sums, head=head)
        results.append(result)
    stats, dx = jax.tree.map(joined, *results)
    return stats, g and jax.tree.map(lambda a: a * unit, (dx, *sums))


@functools.partial(jax.jit, static_argnames="head")
def _one_chunk(
    w: Array, bias: Any, x: Array, labels: Array, g: LogitStats | None, sums: Any, head: ChunkedHead
) -> tuple[Any, Any]:
    """Return the statistics and x's gradient, and add to the `sums` for w and the bias."""
    logits = head.product(x, w, (1, 0), preferred_element_type=head.dtype)
    if g is None:
        return (logit_stats(logits, bias, labels, passes=head.passes), None), None
    stats, dlogits = stats_and_gradient(logits, bias, labels, g, head.passes)
    dbias = None if bias is None else widen(dlogits).sum(0)
    terms = (head.wide_product(x, dlogits, (0, 0)), dbias)
    sums = terms if sums is None else jax.tree.map(jnp.add, sums, terms)
    return (stats, head.wide_product(dlogits, w, (1, 1))), sums


def _unit(g: LogitStats, dtype: Any) -> Any:
    """Return a unit for the logits' gradient, in which it neither vanishes nor overflows.

    A mean makes it too small for float16, and a loss scale is known only after the last chunk.
    """
    if dtype != jnp.float16:
        return 1
    largest = float(jnp.finfo(dtype).max)
    limits = LogitStats(max=0, log_sum=1, picked=1, total=1, squared=2 * largest, argmax=0)
    bounds = sum(abs(a) * limit for a, limit in zip(g, limits, strict=True) if a is not None)
    bound = jnp.max(lax.stop_gradient(bounds), where=jnp.isfinite(bounds), initial=0)
    # The power of two that brings the bound to just under 2**15.
    return jnp.ldexp(jnp.ones_like(bound), jnp.frexp(bound)[1] - 15)


def _dot(slopes: LogitStats, stats: LogitStats) -> Array:
    def term(slope: Array, stat: Array) -> Array:
        return slope * jnp.where((slope != 0) | jnp.isfinite(stat), stat, 0)

    return jnp.sum(sum(jax.tree.leaves(jax.tree.map(term, slopes, stats))))


# The operands of both ops below are x, w, the bias and the labels, and then a `LogitStats`.
def _sum_value(*arrays: Any, head: ChunkedHead) -> tuple[Array, LogitStats]:
    stats, _ = _all_chunks(arrays[:4], None, head)
    return _dot(LogitStats(*arrays[4:]), stats), stats


def _sum_forward(*arrays: Any, head: ChunkedHead) -> tuple[Any, Any]:
    slopes = LogitStats(*arrays[4:])
    stats, gradients = _all_chunks(arrays[:4], slopes, head)
    return (_dot(slopes, stats), stats), (*gradients, None, *stats)


def _sum_backward(gradients: Any, g: Array, *, head: ChunkedHead) -> Any:
    return jax.tree.map(lambda a: a * g, gradients)


_weighted_sum = differentiable(
    _sum_value, _sum_backward, forward=_sum_forward, has_aux=True, name="linear_cross_entropy"
)


def _known(*arrays: Any, head: ChunkedHead) -> LogitStats:
    return LogitStats(*arrays[4:])


def _known_forward(*arrays: Any, head: ChunkedHead) -> tuple[LogitStats, Any]:
    # Through the op again, or a second derivative would take the statistics for constants.
    return _with_gradient(*arrays, head=head), arrays[:4]


def _known_backward(arrays: Any, g: LogitStats, *, head: ChunkedHead) -> Any:
    return *_all_chunks(arrays, g, head)[1], None, *[None] * len(g)


_with_gradient = differentiable(
    _known, _known_backward, forward=_known_forward, name="linear_cross_entropy"
)
"""Gives statistics that are already known a gradient, which computes the logits again."""
