"""Residual blocks around the norms of Llama, Gemma, Flax and a DiT, as their authors write them.

A block has the two products of an MLP and no attention, so that its norms count for more.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from benchmarks.workloads import Function, Work

SHAPE, DEPTH, EPS = (8, 1024, 1024), 2, 1e-6
Weights = dict[str, Array]


def _mixed(w: Weights, x: Array) -> Array:
    return jnp.sin(x @ w["up"]) @ w["down"]


def _llama(w: Weights, x: Array, _: Array) -> Array:
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + EPS)
    return x + _mixed(w, normed.astype(x.dtype) * w["scale"])


def _gemma(w: Weights, x: Array, _: Array) -> Array:
    """It has a norm on either side of the branch. This is the form with float32 inside."""

    def norm(x: Array, scale: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = wide * jnp.reciprocal(jnp.sqrt(jnp.square(wide).mean(-1, keepdims=True) + EPS))
        return (normed * (1 + scale.astype(jnp.float32))).astype(x.dtype)

    return x + norm(_mixed(w, norm(x, w["scale"])), w["bias"])


def _flax_rms(w: Weights, x: Array, _: Array) -> Array:
    norm: Any = nn.RMSNorm(dtype=x.dtype)
    return x + _mixed(w, norm.apply({"params": {"scale": w["scale"]}}, x))


def _flax_layer(w: Weights, x: Array, _: Array) -> Array:
    norm: Any = nn.LayerNorm(dtype=x.dtype)
    return x + _mixed(w, norm.apply({"params": {"scale": w["scale"], "bias": w["bias"]}}, x))


def _dit(w: Weights, x: Array, condition: Array) -> Array:
    shift, scale, gate = jnp.split((condition @ w["modulation"])[:, None], 3, -1)
    norm: Any = nn.LayerNorm(use_scale=False, use_bias=False, dtype=x.dtype)
    return x + gate * _mixed(w, norm.apply({}, x) * (1 + scale) + shift)


BLOCKS: dict[str, Function] = {
    "Llama": _llama,
    "Gemma": _gemma,
    "Flax RMSNorm": _flax_rms,
    "Flax LayerNorm": _flax_layer,
    "DiT": _dit,
}
FORMS = ("unrolled", "unrolled, remat", "scan", "scan, remat")


def work(name: str, form: str, wrap: Function, shape: tuple[int, ...] = SHAPE) -> Work:
    """The gradient of a stack in bfloat16. `wrap` is given the stack, and returns what to run."""
    block = jax.checkpoint(BLOCKS[name]) if "remat" in form else BLOCKS[name]

    def stack(weights: Any, x: Array, condition: Array) -> Array:
        if "scan" in form:
            return lax.scan(lambda x, w: (block(w, x, condition), None), x, weights)[0]
        for w in weights:
            x = block(w, x, condition)
        return x

    def gradients(g: Array, weights: Any, x: Array, condition: Array) -> Any:
        y, pullback = jax.vjp(lambda *args: wrap(stack)(*args, condition), weights, x)
        return y, pullback(g)

    def typed(*shape: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(shape, jnp.bfloat16)

    width, layers = shape[-1], (DEPTH,) if "scan" in form else ()
    shapes = {"up": (width, 4 * width), "down": (4 * width, width), "modulation": (64, 3 * width)}
    shapes |= dict.fromkeys(("scale", "bias"), (width,))  # type: ignore[arg-type]
    weights = {key: typed(*layers, *own) for key, own in shapes.items()}
    x = typed(*shape)
    return Work(gradients, (x, weights if layers else [weights] * DEPTH, x, typed(shape[0], 64)))
