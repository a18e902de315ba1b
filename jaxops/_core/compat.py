"""The differences between the JAX versions that jaxops supports."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

OLDEST_WITH_KERNELS = (0, 11, 1)

unmapped_aval = getattr(core, "unmapped_aval", None) or jax.core.unmapped_aval  # type: ignore[attr-defined]
trace_state = getattr(core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state  # type: ignore[attr-defined]


def has_kernels() -> bool:
    return jax.__version_info__ >= OLDEST_WITH_KERNELS


def barriers_stop_cpu_fusion() -> bool:
    """Older versions drop `optimization_barrier` before they fuse for a CPU."""
    return jax.__version_info__ >= (0, 11, 2)


def varying_axes(tree: Any) -> frozenset[Hashable]:
    """Return the `shard_map` axes over which any array in `tree` varies."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(
        *(t.manual_axis_type.varying if hasattr(t, "manual_axis_type") else t.vma for t in types)
    )


def vary(tree: Any, axes: frozenset[Hashable]) -> Any:
    """Mark every array in `tree` as varying over `axes`. The gradient of the mark is a sum."""

    def mark(x: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        if not missing:
            return x
        if hasattr(lax, "pcast"):
            return lax.pcast(x, missing, to="varying")
        return lax.pvary(x, missing)  # type: ignore[attr-defined]

    return jax.tree.map(mark, tree)
