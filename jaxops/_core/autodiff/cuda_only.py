"""An identity that refuses to be lowered for anything but CUDA, which tracing cannot know."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_require_cuda_p = Primitive("require_cuda")
require_cuda = _require_cuda_p.bind


def _refuse(ctx: Any, _: Any, *, op: str) -> Any:
    raise ValueError(
        f"{op}: implementation='pallas' needs an NVIDIA GPU, but the program is compiled for "
        f'{", ".join(ctx.module_context.platforms)}; use implementation="interpret" to run the '
        'same kernel here, or use implementation="xla" or leave it unset'
    )


_require_cuda_p.def_impl(lambda x, op: jax.jit(lambda y: require_cuda(y, op=op))(x))
_require_cuda_p.def_abstract_eval(lambda x, op: x)
mlir.register_lowering(_require_cuda_p, _refuse)
mlir.register_lowering(_require_cuda_p, lambda ctx, x, op: [x], platform="cuda")
ad.deflinear2(_require_cuda_p, lambda g, _, op: [require_cuda(g, op=op)])
batching.defvectorized(_require_cuda_p)
