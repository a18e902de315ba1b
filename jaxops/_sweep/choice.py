"""The one place that decides whether XLA or a kernel runs."""

import math
from typing import Any, Literal, get_args

import jax
from jax import Array, export
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops import _compat

Implementation = Literal["xla", "pallas", "interpret"]
Choice = Implementation | Literal["pallas_on_cuda"]
"""The extra choice is a kernel that gives way to XLA if the program is not compiled for CUDA."""

KERNEL_WINS_FROM: dict[tuple[str, str], int] = {}
"""By compute capability and work, the size in bytes from which the kernel was timed faster.

`python -m benchmarks.gpu` prints the rows for the card that it runs on.
"""

_WAY_OUT = 'use implementation="xla" or leave it unset'


def choose(
    op: str,
    requested: Implementation | None,
    x: Array,
    dtype: Any = None,
    *,
    variant: str = "",
    channel_axis: int = -1,
) -> Choice:
    """Resolve an `implementation` argument, for a sweep over `x` with results in `dtype`.

    A timing counts only for the same `variant` of the op, and only with the channels last.
    """
    check_name(op, requested)
    dtype = x.dtype if dtype is None else dtype
    if requested is None:
        timed = channel_axis in (-1, x.ndim - 1) and _is_timed_faster(f"{op} {variant}".strip(), x)
        wins = timed and not _may_be_auto_sharded() and not _obstacle(x, dtype)
        return "pallas_on_cuda" if wins else "xla"
    if requested != "xla" and (obstacle := _obstacle(x, dtype)):
        raise ValueError(f"{op}: implementation={requested!r} {obstacle}, or {_WAY_OUT}")
    return requested


def check_name(op: str, requested: Implementation | None) -> None:
    if requested is not None and requested not in get_args(Implementation):
        raise ValueError(
            f"{op}: implementation must be None or one of {get_args(Implementation)}, "
            f"got {requested!r}"
        )


def _obstacle(x: Array, dtype: Any) -> str | None:
    """Say why no kernel can run, and what would let one."""
    if not _compat.has_kernels():
        oldest = ".".join(map(str, _compat.OLDEST_WITH_KERNELS))
        return (
            f"needs JAX {oldest} or newer (Python 3.12 or newer), got {jax.__version__}; "
            "upgrade JAX together with its CUDA plugin"
        )
    from custom_kernels import MAX_ELEMENTS

    if dtype not in ("float32", "bfloat16", "float16"):
        return f"takes float32, bfloat16 or float16, got {dtype}; cast the arguments"
    if any(map(export.is_symbolic_dim, x.shape)):
        return f"needs a fixed shape, got {x.shape}; export one shape at a time"
    if x.size > MAX_ELEMENTS:
        return f"takes at most {MAX_ELEMENTS:,} elements, got {x.size:,}; split the array"
    if any(spec := jax.typeof(x).sharding.spec):
        return f"runs on one device, got an array sharded as {spec}; call it inside jax.shard_map"
    return None


def _is_timed_faster(work: str, x: Array) -> bool:
    if not KERNEL_WINS_FROM or any(map(export.is_symbolic_dim, x.shape)):
        return False
    device = jax.config.jax_default_device or jax.devices()[0]
    generation = str(getattr(device, "compute_capability", ""))
    return x.size * x.dtype.itemsize >= KERNEL_WINS_FROM.get((generation, work), math.inf)


def _may_be_auto_sharded() -> bool:
    """Tracing cannot see auto sharding, and XLA would gather a sharded operand of a kernel."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() > 1 if mesh.empty else not mesh.are_all_axes_manual


# The target platform is unknown while tracing, so an identity refuses it when it is lowered.
_require_cuda_p = Primitive("require_cuda")
require_cuda = _require_cuda_p.bind


def _refuse(ctx: Any, _: Any, *, op: str) -> Any:
    raise ValueError(
        f"{op}: implementation='pallas' needs an NVIDIA GPU, but the program is compiled for "
        f'{", ".join(ctx.module_context.platforms)}; use implementation="interpret" to run the '
        f"same kernel here, or {_WAY_OUT}"
    )


_require_cuda_p.def_impl(lambda x, op: jax.jit(lambda y: require_cuda(y, op=op))(x))
_require_cuda_p.def_abstract_eval(lambda x, op: x)
mlir.register_lowering(_require_cuda_p, _refuse)
mlir.register_lowering(_require_cuda_p, lambda ctx, x, op: [x], platform="cuda")
ad.deflinear2(_require_cuda_p, lambda g, _, op: [require_cuda(g, op=op)])
batching.defvectorized(_require_cuda_p)
