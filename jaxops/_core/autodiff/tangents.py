"""Differentiating only the perturbed arguments: a zero tangent times an infinite input is NaN."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxops._core.dtypes import is_float


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero | ad.Zero)


def zeros_of(like: Any) -> Array:
    """Return zeros of a type, with its sharding and the `shard_map` axes that it varies over."""
    return ad.zeros_like_aval(like)


def perturbed(tangents: Sequence[Any]) -> dict[int, Array]:
    """Return the tangents that are not known to be zero, by their places among the leaves."""
    return {
        i: tangent
        for i, tangent in enumerate(jax.tree.leaves(tangents, is_leaf=_is_zero))
        if not _is_zero(tangent) and is_float(tangent.dtype)
    }


def restrict_to_perturbed(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Callable[..., Any], list[Array], list[Array]]:
    """Return `function` of the perturbed leaves alone, with their values and their tangents."""
    leaves, tree = jax.tree.flatten(primals)
    moving = perturbed(tangents)

    def restricted(*values: Array) -> Any:
        new = dict(zip(moving, values, strict=True))
        return function(*jax.tree.unflatten(tree, [new.get(i, x) for i, x in enumerate(leaves)]))

    return restricted, [leaves[i] for i in moving], list(moving.values())


def jvp_of_perturbed(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    return jax.jvp(*restrict_to_perturbed(function, primals, tangents))
