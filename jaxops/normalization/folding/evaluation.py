"""The fold with fixed statistics: any convolution takes the gain into its filter."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._autodiff.rule import differentiable
from jaxops._dtypes import cast
from jaxops._windows.convolving import Convolution
from jaxops.normalization.clips import CLIPS
from jaxops.normalization.folding.ending import finish, gradient_of_z
from jaxops.normalization.folding.unit import OP
from jaxops.normalization.passes import Mode, Output


def _forward(
    x: Array, w: Array, offset: Array, residual: Array | None, *, conv: Convolution, mode: Mode
) -> tuple[Output, Any]:
    # XLA makes one cuDNN call of all this, if nothing from either side is mixed into it.
    w, offset = lax.optimization_barrier((cast(w, x.dtype), cast(offset, x.dtype)))
    z = conv.apply(x, w, offset)
    z = z if residual is None else z + jnp.broadcast_to(residual, z.shape)
    clip = CLIPS.get(mode.activation)
    z = lax.optimization_barrier(clip.value(z) if clip else z)
    return finish(z, mode), (x, w, z)


def _value(*arrays: Any, **options: Any) -> Output:
    return _forward(*arrays, **options)[0]


def _backward(saved: Any, g: Output, *, conv: Convolution, mode: Mode) -> tuple[Array | None, ...]:
    x, w, z = saved
    dz, doffset = gradient_of_z(g, z, mode, summed=True)
    return conv.data_gradient(w, dz, like=x), conv.filter_gradient(x, dz, like=w), doffset, dz


convolve_and_finish = differentiable(_value, _backward, forward=_forward, name=OP)
"""`activation(conv(x, w) + offset + residual)`."""
