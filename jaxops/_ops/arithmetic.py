"""Elementwise arithmetic. Shapes broadcast and dtypes promote as in `jax.numpy`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import cast, compute_dtype, float_result_type, is_float
from jaxops._kernels.sweeper import along


def _elementwise(
    name: str,
    value: Callable[..., Array],
    gradients: Callable[..., Sequence[Array]],
    result_type: Callable[..., Any] = jnp.result_type,
) -> Callable[..., Array]:
    """Make an op from `value(*args)` and `gradients(g, *args)`, both run in the compute dtype."""

    def prepared(arrays: Sequence[Array]) -> list[Array]:
        dtype, rank = compute_dtype(result_type(*arrays)), max(x.ndim for x in arrays)
        if is_float(dtype) and jax.dtypes.result_type(*arrays, return_weak_type_flag=True)[1]:
            # A cast would give a strong type, which later promotes half precision to float32.
            arrays = [x if is_float(x.dtype) else x * 1.0 for x in arrays]
        return [jnp.expand_dims(cast(x, dtype), range(rank - x.ndim)) for x in arrays]

    def forward(*arrays: Array) -> Array:
        return cast(value(*prepared(arrays)), result_type(*arrays))

    def backward(arrays: Sequence[Array], g: Array) -> Sequence[Array]:
        return gradients(cast(g, compute_dtype(g.dtype)), *prepared(arrays))

    return differentiable(forward, backward, name=name)


_add, _bias_add = (
    _elementwise(name, lambda a, b: a + b, lambda g, a, b: (g, g)) for name in ("add", "bias_add")
)
_subtract = _elementwise("subtract", lambda a, b: a - b, lambda g, a, b: (g, -g))
_scalar_mul, _hadamard, _bias_multiply = (
    _elementwise(name, lambda a, b: a * b, lambda g, a, b: (g * b, g * a))
    for name in ("scalar_mul", "hadamard", "bias_multiply")
)
_divide = _elementwise(
    "divide", lambda a, b: a / b, lambda g, a, b: (g / b, -_over(g, b) * (a / b)), float_result_type
)
_log = _elementwise("log", jnp.log, lambda g, x: (g / x,), float_result_type)
_axpy = _elementwise("axpy", lambda a, x, y: a * x + y, lambda g, a, x, y: (g * x, g * a, g))
_axpby = _elementwise(
    "axpby", lambda a, x, b, y: a * x + b * y, lambda g, a, x, b, y: (g * x, g * a, g * y, g * b)
)


def _over(g: Array, b: Array) -> Array:
    """Transposed, `g / b` divides `a / b` again, and XLA would turn that into `a / (b * b)`."""
    return g * (1 / b)


def scalar_mul(x: ArrayLike, scalar: ArrayLike) -> Array:
    """`scalar * x`, for `x` of any shape and a 0-d `scalar`.

    Gradient: `dx = scalar * g` and `dscalar = sum(g * x)`.

    >>> print(jaxops.scalar_mul(jnp.array([1.0, 2.0]), 3.0))
    [3. 6.]
    """
    op = "scalar_mul"
    return _scalar_mul(checks.array(op, "x", x), checks.scalar(op, "scalar", scalar))


def add(a: ArrayLike, b: ArrayLike) -> Array:
    """`a + b`. The shapes broadcast.

    Gradient: `da = g` and `db = g`.

    >>> print(jaxops.add(jnp.array([1.0, 2.0]), 10.0))
    [11. 12.]
    """
    return _add(*checks.broadcastable("add", a=a, b=b))


def subtract(a: ArrayLike, b: ArrayLike) -> Array:
    """`a - b`. The shapes broadcast.

    Gradient: `da = g` and `db = -g`.

    >>> print(jaxops.subtract(jnp.array([1.0, 2.0]), 1.0))
    [0. 1.]
    """
    return _subtract(*checks.broadcastable("subtract", a=a, b=b))


def hadamard(a: ArrayLike, b: ArrayLike) -> Array:
    """`a * b`, elementwise. The shapes broadcast.

    Gradient: `da = g * b` and `db = g * a`.

    >>> print(jaxops.hadamard(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    [3. 8.]
    """
    return _hadamard(*checks.broadcastable("hadamard", a=a, b=b))


def divide(a: ArrayLike, b: ArrayLike) -> Array:
    """`a / b`, elementwise. The shapes broadcast.

    Gradient: `da = g / b` and `db = -(g / b) * (a / b)`, which never forms `b**2`.

    >>> print(f"{jax.grad(jaxops.divide, argnums=1)(1e-25, 1e-25):.1e}")
    -1.0e+25
    """
    return _divide(*checks.broadcastable("divide", a=a, b=b))


def log(x: ArrayLike) -> Array:
    """The natural logarithm, elementwise, for any shape.

    Gradient: `g / x`.

    >>> print(jaxops.log(jnp.array([1.0, 0.0])))
    [  0. -inf]
    """
    return _log(checks.array("log", "x", x))


def axpy(alpha: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """`alpha * x + y`, rounded once. `alpha` is 0-d, and the shapes of `x` and `y` broadcast.

    Gradient: `dalpha = sum(g * x)`, `dx = alpha * g` and `dy = g`.

    >>> print(jaxops.axpy(2.0, jnp.array([1.0, 2.0]), jnp.array([10.0, 20.0])))
    [12. 24.]
    """
    return _axpy(checks.scalar("axpy", "alpha", alpha), *checks.broadcastable("axpy", x=x, y=y))


def axpby(alpha: ArrayLike, x: ArrayLike, beta: ArrayLike, y: ArrayLike) -> Array:
    """`alpha * x + beta * y`, rounded once. The factors are 0-d, and the other shapes broadcast.

    Gradient: `dalpha = sum(g * x)`, `dx = alpha * g`, `dbeta = sum(g * y)` and `dy = beta * g`.

    >>> print(jaxops.axpby(2.0, jnp.array([1.0, 2.0]), 0.5, jnp.array([10.0, 20.0])))
    [ 7. 14.]
    """
    op = "axpby"
    x, y = checks.broadcastable(op, x=x, y=y)
    return _axpby(checks.scalar(op, "alpha", alpha), x, checks.scalar(op, "beta", beta), y)


def bias_add(x: ArrayLike, bias: ArrayLike, *, channel_axis: int = -1) -> Array:
    """`x + bias[c]`, for `x` of any shape with C channels on `channel_axis` and `bias` `(C,)`.

    Gradient: `dx = g`, and `dbias` is `g` summed over the other axes.

    >>> print(jaxops.bias_add(jnp.zeros((1, 2, 2)), jnp.array([1.0, 2.0]), channel_axis=1)[0])
    [[1. 1.]
     [2. 2.]]
    """
    return _bias_add(*_with_bias("bias_add", x, bias, channel_axis))


def bias_multiply(x: ArrayLike, bias: ArrayLike, *, channel_axis: int = -1) -> Array:
    """`x * bias[c]`, for `x` of any shape with C channels on `channel_axis` and `bias` `(C,)`.

    Gradient: `dx = g * bias[c]`, and `dbias` is `g * x` summed over the other axes.

    >>> print(jaxops.bias_multiply(jnp.ones((1, 2)), jnp.array([2.0, 3.0])))
    [[2. 3.]]
    """
    return _bias_multiply(*_with_bias("bias_multiply", x, bias, channel_axis))


def _with_bias(op: str, x: ArrayLike, bias: ArrayLike, channel_axis: int) -> tuple[Array, Array]:
    x = checks.array(op, "x", x)
    axis = checks.axis(op, "channel_axis", channel_axis, x.shape)
    return x, along(checks.per_channel(op, "bias", bias, x, axis), axis, x.ndim)
