"""Ops that take a function."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.autodiff.rule import jitted_op
from jaxops._core.compat import vary, varying_axes
from jaxops._core.dtypes import cast, compute_dtype, widen
from jaxops._core.jaxprs import closed, program_key
from jaxops._core.sharding import replicated
from jaxops._kernels.call import call_fused
from jaxops._kernels.choice import Implementation, check_name

P = ParamSpec("P")
T = TypeVar("T")


@overload
def fuse(
    function: Callable[..., T], /, *, implementation: Implementation | None = None
) -> Callable[..., T]: ...


@overload
def fuse(
    *, implementation: Implementation | None = None
) -> Callable[[Callable[..., T]], Callable[..., T]]: ...


def fuse(function: Any = None, /, *, implementation: Implementation | None = None) -> Any:
    """Make a function that works along the last axis into one kernel forward and one backward.

    The function takes arrays, or `None`, by position and hashable settings by keyword, and returns
    one array or several. It may use elementwise operations, broadcasting, `sum`, `mean`, `max` and
    `min` over the last axis, `arange`, `one_hot`, `take_along_axis` with one label for each row,
    jaxops' ops of those kinds, and ops made with `differentiable`.

    The result is jitted, and means what the function means: it sees the dtypes that it is given,
    and its casts and constants stay as they are. A kernel does its half-precision arithmetic in
    float32. So does XLA for float16, and for the likes of a norm.

    Args:
        function: The formula. Without it, `fuse` returns a decorator.
        implementation: As for any op. "pallas" and "interpret" refuse what a kernel cannot take, by
            name. With `None`, such a function runs through XLA.

    Gradient: JAX's derivative of the function, with any written-out rules in it. Between the
    passes, a kernel keeps at most the arguments, a few values for each row, and any result that
    the function goes on to use, such as a residual sum.

    >>> @jaxops.fuse
    ... def centred(x, gain):
    ...     return (x - x.mean(-1, keepdims=True)) * gain
    >>> print(centred(jnp.array([[1.0, 3.0], [0.0, 8.0]]), jnp.array([[1.0, 0.5]])))
    [[-1.   0.5]
     [-4.   2. ]]
    """
    check_name("fuse", implementation)
    if function is None:
        return functools.partial(fuse, implementation=implementation)
    if not callable(function):
        raise TypeError(f"fuse: function must be a function, got {type(function).__name__}")
    op = getattr(getattr(function, "func", function), "__name__", "fused").strip("_<>")

    def run(*arrays: Array | None, **options: Any) -> Any:
        present, tree = jax.tree.flatten(arrays)
        if not present:
            raise TypeError(f"{op}: a fused function must be given an array by position, got none")
        return call_fused(
            op,
            lambda *a: function(*jax.tree.unflatten(tree, a), **options),
            present,
            implementation,
        )

    return functools.wraps(function)(jitted_op(op, run))


def transform(
    fn: Callable[..., ArrayLike], *arrays: ArrayLike, implementation: Implementation | None = None
) -> Array:
    """`fn(a[i], b[i], ...)` for every index, where `fn` is written for scalars.

    The shapes broadcast, and the result has that shape. `fn` gets each element in its own dtype.
    It runs as a function that `fuse` was given does, so it can be a kernel.

    Gradient: JAX's derivative of `fn`.

    >>> print(jaxops.transform(lambda a, b: a * b + 1, jnp.array([1.0, 2.0]), 3.0))
    [4. 7.]
    """
    operands = _operands("transform", arrays)
    _scalar_result("transform", fn, *operands)

    def mapped(*operands: Array) -> Array:
        spread = _spread(operands)
        function: Callable[..., Any] = fn
        for _ in spread[0].shape:
            function = jax.vmap(function)
        return jnp.asarray(function(*spread))

    with jax.named_scope("transform"):
        return call_fused("transform", mapped, operands, implementation)


def reduce(fn: Callable[..., ArrayLike], *arrays: ArrayLike, init: ArrayLike) -> Array:
    """Fold in row-major index order, `acc = fn(a[i], b[i], ..., acc)`, starting from `init`.

    The shapes broadcast; `init` and the result are 0-d. The fold is sequential, so `fn` need not
    be associative. Where `sum`, `min` or `max` will do, they are much faster.

    `fn` gets each element in its own dtype. A half-precision `acc` is held in float32 and rounded
    at the end, unless `fn` insists on one dtype, as `lax.add` does where `jnp.add` promotes.

    Gradient: JAX's derivative of `fn`.

    >>> print(jaxops.reduce(lambda digit, acc: 10 * acc + digit, jnp.array([1, 2, 3]), init=0))
    123
    """
    operands = _operands("reduce", arrays)
    init = checks.scalar("reduce", "init", init)
    dtype = jnp.result_type(init, _scalar_result("reduce", fn, *operands, init))
    # Traced anew on each call, since what `fn` closes over may have changed.
    traced = jax.make_jaxpr(functools.partial(_fold, fn, dtype))(init, *operands)
    if any(isinstance(const, jax.core.Tracer) for const in traced.consts):
        with jax.named_scope("reduce"):
            return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, init, *operands)[0]
    jaxpr = traced.jaxpr.replace(
        constvars=(), invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars]
    )
    return _compiled(_TracedFold.of(jaxpr, fn))(*traced.consts, init, *operands)[0]


def _fold(fn: Callable[..., ArrayLike], dtype: Any, init: Array, *operands: Array) -> Array:
    # Under shard_map, the accumulator must vary over the same axes before and after each step.
    axes = varying_axes((init, operands))
    flat = [replicated(x).ravel() for x in _spread(operands)]

    def held_in(running: Any) -> Array:
        def step(acc: Array, values: list[Array]) -> tuple[Array, None]:
            return vary(jnp.asarray(fn(*values, acc)).astype(running), axes), None

        return lax.scan(step, vary(init.astype(running), axes), flat)[0].astype(dtype)

    if compute_dtype(dtype) != dtype:
        with contextlib.suppress(TypeError), jax.numpy_dtype_promotion("standard"):
            return held_in(compute_dtype(dtype))
    return held_in(dtype)


@dataclasses.dataclass(frozen=True)
class _TracedFold:
    """Equal where one function was traced to the same equations."""

    function: Any
    """Its identity, for its gradient rules, which the equations do not show."""
    equations: Hashable
    jaxpr: Any = dataclasses.field(compare=False)
    held: Any = dataclasses.field(compare=False)
    """While the function is held, no other can take its identity."""

    @classmethod
    def of(cls, jaxpr: Any, fn: Any) -> "_TracedFold":
        # Each look-up of a method makes a new object.
        identity = (id(fn.__self__), id(fn.__func__)) if inspect.ismethod(fn) else id(fn)
        return cls(identity, program_key(closed(jaxpr)), jaxpr, fn)


@functools.lru_cache(maxsize=64)
def _compiled(program: _TracedFold) -> Callable[..., list[Array]]:
    def reduce(*args: Array) -> list[Array]:
        return jax.core.eval_jaxpr(program.jaxpr, (), *args)

    return jax.jit(reduce)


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
    return checks.broadcastable(op, **named)


def _spread(operands: Sequence[Array]) -> list[Array]:
    """Broadcast by way of float32, so that a half-precision gradient is summed in float32."""
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    spread = jnp.broadcast_arrays(*(x if x.shape == shape else widen(x) for x in operands))
    return [cast(wide, x.dtype) for wide, x in zip(spread, operands, strict=True)]


def _scalar_result(op: str, fn: Callable[..., ArrayLike], *operands: Array) -> Any:
    """Return the type that `fn` gives for one element of each operand."""
    if not callable(fn):
        raise TypeError(f"{op}: fn must be a function, got {type(fn).__name__}")
    scalars = (jax.ShapeDtypeStruct((), x.dtype, weak_type=x.weak_type) for x in operands)
    result = jax.eval_shape(fn, *scalars)
    if getattr(result, "shape", None) != ():
        raise ValueError(f"{op}: fn must return one scalar, got {result}")
    return result
