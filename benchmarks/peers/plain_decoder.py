"""Attention in ordinary JAX, and a decoder that scans over checkpointed layers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct

from benchmarks.workloads import Function, Shape, Work, forward_and_backward


class DecoderShape(NamedTuple):
    batch: int = 4
    positions: int = 4096
    layers: int = 6
    width: int = 1024
    heads: int = 16
    kv_heads: int = 8
    head_features: int = 128
    vocabulary: int = 151_936

    def weights(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of one layer's matrices."""
        queries, keys = (n * self.head_features for n in (self.heads, self.kv_heads))
        width, hidden = self.width, 3 * self.width
        attention = {
            "q": (width, queries),
            "k": (width, keys),
            "v": (width, keys),
            "out": (queries, width),
        }
        return attention | {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}

    def per_layer(self) -> dict[str, tuple[int, ...]]:
        return self.weights() | dict.fromkeys(("first_gain", "second_gain"), (self.width,))


def plain_attention(q: Array, k: Array, v: Array, *, causal: bool) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal)


def attention_work(attention: Function, shape: Shape, dtype: Any, causal: bool) -> Work:
    both = forward_and_backward(functools.partial(attention, causal=causal))
    return Work(both, (ShapeDtypeStruct(shape, dtype),) * 4)


def _norm(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return (unit * gain[None, None]).astype(x.dtype)


def _rotated(x: Array) -> Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 1e6 ** (-jnp.arange(half) / half))[None, :, None]
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def decoder_loss(shape: DecoderShape, dtype: Any) -> Callable[[Any, Array], Array]:
    def layer(x: Array, own: Any) -> tuple[Array, None]:
        w = {name: own[name].astype(dtype) for name in shape.weights()}
        h = _norm(x, own["first_gain"])
        q, k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, shape.head_features) for name in "qkv")
        y = plain_attention(_rotated(q), _rotated(k), v, causal=True)
        x += y.reshape(*x.shape[:2], -1) @ w["out"]
        h = _norm(x, own["second_gain"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    def loss(params: Any, tokens: Array) -> Array:
        x = params["table"][tokens[:, :-1]].astype(dtype)
        x, _ = jax.lax.scan(jax.checkpoint(layer), x, params["layers"])
        logits = _norm(x, params["gain"]) @ params["table"].astype(dtype).T
        return optax.softmax_cross_entropy_with_integer_labels(
            logits.astype(jnp.float32), tokens[:, 1:]
        ).mean()

    return loss


def decoder_step(shape: DecoderShape, dtype: Any, wrap: Function = lambda f: f) -> Work:
    """Return a step of AdamW on float32 weights. `wrap` is put around the loss."""
    loss, optimizer = wrap(decoder_loss(shape, dtype)), optax.adamw(1e-4)

    def step(params: Any, moments: Any, tokens: Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, value

    def floats(*sizes: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(sizes, jnp.float32)

    params = {
        "table": floats(shape.vocabulary, shape.width),
        "gain": floats(shape.width),
        "layers": {name: floats(shape.layers, *sizes) for name, sizes in shape.per_layer().items()},
    }
    tokens = ShapeDtypeStruct((shape.batch, shape.positions + 1), jnp.int32)
    return Work(step, (params, jax.eval_shape(optimizer.init, params), tokens))
