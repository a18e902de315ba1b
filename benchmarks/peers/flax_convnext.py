"""ConvNeXt-tiny in Flax, written as its documentation suggests."""

import functools

import flax.linen as nn
from jax import Array

from benchmarks.peers.flax_peer import without_state
from benchmarks.workloads import Function


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = nn.Conv(width, (7, 7), padding=3, feature_group_count=width, dtype=x.dtype)(x)
        y = nn.Dense(4 * width, dtype=x.dtype)(nn.LayerNorm(dtype=x.dtype)(y))
        y = nn.Dense(width, dtype=x.dtype)(nn.gelu(y, approximate=False))
        scale = self.param("scale", nn.initializers.constant(1e-6), (width,))
        return x + y * scale.astype(x.dtype)[None, None, None]


class ConvNeXtTiny(nn.Module):
    depths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = functools.partial(nn.LayerNorm, dtype=x.dtype)
        x = norm()(nn.Conv(96, (4, 4), 4, "VALID", dtype=x.dtype)(x))
        for stage, depth in enumerate(self.depths):
            if stage:
                x = nn.Conv(96 << stage, (2, 2), 2, "VALID", dtype=x.dtype)(norm()(x))
            for _ in range(depth):
                x = Block()(x)
        return nn.Dense(1000, dtype=x.dtype)(norm()(x.mean(axis=(1, 2))))


def convnext_tiny(depths: tuple[int, ...] = (3, 3, 9, 3)) -> tuple[Function, Function]:
    """Return `init(key)`, which gives the parameters and no state, and `apply`."""
    return without_state(ConvNeXtTiny(depths), (32, 32, 3))
