"""The activations, alone or fused with a bias."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import cast, compute_dtype, float_result_type, is_float, widen
from jaxops._kernels.call import as_kernels
from jaxops._kernels.choice import Implementation, check_name, choose, insists
from jaxops._kernels.formulas import activation_table
from jaxops._kernels.formulas import activations as kernels
from jaxops._kernels.formulas.activation_table import ACTIVATIONS, ActivationRule
from jaxops._kernels.sweeper import Sweeper
from jaxops._kernels.traced import as_arithmetic
from jaxops._ops.activation_lookup import ActivationLike, as_traced, is_number, lookup


def relu(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`max(x, 0)`, elementwise, for any shape.

    Gradient: `g` where `x > 0`, else 0.

    >>> print(jaxops.relu(jnp.array([-1.0, 0.0, 2.0])))
    [0. 0. 2.]
    """
    return activate("relu", x, implementation, keeps_integers=True)


def sigmoid(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`1 / (1 + exp(-x))`, elementwise, for any shape.

    Gradient: `g * e / (1 + e)**2` with `e = exp(-|x|)`, which stays accurate where the value has
    rounded to 1.

    >>> print(f"{jax.grad(jaxops.sigmoid)(20.0):.2e}")
    2.06e-09
    """
    return activate("sigmoid", x, implementation)


def tanh(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """The hyperbolic tangent, elementwise, for any shape.

    Gradient: `4 * g * e / (1 + e)**2` with `e = exp(-2|x|)`, which stays accurate where the value
    has rounded to 1.

    >>> print(f"{jax.grad(jaxops.tanh)(10.0):.2e}")
    8.24e-09
    """
    return activate("tanh", x, implementation)


def hard_tanh(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`clip(x, -1, 1)`, elementwise, for any shape.

    Gradient: `g` where `|x| < 1`, else 0.

    >>> print(jaxops.hard_tanh(jnp.array([-3.0, 0.5, 3.0])))
    [-1.   0.5  1. ]
    """
    return activate("hard_tanh", x, implementation)


def softplus(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`log(1 + exp(x))` without overflow, elementwise, for any shape.

    Gradient: `g * sigmoid(x)`.

    >>> print(jaxops.softplus(100.0))
    100.0
    """
    return activate("softplus", x, implementation)


def abs(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`|x|`, elementwise, for any shape.

    Gradient: `g * sign(x)`, which is 0 at 0.

    >>> print(jaxops.abs(jnp.array([-2.0, 3.0])))
    [2. 3.]
    """
    return activate("abs", x, implementation, keeps_integers=True)


def silu(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`x * sigmoid(x)`, also called swish, elementwise, for any shape. It is 0 at `-inf`.

    Gradient: `g * sigmoid(x) * (1 + x * sigmoid(-x))`.

    >>> print(jaxops.silu(jnp.array([-jnp.inf, 0.0, 30.0])))
    [-0.  0. 30.]
    """
    return activate("silu", x, implementation)


def gelu(
    x: ArrayLike, approximate: bool = True, *, implementation: Implementation | None = None
) -> Array:
    """`x * cdf(x)`, elementwise, for any shape.

    `cdf` is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`, or with `approximate=False`
    the standard normal distribution function. Both keep their digits in the left tail. As
    activations they are named "gelu" and "gelu_exact"; PyTorch's default is the second.

    Gradient: `g * (cdf(x) + x * cdf'(x))`.

    >>> print(f"{jaxops.gelu(-6.0):.2e} {jaxops.gelu(-6.0, approximate=False):.2e}")
    -8.44e-11 -5.92e-09
    """
    row = activation_table.gelu(checks.flag("gelu", "approximate", approximate))
    return activate("gelu", x, implementation, row=row)


def relu6(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`clip(x, 0, 6)`, elementwise, for any shape.

    Gradient: `g` where `0 < x < 6`, else 0.

    >>> print(jaxops.relu6(jnp.array([-1.0, 2.0, 9.0])))
    [0. 2. 6.]
    """
    return activate("relu6", x, implementation)


def leaky_relu(
    x: ArrayLike, negative_slope: ArrayLike = 0.01, *, implementation: Implementation | None = None
) -> Array:
    """`x` where `x >= 0`, else `negative_slope * x`, elementwise, for any shape.

    `negative_slope` may be an array that broadcasts with `x`, which makes this a PReLU. Only a
    Python or NumPy number can be compiled into a kernel.

    Gradient: `g` where `x >= 0`, else `g * negative_slope`; and `g * min(x, 0)` for the slope.

    >>> print(jaxops.leaky_relu(jnp.array([-2.0, 3.0]), 0.25))
    [-0.5  3. ]
    """
    op = "leaky_relu"
    if is_number(negative_slope):
        row = activation_table.leaky_relu(float(negative_slope))  # type: ignore[arg-type]
        return activate(op, x, implementation, row=row)
    x, slope = checks.broadcastable(op, x=x, negative_slope=negative_slope)
    check_name(op, implementation)
    if insists(implementation):
        raise ValueError(
            f"{op}: implementation must be None or 'xla' if negative_slope is an array, got "
            f"{implementation!r}; pass the slope as a Python float to use a kernel"
        )
    return _parametric_relu(x, slope)


def hard_sigmoid(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`relu6(x + 3) / 6`, elementwise, for any shape.

    Gradient: `g / 6` where `|x| < 3`, else 0.

    >>> print(jaxops.hard_sigmoid(jnp.array([-4.0, 0.0, 4.0])))
    [0.  0.5 1. ]
    """
    return activate("hard_sigmoid", x, implementation)


def hard_swish(x: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`x * relu6(x + 3) / 6`, elementwise, for any shape. It is 0 at `-inf`.

    Gradient: 0 up to -3, `g` from 3 on, and `g * (2 * x + 3) / 6` in between.

    >>> print(jaxops.hard_swish(jnp.array([-4.0, 1.5, 4.0])))
    [0.    1.125 4.   ]
    """
    return activate("hard_swish", x, implementation)


def bias_activation(
    x: ArrayLike,
    bias: ArrayLike,
    activation: ActivationLike,
    *,
    channel_axis: int = -1,
    implementation: Implementation | None = None,
) -> Array:
    """`activation(x + bias)` in one pass, rounded once.

    `x` has any shape, with C channels on `channel_axis`, and `bias` is `(C,)`.

    `activation` is the name of one of the activations, such as "relu" or "gelu", or an elementwise
    function of one array, such as `jax.nn.mish`. Give options with a partial, as in
    `functools.partial(jaxops.leaky_relu, negative_slope=0.2)`. A function is applied in at least
    float32. It may close over scalars that are not traced. A `custom_vjp` rule must be linear in
    `g`.

    Gradient: `dx = g * slope(x + bias)`, and `dbias` is `dx` summed over the other axes.

    >>> print(jaxops.bias_activation(jnp.array([[1.0, 1.0]]), jnp.array([-2.0, 2.0]), "relu"))
    [[0. 3.]]
    """
    op = "bias_activation"
    x = checks.array(op, "x", x)
    axis = checks.axis(op, "channel_axis", channel_axis, x.shape)
    bias = checks.per_channel(op, "bias", bias, x, axis)
    dtype = float_result_type(x, bias)
    row = lookup(op, activation)
    saves_passes = axis == x.ndim - 1 and row.gate is not None
    choice = choose(op, implementation, x, dtype, activation=row, saves_passes=saves_passes)
    x = x if is_float(x.dtype) else x.astype(dtype)
    return as_arithmetic(
        functools.partial(_activated, row, Sweeper(op, choice, axis)), dtype, x, bias
    )


def glu(
    gate: ArrayLike,
    x: ArrayLike,
    activation: ActivationLike = "silu",
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`activation(gate) * x`, rounded once: SwiGLU by default, and GeGLU with "gelu".

    The shapes broadcast. `activation` is as in `bias_activation`.

    Gradient: `dgate = g * x * slope(gate)` and `dx = g * activation(gate)`.

    >>> print(jaxops.glu(jnp.array([-1.0, 2.0]), jnp.array([5.0, 3.0]), "relu"))
    [0. 6.]
    """
    op = "glu"
    gate, x = checks.broadcastable(op, gate=gate, x=x)
    row, dtype = lookup(op, activation), float_result_type(gate, x)
    choice = choose(op, implementation, gate, dtype, activation=row, others=[x])
    if choice == "xla":
        return as_arithmetic(functools.partial(_glu, activation=row), dtype, gate, x)
    return _glu_kernels(gate, x, activation=row, choice=choice)


def _glu_operands(gate: Array, x: Array) -> list[Array]:
    dtype = compute_dtype(float_result_type(gate, x))
    return [cast(a, dtype) for a in jnp.broadcast_arrays(gate, x)]


def _glu_value(gate: Array, x: Array, *, activation: ActivationRule) -> Array:
    z, wide = _glu_operands(gate, x)
    return cast(activation.value(z) * wide, float_result_type(gate, x))


def _glu_backward(saved: Any, g: Array, *, activation: ActivationRule) -> tuple[Array, Array]:
    z, x = _glu_operands(*saved)
    return activation.pull_back(widen(g) * x, z), widen(g) * activation.value(z)


_glu = differentiable(_glu_value, _glu_backward, name="glu")
_glu_kernels = as_kernels("glu", _glu)


def relu_backward(x: ArrayLike, g: ArrayLike) -> Array:
    """The gradient of `relu` at `x`: `g` where `x > 0`, else 0. The shapes broadcast.

    Gradient: the same selection for `g`, and 0 for `x`.

    >>> print(jaxops.relu_backward(jnp.array([-1.0, 0.0, 2.0]), jnp.array([5.0, 6.0, 7.0])))
    [0. 0. 7.]
    """
    x, g = checks.broadcastable("relu_backward", x=x, g=g)
    return _relu_backward(x, g)


def _where_positive(x: Array, g: Array) -> Array:
    x, g = jnp.broadcast_arrays(x, cast(g, jnp.result_type(x, g)))
    return ACTIVATIONS["relu"].pull_back(g, x)


_relu_backward = differentiable(
    _where_positive, lambda saved, h: (None, _where_positive(saved[0], h)), name="relu_backward"
)


def _sloped(x: Array, slope: Array) -> Array:
    dtype = float_result_type(x, slope)
    x, slope = (cast(a, compute_dtype(dtype)) for a in jnp.broadcast_arrays(x, slope))
    return cast(jnp.where(x < 0, slope * x, x), dtype)


def _sloped_backward(saved: Any, g: Array) -> tuple[Array, Array]:
    g = widen(g)
    x, slope = (cast(a, g.dtype) for a in jnp.broadcast_arrays(*saved))
    return jnp.where(x >= 0, g, slope * g), g * jnp.where(x >= 0, 0, x)


_parametric_relu = differentiable(_sloped, _sloped_backward, name="leaky_relu")


def activate(
    op: str,
    x: ArrayLike,
    implementation: Implementation | None,
    keeps_integers: bool = False,
    row: ActivationRule | None = None,
) -> Array:
    """Apply `row`, or else the activation named `op`, with no bias."""
    row = as_traced(row or ACTIVATIONS[op])
    x = checks.array(op, "x", x)
    if not keeps_integers and not is_float(x.dtype):
        x = x * 1.0 if x.weak_type else cast(x, float_result_type(x))
    sweep = Sweeper(op, choose(op, implementation, x, activation=row), None)
    return as_arithmetic(functools.partial(_activated, row, sweep), x.dtype, x, None)


def _activated(row: ActivationRule, sweep: Sweeper, x: Array, bias: Array | None) -> Array:
    dtype = x.dtype if bias is None else float_result_type(x, bias)
    return _op(sweep.op)(x, bias, activation=row, dtype=dtype, sweep=sweep)


def _wide_bias(bias: Array | None, dtype: Any) -> Array | None:
    return None if bias is None else cast(bias, compute_dtype(dtype))


def _value(
    x: Array, bias: Array | None, *, activation: ActivationRule, dtype: Any, sweep: Sweeper
) -> Array:
    return kernels.forward(sweep, x, _wide_bias(bias, dtype), activation, dtype, keep_gate=False)[0]


def _forward(
    x: Array, bias: Array | None, *, activation: ActivationRule, dtype: Any, sweep: Sweeper
) -> tuple[Array, Any]:
    wide_bias = _wide_bias(bias, dtype)
    if activation.gate:
        y, gate = kernels.forward(sweep, x, wide_bias, activation, dtype, keep_gate=True)
    else:
        # Through the op, so that higher derivatives keep the slope's digits as well.
        y, gate = _op(sweep.op)(x, bias, activation=activation, dtype=dtype, sweep=sweep), None
    return y, (x, wide_bias, gate)


def _backward(
    saved: Any, g: Array, *, activation: ActivationRule, sweep: Sweeper, **_: Any
) -> tuple[Array, Array | None]:
    x, bias, gate = saved
    if gate is None:
        x = sweep.stored(x)
        dx, dbias = kernels.backward_from_input(sweep, g, x, bias, activation)
        if bias is not None and bias.dtype != x.dtype and sweep.implementation == "xla":
            # XLA stores in float32 a costly slope that two results share. Two copies it fuses.
            dbias = kernels.backward_from_input(sweep, g, x, sweep.stored(bias), activation)[1]
        return dx, dbias
    has_bias = bias is not None
    return kernels.backward_from_gate(sweep, g, gate, activation, x.dtype, has_bias=has_bias)


@functools.cache
def _op(name: str) -> Callable[..., Array]:
    return differentiable(_value, _backward, forward=_forward, name=name)
