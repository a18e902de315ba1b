"""The one place that decides whether XLA or a kernel runs."""

import contextvars
from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax import Array, export

from jaxops._core import compat
from jaxops._core.settings import DEFAULTS, Default, Implementation, current_default, default_for
from jaxops._kernels import recorded
from jaxops._kernels.formulas.activation_table import ActivationRule

Choice = Literal["xla", "pallas", "interpret", "pallas_on_cuda"]
"""The last is a kernel that gives way to XLA if the program is not compiled for CUDA."""

LARGE_BYTES = 1 << 22

only_xla = jax.make_user_context(False)
"""Overrides even an op's own `implementation=`, to give a kernel something to be compared with."""
in_formula = jax.make_user_context(False)
"""Whether a kernel's formula is being traced. The ops that it calls become part of that kernel."""
verdicts = contextvars.ContextVar[list[str | None] | None]("verdicts", default=None)
"""While `accelerate` makes a report: for each choice, why no kernel runs, or `None`."""


def choose(
    op: str,
    requested: Implementation | None,
    x: Array,
    dtype: Any = None,
    *,
    saves_passes: bool = False,
    **details: Any,
) -> Choice:
    """Resolve an `implementation` argument, for a call on `x` with results in `dtype`.

    `saves_passes` says that the kernels of this call move fewer bytes than XLA would. The `details`
    are those of `obstacle_to_a_kernel`.
    """
    default = default_for(op, requested)
    if (log := verdicts.get()) is not None:
        log.append(why_no_kernel(op, x, saves_passes=saves_passes, dtype=dtype, **details))
    if only_xla.value or in_formula.value or _passed_over(op, default, x, saves_passes):
        return "xla"
    if obstacle := obstacle_to_a_kernel(x, dtype, **details):
        if insists(requested):
            raise refusal(op, str(requested), obstacle)
        return "xla"
    if default.implementation == "interpret":
        return "interpret"
    return "pallas" if insists(requested) else "pallas_on_cuda"


def insists(requested: Implementation | None) -> bool:
    """Whether an `implementation` argument asks for a kernel or else an error."""
    default = DEFAULTS[requested or "xla"]
    return default.implementation != "xla" and not default.large_only


def why_no_kernel(op: str, x: Array, *, saves_passes: bool, **details: Any) -> str | None:
    """Say why a call without `implementation=` runs through XLA, if it does."""
    if reason := _passed_over(op, current_default.value, x, saves_passes):
        return reason
    obstacle = obstacle_to_a_kernel(x, **details)
    return obstacle and f"a kernel {obstacle}"


def _passed_over(op: str, default: Default, x: Array, saves_passes: bool) -> str | None:
    if default.implementation == "xla" and not default.recorded:
        return "the setting asks for none"
    if not default.recorded and not default.large_only:
        return None
    if not saves_passes:
        return "it would save no pass over memory"
    size = 0 if export.is_symbolic_dim(x.size) else x.size * x.dtype.itemsize
    if default.large_only:
        return None if size >= LARGE_BYTES else f"the array has under {LARGE_BYTES >> 20} MiB"
    return None if recorded.won(op, x.dtype, size) else "none has won a recorded run on this card"


def refusal(op: str, requested: str, obstacle: str) -> ValueError:
    return ValueError(
        f'{op}: implementation={requested!r} {obstacle}, or use implementation="xla" or leave it '
        "unset"
    )


def check_name(op: str, requested: Implementation | None) -> None:
    default_for(op, requested)


def version_obstacle() -> str | None:
    if not compat.has_kernels():
        oldest = ".".join(map(str, compat.OLDEST_WITH_KERNELS))
        return (
            f"needs JAX {oldest} or newer (Python 3.12 or newer), got {jax.__version__}; "
            "upgrade JAX together with its CUDA plugin"
        )
    return None


def obstacle_to_a_kernel(
    x: Array,
    dtype: Any = None,
    *,
    activation: ActivationRule | None = None,
    others: Sequence[Array] = (),
    sums_rows: bool = False,
) -> str | None:
    """Say why no kernel can run on x and the `others`, and what would let one."""
    dtype, mesh = x.dtype if dtype is None else dtype, mesh_of([x, *others])
    if too_old := version_obstacle():
        return too_old
    if dtype not in ("float32", "bfloat16", "float16"):
        return f"takes float32, bfloat16 or float16, got {dtype}; cast the arguments"
    for shape in (a.shape for a in (x, *others)):
        if any(map(export.is_symbolic_dim, shape)):
            return f"needs a fixed shape, got {shape}; export one shape at a time"
    is_split = any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())
    if is_split and len(set(mesh.axis_types)) > 1:
        return (
            "needs a mesh whose axes are all automatic, all explicit or all manual, got "
            f"{mesh}; call it inside a jax.shard_map over every axis"
        )
    if sums_rows and any(
        mesh.shape[axis] > 1 for axis in jax.tree.leaves(jax.typeof(x).sharding.spec[-1])
    ):
        return "sums along the last axis, which is sharded; shard the other axes only"
    if activation and activation.obstacle:
        return (
            f"cannot run this activation, since kernels lack the primitive {activation.obstacle}; "
            "write the function without it"
        )
    return None


def mesh_of(arrays: Sequence[Array]) -> Any:
    """Return the mesh that a call on these arrays is under, which may be empty."""
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])
