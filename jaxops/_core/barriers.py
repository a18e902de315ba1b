"""An optimisation barrier that exists only on the platforms where it is known to help.

Each barrier answers a choice that XLA makes for a CPU or for CUDA. A TPU's compiler chooses
otherwise, and tracing cannot know the platform, so the barrier appears when the program is lowered.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._core.settings import is_plain

Tree = TypeVar("Tree")

_barrier_p = Primitive("barrier")
_barrier_p.multiple_results = True


def barrier(arrays: Tree) -> Tree:
    """`lax.optimization_barrier` on a CPU or CUDA. The identity elsewhere, and under "plain"."""
    leaves, tree = jax.tree.flatten(arrays)
    if is_plain() or not leaves:
        return arrays
    return jax.tree.unflatten(tree, _barrier_p.bind(*leaves))


def _unless_zero(tangents: Sequence[Any]) -> list[Any]:
    passed = iter(barrier([t for t in tangents if not isinstance(t, ad.Zero)]))
    return [t if isinstance(t, ad.Zero) else next(passed) for t in tangents]


def _transpose(cotangents: Sequence[Any], *args: Any) -> list[Array | None]:
    pairs = zip(_unless_zero(cotangents), args, strict=True)
    return [g if ad.is_undefined_primal(arg) else None for g, arg in pairs]


_barrier_p.def_impl(lambda *arrays: arrays)
_barrier_p.def_abstract_eval(lambda *types: types)
mlir.register_lowering(_barrier_p, lambda ctx, *arrays: arrays)
_real = mlir.lower_fun(lambda *arrays: lax.optimization_barrier(arrays), multiple_results=True)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_barrier_p, _real, platform=_platform)
ad.primitive_jvps[_barrier_p] = lambda arrays, tangents: (barrier(arrays), _unless_zero(tangents))
ad.primitive_transposes[_barrier_p] = _transpose
batching.primitive_batchers[_barrier_p] = lambda arrays, dims: (barrier(arrays), dims)
