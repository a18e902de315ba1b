"""Matrix products and transposes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import cast, is_float
from jaxops._core.platforms import by_platform
from jaxops._core.sharding import explicit_sharding
from jaxops._ops.wide_product import wide_product
from jaxops._ops.windows.cpu import dense


def matmul(a: ArrayLike, b: ArrayLike, *, precision: lax.PrecisionLike = None) -> Array:
    """The matrix product `a @ b`: `(..., m, k)` times `(..., k, n)` gives `(..., m, n)`.

    Leading axes broadcast, and either side may be a vector `(k,)`, as in `jnp.matmul`. Integers
    narrower than 32 bits never wrap. They give int32 if no values of their types could overflow
    it, as for int8 with k up to 131,071. Otherwise they give int64 under `jax_enable_x64`, and are
    refused without it. Wider integers keep their dtype, as in `jnp.matmul`.

    Gradient: `da = g @ b.T` and `db = a.T @ g`.

    >>> print(jaxops.matmul(jnp.array([[100]], jnp.int8), jnp.array([100], jnp.int8)))
    [10000]
    """
    a, b = checks.array("matmul", "a", a), checks.array("matmul", "b", b)
    shapes = f"got shapes {a.shape} and {b.shape}"
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: a and b must have rank 1 or more, {shapes}")
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"matmul: a must have as many columns as b has rows, {shapes}")
    try:
        jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul: the leading axes of a and b must broadcast, {shapes}") from None
    dtype = jnp.result_type(a, b)
    if not is_float(dtype) and max(a.itemsize, b.itemsize) < 4:
        what = f"a of {a.dtype} times b of {b.dtype}"
        dtype = checks.integer_total("matmul", what, a.shape[-1], (a, b), jnp.int32)
    elif not is_float(dtype) and dtype.itemsize < 4:
        # The wider side is weakly typed, as `jnp.full(shape, 2)` is, and promotion would narrow it.
        dtype = (a if a.itemsize > b.itemsize else b).dtype
        a, b = a.astype(dtype), b.astype(dtype)
    return _matmul(a, b, dtype=dtype, precision=precision)


def transpose(x: ArrayLike) -> Array:
    """The transpose of a matrix: `(m, n)` gives `(n, m)`.

    Gradient: `g.T`.

    >>> print(jaxops.transpose(jnp.array([[1.0, 2.0]])).shape)
    (2, 1)
    """
    x = checks.array("transpose", "x", x)
    checks.has_rank("transpose", "x", x.shape, 2)
    return _transpose(x)


_transpose = differentiable(jnp.transpose, lambda _, g: (g.T,), name="transpose")


def _subscripts(a: Array, b: Array) -> tuple[str, str, str]:
    """Return einsum's names for the axes of a, b and their product."""
    rank = max(a.ndim, b.ndim, 2) - 2
    batch = "".join(chr(ord("A") + i) for i in range(rank))
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    return (
        batch[rank - len(a.shape[:-2]) :] + rows + "k",
        batch[rank - len(b.shape[:-2]) :] + "k" + columns,
        batch + rows + columns,
    )


def matmul_product(a: Array, b: Array, *, dtype: Any, precision: Any) -> Array:
    common = jnp.result_type(a, b)
    subscripts = "{},{}->{}".format(*_subscripts(a, b))
    product = functools.partial(jnp.einsum, subscripts, precision=precision)
    return cast(wide_product(product, cast(a, common), cast(b, common), dtype), dtype)


def matmul_gradients(saved: Any, g: Array, *, precision: Any, **_: Any) -> tuple[Array, Array]:
    a, b = saved
    of_a, of_b, of_g = _subscripts(a, b)

    def gradient(g: Array, wanted: Array, of_wanted: str, other: Array, of_other: str) -> Array:
        product = functools.partial(
            jnp.einsum,
            f"{of_g},{of_other}->{of_wanted}",
            precision=precision,
            out_sharding=explicit_sharding(jax.typeof(wanted), g, other),
        )
        return wide_product(product, g, cast(other, g.dtype), g.dtype)

    def at_once(a: Array, g: Array) -> Array:
        return gradient(g, b, of_b, a, of_a)

    da = gradient(g, a, of_a, b, of_b)
    if dense.pays(a, b, g):
        return da, by_platform(a, g, cpu=dense.weight_gradient, default=at_once)
    return da, at_once(a, g)


_matmul = differentiable(matmul_product, matmul_gradients, name="matmul")
