"""The scale-factor kernel: an int32 accumulator times a scale for each row and column."""

from typing import Any

from jax import Array

from custom_kernels.formula import Formula, Results, Sweep, widen


def multiply(sweep: Sweep, acc: Array, scale: Array, multiplier: Array) -> Array:
    """Return `acc * (scale * multiplier)` in `scale`'s dtype, computed in `multiplier`'s."""
    results, _ = sweep(
        Formula.of(_scale_factor, dtype=scale.dtype),
        acc.shape,
        {"acc": acc},
        per_channel={"multiplier": multiplier},
        per_row={"scale": scale},
    )
    return results["y"]


def _scale_factor(acc: Array, scale: Array, multiplier: Array, *, dtype: Any) -> Results:
    return {"y": (acc.astype(multiplier.dtype) * (widen(scale) * multiplier)).astype(dtype)}, {}
