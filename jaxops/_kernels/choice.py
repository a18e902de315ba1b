"""The one place that decides whether XLA or a kernel runs."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
from jax import Array, export

from jaxops._core import compat
from jaxops._core.settings import Implementation, current_default, is_plain
from jaxops._kernels import MAX_ELEMENTS
from jaxops._kernels.formulas.activation_table import Activation

Choice = Implementation | Literal["pallas_on_cuda"]
"""The extra choice is a kernel that gives way to XLA if the program is not compiled for CUDA."""

LARGE_BYTES = 1 << 22

only_xla = jax.make_user_context(False)
"""Overrides even an op's own `implementation=`, to give a kernel something to be compared with."""
in_formula = jax.make_user_context(False)
"""Whether a kernel's formula is being traced. The ops that it calls become part of that kernel."""


def choose(
    op: str,
    requested: Implementation | None,
    x: Array,
    dtype: Any = None,
    *,
    activation: Activation | None = None,
    saves_passes: bool = False,
    others: Sequence[Array] = (),
) -> Choice:
    """Resolve an `implementation` argument, for sweeps over `x` with results in `dtype`.

    `saves_passes` says that the kernels of this call move fewer bytes than XLA would. `others`
    are further operands, which may be sharded where x is not.
    """
    check_name(op, requested)
    if is_plain() or only_xla.value or in_formula.value:
        return "xla"
    dtype = x.dtype if dtype is None else dtype
    default, arrays = current_default.value, (x, *others)
    if (requested or default.implementation) == "xla":
        return "xla"
    obstacle = next(filter(None, (_obstacle(a, dtype, activation) for a in arrays)), None)
    if requested is not None:
        if obstacle:
            raise refusal(op, requested, obstacle)
        return requested
    if obstacle or any(map(_in_sharding_mesh, arrays)):
        return "xla"
    if default.implementation == "interpret":
        return "interpret"
    pays = not default.large_only or (saves_passes and x.size * x.dtype.itemsize >= LARGE_BYTES)
    unsharded = default.one_device or not _may_be_auto_sharded()
    return "pallas_on_cuda" if pays and unsharded else "xla"


def refusal(op: str, requested: str, obstacle: str) -> ValueError:
    return ValueError(
        f'{op}: implementation={requested!r} {obstacle}, or use implementation="xla" or leave it '
        "unset"
    )


def check_name(op: str, requested: Implementation | None) -> None:
    if requested is not None and requested not in get_args(Implementation):
        raise ValueError(
            f"{op}: implementation must be None or one of {get_args(Implementation)}, "
            f"got {requested!r}"
        )


def version_obstacle() -> str | None:
    if not compat.has_kernels():
        oldest = ".".join(map(str, compat.OLDEST_WITH_KERNELS))
        return (
            f"needs JAX {oldest} or newer (Python 3.12 or newer), got {jax.__version__}; "
            "upgrade JAX together with its CUDA plugin"
        )
    return None


def _obstacle(x: Array, dtype: Any, activation: Activation | None) -> str | None:
    """Say why no kernel can run, and what would let one."""
    if too_old := version_obstacle():
        return too_old
    if dtype not in ("float32", "bfloat16", "float16"):
        return f"takes float32, bfloat16 or float16, got {dtype}; cast the arguments"
    if any(map(export.is_symbolic_dim, x.shape)):
        return f"needs a fixed shape, got {x.shape}; export one shape at a time"
    if x.size > MAX_ELEMENTS:
        return f"takes at most {MAX_ELEMENTS:,} elements, got {x.size:,}; split the array"
    if any(spec := jax.typeof(x).sharding.spec):
        return f"runs on one device, got an array sharded as {spec}; call it inside jax.shard_map"
    if activation and activation.obstacle:
        return (
            f"cannot run this activation, since kernels lack the primitive {activation.obstacle}; "
            "write the function without it"
        )
    return None


def _in_sharding_mesh(x: Array) -> bool:
    """Whether the call is under a mesh axis that `shard_map` has not taken over.

    Its operands may then be sharded without x's type saying so, by XLA or along a vmap's axis, and
    would be gathered onto every device for a kernel.
    """
    meshes = (jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh)
    return any(
        axis in mesh.explicit_axes or (size > 1 and axis not in mesh.manual_axes)
        for mesh in meshes
        for axis, size in mesh.shape.items()
    )


def _may_be_auto_sharded() -> bool:
    """Without a mesh, tracing cannot tell whether jit will shard the program."""
    return jax.sharding.get_abstract_mesh().empty and jax.device_count() > 1
