"""ConvNeXt-tiny in Flax, written as its documentation suggests."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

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
    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = functools.partial(nn.LayerNorm, dtype=x.dtype)
        x = norm()(nn.Conv(96, (4, 4), 4, "VALID", dtype=x.dtype)(x))
        for stage, depth in enumerate((3, 3, 9, 3)):
            if stage:
                x = nn.Conv(96 << stage, (2, 2), 2, "VALID", dtype=x.dtype)(norm()(x))
            for _ in range(depth):
                x = Block()(x)
        return nn.Dense(1000, dtype=x.dtype)(norm()(x.mean(axis=(1, 2))))


def convnext_tiny() -> tuple[Function, Function]:
    """Return `init(key)`, which gives the parameters and no state, and `apply`."""
    module = ConvNeXtTiny()

    def apply(variables: Any, state: None, images: Array) -> Any:
        return module.apply(variables, images), state

    return lambda key: (module.init(key, jnp.ones((2, 32, 32, 3))), None), apply
