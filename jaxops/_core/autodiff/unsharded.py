"""An identity that refuses explicit sharding, even along an axis that vmap hides from the op."""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_require_unsharded_p = Primitive("require_unsharded")
require_unsharded = _require_unsharded_p.bind


@_require_unsharded_p.def_abstract_eval
def _refuse_sharded(x: Any, *, op: str) -> Any:
    if any(spec := x.sharding.spec):
        raise ValueError(
            f"{op}: a kernel runs on one device, got an array sharded as {spec}; call it, and any "
            'vmap around it, inside jax.shard_map, or use implementation="xla" or leave it unset'
        )
    return x


_require_unsharded_p.def_impl(lambda x, op: x)
mlir.register_lowering(_require_unsharded_p, lambda ctx, x, op: [x])
batching.defvectorized(_require_unsharded_p)
