"""The per-example norms in Flax, with the arguments of those in `workloads.NORMS`."""

from typing import Any

from flax import linen
from jax import Array

from benchmarks.workloads import GROUPS, NORM_EPS, Function


def _applied(layer: Any, x: Array, options: dict[str, Any], **params: Array) -> Array:
    return layer(epsilon=NORM_EPS, dtype=x.dtype, **options).apply({"params": params}, x)


def _layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    return _applied(linen.LayerNorm, x, {}, scale=scale, bias=bias)


def _group_norm(x: Array, scale: Array, bias: Array) -> Array:
    return _applied(linen.GroupNorm, x, {"num_groups": GROUPS}, scale=scale, bias=bias)


def _add_and_layer_norm(x: Array, scale: Array, bias: Array, skip: Array) -> tuple[Array, Array]:
    total = x + skip
    return total, _layer_norm(total, scale, bias)


NORMS: dict[str, Function] = {
    "layer norm": _layer_norm,
    "RMS norm": lambda x, scale: _applied(linen.RMSNorm, x, {}, scale=scale),
    "add + layer norm": _add_and_layer_norm,
    "group norm": _group_norm,
    "group norm + SiLU": lambda *arrays: linen.silu(_group_norm(*arrays)),
    "instance norm": lambda x, s, b: _applied(linen.InstanceNorm, x, {}, scale=s, bias=b),
}
