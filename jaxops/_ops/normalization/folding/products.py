"""Matrix products over the channels of channels-last images, in the forms that XLA fuses on a GPU.

The input is given extra channels of ones. Its products then hold its sums and the
other factor's as well, and can add an offset with more digits than half precision has.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._core.barriers import barrier
from jaxops._core.dtypes import cast
from jaxops._ops.normalization.clips import Clip
from jaxops._ops.wide_product import wide_product

_ALIGNMENT = 8  # Tensor cores load this many half-precision channels at a time.


def with_ones(x: Array) -> Array:
    extra = 2 + -(x.shape[-1] + 2) % _ALIGNMENT
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, extra)), constant_values=1)


def with_offset(x: Array, matrix: Array, offset: Array) -> Array:
    """Return the matrix whose product with x, which is `with_ones`, is `x @ matrix + offset`."""
    coarse = rounded(offset, x.dtype)
    rows = jnp.concatenate([matrix, coarse[None], (offset - coarse)[None]])
    return jnp.pad(rows, ((0, x.shape[-1] - len(rows)), (0, 0)))


def rounded(values: Array, dtype: Any) -> Array:
    """Keep only the digits that `dtype` has. XLA would skip a cast there and back."""
    if values.dtype == dtype:
        return values
    return lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, jnp.finfo(dtype).nmant)


def product(
    x: Array,
    matrix: Array,
    bias: Array | None,
    added: Array | None = None,
    clip: Clip | None = None,
    *,
    precision: Any,
) -> Array:
    """Return `clip(x @ matrix + bias + added)` in x's dtype, from one pass."""

    def finished(z: Array, bias: Array | None, added: Array | None) -> Array:
        for term in (bias, added):
            z = z if term is None else z + jnp.broadcast_to(cast(term, z.dtype), z.shape)
        return cast(clip.value(z) if clip else z, x.dtype)

    def as_matrices(x: Array, matrix: Array, *terms: Array | None) -> Array:
        return finished(_over_channels(x, matrix, precision), *terms)

    def as_convolution(x: Array, matrix: Array, *terms: Array | None) -> Array:
        z = _convolved(x, barrier(matrix.T), precision)
        return barrier(finished(z, *terms))

    operands = (x, cast(matrix, x.dtype), bias, added)
    # cuDNN takes in other arrays but has no upper bound, and XLA's own products are the reverse.
    if x.dtype.itemsize >= 4 or (clip and clip.high < math.inf and bias is None and added is None):
        return as_matrices(*operands)
    on_cuda = _unless_transformed(as_convolution, as_matrices)
    return lax.platform_dependent(*operands, cuda=on_cuda, default=as_matrices)


def small_product(a: Array, b: Array, precision: Any) -> Array:
    """Return `a @ b`. On a GPU, XLA would compile a kernel for each shape, where cuDNN has one."""

    def as_convolution(a: Array, b: Array) -> Array:
        return _convolved(b.T[None, None], a, precision)[0, 0].T

    as_matrices = functools.partial(jnp.matmul, precision=precision)
    on_cuda = _unless_transformed(as_convolution, as_matrices)
    return lax.platform_dependent(a, b, cuda=on_cuda, default=as_matrices)


def _convolved(x: Array, rows: Array, precision: Any) -> Array:
    """Return `x @ rows.T` for a batch of images."""
    layouts = ("NHWC", "OHWI", "NHWC")
    return lax.conv_general_dilated(
        x, rows[:, None, None], (1, 1), "VALID", dimension_numbers=layouts, precision=precision
    )


def _unless_transformed(
    usual: Callable[..., Array], otherwise: Callable[..., Array]
) -> Callable[..., Array]:
    """Return `usual`, with `otherwise` standing in under vmap and for its derivative.

    vmap gives a convolution groups, and XLA splits a grouped 1 x 1 wrongly before JAX 0.12.2.
    """
    unmapped = custom_vmap(usual)

    @unmapped.def_vmap
    def mapped(size: int, are_mapped: list[bool | None], *args: Array | None) -> tuple[Array, bool]:
        axes = [0 if is_mapped else None for is_mapped in are_mapped]
        return jax.vmap(otherwise, axes, axis_size=size)(*args), True

    function = jax.custom_jvp(lambda *args: unmapped(*args))
    function.defjvp(lambda args, tangents: (function(*args), jax.jvp(otherwise, args, tangents)[1]))
    return function


def _over_channels(x: Array, matrix: Array, precision: Any) -> Array:
    """Return `x @ matrix` before it is rounded to x's dtype."""
    channels = (((3,), (0,)), ((), ()))
    product = functools.partial(lax.dot_general, dimension_numbers=channels, precision=precision)
    return wide_product(product, x, matrix, x.dtype)
