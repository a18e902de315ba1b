"""What `differentiable` asks of a call and of a rule, and the errors for breaking that."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def check_call(op: str, arrays: Sequence[Any], options: Mapping[str, Any]) -> None:
    for position, x in enumerate(arrays):
        if x is None:
            continue
        try:
            dtype = jax.typeof(x).dtype
        except TypeError:
            raise TypeError(
                f"{op}: argument {position} must be an array, a scalar or None, got "
                f"{type(x).__name__}; pass each array on its own, and options by keyword"
            ) from None
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"{op}: argument {position} must be real, got {dtype}")
    for name, option in options.items():
        try:
            hash(option)
        except TypeError:
            raise TypeError(
                f"{op}: the option {name} must be hashable, got {type(option).__name__}; pass "
                "arrays and traced values by position, and use a tuple in place of a list"
            ) from None


def pair(op: str, rule: str, returned: Any) -> tuple[Any, Any]:
    """Return what a function gave, having checked that it is two things, as `rule` says."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"{op}: {rule}, got {_described(returned)}")
    return returned[0], returned[1]


def gradients(op: str, grads: Any, types: Sequence[Any], g: Any) -> list[Array | None]:
    """Return what `backward` gave for arguments of `types`, having checked number and shapes."""
    if not isinstance(grads, tuple | list) or len(grads) != len(types):
        raise TypeError(
            f"{op}: backward must return a tuple of {len(types)}, with a gradient or None for each "
            f"positional argument, got {_described(grads)}"
            + ("; write `return (dx,)`" if len(types) == 1 else "")
        )
    shapes = [x.shape for x in (*types, *jax.tree.leaves(g)) if x is not None]
    return [
        None if grad is None or like is None else _gradient(op, position, grad, like.shape, shapes)
        for position, (grad, like) in enumerate(zip(grads, types, strict=True))
    ]


def _gradient(
    op: str, position: int, grad: Any, shape: tuple[int, ...], shapes: Sequence[tuple[int, ...]]
) -> Array:
    if isinstance(grad, tuple | list | dict):
        raise TypeError(
            f"{op}: the gradient that backward returns for argument {position} must be an array "
            f"or None, got {_described(grad)}"
        )
    got = jnp.shape(grad)
    for axis in range(-max(len(got), len(shape)), 0):
        have, want = _size(got, axis), _size(shape, axis)
        # An axis that neither an argument nor the result has is a slip, which a sum would hide.
        if have != want and not (want == 1 and any(have == _size(s, axis) for s in shapes)):
            raise ValueError(
                f"{op}: the gradient that backward returns for argument {position} must have its "
                f"shape, {shape}, or the shape that the op broadcast it to, got {got}; return the "
                "gradients in the order of the arguments, with None for one that is zero"
            )
    return grad if isinstance(grad, Array) else jnp.asarray(grad)


def _size(shape: tuple[int, ...], axis: int) -> int:
    return shape[axis] if -axis <= len(shape) else 1


def _described(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"an array of shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
