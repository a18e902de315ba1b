"""Running a library's kernel beside XLA's route on the device, forward and backward."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import is_float
from jaxops._kernels.library_calls import LibraryCall
from jaxops._tools.autotune.checking import noise, run_check
from jaxops._tools.autotune.fold_checking import ROUNDINGS, error_in_norm


def fault_in_library_call(call: LibraryCall, device: jax.Device) -> str | None:
    """Say which results differ from XLA's by more than rounding."""
    errors, limit = run_check(_errors, call, device)
    faults = [
        f"{name} differs from XLA's by {error:.1e}"
        for name, error in errors.items()
        if not error <= limit
    ]
    return "; ".join(faults) or None


def _errors(call: LibraryCall, seed: Array) -> tuple[dict[str, Array], float]:
    def draw(name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        values = noise(seed, name, shape, dtype)
        return values / 2 if is_float(dtype) else values

    operands = call.make_operands(draw)

    def results(route: Any) -> dict[str, Array]:
        y, pullback = jax.vjp(route, *operands)
        gradients = enumerate(pullback(draw("g", y.shape, y.dtype)))
        floats = [(i, g) for i, g in gradients if g is not None and is_float(g.dtype)]
        return {"y": y} | {f"the gradient of operand {i}": g for i, g in floats}

    got, want = results(call.through_library), results(call.through_xla)
    limit = ROUNDINGS * float(jnp.finfo(want["y"].dtype).eps)
    return jax.tree.map(error_in_norm, got, want), limit
