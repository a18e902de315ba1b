"""Keeping XLA's CPU backend from fusing what is cheaper to store."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.compat import barriers_stop_cpu_fusion


def unfused(function: Callable[..., Any], *arrays: Array) -> Any:
    """Call `function` so that both its arguments and its result are stored.

    Left alone, XLA computes an argument again for every slice of it, and the result again for
    every use.
    """
    if barriers_stop_cpu_fusion():
        return lax.optimization_barrier(function(*map(lax.optimization_barrier, arrays)))
    jitted = jax.jit(function)
    return lax.cond(
        lax.optimization_barrier(True),
        jitted,
        lambda *args: jax.tree.map(jnp.zeros_like, jitted(*args)),
        *arrays,
    )


def when_ready(*arrays: Array) -> tuple[Array, ...]:
    """Let nothing start on one of the arrays before all exist.

    XLA would otherwise make large copies of the first long before they are needed, and keep them.
    """
    return lax.optimization_barrier(arrays)


def stored_in_order(a: Array) -> Array:
    """Store a transposed array with its axes in their new order, in one pass.

    Behind a plain barrier, XLA keeps the old order, and then copies the array a second time.
    """
    return lax.optimization_barrier(lax.collapse(a, 1)).reshape(a.shape)
