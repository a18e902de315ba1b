"""Attention through XLA, one block of queries at a time, and its gradient.

A block holds its queries' whole rows of scores, less the keys that the band hides from all of them.
The gradient makes each block's weights again, so only the arguments are kept between the passes.

In the subscripts, `n` is the batch, `h` a head of the keys, `g` one of the query heads that share
it, `q` and `k` the positions, and `f` a feature.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from jaxops._core.autodiff.rule import differentiable
from jaxops._core.autodiff.stand_in import standing_for
from jaxops._core.barriers import barrier
from jaxops._core.dtypes import cast, widen
from jaxops._core.platforms import by_platform
from jaxops._core.settings import is_plain
from jaxops._ops.attention.band import Band
from jaxops._ops.wide_product import wide_product

_MOST_UNADDED = 5  # The blocks' gradients of the keys wait until they are this many times the keys.


class Scoring(NamedTuple):
    """How the products of queries and keys become scores."""

    scale: float
    soft_cap: float | None
    band: Band
    rounds_products: bool = False
    """They are stored in the queries' dtype, as in some of the code that `accelerate` replaces."""


class ScoreBlock(NamedTuple):
    queries: slice
    keys: slice

    def of(self, x: Array | None) -> Array | None:
        """Return the block's part of a mask or a bias, whose axes may have size 1."""
        if x is None:
            return None
        rows, columns = (
            slice(None) if size == 1 else part for size, part in zip(x.shape[2:], self, strict=True)
        )
        return x[:, :, rows, columns]


def score_blocks(queries: Any, keys: Any, features: Any, band: Band) -> list[ScoreBlock]:
    """Cut the scores into blocks, for that many queries, keys and features in a head."""
    if is_plain() or any(map(export.is_symbolic_dim, (queries, keys, features))) or not queries:
        return [ScoreBlock(slice(0, queries), slice(0, keys))]
    # Each block reads the keys and writes a gradient for them, which its rows must outweigh.
    worthwhile = queries // max(256, 2 * features)
    # Those of a band differ in shape, so each is compiled on its own.
    most = 16 if queries > 8192 or (band == Band() and queries >= 64 * features) else 8
    count = max(1, min(worthwhile, most))
    rows = 8 * math.ceil(queries / count / 8)  # Tensor cores work on multiples of 8.
    ranges = [slice(start, min(start + rows, queries)) for start in range(0, queries, rows)]
    return [ScoreBlock(own, band.keys_of(own, keys)) for own in ranges]


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return wide_product(functools.partial(jnp.einsum, subscripts), a, b, a.dtype)


def _grouped(x: Array, heads: int) -> Array:
    """Turn `(n, q, all heads, f)` into `nhgqf`."""
    n, positions, all_heads, features = x.shape
    return x.reshape(n, positions, heads, all_heads // heads, features).transpose(0, 2, 3, 1, 4)


def _ungrouped(x: Array) -> Array:
    n, heads, group, positions, features = x.shape
    return x.transpose(0, 3, 1, 2, 4).reshape(n, positions, heads * group, features)


def _by_group(x: Array, heads: int) -> Array:
    """Turn a mask or a bias into `nhgqk`."""
    split = (1, 1) if x.shape[1] == 1 else (heads, x.shape[1] // heads)
    return x.reshape(x.shape[0], *split, *x.shape[2:])


def _weights(
    q: Array, k: Array, mask: Array | None, bias: Array | None, block: ScoreBlock, scoring: Scoring
) -> tuple[Array, Array | float]:
    """Return a block's weights, and the slope of its soft cap."""
    subscripts = "nhgqf,nhkf->nhgqk"
    products = (jnp.einsum if scoring.rounds_products else _product)(subscripts, q, k)
    scores = widen(products) * scoring.scale
    slope: Array | float = 1.0
    if scoring.soft_cap is not None:
        bounded = jnp.tanh(scores / scoring.soft_cap)
        scores, slope = scoring.soft_cap * bounded, 1 - bounded * bounded
    if (bias := block.of(bias)) is not None:
        scores += _by_group(cast(bias, scores.dtype), k.shape[1])
    if (mask := scoring.band.applied(block.of(mask), *block)) is not None:
        scores = jnp.where(_by_group(mask, k.shape[1]), scores, -jnp.inf)
    top = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - lax.stop_gradient(top))
    return weights / _row_totals(weights), slope


def _row_totals(weights: Array) -> Array:
    """Return 1 for a row that is wholly hidden, so that dividing leaves its zeros."""
    totals = weights.sum(-1, keepdims=True)
    return jnp.where(totals == 0, 1, totals)


def _attention(
    q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, *, scoring: Scoring
) -> Array:
    blocks = score_blocks(q.shape[1], k.shape[1], q.shape[3], scoring.band)
    q, k, v = _grouped(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)
    done: list[Array] = []
    for block in blocks:
        own = q[..., block.queries, :]
        if done:  # Or XLA may hold the scores of all the blocks at once.
            own, done[-1] = barrier((own, done[-1]))
        weights, _ = _weights(own, k[:, :, block.keys], mask, bias, block, scoring)
        done.append(jnp.einsum("nhgqk,nhkf->nhgqf", cast(weights, v.dtype), v[:, :, block.keys]))
    return _ungrouped(jnp.concatenate(done, 3))


def _softmax_backward(weights: Array, dweights: Array) -> tuple[Array, Array]:
    """Return the weights in the dtype of their gradient, and the gradient of the scores."""
    mean = (weights * widen(dweights)).sum(-1, keepdims=True)
    return cast(weights, dweights.dtype), weights * (widen(dweights) - mean)


def _softmax_backward_in_fewer_bytes(weights: Array, dweights: Array) -> tuple[Array, Array]:
    """Its steps are not all linear in `dweights`, so the plain form gives its derivatives."""
    rounded = cast(weights, dweights.dtype)
    if rounded.dtype != weights.dtype:
        rounded = barrier(rounded)  # Or XLA reads the float32 scores again for each use.
    p = widen(rounded)
    # A row's shift cancels below. It looks like a softmax's, which XLA makes one pass of, not two.
    dp = jnp.where(p == 0, 0, widen(dweights))
    dp -= dp.max(-1, keepdims=True, initial=-jnp.inf)
    # Rounded weights do not add up to 1, but each row of the scores' gradient must add up to 0.
    dscores = p * (dp - (p * dp).sum(-1, keepdims=True) / _row_totals(p))
    return standing_for(_softmax_backward, lax.stop_gradient((rounded, dscores)), weights, dweights)


class _BlockGradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    bias: Array | None


def _block_gradients(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    g: Array,
    block: ScoreBlock,
    scoring: Scoring,
) -> _BlockGradients:
    """Given the block's own part of q, k, v and g, return their gradients and the bias's."""
    weights, slope = _weights(q, k, mask, bias, block, scoring)
    dweights = jnp.einsum("nhgqf,nhkf->nhgqk", g, v)
    rounded, dscores = by_platform(
        weights, dweights, default=_softmax_backward, cuda=_softmax_backward_in_fewer_bytes
    )
    dproducts = cast(dscores * slope, q.dtype)
    dbias = None
    if bias is not None:
        n, heads, group, *positions = dscores.shape
        shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
        dbias = dscores.reshape(n, heads * group, *positions).sum(shared, keepdims=True)
    return _BlockGradients(
        cast(_product("nhgqk,nhkf->nhgqf", dproducts, k) * scoring.scale, q.dtype),
        cast(_product("nhgqk,nhgqf->nhkf", dproducts, q) * scoring.scale, k.dtype),
        jnp.einsum("nhgqk,nhgqf->nhkf", rounded, g),
        dbias,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _KeyRangeGradient:
    """A gradient for a range of the keys."""

    array: Any
    start: int = dataclasses.field(metadata={"static": True})

    def padded(self, axis: int, keys: Any) -> Array:
        if self.array.shape[axis] == keys:
            return self.array
        widths = [(0, 0)] * self.array.ndim
        widths[axis] = (self.start, keys - self.start - self.array.shape[axis])
        return jnp.pad(self.array, widths)


def _backward(saved: Any, g: Array, *, scoring: Scoring) -> tuple[Array | None, ...]:
    q, k, v, mask, bias = saved
    _, keys, heads, features = k.shape
    blocks = score_blocks(q.shape[1], keys, features, scoring.band)
    q, k, v, g = _grouped(q, heads), k.swapaxes(1, 2), v.swapaxes(1, 2), _grouped(g, heads)
    dq: list[Array] = []
    dk: list[_KeyRangeGradient] = []
    dv: list[_KeyRangeGradient] = []
    dbias: list[_KeyRangeGradient] = []
    for block in blocks:
        own_q, own_g = q[..., block.queries, :], g[..., block.queries, :]
        if len(blocks) > 1:  # Or XLA may keep the forward pass's scores, or those of every block.
            own_q, own_g, dq[-1:], dk[-1:], dv[-1:], dbias[-1:] = barrier(
                (own_q, own_g, dq[-1:], dk[-1:], dv[-1:], dbias[-1:])
            )
        own_k, own_v = k[:, :, block.keys], v[:, :, block.keys]
        found = _block_gradients(own_q, own_k, own_v, mask, bias, own_g, block, scoring)
        dq.append(found.q)
        dbias.append(_KeyRangeGradient(found.bias, block.keys.start))
        dk, dv = (
            [*parts, _KeyRangeGradient(x, block.keys.start)]
            for parts, x in [(dk, found.k), (dv, found.v)]
        )
        # Adding after each block would cost more passes, and only at the end more memory.
        if len(blocks) > 1 and sum(part.array.shape[2] for part in dk) >= _MOST_UNADDED * keys:
            dk, dv = (
                [_KeyRangeGradient(_total(p.padded(2, keys) for p in parts), 0)]
                for parts in (dk, dv)
            )
    return (
        _ungrouped(jnp.concatenate(dq, 3)),
        *(_total(part.padded(2, keys) for part in parts).swapaxes(1, 2) for parts in (dk, dv)),
        None,
        None if bias is None else _bias_gradient(dbias, bias.shape),
    )


def _total(parts: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, map(widen, parts))


def _bias_gradient(parts: list[_KeyRangeGradient], shape: Any) -> Array:
    padded = [part.padded(3, shape[3]) for part in parts]
    return _total(padded) if shape[2] == 1 else jnp.concatenate(padded, 2)


attention_in_blocks = differentiable(_attention, _backward, name="attention")
