"""What an `activation=` argument may be."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._core import checks
from jaxops._core.settings import default_implementation, is_plain
from jaxops._kernels.formulas import activation_table
from jaxops._kernels.formulas.activation_table import ACTIVATIONS, ActivationName, ActivationRule
from jaxops._kernels.program import NotAFormulaError
from jaxops._kernels.user_activation import from_function

ActivationLike = ActivationName | Callable[[Array], Array]
"""An activation's name, or an elementwise function of one array."""


def as_traced(row: ActivationRule) -> ActivationRule:
    """Return the row, with its usual formula under the "plain" implementation."""
    return row._replace(value=row.usual) if row.usual and is_plain() else row


def lookup(op: str, activation: ActivationLike) -> ActivationRule:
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


def _row_of_our_own(function: Callable[..., Array]) -> ActivationRule | None:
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


def _row_of_function(op: str, function: Callable[[Array], Array]) -> ActivationRule:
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
