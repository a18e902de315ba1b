"""The ways in which JAX can reach an op's derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Function = Callable[..., Any]
Routes = dict[str, Callable[[Any, Any], Any]]
"""Each takes a tuple of arguments and a tuple of tangents."""


def loss_of(function: Function) -> Function:
    """The sine gives each element of the result its own weight, and any op a second derivative."""
    return lambda *args: jnp.sin(function(*args)).sum()


def grad_of(function: Function) -> Function:
    return lambda *args: jax.grad(loss_of(function), tuple(range(len(args))))(*args)


def with_grad(function: Function) -> Function:
    return lambda *args: (function(*args), grad_of(function)(*args))


def scanned(function: Function) -> Function:
    def twice(*args: Any) -> Any:
        stacked = jnp.stack([args[0]] * 2)
        return jax.lax.scan(lambda _, x: (None, function(x, *args[1:])), None, stacked)[1][1]

    return twice


def nested(function: Function, others: Sequence[Any] | None = None) -> Function:
    """Map over the last argument, and inside that over the first, beside the `others`."""

    def corner(*args: Any) -> Any:
        rest = [None] * (len(args) - 1)
        mapped = jax.vmap(jax.vmap(function, (0, *rest)), (*rest, 0))
        args = (jnp.stack([others[0] if others else args[0] / 2, args[0]]), *args[1:])
        last = jnp.broadcast_to(others[-1], args[-1].shape) if others else -args[-1]
        return mapped(*args[:-1], jnp.stack([last, args[-1]]))[1, 1]

    return corner


def derivative_routes(function: Function) -> dict[str, Routes]:
    """Return the routes to each derivative of the loss.

    The slope is along the tangents, the product is the Hessian's with them, and the curvature is
    the slope of the slope. The Hessian is that for the first argument.
    """
    loss, grad = loss_of(function), grad_of(function)

    def every(args: Any) -> tuple[int, ...]:
        return tuple(range(len(args)))

    def slope(tangents: Any) -> Function:
        return lambda *args: jax.jvp(loss, args, tangents)[1]

    def transposed(args: Any, tangents: Any) -> Any:
        value, pullback = jax.vjp(loss, *args)
        return jax.linear_transpose(pullback, value)(tangents)[0]

    return {
        "gradient": {
            "grad": lambda a, t: grad(*a),
            "jacfwd": lambda a, t: jax.jacfwd(loss, every(a))(*a),
            "grad of scan": lambda a, t: grad_of(scanned(function))(*a),
            "grad of checkpoint": lambda a, t: grad_of(jax.checkpoint(function))(*a),
        },
        "slope": {
            "jvp": lambda a, t: slope(t)(*a),
            "linearize": lambda a, t: jax.linearize(loss, *a)[1](*t),
            "linear_transpose of vjp": transposed,
        },
        "product": {
            "jvp of grad": lambda a, t: jax.jvp(grad, a, t)[1],
            "vjp of grad": lambda a, t: jax.vjp(grad, *a)[1](t),
            "grad of jvp": lambda a, t: jax.grad(slope(t), every(a))(*a),
        },
        "slope and curvature": {"jvp of jvp": lambda a, t: jax.jvp(slope(t), a, t)},
        "Hessian": {"hessian": lambda a, t: jax.hessian(loss)(*a)},
    }
