"""The fold with fixed statistics: any convolution takes the gain into its filter.

A large mean of x multiplies the rounding of the filter, and makes the offset large too. So both are
rounded in ways that leave each channel's mean where the two ops would put it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff.rule import differentiable
from jaxops._core.barriers import barrier
from jaxops._core.dtypes import cast, compute_dtype
from jaxops._kernels.sweeper import along
from jaxops._ops.normalization.clips import CLIPS
from jaxops._ops.normalization.folding.conv_bn import OP
from jaxops._ops.normalization.folding.ending import finish, gradient_of_z
from jaxops._ops.normalization.folding.products import rounded
from jaxops._ops.normalization.moments import other_axes
from jaxops._ops.normalization.passes import Mode, NormOutput, inverse_std
from jaxops._ops.windows.convolving import Convolution


@functools.partial(jax.jit, static_argnames=("conv", "mode"))  # Traced once, for `_value` too.
def _forward(
    x: Array,
    w: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    eps: Array,
    mean: Array,
    variance: Array,
    *,
    conv: Convolution,
    mode: Mode,
) -> tuple[NormOutput, Any]:
    dtype = compute_dtype(x.dtype)
    w, scale, bias, mean, variance = (cast(a, dtype) for a in (w, scale, bias, mean, variance))
    # The running mean is that of the filter in x's dtype.
    w, inv_std = rounded(w, x.dtype), inverse_std(variance, eps)
    gain = scale * inv_std
    offset = bias - mean * gain
    stretch = _stretch(offset - rounded(offset, x.dtype), mean * gain, scale, bias)
    folded = w * along(gain * (1 + stretch), conv.layouts[1].index("O"), w.ndim)
    folded = _rounded_keeping_sums(folded, conv, x.dtype)

    # XLA can make one cuDNN call of all this, if nothing from either side is mixed into it.
    folded, offset = barrier((folded, cast(offset, x.dtype)))
    z = conv.apply(x, folded, offset)
    z = z if residual is None else z + jnp.broadcast_to(residual, z.shape)
    clip = CLIPS.get(mode.activation)
    z = barrier(clip.value(z) if clip else z)
    return finish(z, mode), (x, w, folded, gain, mean, inv_std, z)


def _stretch(lost: Array, centre: Array, scale: Array, bias: Array) -> Array:
    """Return the share by which to raise the gain, so that it makes up what the offset has `lost`.

    The product has the mean `centre` and the deviation `scale`. The share is a rounding at most.
    """
    size = centre * centre + scale * scale + bias * bias
    return lax.stop_gradient(lost * (centre / jnp.where(size > 0, size, 1)))


def _rounded_keeping_sums(w: Array, conv: Convolution, dtype: Any) -> Array:
    """Round a filter, and let one weight make up for the errors of those that meet the same mean.

    A window's weights all meet one channel, so its smallest, which rounds finest, can do that. The
    channels of a 1 x 1 filter may differ in size, so only its largest weight is safe to change.
    """
    is_window = conv.windows.cells > 1
    axis = conv.layouts[1].index("H" if is_window else "I")
    runs = lax.collapse(w, axis, axis + 1 + is_window)
    coarse, places = rounded(runs, dtype), lax.broadcasted_iota(jnp.int32, runs.shape, axis)
    # Rounding freed the low bits, so a place there breaks ties. An argmax would move more bytes.
    ranks = jnp.abs(lax.stop_gradient(coarse)).astype(jnp.float32).view(jnp.int32) + places
    chosen = (jnp.min if is_window else jnp.max)(ranks, axis, keepdims=True)
    lost = lax.stop_gradient(runs - coarse).sum(axis, keepdims=True)
    return cast(jnp.where(ranks == chosen, coarse + lost, coarse), dtype).reshape(w.shape)


def _value(*arrays: Any, **options: Any) -> NormOutput:
    return _forward(*arrays, **options)[0]


def _backward(
    saved: Any, g: NormOutput, *, conv: Convolution, mode: Mode
) -> tuple[Array | None, ...]:
    x, w, folded, gain, mean, inv_std, z = saved
    dz, dbias = gradient_of_z(g, z, mode, summed=True)
    dfolded, axis = cast(conv.filter_gradient(x, dz, like=w), w.dtype), conv.layouts[1].index("O")
    dscale = ((w * dfolded).sum(other_axes(w, axis)) - mean * dbias) * inv_std
    dx, dw = conv.data_gradient(folded, dz, like=x), dfolded * along(gain, axis, w.ndim)
    return dx, dw, dscale, dbias, dz, -0.5 * inv_std * gain * dscale, None, None


normalize_convolution = differentiable(_value, _backward, forward=_forward, name=OP)
"""`activation(batch_norm(conv(x, w)) + residual)`, with the mean and variance given."""
