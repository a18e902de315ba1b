"""The fold in training: a 1 x 1 convolution's statistics follow from its input's covariance.

With `xc = x - mean(x)` over n rows and `cov = xc.T @ xc / n`, the variance of `x @ w` is
`colsum(w * (cov @ w))`, so `x @ w` itself never has to exist.

Several convolutions whose norms are added up, each a branch, can share the passes over the wide
result. Their inputs lie side by side in x, their filters one below the other in w, and scale, bias
and eps have a row for each.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.lax import stop_gradient
from jax.scipy.linalg import block_diag

from jaxops._autodiff.collectives import pooled
from jaxops._autodiff.mapping import mapped_with
from jaxops._autodiff.rule import differentiable
from jaxops._autodiff.tangents import jvp_of_perturbed
from jaxops._dtypes import cast, compute_dtype, widen
from jaxops.normalization.clips import CLIPS
from jaxops.normalization.folding.ending import finish, gradient_of_z
from jaxops.normalization.folding.products import (
    outer_sum,
    product,
    rounded,
    small_product,
    wide_product,
    with_offset,
    with_ones,
)
from jaxops.normalization.folding.unit import OP
from jaxops.normalization.moments import (
    Moments,
    count_values,
    estimate_mean,
    pooled_moments,
    sound_variance,
)
from jaxops.normalization.passes import Mode, Output, both_gradients, inverse_std

_MOST_CANCELLATION = 64  # The variance's error in float32 is about 5e-8 times the cancellation.


@dataclasses.dataclass(frozen=True)
class Fold:
    mode: Mode
    widths: tuple[int, ...]
    """Each branch's number of input channels."""
    precision: Any

    @property
    def branches(self) -> list[slice]:
        edges = itertools.accumulate(self.widths, initial=0)
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    def spread(self, values: Array) -> Array:
        """Repeat each branch's row for each of its rows of w."""
        rows = zip(values, self.widths, strict=True)
        return jnp.concatenate([lax.broadcast(vector, (width,)) for vector, width in rows])

    def block_product(self, square: Array, w: Array) -> Array:
        """Multiply each branch's rows of w by its own block of `square`, never in TF32."""
        return jnp.concatenate(
            [small_product(square[b, b], w[b], "highest") for b in self.branches]
        )

    def column_sums(self, matrix: Array) -> Array:
        """Sum each branch's rows of a matrix that has w's shape."""
        return jnp.stack([matrix[branch].sum(0) for branch in self.branches])


class _Kept(NamedTuple):
    deviation: Array
    """`x - shift`, in x's dtype and `with_ones`."""
    shift: Array
    correction: Array
    """This device's mean of `deviation`."""
    w: Array
    cov_w: Array
    scale: Array
    inv_std: Array
    excess: Array | None
    """This device's mean of `x @ w`, less that of all devices."""
    cancels: Array | None
    """Whether sums over w's rows cancel more digits than float32 can spare."""
    z: Array | None


def _forward(
    x: Array, w: Array, scale: Array, bias: Array, residual: Array | None, eps: Array, *, fold: Fold
) -> tuple[tuple[Output, Moments], _Kept]:
    mode, dtype = fold.mode, compute_dtype(x.dtype)
    w, scale, bias, eps = (cast(a, dtype) for a in (w, scale, bias, eps))
    count, shift = count_values(x, None, 3), _shift(x)
    deviation = with_ones(x - shift[None, None, None])
    gram, total = outer_sum(deviation, deviation, len(w), fold.precision)
    gram, correction = gram[:, : len(w)] / count, total[: len(w)] / count
    cov = gram - correction[:, None] * correction[None]
    cov_w = fold.block_product(cov, w)
    variance, cancels = fold.column_sums(w * cov_w), None
    if x.dtype == dtype:
        # A filter that cancels what its inputs share loses twice as many digits through `cov`.
        uncancelled = fold.column_sums(w * w * jnp.diagonal(gram)[:, None])
        cancels = _for_any_example((uncancelled > _MOST_CANCELLATION * (variance + eps)).any())
        slow = functools.partial(_slow_cov_w_and_variance, deviation, correction, w, fold)
        cov_w, variance = lax.cond(cancels, slow, lambda: (cov_w, variance))

    # Rounding can leave a variance that cancels to nothing just below 0.
    variance = jnp.where(variance < 0, -variance, variance)
    mean = fold.column_sums((widen(shift) + correction)[:, None] * w)
    own = Moments(mean, jnp.zeros_like(mean), sound_variance(variance), count)
    moments, excess = pooled_moments(own, mode.axis_name)

    inv_std = inverse_std(moments.variance, eps)
    gain = scale * inv_std
    folded = rounded(w * fold.spread(gain), x.dtype)
    offset = (bias if excess is None else bias + excess * gain).sum(0)
    offset -= (correction[:, None] * folded).sum(0)
    affine = with_offset(deviation, folded, offset)
    z = product(deviation, *affine, residual, CLIPS.get(mode.activation), precision=fold.precision)
    if x.dtype != dtype:
        # The gradient's terms cancel best for the filter that was really used.
        gains = fold.spread(gain)
        w += stop_gradient(jnp.where(gains == 0, 0, folded / jnp.where(gains == 0, 1, gains) - w))
        cov_w = fold.block_product(cov, w)
    ending = z if mode.activation else None
    kept = _Kept(
        deviation, widen(shift), correction, w, cov_w, scale, inv_std, excess, cancels, ending
    )
    return (finish(z, mode), moments), kept


@custom_vmap
def _for_any_example(flag: Array) -> Array:
    """Under vmap, a `cond` on a mapped flag would always run both of its branches."""
    return flag


@_for_any_example.def_vmap
def _over_the_examples(size: int, mapped: list[bool], flag: Array) -> tuple[Array, bool]:
    return _for_any_example(flag.any()), False


def _shift(x: Array) -> Array:
    mean, low, high = estimate_mean(x, None, 3)
    if x.dtype.itemsize >= 4:
        return mean
    # In half precision, subtracting rounds, unless the values are close to what is subtracted.
    # A far tail on one side, as of borders or spikes, leaves most of them close.
    is_close = 2 * jnp.minimum(high - mean, mean - low) < jnp.abs(mean)
    return cast(jnp.where(is_close, mean, 0), x.dtype)


def _centred_products(
    deviation: Array, correction: Array, w: Array, fold: Fold
) -> list[tuple[Array, Array]]:
    """Return each branch's `xc` and `xc @ w`: the wide array that the fold otherwise avoids."""
    xc = deviation - correction[None, None, None]
    return [(xc[..., b], wide_product(xc[..., b], w[b], fold.precision)) for b in fold.branches]


def _slow_cov_w_and_variance(
    deviation: Array, correction: Array, w: Array, fold: Fold
) -> tuple[Array, Array]:
    pairs = _centred_products(deviation, correction, w, fold)
    sums = [outer_sum(xc, wide, xc.shape[-1], fold.precision)[0] for xc, wide in pairs]
    squares = [(wide * wide).sum((0, 1, 2)) for _, wide in pairs]
    count = count_values(deviation, None, 3)
    return jnp.concatenate(sums) / count, jnp.stack(squares) / count


def _slow_weighted_sums(kept: _Kept, dz: Array, fold: Fold) -> Array:
    pairs = _centred_products(kept.deviation, kept.correction, kept.w, fold)
    return jnp.stack([(dz * wide).sum((0, 1, 2)) for _, wide in pairs])


def _gradients(fold: Fold, kept: _Kept, g: Output) -> tuple[Array, ...]:
    dz, _ = gradient_of_z(g, kept.z, fold.mode, summed=False)
    deviation, w, inv_std = cast(kept.deviation, dz.dtype), kept.w, kept.inv_std
    count, gain = count_values(dz, None, 3), kept.scale * inv_std

    x_dz, dbias = outer_sum(deviation, dz, len(w), fold.precision)
    x_dz -= kept.correction[:, None] * dbias[None]
    weighted = fold.column_sums(w * x_dz)
    if kept.cancels is not None:
        weighted = lax.cond(
            kept.cancels, lambda: _slow_weighted_sums(kept, dz, fold), lambda: weighted
        )
    if kept.excess is None:
        dscale = weighted * inv_std
        slope, drift = gain * dscale * inv_std / count, None
    else:
        dscale = (weighted + kept.excess * dbias[None]) * inv_std
        total = pooled(count, fold.mode.axis_name)
        slope = pooled(gain * dscale, fold.mode.axis_name) * inv_std / total
        # This device's mean gradient at `x @ w`, which is 0 over all devices.
        drift = gain * dbias[None] / count - pooled(gain * dbias[None], fold.mode.axis_name) / total
        drift = fold.spread(drift - kept.excess * slope)

    dw = x_dz * fold.spread(gain) - kept.cov_w * fold.spread(count * slope)
    folded = rounded(w * fold.spread(gain), dz.dtype)
    offset = -(folded * dbias[None]).sum(1) / count
    if drift is not None:
        dw += (count * (kept.shift + kept.correction))[:, None] * drift
        offset += (w * drift).sum(1)
    coarse = rounded(offset, dz.dtype)
    direct = product(dz, folded.T, coarse, precision=fold.precision)
    dx = _less_the_variance_term(direct, offset - coarse, deviation, kept, slope, fold)
    deps = -0.5 * inv_std * gain * dscale
    return dx, dw, dscale, jnp.broadcast_to(dbias, dscale.shape), dz, deps


def _less_the_variance_term(
    direct: Array, offset: Array, deviation: Array, kept: _Kept, slope: Array, fold: Fold
) -> Array:
    """Return `direct + offset - xc @ (w * slope) @ w.T`."""
    w, weighted, dtype = kept.w, kept.w * fold.spread(-slope), direct.dtype
    blocks = (small_product(weighted[b], w[b].T, fold.precision) for b in fold.branches)
    matrix = rounded(block_diag(*blocks), dtype)
    matrix, bias = with_offset(
        deviation, matrix, offset - (kept.correction[:, None] * matrix).sum(0)
    )
    if dtype != jnp.float16:
        return product(deviation, matrix, bias, direct, precision=fold.precision)
    # The matrix is far smaller than the gradient, and would underflow.
    largest = stop_gradient(jnp.abs(matrix).max()) + 1e-30
    size = lax.reduce_precision(largest, 8, 0)  # A power of two, so that dividing does not round.
    return cast(wide_product(deviation, matrix / size, fold.precision) * size, dtype) + direct


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _half_gradients(fold: Fold, kept: _Kept, g: Output) -> tuple[Array, ...]:
    return mapped_with(_gradients(fold, kept, g), (kept, g))


@functools.partial(_half_gradients.defjvp, symbolic_zeros=True)
def _widened_once(fold: Fold, primals: Any, tangents: Any) -> Any:
    """Forward mode transposes the products, whose terms must cancel before they are rounded."""

    def in_float32(kept: _Kept, g: Output) -> tuple[Array, ...]:
        dx, dw, dscale, dbias, dz, deps = _gradients(fold, kept, jax.tree.map(widen, g))
        dtype = kept.deviation.dtype
        return mapped_with((cast(dx, dtype), dw, dscale, dbias, cast(dz, dtype), deps), (kept, g))

    return jvp_of_perturbed(in_float32, primals, tangents)


def _backward(kept: _Kept, g: Output, *, fold: Fold) -> tuple[Array, ...]:
    is_half = both_gradients(g)[0].dtype.itemsize < 4
    return _half_gradients(fold, kept, g) if is_half else _gradients(fold, kept, g)


def _value(*arrays: Any, fold: Fold) -> tuple[Output, Moments]:
    return _forward(*arrays, fold=fold)[0]


normalize_products = differentiable(_value, _backward, forward=_forward, has_aux=True, name=OP)
"""`activation(sum of batch_norm(x[branch] @ w[branch]) + residual)`, and each branch's moments."""
