"""Running one kernel beside XLA on the device, before any time is spent on timing it."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning_p

from jaxops._core.dtypes import is_float
from jaxops._core.jaxprs import equations_in
from jaxops._kernels.kernel import REDUCERS, Kernel, kernels_in

_TOLERANCE = 1e-4  # In float32, for another `exp` and another order of summing.
_NUDGE = 2e-6  # Of the size of a sum's terms: more than another order of summing changes it by.


def kernels_on_each_device(jaxpr: Any, devices: int) -> list[Kernel]:
    """List a program's kernels, at the shapes that one of its `devices` will run.

    Where XLA shards by itself, only it knows along which axis. This takes the first that divides.
    """
    calls = (eqn for eqn in equations_in(jaxpr) if eqn.primitive is custom_partitioning_p)
    automatic = {kernel for eqn in calls for kernel in kernels_in(eqn.params["call"])}

    def share(kernel: Kernel) -> Kernel:
        shape = list(kernel.shape)
        for axis in range(len(shape) - kernel.reduces if kernel in automatic else 0):
            if shape[axis] % devices == 0:
                shape[axis] //= devices
                return kernel.reshaped(shape)
        return kernel

    return list(dict.fromkeys(map(share, kernels_in(jaxpr))))


def run_check(check: Callable[..., Any], part: Any, device: jax.Device, **options: Any) -> Any:
    """Return `check(part, seed)`, run on `device` alone. `options` are XLA's flags."""
    with jax.set_mesh(jax.sharding.Mesh(np.array([device]), ("device",))):
        jitted = jax.jit(functools.partial(check, part), compiler_options=options)
        return jax.device_get(jitted(np.uint32(1)))


def fault_in(kernel: Kernel, device: jax.Device) -> str | None:
    """Say how the kernel's results differ from XLA's, if any of them does by more than rounding."""
    if kernel.implementation == "pallas_on_cuda":  # Or XLA might be compared with itself.
        kernel = dataclasses.replace(kernel, implementation="pallas")
    # XLA must round where the formula does, as a kernel will.
    counts = run_check(_count_wrong_values, kernel, device, xla_allow_excess_precision=False)
    faults = [
        f"{'sum' if spec.summed else 'result'} {i} differs from XLA's in {n:,} of its values"
        for i, (n, spec) in enumerate(zip(counts, kernel.outputs, strict=True))
        if n
    ]
    return "; ".join(faults) or None


def _count_wrong_values(kernel: Kernel, seed: Array) -> list[Array]:
    """A row's sums depend on their order, which can move a later value across a kink.

    So each output may also differ by as much as it changes when those sums are nudged.
    """
    operands = lax.optimization_barrier(
        [
            lax.iota(like.dtype, like.size).reshape(like.shape)
            if spec.is_iota
            else noise(seed, f"x{i}", like.shape, like.dtype)
            for i, (spec, like) in enumerate(
                zip(kernel.operands, kernel.operand_types, strict=True)
            )
        ]
    )

    def through_xla(nudge: float) -> list[Array]:
        def total(x: Array, **options: Any) -> Array:
            change = nudge * jnp.abs(x).sum(**options) if x.dtype == jnp.float32 else 0
            return x.sum(**options) + change

        outputs = kernel.through_xla(*operands, reducers={**REDUCERS, "reduce_sum": total})
        return [a.astype(jnp.float32) for a in outputs]

    nudges = (0, _NUDGE, -_NUDGE) if kernel.reduces else (0,)
    counts = []
    for spec, got, want, *nudged in zip(
        kernel.outputs, kernel(*operands), *map(through_xla, nudges), strict=True
    ):
        slack = sum(jnp.nan_to_num(jnp.abs(a - want)) for a in nudged)
        typical = math.sqrt(math.prod(kernel.shape[axis] for axis in spec.summed))
        counts.append(_count_apart(typical + slack / _TOLERANCE, got, want))
    return counts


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
    return (
        steps.astype(dtype) / 32
        if jnp.issubdtype(dtype, jnp.floating)
        else (31 * steps).astype(dtype)
    )


def _count_apart(typical: Any, got: Array, want: Array) -> Array:
    relative = _TOLERANCE + 2 * float(jnp.finfo(got.dtype).eps) if is_float(got.dtype) else 0
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.sum(~jnp.isclose(got, want, relative, _TOLERANCE * typical, equal_nan=True))
