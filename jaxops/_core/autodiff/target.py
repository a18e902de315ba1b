"""What is known about a program only once it is lowered: its platform and its devices."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy


class Target(NamedTuple):
    is_cpu: bool
    split_axes: int
    """The most mesh axes along which XLA may split an op. It is 0 inside a full `shard_map`."""

    @classmethod
    def of(cls, ctx: Any, is_cpu: bool) -> "Target":
        """Read it from the context that a lowering rule is given."""
        axes = ctx.module_context.axis_context
        if hasattr(axes, "manual_axes"):
            sizes = axes.mesh.shape.items()
            return cls(is_cpu, sum(n > 1 and name not in axes.manual_axes for name, n in sizes))
        devices = getattr(axes, "num_devices", 1)  # pmap's context has no such count.
        if devices == 1:
            return cls(is_cpu, 0)
        return cls(is_cpu, _mesh_axes(ctx.module_context.module) or devices.bit_length() - 1)


def _mesh_axes(module: Any) -> int:
    """Count the axes of the meshes that the program's arguments and results lie on.

    A mesh from jit's `in_shardings` is in no array's type, so only the module shows it.
    """
    counts = [0]
    for attribute in _meshes(module):
        with contextlib.suppress(ValueError):  # It only names a mesh, which has an op of its own.
            axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(attribute).axes)
            counts.append(sum(axis.size > 1 for axis in axes))
    return max(counts)


def _meshes(module: Any) -> Iterator[Any]:
    for op in module.body:
        if "mesh" in op.attributes:
            yield op.attributes["mesh"]
        for name in filter(op.attributes.__contains__, ("arg_attrs", "res_attrs")):
            for entry in map(ir.DictAttr, op.attributes[name]):
                if "sdy.sharding" in entry:
                    yield sdy.TensorShardingAttr(entry["sdy.sharding"]).mesh_or_ref
