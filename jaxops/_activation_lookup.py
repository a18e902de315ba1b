"""What an `activation=` argument may be."""

from collections.abc import Callable

from jax import Array

from custom_kernels.activation_table import ACTIVATIONS, Activation

ActivationLike = str | Callable[[Array], Array]


def lookup(op: str, activation: ActivationLike) -> Activation:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        names = ", ".join(ACTIVATIONS)
        raise ValueError(f"{op}: activation must be one of {names}, got {activation!r}")
    return ACTIVATIONS[activation]
