"""Checks of a layer's settings and input. Each message names the layer's class."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import checks
from jaxops._core.barriers import barrier
from jaxops._kernels.choice import check_name
from jaxops._ops.activation_lookup import lookup
from jaxops._ops.int8 import Balanced, Int8Weight, Quantized, dequantize, in_floats
from jaxops._ops.windows.geometry import Windows
from jaxops.nn.layers.base import Layer


def name(layer: Layer) -> str:
    return type(layer).__name__


def number(layer: Layer, field: str, most: float = math.inf) -> None:
    """A JAX array may be traced, so its value goes unchecked."""
    value = getattr(layer, field)
    if isinstance(value, Array):
        return
    if not isinstance(value, int | float | np.number | np.ndarray) or np.ndim(value):
        raise TypeError(f"{name(layer)}: {field} must be a number, got {value!r}")
    if not 0 <= value <= most:
        wanted = "at least 0" if most == math.inf else f"between 0 and {most}"
        raise ValueError(f"{name(layer)}: {field} must be {wanted}, got {value}")


def activation(layer: Layer, field: str = "activation") -> None:
    if (value := getattr(layer, field)) is not None:
        function(layer, field)
        lookup(name(layer), value)


def function(layer: Layer, field: str) -> None:
    value = getattr(layer, field)
    if isinstance(owner := getattr(value, "__self__", value), Layer):
        raise TypeError(
            f"{name(layer)}: {field} must not belong to a layer, whose parameters it would hide "
            f"from training, got a {name(owner)}; use that layer itself"
        )


def implementation(layer: Any) -> None:
    check_name(name(layer), layer.implementation)


def windows(layer: Any, axes: int, window: Any, stride: Any, dilation: Any = 1) -> None:
    """Check the geometry as the op will, on an input that any window fits in."""
    shape = (1, *[1 << 30] * axes, 1)
    Windows.checked(name(layer), shape, axes + 1, window, stride, layer.padding, dilation)


def sequence(layer: Layer, field: str) -> None:
    if not isinstance(value := getattr(layer, field), Sequence):
        raise TypeError(
            f"{name(layer)}: {field} must be a list or tuple of layers, got {type(value).__name__}"
        )


def layers(layer: Layer, *fields: str) -> None:
    """Refuse functions and classes. Other leaves pass, as a tree of optax labels has them."""
    for field in fields:
        for node in jax.tree.leaves(getattr(layer, field), is_leaf=callable):
            if callable(node):
                is_a_layer(layer, field, node)


def is_a_layer(layer: Layer, field: str, node: Any) -> None:
    if isinstance(node, type) and issubclass(node, Layer):
        raise TypeError(
            f"{name(layer)}: {field} must be Layers, got the class {node.__name__}; "
            "call it, or its init"
        )
    if not isinstance(node, Layer):
        raise TypeError(
            f"{name(layer)}: {field} must be Layers, got {type(node).__name__}; "
            "wrap a function in Lambda"
        )


def options(cls: type, given: dict[str, Any], known: Any) -> None:
    """`known` is the TypedDict of the keywords that `init` passes on to the layer."""
    for keyword in given.keys() - known.__annotations__.keys():
        fix = f"the settings are {', '.join(known.__annotations__)}"
        if keyword == "bias" and "weight" in (field.name for field in dataclasses.fields(cls)):
            fix = "pass use_bias"
        raise TypeError(f"{cls.__name__}.init: got the unknown keyword {keyword!r}; {fix}")


def sizes(cls: type, **values: Any) -> None:
    for argument, value in values.items():
        checks.integer(cls.__name__, argument, value, 1)


def floats(layer: Layer, x: Array) -> None:
    if not hasattr(x, "dtype"):
        raise TypeError(f"{name(layer)}: x must be an array, got {type(x).__name__}")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name(layer)}: x must have a float dtype, got {x.dtype}")


def like_input(layer: Layer, x: Array, parameter: Array | Int8Weight) -> Array:
    """Return a parameter in x's dtype."""
    floats(layer, x)
    if isinstance(parameter, Balanced):
        parameter = in_floats(parameter)
    elif isinstance(parameter, Int8Weight):
        parameter = dequantize(Quantized(parameter.values, parameter.scale))
    return jnp.asarray(parameter, jax.dtypes.canonicalize_dtype(x.dtype))


def after_input(x: Array, weight: Any) -> tuple[Array, Any]:
    """Keep XLA from multiplying out all large int8 weights first, far from the cache."""
    is_large = isinstance(weight, Int8Weight) and weight.values.size >= 1 << 15
    return barrier((x, weight)) if is_large and hasattr(x, "dtype") else (x, weight)
