"""Symmetric int8 quantisation, and the dense layer that multiplies in int8."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import cast, widen
from jaxops._core.settings import is_plain
from jaxops._kernels.choice import Implementation, choose
from jaxops._kernels.sweeper import Sweeper
from jaxops._ops.activation_lookup import ActivationLike, lookup
from jaxops._ops.activations import bias_activation
from jaxops._ops.arithmetic import bias_add
from jaxops._ops.linalg import matmul_gradients, matmul_product
from jaxops._ops.reductions import Axis
from jaxops._ops.scale_factor import _scale

_LIMIT = 127
MAX_INPUTS = (2**31 - 1) // (127 * 128)  # A longer dot product could overflow int32.


def library_for(*trees: Any) -> Any:
    """Return NumPy unless an array is traced, since JAX would compile anew for each shape."""
    return jnp if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(trees)) else np


class Quantized(NamedTuple):
    """int8 `values`, and a float `scale` that broadcasts against them.

    >>> print(jaxops.dequantize(jaxops.Quantized(jnp.array([4], jnp.int8), jnp.array(0.5))))
    [2.]
    """

    values: Array
    scale: Array


class Calibrated(NamedTuple):
    """An int8 filter for `hybrid_conv2d`, with fixed ranges `(low, high)` for what it multiplies.

    The input is rounded to 256 levels between the ends of `input_range`, one of which is exactly 0.
    Values beyond an end count as that end, and an example that is not finite gives NaNs. The result
    is rounded likewise if there is an `output_range`. `sums` has the sum of each output channel's
    `values`.

    >>> w = jaxops.Calibrated.of(jaxops.quantize(jnp.ones((1, 1, 1, 1))), jnp.array([0.0, 255.0]))
    >>> y = jaxops.hybrid_conv2d(jnp.array([3.2, 300.0]).reshape(1, 1, 2, 1), w)
    >>> print([round(value, 3) for value in y.ravel().tolist()])
    [3.0, 255.0]
    """

    values: Array
    scale: Array
    sums: Array
    input_range: Array
    output_range: Array | None = None

    @classmethod
    def of(cls, w: Quantized, input_range: Any, output_range: Any = None) -> "Calibrated":
        """Add ranges, each an array of two floats, to an HWIO filter."""
        values = library_for(w.values).asarray(w.values)
        return cls(*w, values.sum((-4, -3, -2), dtype=np.int32), input_range, output_range)


class Balanced(NamedTuple):
    """A dense layer's int8 `values`, which are multiplied out before the product.

    There is a `scale` for each column and an `input_scale` for each row, so neither the inputs nor
    the outputs need to be in like units.

    >>> weight = jaxops.nn.Dense(jnp.array([[1e-5], [0.1]])).quantized().weight
    >>> print(type(weight).__name__, weight.values.ravel())
    Balanced [127 127]
    """

    values: Array
    scale: Array
    input_scale: Array


Int8Weight = Quantized | Calibrated | Balanced
"""The forms other than floats that a layer's `weight` may have."""


def in_floats(weight: Int8Weight) -> Any:
    """Multiply a weight out, with NumPy if it holds NumPy's arrays."""
    product = weight.values.astype(weight.scale.dtype) * weight.scale
    return product * weight.input_scale if isinstance(weight, Balanced) else product


def quantize(x: ArrayLike, axis: Axis = -1) -> Quantized:
    """`scale = max|x| / 127` over `axis`, and `values = round(x / scale)` with ties to even.

    `values` has x's shape. `scale` is at least float32 and has size 1 along `axis`; `None` gives
    one scale for the whole array. An all-zero slice gives zeros, and a slice with NaN a NaN scale.

    Gradient: that of the formula for `scale`; integers have none. To train through quantisation,
    use `fake_quantize`, or give float weights to `hybrid_dense` or `hybrid_conv2d`.

    >>> q = jaxops.quantize(jnp.array([254.0, 1.0, 3.0]))
    >>> print(q.values, q.scale)
    [127   0   2] [2.]
    """
    x = checks.floats("quantize", "x", x)
    scale, values = _quantize(x, axes=checks.axes("quantize", axis, x.shape))
    return Quantized(values, scale)


def dequantize(q: Quantized) -> Array:
    """`q.values * q.scale`, with the shape of the values and the dtype of the scale.

    Gradient: `g * values`, summed, for the scale.

    >>> print(jaxops.dequantize(jaxops.quantize(jnp.array([254.0, 4.0]))))
    [254.   4.]
    """
    values, scale = checked_quantized("dequantize", "q", q)
    return _dequantize(values, scale)


def fake_quantize(x: ArrayLike, axis: Axis = -1) -> Array:
    """`dequantize(quantize(x, axis))` in x's dtype, for training through the rounding.

    Gradient: `g`, straight through, so every element learns.

    >>> x = jnp.array([254.0, 1.0, 3.0])
    >>> print(jaxops.fake_quantize(x), jax.grad(lambda x: jaxops.fake_quantize(x).sum())(x))
    [254.   0.   4.] [1. 1. 1.]
    """
    x = checks.floats("fake_quantize", "x", x)
    return _fake_quantize(x, axes=checks.axes("fake_quantize", axis, x.shape))


def hybrid_dense(
    x: ArrayLike,
    weights: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    activation: ActivationLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`activation(x @ weights + bias)`, with the product taken in int8 and accumulated in int32.

    `x` is float `(..., k)` and is quantised row by row, so rows do not affect each other. `weights`
    is `(k, n)`: a `Quantized` with one scale or one per column, or floats, which are quantised per
    column. `bias` is `(n,)`. The result is `(..., n)`, in x's dtype.

    A row has one scale, so a feature that is under 1/254 of the row's largest becomes 0. Normalise
    features that are in different units.

    Gradient: straight through the rounding, so `dx = dz @ weights.T` and `dweights = x.T @ dz`, as
    in the float layer.

    >>> weights = jaxops.quantize(jnp.array([[127.0], [2.0]]), axis=0)
    >>> print(jaxops.hybrid_dense(jnp.array([[1.0, 127.0]]), weights, jnp.array([0.5])))
    [[381.5]]
    """
    op = "hybrid_dense"
    x = checks.floats(op, "x", x)
    values, scale = _checked_weights(op, weights)
    inputs, outputs = values.shape
    if x.shape[-1:] != (inputs,):
        raise ValueError(
            f"{op}: x must have shape (..., {inputs}) for weights of shape {values.shape}, "
            f"got {x.shape}"
        )
    if inputs > MAX_INPUTS:
        raise ValueError(
            f"{op}: weights must have at most {MAX_INPUTS:,} rows, or int32 could overflow, "
            f"got {inputs:,}"
        )
    row = None if activation is None else lookup(op, activation)
    choose(op, implementation, x, activation=row)  # So that a refusal names this op.
    # Chosen here, since JAX may trace the rule after a default_implementation block has ended.
    sweep = Sweeper(op, choose(op, implementation, x), x.ndim - 1)

    y = _int8_product(x, values, scale, sweep=sweep)
    if bias is not None:
        bias = cast(checks.per_channel(op, "bias", bias, y, y.ndim - 1), y.dtype)
    if activation is not None:
        bias = jnp.zeros(outputs, y.dtype) if bias is None else bias
        y = bias_activation(y, bias, activation, implementation=implementation)
    elif bias is not None:
        y = bias_add(y, bias)
    return cast(y, x.dtype)


def checked_quantized(op: str, name: str, q: Quantized) -> Quantized:
    if not isinstance(q, Quantized):
        raise TypeError(f"{op}: {name} must be a Quantized, got {type(q).__name__}")
    values = checks.array(op, f"{name}.values", q.values)
    if values.dtype != jnp.int8:
        raise TypeError(f"{op}: {name}.values must be int8, got {values.dtype}")
    scale = checks.floats(op, f"{name}.scale", q.scale)
    checks.broadcasts_to(op, f"{name}.scale", scale, values.shape)
    return Quantized(values, scale)


def _checked_weights(op: str, weights: ArrayLike | Quantized) -> tuple[Array, Array | None]:
    """Return float weights and `None`, or int8 weights and their scale as a vector."""
    if not isinstance(weights, Quantized):
        weights = checks.array(op, "weights", weights)
        if not jnp.issubdtype(weights.dtype, jnp.floating):
            raise TypeError(
                f"{op}: weights must be floats or Quantized(values, scale), got {weights.dtype}"
            )
        checks.has_rank(op, "weights", weights.shape, 2)
        return weights, None
    values, scale = checked_quantized(op, "weights", weights)
    checks.has_rank(op, "weights", values.shape, 2)
    if scale.ndim == 2 and scale.shape[0] != 1:
        raise ValueError(
            f"{op}: weights must have one scale or one per column, got one per row with shape "
            f"{scale.shape}; use quantize(w, axis=0)"
        )
    return values, scale.ravel()


def _divide_exactly(a: Array, b: Array) -> Array:
    """XLA would multiply by the reciprocal of a constant or broadcast `b`, which moves ties."""
    return a / jnp.where(a == a, b, a)


def _scale_and_values(x: Array, *, axes: tuple[int, ...]) -> tuple[Array, Array]:
    x = widen(x)
    largest = jnp.abs(x).max(axes, keepdims=True, initial=0)
    if is_plain():  # Another runtime's maximum may ignore a NaN.
        largest = jnp.where(jnp.isnan(x).any(axes, keepdims=True), jnp.nan, largest)
    scale = _divide_exactly(largest, jnp.array(_LIMIT, x.dtype))
    rounded = jnp.round(_divide_exactly(x, jnp.where(scale == 0, 1, scale)))
    return scale, jnp.clip(rounded, -_LIMIT, _LIMIT).astype(jnp.int8)


def _scale_backward(saved: Any, g: Array, *, axes: tuple[int, ...]) -> tuple[Array]:
    x = widen(saved[0])
    largest = jnp.abs(x) == jnp.abs(x).max(axes, keepdims=True, initial=0)
    ties = largest.sum(axes, dtype=g.dtype, keepdims=True)
    return (jnp.where(largest, jnp.sign(x) * g / (_LIMIT * jnp.maximum(ties, 1)), 0),)


_quantize = differentiable(_scale_and_values, _scale_backward, has_aux=True, name="quantize")


def _scaled(values: Array, scale: Array) -> Array:
    lined_up = jnp.expand_dims(widen(scale), range(values.ndim - scale.ndim))
    return cast(values.astype(lined_up.dtype) * lined_up, scale.dtype)


_dequantize = differentiable(
    _scaled, lambda saved, g: (None, widen(g) * saved[0].astype(widen(g).dtype)), name="dequantize"
)


def _rounded(x: Array, *, axes: tuple[int, ...]) -> Array:
    scale, values = _scale_and_values(x, axes=axes)
    return cast(_scaled(values, scale), x.dtype)


def _rounded_forward(x: Array, **options: Any) -> tuple[Array, Any]:
    # Through the op, so that higher derivatives go straight through the rounding as well.
    return _fake_quantize(x, **options), ()


_fake_quantize = differentiable(
    _rounded, lambda _, g, **options: (g,), forward=_rounded_forward, name="fake_quantize"
)


def _product(x: Array, weights: Array, scale: Array | None, *, sweep: Sweeper) -> Array:
    if scale is None:
        weights, scale = quantize(weights, axis=0)
    rows = quantize(x)
    acc = matmul_product(rows.values, weights, dtype=jnp.int32, precision=None)
    return _scale(acc, rows.scale[..., 0], scale.ravel(), sweep=sweep)


def _straight_through(saved: Any, g: Array, **_: Any) -> tuple[Array, Array | None, Array | None]:
    x, weights, scale = saved
    if scale is None:
        return *matmul_gradients((x, weights), g, precision=None), None
    values = weights.astype(g.dtype)
    dx, dweights = matmul_gradients((x, values * cast(scale, g.dtype)[None]), g, precision=None)
    return dx, None, (dweights * values).sum(axis=0)


def _product_forward(*arrays: Any, **options: Any) -> tuple[Array, Any]:
    # Through the op, so that higher derivatives go straight through the rounding as well.
    return _int8_product(*arrays, **options), arrays


_int8_product = differentiable(
    _product, _straight_through, forward=_product_forward, name="hybrid_dense"
)
