"""The vision transformer ViT-B/16 in Flax, with a class token and a norm before each branch."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from benchmarks.peers.flax_peer import without_state
from benchmarks.workloads import Function

WIDTH, HEADS, PATCH = 768, 12, 16


class ViT(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dtype = x.dtype
        norm = functools.partial(nn.LayerNorm, dtype=dtype)
        dense = functools.partial(nn.Dense, dtype=dtype)
        x = nn.Conv(WIDTH, (PATCH, PATCH), PATCH, "VALID", dtype=dtype)(x).reshape(
            len(x), -1, WIDTH
        )
        token = self.param("token", nn.initializers.zeros, (1, 1, WIDTH)).astype(dtype)
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:])).astype(dtype)
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(HEADS, dtype=dtype)(norm()(x))
            x += dense(WIDTH)(nn.gelu(dense(4 * WIDTH)(norm()(x))))
        return dense(1000)(norm()(x)[:, 0])


def vit_b(depth: int = 12) -> tuple[Function, Function]:
    """Return `init(key)` and `apply`, for images of 224 pixels."""
    return without_state(ViT(depth), (224, 224, 3))
