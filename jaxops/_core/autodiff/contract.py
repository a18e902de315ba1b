"""What `differentiable` asks of a call and of a rule, and the errors for breaking that."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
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


def without_closure(op: str, role: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, such that it refuses to read a traced array that it closes over.

    JAX would give that array a gradient of zero, or fail far from the cause.
    """
    if not _can_reach_a_tracer(function):
        return function

    def checked(*arrays: Any, **options: Any) -> Any:
        # It may only ask for the array's shape or dtype, which does no harm.
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            constants = jax.make_jaxpr(lambda *a: function(*a, **options))(*arrays).consts
            if not any(isinstance(constant, jax.core.Tracer) for constant in constants):
                return function(*arrays, **options)
        raise TypeError(
            f"{op}: {role} must get every traced array as an argument, got a function that closes "
            "over one; pass that array to the op by position, and return a gradient or None for it"
        )

    return checked


def _can_reach_a_tracer(function: Callable[..., Any]) -> bool:
    found = {id(function): function}
    queue = [function]
    for value in queue:
        held: list[Any] = [value.__self__] if inspect.ismethod(value) else []
        if isinstance(value, functools.partial):
            held += [value.func, value.args, value.keywords]
        elif inspect.isfunction(value):
            held += value.__defaults__ or ()
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is not assigned yet.
                    held += [cell.cell_contents]
        new = {id(leaf): leaf for leaf in jax.tree.leaves(held) if id(leaf) not in found}
        found |= new
        queue += new.values()
    return any(isinstance(value, jax.core.Tracer) for value in queue)


def given_the_arguments(op: str, backward: Callable[..., Any]) -> Callable[..., Any]:
    """Return `backward`, with a hint if it fails, where `saved` is the tuple of arguments."""

    def hinted(saved: tuple[Any, ...], g: Any, **options: Any) -> Any:
        try:
            return backward(saved, g, **options)
        except (TypeError, AttributeError) as error:
            if type(error) not in (TypeError, AttributeError):
                raise
            names = "(x,)" if len(saved) == 1 else ", ".join(f"x{i}" for i in range(len(saved)))
            raise TypeError(
                f"{op}: backward(saved, g) failed with {error!r}; saved is a tuple of the op's "
                f"positional arguments, so check that it is unpacked, as in `{names} = saved`"
            ) from error

    return hinted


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
