"""A dense layer's weight gradient over many rows, summed as a 1 x 1 convolution's is.

XLA's own form computes the incoming gradient again, element by element, to store its transpose.
"""

import math

import jax
from jax import Array, export, lax

from jaxops._core.dtypes import cast, widen
from jaxops._ops.windows.cpu.products import outer_sum

_MANY_ROWS = 2048  # With fewer, summing them in pieces gains nothing.


def pays(x: Array, w: Array, g: Array) -> bool:
    """Tell whether `weight_gradient` suits `x @ w`, whose incoming gradient is `g`."""
    types = [jax.typeof(a) for a in (x, w, g)]
    # The rows are reshaped, which takes known sizes and no explicit sharding.
    if any(any(t.sharding.spec) or any(map(export.is_symbolic_dim, t.shape)) for t in types):
        return False
    return w.ndim == 2 and all(t.size for t in types) and math.prod(x.shape[:-1]) >= _MANY_ROWS


def weight_gradient(x: Array, g: Array) -> Array:
    """Return `x.T @ g` over all the leading axes, in at least float32."""
    # Stored as matrices, as the other products want them, and only then viewed as images.
    rows = [lax.optimization_barrier(lax.collapse(a, 0, -1)) for a in (cast(x, g.dtype), g)]
    left, right = (widen(a)[None] for a in rows)
    return outer_sum(left, right, may_cut_batch=True)
