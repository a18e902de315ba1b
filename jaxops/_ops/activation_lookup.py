"""What an `activation=` argument may be."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from custom_kernels import activation_table
from custom_kernels.activation_table import ACTIVATIONS, Activation
from custom_kernels.program import NotAFormulaError
from custom_kernels.user_activation import from_function
from jaxops._core import checks
from jaxops._core.settings import default_implementation, is_plain

ActivationName = Literal[
    "abs",
    "gelu",
    "gelu_exact",
    "hard_sigmoid",
    "hard_swish",
    "hard_tanh",
    "leaky_relu",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
]
ActivationLike = ActivationName | Callable[[Array], Array]
"""An activation's name, or an elementwise function of one array."""

USUAL_FORMS: dict[str, Callable[[Array], Array]] = {
    "abs": jnp.abs,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_swish": jax.nn.hard_swish,
    "hard_tanh": lambda z: jnp.clip(z, -1, 1),
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
}
"""The formulas that converters recognise. The table's own are guarded against the extremes."""
_PLAIN_ROWS = {ACTIVATIONS[n]: ACTIVATIONS[n]._replace(value=f) for n, f in USUAL_FORMS.items()}


def as_traced(row: Activation) -> Activation:
    """Return the row, with its usual formula under the "plain" implementation."""
    return _PLAIN_ROWS.get(row, row) if is_plain() else row


def lookup(op: str, activation: ActivationLike) -> Activation:
    if isinstance(activation, str) and activation in ACTIVATIONS:
        return as_traced(ACTIVATIONS[activation])
    if not callable(activation):
        raise ValueError(
            f"{op}: activation must be one of {', '.join(ACTIVATIONS)}, or an elementwise "
            f"function, got {activation!r}"
        )
    return as_traced(_row_of_our_own(activation) or _row_of_function(op, activation))


def is_number(value: Any) -> bool:
    """Whether `value` is a scalar that can be compiled into a formula."""
    return isinstance(value, int | float | np.integer | np.floating)


def _row_of_our_own(function: Callable[..., Array]) -> Activation | None:
    """Recognise the activations of jaxops and partials of them, so that they keep their gates."""
    options: dict[str, Any] = {}
    if isinstance(function, functools.partial) and not function.args:
        options, function = function.keywords, function.func
    is_wrapped = hasattr(function, "__wrapped__")  # A wrapper copies the name and the module.
    if is_wrapped or getattr(function, "__module__", None) != "jaxops._ops.activations":
        return None
    match function.__name__, list(options.items()):
        case name, []:
            return ACTIVATIONS.get(name)
        case "gelu", [("approximate", value)]:
            return activation_table.gelu(checks.flag("gelu", "approximate", value))
        case "leaky_relu", [("negative_slope", value)] if is_number(value):
            return activation_table.leaky_relu(float(value))
    return None


def _row_of_function(op: str, function: Callable[[Array], Array]) -> Activation:
    """Trace anew on each call, since what `function` closes over may have changed."""
    dtypes = ("float32", "float64") if jax.config.jax_enable_x64 else ("float32",)
    name = getattr(function, "__name__", type(function).__name__)
    try:
        # Ops that the function calls become part of the formula, not kernels of their own.
        with default_implementation("xla"):
            return from_function(function, dtypes)
    except NotAFormulaError as error:
        raise ValueError(
            f"{op}: activation must compute each element from that element and constants alone, "
            f"but {name} {error}; leave activation out and apply the function to the result"
        ) from None
    except Exception as error:
        raise ValueError(
            f"{op}: activation must be a differentiable, elementwise JAX function of one array, "
            f"but on an array of any length n, {name} raised {type(error).__name__}: {error}"
        ) from error
