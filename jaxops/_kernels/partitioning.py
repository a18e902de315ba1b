"""Running a kernel on each device's share of its arrays, so that none of them is gathered."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning

from jaxops._core.dtypes import cast
from jaxops._kernels.choice import mesh_of
from jaxops._kernels.kernel import REDUCERS, ArraySpec, Kernel
from jaxops._kernels.program import NotAFormulaError

MeshAxes = list[tuple[str, ...]]
"""For each of a kernel's axes, the mesh axes that it is split over."""

_ACROSS_DEVICES = {"reduce_sum": lax.psum, "reduce_max": lax.pmax, "reduce_min": lax.pmin}


def partitioned(kernel: Kernel, operands: Sequence[Array]) -> list[Array]:
    """Return `kernel(*operands)`, however they are sharded."""
    mesh = mesh_of(operands)
    if mesh.explicit_axes and not mesh.manual_axes:
        return _explicitly(kernel, operands, mesh)
    # The interpreter is a callback, which XLA's partitioner cannot hold.
    if mesh.manual_axes or kernel.implementation == "interpret":
        return kernel(*operands)
    return _automatically(kernel, *operands)


def _explicitly(kernel: Kernel, operands: Sequence[Array], mesh: Any) -> list[Array]:
    split = _mesh_axes(kernel, [jax.typeof(a).sharding for a in operands], mesh)
    if not any(split):
        return kernel(*operands)
    if kernel.reduces and split[-1]:
        raise NotAFormulaError(f"sums along the last axis, which is sharded over {split[-1]}")
    inputs, outputs = (
        _shardings(specs, split, mesh) for specs in (kernel.operands, kernel.outputs)
    )
    return jax.shard_map(
        _on_one_device(kernel, split, mesh),
        mesh=mesh,
        out_specs=[sharding.spec for sharding in outputs],
        check_vma=False,
    )(*jax.sharding.reshard(list(operands), inputs))


@functools.partial(custom_partitioning, static_argnums=(0,))
def _automatically(kernel: Kernel, *operands: Array) -> list[Array]:
    return kernel(*operands)


def _partition(kernel: Kernel, mesh: Any, operands: Any, _: Any) -> Any:
    split = _mesh_axes(kernel, [a.sharding for a in operands], mesh)
    inputs, outputs = (
        _shardings(specs, split, mesh) for specs in (kernel.operands, kernel.outputs)
    )
    return mesh, _on_one_device(kernel, split, mesh), outputs, tuple(inputs)


def _sharding_rule(kernel: Kernel, *_: Any) -> str:
    """Name the axes as einsum does. Each axis of size 1 gets a name of its own."""
    types = enumerate(kernel.operand_types + kernel.output_types)
    arrays = [
        " ".join(f"x{axis}" if size > 1 else f"x{axis}_{i}" for axis, size in enumerate(like.shape))
        for i, like in types
    ]
    count = len(kernel.operands)
    return f"{', '.join(arrays[:count])} -> {', '.join(arrays[count:])}"


_automatically.def_partition(_partition, sharding_rule=_sharding_rule)


def _mesh_axes(kernel: Kernel, shardings: Sequence[Any], mesh: Any) -> MeshAxes:
    """The largest operands decide. Uneven shares are not taken, since their padding would count."""
    split: MeshAxes = [()] * len(kernel.shape)
    operands = sorted(zip(kernel.operand_types, shardings, strict=True), key=lambda a: -a[0].size)
    for like, sharding in operands:
        for axis, entry in enumerate(sharding.spec):
            names = tuple(name for name in jax.tree.leaves(entry) if mesh.shape[name] > 1)
            is_free = not split[axis] and set(names).isdisjoint(jax.tree.leaves(split))
            if is_free and like.shape[axis] % _count(names, mesh) == 0:
                split[axis] = names
    return split


def _count(names: Sequence[str], mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _shardings(specs: Sequence[ArraySpec], split: MeshAxes, mesh: Any) -> list[Any]:
    def of(spec: ArraySpec) -> Any:
        stored = set(spec.axes) - set(spec.summed)
        entries = (names if names and axis in stored else None for axis, names in enumerate(split))
        return jax.NamedSharding(mesh, jax.P(*entries))

    return list(map(of, specs))


def _on_one_device(kernel: Kernel, split: MeshAxes, mesh: Any) -> Callable[..., list[Array]]:
    sizes = [size // _count(names, mesh) for size, names in zip(kernel.shape, split, strict=True)]
    local = kernel.reshaped(sizes)
    others = [sum((split[axis] for axis in spec.summed), ()) for spec in kernel.outputs]
    local = local.with_float32_sums() if any(others) else local

    def along_split_rows(name: str, x: Array, **options: Any) -> Array:
        return _ACROSS_DEVICES[name](REDUCERS[name](x, **options), split[-1])

    def run(*operands: Array) -> list[Array]:
        if kernel.reduces and split[-1]:  # No kernel can wait for another device.
            reducers = {name: functools.partial(along_split_rows, name) for name in REDUCERS}
            outputs = local.through_xla(*operands, reducers=reducers)
        else:
            outputs = local(*operands)
        return [
            cast(lax.psum(a, names), spec.dtype) if names else cast(a, spec.dtype)
            for a, names, spec in zip(outputs, others, kernel.outputs, strict=True)
        ]

    return run
