"""Running one kernel beside XLA on the device, before any time is spent on timing it."""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from custom_kernels.formula import widen
from jaxops._core.sweeps.kernel import Launch
from jaxops._core.sweeps.xla import xla_sweep

_TOLERANCE = 1e-4  # In float32, for another `exp` and another order of summing.


def fault_in(launch: Launch, device: jax.Device) -> str | None:
    """Say how the kernel's results differ from XLA's, if any of them does by more than rounding."""
    # XLA must round where the formula does, as a kernel will.
    options = {"xla_allow_excess_precision": False}
    with jax.set_mesh(jax.sharding.Mesh(np.array([device]), ("device",))):
        count = jax.jit(functools.partial(_count_wrong_values, launch), compiler_options=options)
        results, sums = jax.device_get(count(np.uint32(launch.examples)))
    wrong = results | {f"the sum {name}": n for name, n in sums.items()}
    faults = [f"{name} differs from XLA's in {n:,} of its values" for name, n in wrong.items() if n]
    return "; ".join(faults) or None


def _count_wrong_values(launch: Launch, seed: Array) -> Any:
    kernel = launch.kernel
    shape = kernel.shape

    def example(seed: Array) -> Any:
        operands = lax.optimization_barrier(kernel.make_operands(functools.partial(noise, seed)))
        results, sums = kernel.launch(*operands)
        right, right_sums = xla_sweep(kernel.formula, shape, len(shape) - 1, *operands)
        typical_sum = math.sqrt(math.prod(shape[:-1]))
        return (
            jax.tree.map(functools.partial(_count_apart, 1.0), kernel.plain(results), right),
            jax.tree.map(functools.partial(_count_apart, typical_sum), sums, right_sums),
        )

    if launch.examples == 1:
        return example(seed)
    seeds = seed + lax.iota(jnp.uint32, launch.examples)
    return jax.tree.map(jnp.sum, jax.vmap(example)(seeds))


def noise(seed: Array, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return scattered multiples of 1/32 below 4.

    Their sums and products are exact, so a kernel and XLA put every value on the same side of an
    activation's kink. The hash compiles in a fraction of the time that `jax.random` takes.
    """
    bits = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    for salt in (np.uint32(zlib.crc32(name.encode())), seed, np.uint32(0)):
        bits = (bits + salt) * np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    steps = (bits % 255).astype(jnp.int32) - 127
    if dtype == jnp.bool_:
        return steps > -64
    return steps.astype(dtype) / 32 if jnp.issubdtype(dtype, jnp.floating) else 31 * steps


def _count_apart(typical: float, got: Array, want: Array) -> Array:
    if not jnp.issubdtype(want.dtype, jnp.floating):
        return jnp.sum(got != want)
    rounding = float(jnp.finfo(want.dtype).eps)
    got, want = widen(got), widen(want)
    allowed = (_TOLERANCE + 2 * rounding, _TOLERANCE * typical)
    return jnp.sum(~jnp.isclose(got, want, *allowed, equal_nan=True))
