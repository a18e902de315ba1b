"""The one helper that turns a formula and its written-out gradient into an op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jaxops._autodiff.linear import push_forward
from jaxops._autodiff.tangents import restrict_to_perturbed
from jaxops._compat import vary, varying_axes
from jaxops._dtypes import cast, is_float, widen
from jaxops._sharding import reshard_like


def differentiable(
    value: Callable[..., Any],
    backward: Callable[..., Sequence[Array | None]],
    *,
    forward: Callable[..., tuple[Any, Any]] | None = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Return `op(*arrays, **options)`, whose gradient is `backward`, in both modes.

    Arrays may be `None`. Options are hashable and fixed while tracing. Pass an array that the
    result does not depend on through `stop_gradient`: under vmap, JAX miscounts a tangent that is
    mapped where its value is not.

    Args:
        value: `value(*arrays, **options)` gives the result.
        backward: `backward(saved, g, **options)` gives one gradient, or `None`, per array. Each is
            then summed over broadcast axes and given its argument's dtype and sharding. Whatever
            in `saved` the wanted gradients do not read is dropped. Widen `g` first, and once:
            forward mode runs the rule backwards, and rounds where it widens.
        forward: `forward(*arrays, **options)` gives the result and `saved`. Without it, `saved`
            is the arrays.
        has_aux: The result is a pair whose second part has no gradient.
    """

    def run(options: tuple[tuple[str, Any], ...], *arrays: Array | None) -> Any:
        settings = dict(options)
        # Under shard_map, this is what sums the gradient of a replicated argument.
        arrays = vary(arrays, varying_axes(arrays))
        types = [None if x is None else jax.typeof(x) for x in arrays]

        def primal(*args: Array | None) -> Any:
            return value(*args, **settings)

        def forward_rule(*args: Array | None) -> tuple[Any, Any]:
            return forward(*args, **settings) if forward else (primal(*args), args)

        def backward_rule(saved: Any, g: Any) -> tuple[Array | None, ...]:
            grads = backward(saved, g[0] if has_aux else g, **settings)
            return tuple(_fit(grad, t) for grad, t in zip(grads, types, strict=True))

        op = jax.custom_vjp(primal)
        op.defvjp(forward_rule, backward_rule)
        return _with_forward_mode(op, has_aux)(*arrays)

    run.__name__ = value.__name__.lstrip("_")
    jitted = jax.jit(run, static_argnums=0)
    return lambda *arrays, **options: jitted(tuple(options.items()), *arrays)


def _with_forward_mode(op: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    wrapped = jax.custom_jvp(lambda *args: op(*args))

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        paired = op if has_aux else lambda *args: (op(*args), None)
        function, points, directions = restrict_to_perturbed(paired, primals, tangents)
        out, pullback, aux = jax.vjp(function, *points, has_aux=True)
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
