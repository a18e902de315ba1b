"""What is known about a program only once it is lowered: its platform and its devices."""

import re
from typing import Any, NamedTuple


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
    texts = [str(op.attributes[i].attr) for op in module.body for i in range(len(op.attributes))]
    meshes = re.findall(r"mesh<\[(.*?)\]", " ".join(texts))
    return max((sum(n != "1" for n in re.findall(r'"=(\d+)', mesh)) for mesh in meshes), default=0)
