"""The six activations, alone or fused with a bias."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from custom_kernels import activations as kernels
from custom_kernels.activation_table import ACTIVATIONS, Activation
from jaxops import _checks
from jaxops._activation_lookup import lookup
from jaxops._autodiff.rule import differentiable
from jaxops._dtypes import cast, compute_dtype, float_result_type, is_float
from jaxops._sweep.choice import Implementation, choose
from jaxops._sweep.sweeper import Sweeper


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


def bias_activation(
    x: ArrayLike,
    bias: ArrayLike,
    activation: str,
    *,
    channel_axis: int = -1,
    implementation: Implementation | None = None,
) -> Array:
    """`activation(x + bias)` in one pass, rounded once.

    `x` has any shape, with C channels on `channel_axis`, and `bias` is `(C,)`. `activation` is
    "relu", "sigmoid", "tanh", "hard_tanh", "softplus" or "abs".

    Gradient: `dx = g * slope(x + bias)`, and `dbias` is `dx` summed over the other axes.

    >>> print(jaxops.bias_activation(jnp.array([[1.0, 1.0]]), jnp.array([-2.0, 2.0]), "relu"))
    [[0. 3.]]
    """
    op = "bias_activation"
    x = _checks.array(op, "x", x)
    axis = _checks.axis(op, "channel_axis", channel_axis, x.shape)
    bias = _checks.per_channel(op, "bias", bias, x, axis)
    dtype = float_result_type(x, bias)
    row = lookup(op, activation)
    choice = choose(op, implementation, x, dtype, activation=row, saves_passes=axis == x.ndim - 1)
    return _activate(
        x if is_float(x.dtype) else x.astype(dtype),
        bias,
        activation=row,
        dtype=dtype,
        sweep=Sweeper(op, choice, axis),
    )


def relu_backward(x: ArrayLike, g: ArrayLike) -> Array:
    """The gradient of `relu` at `x`: `g` where `x > 0`, else 0. The shapes broadcast.

    Gradient: the same selection for `g`, and 0 for `x`.

    >>> print(jaxops.relu_backward(jnp.array([-1.0, 0.0, 2.0]), jnp.array([5.0, 6.0, 7.0])))
    [0. 0. 7.]
    """
    x, g = _checks.broadcastable("relu_backward", x=x, g=g)
    return _relu_backward(stop_gradient(x), g)


def _where_positive(x: Array, g: Array) -> Array:
    x, g = jnp.broadcast_arrays(x, cast(g, jnp.result_type(x, g)))
    return ACTIVATIONS["relu"].pull_back(g, x)


_relu_backward = differentiable(
    _where_positive, lambda saved, h: (None, _where_positive(saved[0], h))
)


def activate(
    op: str, x: ArrayLike, implementation: Implementation | None, keeps_integers: bool = False
) -> Array:
    """Apply the activation named `op`, with no bias."""
    x = _checks.array(op, "x", x)
    if not keeps_integers and not is_float(x.dtype):
        x = x * 1.0 if x.weak_type else cast(x, float_result_type(x))
    sweep = Sweeper(op, choose(op, implementation, x), None)
    return _activate(x, None, activation=ACTIVATIONS[op], dtype=x.dtype, sweep=sweep)


def _wide_bias(bias: Array | None, dtype: Any) -> Array | None:
    return None if bias is None else cast(bias, compute_dtype(dtype))


def _value(
    x: Array, bias: Array | None, *, activation: Activation, dtype: Any, sweep: Sweeper
) -> Array:
    return kernels.forward(sweep, x, _wide_bias(bias, dtype), activation, dtype, keep_gate=False)[0]


def _forward(
    x: Array, bias: Array | None, *, activation: Activation, dtype: Any, sweep: Sweeper
) -> tuple[Array, Any]:
    wide_bias = _wide_bias(bias, dtype)
    if activation.gate:
        y, gate = kernels.forward(sweep, x, wide_bias, activation, dtype, keep_gate=True)
    else:
        # Through the op, so that higher derivatives keep the slope's digits as well.
        y, gate = _activate(x, bias, activation=activation, dtype=dtype, sweep=sweep), None
    return y, (x, wide_bias, gate)


def _backward(
    saved: Any, g: Array, *, activation: Activation, sweep: Sweeper, **_: Any
) -> tuple[Array, Array | None]:
    x, bias, gate = saved
    if gate is None:
        return kernels.backward_from_input(sweep, g, sweep.stored(x), bias, activation)
    has_bias = bias is not None
    return kernels.backward_from_gate(sweep, g, gate, activation, x.dtype, has_bias=has_bias)


_activate = differentiable(_value, _backward, forward=_forward)
