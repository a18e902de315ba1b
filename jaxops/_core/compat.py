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


def interpreter_has_layouts() -> bool:
    """Mosaic GPU's interpreter takes the register layouts that compiled kernels state."""
    return jax.__version_info__ >= (0, 11, 2)


def cpu_multiplies_bfloat16() -> bool:
    """Older versions fail on some products of bfloat16, on a CPU that has such instructions."""
    return jax.__version_info__ >= (0, 12, 1)


def cpu_is_fast_in_int8() -> bool:
    """An older XLA's CPU code is far slower in int8 than in floats."""
    return jax.__version_info__ >= (0, 11, 1)


def folds_gathers_soundly() -> bool:
    """An older XLA may fold gathers of a constant to wrong numbers, except along the first axis."""
    return jax.__version_info__ >= (0, 11, 2)


def splits_grouped_convolutions_soundly() -> bool:
    """An older XLA gets some grouped convolutions wrong when it splits them over devices."""
    return jax.__version_info__ >= (0, 12, 2)


def group_norm_gains_on_a_gpu() -> bool:
    """With a newer XLA, a U-Net moves more bytes through `group_norm` than as Flax writes it."""
    return jax.__version_info__ < (0, 12, 2)


def varying_axes_of_type(aval: Any) -> frozenset[Hashable]:
    kind = getattr(aval, "manual_axis_type", None)
    return frozenset(aval.vma if kind is None else kind.varying)


def varying_axes(tree: Any) -> frozenset[Hashable]:
    """Return the `shard_map` axes over which any array in `tree` varies."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*map(varying_axes_of_type, types))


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
