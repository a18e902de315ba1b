"""Ops that take a function."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._compat import vary, varying_axes
from jaxops._dtypes import cast, compute_dtype, widen
from jaxops._sharding import replicated

P = ParamSpec("P")
T = TypeVar("T")


def transform(fn: Callable[..., ArrayLike], *arrays: ArrayLike) -> Array:
    """`fn(a[i], b[i], ...)` for every index, where `fn` is written for scalars.

    The shapes broadcast, and the result has that shape.

    Gradient: JAX's derivative of `fn`.

    >>> print(jaxops.transform(lambda a, b: a * b + 1, jnp.array([1.0, 2.0]), 3.0))
    [4. 7.]
    """
    operands = _operands("transform", arrays)
    dtype = _scalar_result("transform", fn, *operands).dtype
    operands = _spread(operands)
    mapped: Callable[..., Any] = fn
    for _ in operands[0].shape:
        mapped = jax.vmap(mapped)
    return cast(jnp.asarray(mapped(*operands)), dtype)


def reduce(fn: Callable[..., ArrayLike], *arrays: ArrayLike, init: ArrayLike) -> Array:
    """Fold in row-major index order, `acc = fn(a[i], b[i], ..., acc)`, starting from `init`.

    The shapes broadcast; `init` and the result are 0-d. The fold is sequential, so `fn` need not
    be associative. Where `sum`, `min` or `max` will do, they are much faster.

    Gradient: JAX's derivative of `fn`.

    >>> print(jaxops.reduce(lambda digit, acc: 10 * acc + digit, jnp.array([1, 2, 3]), init=0))
    123
    """
    operands = _operands("reduce", arrays)
    init = _checks.scalar("reduce", "init", init)
    dtype = jnp.result_type(init, _scalar_result("reduce", fn, *operands, init))
    running = compute_dtype(dtype)

    # Under shard_map, the accumulator must vary over the same axes before and after each step.
    axes = varying_axes((init, operands))

    def step(acc: Array, values: list[Array]) -> tuple[Array, None]:
        return vary(jnp.asarray(fn(*values, acc)).astype(running), axes), None

    flat = [replicated(x).ravel() for x in _spread(operands)]
    return cast(lax.scan(step, vary(init.astype(running), axes), flat)[0], dtype)


def no_grad(op: Callable[P, T]) -> Callable[P, T]:
    """Return a function that computes what `op` does, with the same shapes, detached.

    Gradient: 0 for every argument.

    >>> print(jax.grad(lambda x: x * jaxops.no_grad(jaxops.add)(x, 1.0))(2.0))
    3.0
    """
    if not callable(op):
        raise TypeError(f"no_grad: op must be a function, got {type(op).__name__}")

    def detach(tree: Any) -> Any:
        return jax.tree.map(lambda x: stop_gradient(x) if isinstance(x, Array) else x, tree)

    @functools.wraps(op)
    def detached(*args: P.args, **kwargs: P.kwargs) -> T:
        return detach(op(*detach(args), **detach(kwargs)))

    return detached


def _operands(op: str, arrays: tuple[ArrayLike, ...]) -> list[Array]:
    if not arrays:
        raise TypeError(f"{op}: arrays must be one or more arrays, got none")
    named = {f"arrays[{i}]": x for i, x in enumerate(arrays)}
    return _checks.broadcastable(op, **named)


def _spread(operands: list[Array]) -> list[Array]:
    """Widen before broadcasting, so that a broadcast operand's gradient is summed in float32."""
    return list(jnp.broadcast_arrays(*map(widen, operands)))


def _scalar_result(op: str, fn: Callable[..., ArrayLike], *operands: Array) -> Any:
    """Return the type that `fn` gives for one element of each operand."""
    if not callable(fn):
        raise TypeError(f"{op}: fn must be a function, got {type(fn).__name__}")
    scalars = (jax.ShapeDtypeStruct((), x.dtype, weak_type=x.weak_type) for x in operands)
    result = jax.eval_shape(fn, *scalars)
    if getattr(result, "shape", None) != ():
        raise ValueError(f"{op}: fn must return one scalar, got {result}")
    return result
