"""Running one kernel beside XLA on the device, before any time is spent on timing it."""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import is_float
from jaxops._kernels.kernel import Kernel, Launch, unpacked
from jaxops._kernels.row_formula import REDUCERS
from jaxops._kernels.rows import RowKernel
from jaxops._kernels.xla import xla_sweep

_TOLERANCE = 1e-4  # In float32, for another `exp` and another order of summing.
_NUDGE = 2e-6  # Of the size of a sum's terms: more than another order of summing changes it by.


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
    compare = _compare_rows if isinstance(kernel, RowKernel) else _compare_elements

    def example(seed: Array) -> Any:
        operands = kernel.make_operands(functools.partial(noise, seed))
        return compare(kernel, lax.optimization_barrier(operands))

    if launch.examples == 1:
        return example(seed)
    seeds = seed + lax.iota(jnp.uint32, launch.examples)
    return jax.tree.map(jnp.sum, jax.vmap(example)(seeds))


def _compare_elements(kernel: Kernel, operands: Any) -> Any:
    shape = kernel.shape
    results, sums = kernel.launch(*operands)
    right, right_sums = xla_sweep(kernel.formula, shape, len(shape) - 1, *operands)
    typical_sum = math.sqrt(math.prod(shape[:-1]))
    return (
        jax.tree.map(functools.partial(_count_apart, 1.0), unpacked(results, shape), right),
        jax.tree.map(functools.partial(_count_apart, typical_sum), sums, right_sums),
    )


def _compare_rows(kernel: RowKernel, operands: Any) -> Any:
    """A row's sums depend on their order, which can move a later value across a kink.

    So each output may also differ by as much as it changes when those sums are nudged.
    """

    def through_xla(nudge: float) -> list[Array]:
        def total(x: Array, **options: Any) -> Array:
            change = nudge * jnp.abs(x).sum(**options) if x.dtype == jnp.float32 else 0
            return x.sum(**options) + change

        reducers = REDUCERS | {"reduce_sum": total}
        results, terms = kernel.formula.through_xla(kernel.shape, operands, reducers)
        return results + terms

    results, sums = kernel.launch(operands)
    counts = []
    outputs = zip(results + sums, *map(through_xla, (0, _NUDGE, -_NUDGE)), strict=True)
    for i, (got, *references) in enumerate(outputs):
        want, above, below = (a.astype(jnp.float32) for a in references)
        slack, typical = jnp.nan_to_num(jnp.abs(above - want) + jnp.abs(below - want)), 1.0
        if i >= len(results):
            want, slack = (a.sum(1, keepdims=True) for a in (want, slack))
            typical = math.sqrt(kernel.shape[1])
        counts.append(_count_apart(typical + slack / _TOLERANCE, got, want))
    return (
        {f"y{i}": n for i, n in enumerate(counts[: len(results)])},
        {f"y{i}": n for i, n in enumerate(counts[len(results) :], len(results))},
    )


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


def _count_apart(typical: Any, got: Array, want: Array) -> Array:
    relative = _TOLERANCE + 2 * float(jnp.finfo(got.dtype).eps) if is_float(got.dtype) else 0
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.sum(~jnp.isclose(got, want, relative, _TOLERANCE * typical, equal_nan=True))
