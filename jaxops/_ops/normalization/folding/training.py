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
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient
from jax.scipy.linalg import block_diag

from jaxops._core.autodiff.collectives import psum
from jaxops._core.autodiff.mapping import mapped_with
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.autodiff.tangents import jvp_of_perturbed
from jaxops._core.dtypes import cast, compute_dtype, widen
from jaxops._ops.normalization.clips import CLIPS
from jaxops._ops.normalization.folding.conv_bn import OP
from jaxops._ops.normalization.folding.ending import finish, gradient_of_z
from jaxops._ops.normalization.folding.pixel_sums import (
    MOST_ROWS,
    MOST_ROWS_OF_A_GRADIENT,
    pixel_product,
)
from jaxops._ops.normalization.folding.products import (
    product,
    rounded,
    small_product,
    with_offset,
    with_ones,
)
from jaxops._ops.normalization.moments import (
    Moments,
    count_values,
    estimate_mean,
    moments_over_axis,
    sound_variance,
)
from jaxops._ops.normalization.passes import Mode, NormOutput, inverse_std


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


class _FoldResiduals(NamedTuple):
    deviation: Array
    """`(x - shift) / divisor`, in x's dtype and `with_ones`. The next three are to match."""
    mean: Array
    """This device's mean of x."""
    correction: Array
    """This device's mean of `deviation`."""
    w: Array
    divisor: Array | None
    cov_w: Array
    scale: Array
    inv_std: Array
    excess: Array | None
    """This device's mean of `x @ w`, less that of all devices."""
    z: Array | None


@functools.partial(jax.jit, static_argnames="fold")  # Traced once, for `_value` too.
def _forward(
    x: Array, w: Array, scale: Array, bias: Array, residual: Array | None, eps: Array, *, fold: Fold
) -> tuple[tuple[NormOutput, Moments], _FoldResiduals]:
    mode, dtype, inputs = fold.mode, compute_dtype(x.dtype), len(w)
    w, scale, bias, eps = (cast(a, dtype) for a in (w, scale, bias, eps))
    count, (shift, divisor) = count_values(x, None, 3), _shift_and_divisor(x)
    deviation = widen(x) - shift[None, None, None]
    if divisor is not None:
        deviation, shift, w = (
            deviation / divisor[None, None, None],
            shift / divisor,
            w * divisor[:, None],
        )
    deviation = with_ones(cast(deviation, x.dtype))
    gram = pixel_product(deviation, deviation, MOST_ROWS, fold.precision) / count
    correction = gram[inputs, :inputs]
    cov = gram[:inputs, :inputs] - correction[:, None] * correction[None]
    variance = fold.column_sums(w * fold.block_product(cov, w))

    # Rounding can leave a variance that cancels to nothing just below 0.
    variance = jnp.where(variance < 0, -variance, variance)
    # Evaluation will convolve with the rounded filter, and subtract this mean from the result.
    x_mean = shift + correction
    mean = fold.column_sums(x_mean[:, None] * rounded(w, x.dtype))
    own = Moments(mean, jnp.zeros_like(mean), sound_variance(variance), count)
    moments, excess = moments_over_axis(own, mode.axis_name)

    inv_std = inverse_std(moments.variance, eps)
    gain = scale * inv_std
    gains = fold.spread(gain)
    folded = rounded(w * gains, x.dtype)
    offset = (bias if excess is None else bias + excess * gain).sum(0)
    matrix = with_offset(deviation, folded, offset - (correction[:, None] * folded).sum(0))
    clip = CLIPS.get(mode.activation)
    z = product(deviation, matrix, None, residual, clip, precision=fold.precision)
    # The gradient's terms cancel best for the filter that was really used.
    w += stop_gradient(jnp.where(gains == 0, 0, folded / jnp.where(gains == 0, 1, gains) - w))
    cov_w, ending = fold.block_product(cov, w), z if mode.activation else None
    kept = _FoldResiduals(
        deviation, x_mean, correction, w, divisor, cov_w, scale, inv_std, excess, ending
    )
    return (finish(z, mode), moments), kept


def _shift_and_divisor(x: Array) -> tuple[Array, Array | None]:
    """Return what to subtract from each channel, and in float16 what to divide it by then."""
    mean, low, high = estimate_mean(x, None, 3)
    # In half precision, subtracting rounds, unless the values are close to what is subtracted.
    # A far tail on one side, as of borders or spikes, leaves most of them close.
    is_close = jnp.minimum(high - mean, mean - low) < 0.75 * jnp.abs(mean)
    shift = rounded(jnp.where(is_close, mean, 0), x.dtype)
    if x.dtype != jnp.float16:
        return shift, None
    # With pixels no longer than 1, a filter that underflows loses no more than its result does.
    length = jnp.maximum(high - shift, shift - low) * (math.sqrt(x.shape[-1]) / 2)
    return shift, _power_of_two(length, at_least=1)


def _power_of_two(near: Array, at_least: float) -> Array:
    """Return numbers by which dividing does not round."""
    return lax.reduce_precision(jnp.maximum(near, at_least), 8, 0)


def _gradients(fold: Fold, kept: _FoldResiduals, g: NormOutput) -> tuple[Array, ...]:
    dz, _ = gradient_of_z(g, kept.z, fold.mode, summed=False)
    deviation, w, inv_std = cast(kept.deviation, dz.dtype), kept.w, kept.inv_std
    count, gain = count_values(dz, None, 3), kept.scale * inv_std

    sums = pixel_product(deviation, dz, MOST_ROWS_OF_A_GRADIENT, fold.precision)
    dbias = sums[len(w)]
    x_dz = sums[: len(w)] - kept.correction[:, None] * dbias[None]
    weighted = fold.column_sums(w * x_dz)
    if kept.excess is None:
        dscale = weighted * inv_std
        slope, drift = gain * dscale * inv_std / count, None
    else:
        dscale = (weighted + kept.excess * dbias[None]) * inv_std
        total = psum(count, fold.mode.axis_name)
        slope = psum(gain * dscale, fold.mode.axis_name) * inv_std / total
        # This device's mean gradient at `x @ w`, which is 0 over all devices.
        drift = gain * dbias[None] / count - psum(gain * dbias[None], fold.mode.axis_name) / total
        drift = fold.spread(drift - kept.excess * slope)
    gains, slopes = fold.spread(gain), fold.spread(slope)
    dw = x_dz * gains - kept.cov_w * (count * slopes)
    if drift is not None:
        dw += (count * kept.mean)[:, None] * drift

    # float16 has little range, so each channel of dx is worked out at the size of dz.
    back = w
    if kept.divisor is not None:
        lengths = jnp.linalg.norm(stop_gradient(w * gains), axis=1)
        sizes = _power_of_two(lengths, at_least=2**-14)
        back, dw = w / sizes[:, None], dw * kept.divisor[:, None]
    folded = rounded(back * gains, dz.dtype)
    offset = -(folded * dbias[None]).sum(1) / count
    if drift is not None:
        offset += (back * drift).sum(1)
    coarse = rounded(offset, dz.dtype)
    direct = product(dz, folded.T, coarse, precision=fold.precision)

    # The variance's share of dx is `-xc @ (w * slopes) @ w.T`.
    blocks = (small_product(-(w * slopes)[b], back[b].T, fold.precision) for b in fold.branches)
    matrix = rounded(block_diag(*blocks), dz.dtype)
    offset = offset - coarse - (kept.correction[:, None] * matrix).sum(0)
    matrix = with_offset(deviation, matrix, offset)
    dx = product(deviation, matrix, None, direct, precision=fold.precision)
    if kept.divisor is not None:
        dx = cast(widen(dx) * (sizes / kept.divisor)[None, None, None], dx.dtype)
    deps = -0.5 * inv_std * gain * dscale
    return dx, dw, dscale, jnp.broadcast_to(dbias, dscale.shape), dz, deps


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _half_gradients(fold: Fold, kept: _FoldResiduals, g: NormOutput) -> tuple[Array, ...]:
    return mapped_with(_gradients(fold, kept, g), (kept, g))


@functools.partial(_half_gradients.defjvp, symbolic_zeros=True)
def _widened_once(fold: Fold, primals: Any, tangents: Any) -> Any:
    """Forward mode transposes the products, whose terms must cancel before they are rounded."""

    def in_float32(kept: _FoldResiduals, g: NormOutput) -> tuple[Array, ...]:
        dx, dw, dscale, dbias, dz, deps = _gradients(fold, kept, jax.tree.map(widen, g))
        dtype = kept.deviation.dtype
        return mapped_with((cast(dx, dtype), dw, dscale, dbias, cast(dz, dtype), deps), (kept, g))

    return jvp_of_perturbed(in_float32, primals, tangents)


def _backward(kept: _FoldResiduals, g: NormOutput, *, fold: Fold) -> tuple[Array, ...]:
    return _half_gradients(fold, kept, g)


def _value(*arrays: Any, fold: Fold) -> tuple[NormOutput, Moments]:
    return _forward(*arrays, fold=fold)[0]


normalize_products = differentiable(_value, _backward, forward=_forward, has_aux=True, name=OP)
"""`activation(sum of batch_norm(x[branch] @ w[branch]) + residual)`, and each branch's moments."""
