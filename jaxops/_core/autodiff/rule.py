"""The one helper that turns a formula and its written-out gradient into an op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jaxops._core.autodiff import contract
from jaxops._core.autodiff.linear import push_forward
from jaxops._core.autodiff.mapping import mapped_with
from jaxops._core.autodiff.tangents import restrict_to_perturbed
from jaxops._core.compat import vary, varying_axes
from jaxops._core.dtypes import cast, is_float, widen
from jaxops._core.settings import is_plain
from jaxops._core.sharding import reshard_like


def differentiable(
    value: Callable[..., Any],
    backward: Callable[..., Sequence[Array | None]],
    *,
    forward: Callable[..., tuple[Any, Any]] | None = None,
    has_aux: bool = False,
    linear: bool = False,
    name: str | None = None,
) -> Callable[..., Any]:
    """Make `op(*arrays, **options)` from a formula and its written-out gradient.

    The op is a jitted `jax.custom_vjp` that also has forward mode and higher derivatives, both
    derived from `backward`. It works under `vmap`, `scan`, `jax.checkpoint` and sharding.

    Arrays go by position: JAX or NumPy arrays of a real dtype, Python scalars, or `None`. Options
    go by keyword. They are hashable, and each new value is compiled anew. The functions must not
    close over a traced array.

    Args:
        value: `value(*arrays, **options)` gives the result.
        backward: `backward(saved, g, **options)` gives a tuple with one gradient, or `None`, for
            each array, given `g`, the gradient at the result. Each gradient is then summed over
            broadcast axes and given its argument's dtype and sharding. Whatever in `saved`
            the wanted gradients do not read is dropped.
        forward: `forward(*arrays, **options)` gives the result and `saved`. Without it, `saved`
            is the tuple of arrays.
        has_aux: The result is a pair whose second part has no gradient.
        linear: `value` is linear, and `jax.linear_transpose` may transpose its steps.
        name: What errors, traces and profiles call the op. The default is the name of `value`.

    >>> def backward(saved, g):
    ...     (x,) = saved
    ...     return (3 * g * x**2,)
    >>> cube = jaxops.differentiable(lambda x: x**3, backward, name="cube")
    >>> print(cube(2.0), jax.grad(cube)(2.0), jax.hessian(cube)(2.0))
    8.0 12.0 12.0
    """
    for role, function in (("value", value), ("backward", backward), ("forward", forward or value)):
        if not callable(function):
            raise TypeError(f"differentiable: {role} must be a function, got {function!r}")
    if not isinstance(name, str | None):
        raise TypeError(f"differentiable: name must be a string, got {name!r}")
    op_name = name or getattr(value, "__name__", "op").lstrip("_")
    documentation = value.__doc__
    value = contract.without_closure(op_name, "value", value)
    if forward is None:
        backward = contract.given_the_arguments(op_name, backward)
    else:
        forward = contract.without_closure(op_name, "forward", forward)
    backward = contract.without_closure(op_name, "backward", backward)

    def checked(result: Any) -> Any:
        rule = "with has_aux=True, the result must be a pair (result, aux)"
        return contract.pair(op_name, rule, result) if has_aux else result

    def run(*arrays: Array | None, **settings: Any) -> Any:
        # Under shard_map, this is what sums the gradient of a replicated argument.
        arrays = vary(arrays, varying_axes(arrays))
        types = [None if x is None else jax.typeof(x) for x in arrays]

        def primal(*args: Array | None) -> Any:
            return checked(value(*args, **settings))

        if forward is None and not is_plain():
            primal = jax.jit(primal, inline=True)  # Or the forward rule would trace it again.

        def forward_rule(*args: Array | None) -> tuple[Any, Any]:
            if forward is None:
                return primal(*args), args
            rule = "forward must return a pair (result, saved)"
            result, saved = contract.pair(op_name, rule, forward(*args, **settings))
            return checked(result), saved

        def backward_rule(saved: Any, g: Any) -> tuple[Array | None, ...]:
            g = g[0] if has_aux else g
            grads = contract.gradients(op_name, backward(saved, g, **settings), types, g)
            return tuple(map(_fit, grads, types))

        op = jax.custom_vjp(primal)
        op.defvjp(forward_rule, backward_rule)
        if is_plain():
            return op(*arrays)
        # JAX cannot transpose a `custom_vjp`, which only the derivative needs.
        return _with_forward_mode(op, primal if linear else op, has_aux)(*arrays)

    call = jitted_op(op_name, run)
    call.__doc__ = documentation
    return call


def jitted_op(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit `function(*arrays, **options)` under `name`, with its options static."""

    def run(options: tuple[tuple[str, Any, type], ...], *arrays: Array | None) -> Any:
        settings = {key: option for key, option, _ in options}
        return function(*jax.tree.map(_as_array, arrays), **settings)

    run.__name__ = run.__qualname__ = name
    jitted = jax.jit(run, static_argnums=0)

    def call(*arrays: Any, **options: Any) -> Any:
        contract.check_call(name, arrays, options)
        # With their types, since 2 equals 2.0 but may give another result.
        return jitted(tuple((key, x, type(x)) for key, x in options.items()), *arrays)

    call.__name__ = call.__qualname__ = name
    return call


def _as_array(x: Any) -> Array:
    """With jit disabled, nothing else turns scalars and NumPy arrays into JAX's."""
    return x if isinstance(x, Array) else jnp.asarray(x)


def _with_forward_mode(
    op: Callable[..., Any], value: Callable[..., Any], has_aux: bool
) -> Callable[..., Any]:
    @jax.custom_jvp
    def wrapped(*args: Array | None) -> Any:
        out = value(*args)
        if has_aux:
            return mapped_with(out[0], args), mapped_with(out[1], ())
        return mapped_with(out, args)

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        paired = op if has_aux else lambda *args: (op(*args), None)
        function, points, directions = restrict_to_perturbed(paired, primals, tangents)
        out, pullback, aux = jax.vjp(function, *points, has_aux=True)
        out, aux = mapped_with(out, primals), mapped_with(aux, ())
        leaves, tree = jax.tree.flatten(out)
        out_tangent = jax.tree.unflatten(
            tree,
            push_forward(
                lambda *g: pullback(jax.tree.unflatten(tree, g)),
                directions,
                [jax.typeof(leaf).to_tangent_aval() for leaf in leaves],
            ),
        )
        if has_aux:
            return (out, aux), (out_tangent, zero_from_primal(aux, symbolic_zeros=True))
        return out, out_tangent

    return wrapped


def _fit(grad: Array | None, like: Any) -> Array | None:
    """Give a gradient its argument's shape, dtype and sharding."""
    if grad is None or like is None or not is_float(like.dtype):
        return None
    if grad.shape != like.shape:
        padded = (1,) * (grad.ndim - like.ndim) + like.shape
        spread = tuple(i for i in range(grad.ndim) if padded[i] != grad.shape[i])
        grad = jnp.sum(widen(grad), axis=spread).reshape(like.shape)
    return reshard_like(cast(grad, like.dtype), like)
