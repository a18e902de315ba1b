"""The U-Net of a denoising diffusion model in Flax, at the size that DDPM uses for CIFAR-10."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct

from benchmarks.workloads import SGD, Function, Work

WIDTH, GROUPS, ATTENDED_SIDE = 128, 32, 16


class Block(nn.Module):
    width: int
    norm_dtype: Any

    @nn.compact
    def __call__(self, x: Array, time: Array) -> Array:
        def unit(x: Array) -> Array:
            y = nn.silu(nn.GroupNorm(GROUPS, dtype=self.norm_dtype)(x))
            return nn.Conv(self.width, (3, 3), dtype=x.dtype)(y)

        y = unit(unit(x) + nn.Dense(self.width, dtype=x.dtype)(nn.silu(time))[:, None, None])
        x = y + (x if x.shape == y.shape else nn.Conv(self.width, (1, 1), dtype=x.dtype)(x))
        if x.shape[1] != ATTENDED_SIDE:
            return x
        tokens = nn.GroupNorm(GROUPS, dtype=self.norm_dtype)(x).reshape(len(x), -1, self.width)
        return x + nn.MultiHeadDotProductAttention(1, dtype=x.dtype)(tokens).reshape(x.shape)


class UNet(nn.Module):
    multipliers: tuple[int, ...] = (1, 2, 2, 2)
    blocks: int = 2
    norm_dtype: Any = jnp.bfloat16
    """With `None`, which is Flax's default, the norms and their activations give float32."""

    @nn.compact
    def __call__(self, x: Array, steps: Array) -> Array:
        dtype, colours = x.dtype, x.shape[-1]
        block = functools.partial(Block, norm_dtype=self.norm_dtype)
        angles = steps[:, None] * jnp.geomspace(1, 1e-4, WIDTH // 2)[None]
        time = nn.Dense(4 * WIDTH, dtype=dtype)(jnp.hstack([jnp.sin(angles), jnp.cos(angles)]))
        time = nn.Dense(4 * WIDTH, dtype=dtype)(nn.silu(time))
        skips = [x := nn.Conv(WIDTH, (3, 3), dtype=dtype)(x)]
        for level, multiplier in enumerate(self.multipliers):
            if level:
                skips.append(x := nn.Conv(x.shape[-1], (3, 3), 2, dtype=dtype)(x))
            for _ in range(self.blocks):
                skips.append(x := block(multiplier * WIDTH)(x, time))
        for _ in range(2):
            x = block(x.shape[-1])(x, time)
        for multiplier in reversed(self.multipliers):
            for _ in range(self.blocks + 1):
                x = block(multiplier * WIDTH)(jnp.concatenate([x, skips.pop()], -1), time)
            if skips:
                x = jax.image.resize(x, (*skips[-1].shape[:-1], x.shape[-1]), "nearest")
                x = nn.Conv(x.shape[-1], (3, 3), dtype=dtype)(x)
        x = nn.silu(nn.GroupNorm(GROUPS, dtype=self.norm_dtype)(x))
        return nn.Conv(colours, (3, 3), dtype=dtype)(x)


def step_work(model: UNet, wrap: Function, batch: int = 128, dtype: Any = jnp.bfloat16) -> Work:
    """A training step in which `wrap(model.apply)` predicts the noise in images of 32 pixels."""
    apply = wrap(model.apply)

    def step(variables: Any, opt_state: Any, images: Array, steps: Array, noise: Array) -> Any:
        def loss(variables: Any) -> Array:
            return jnp.square((apply(variables, images, steps) - noise).astype(jnp.float32)).mean()

        value, grads = jax.value_and_grad(loss)(variables)
        updates, opt_state = SGD.update(grads, opt_state, variables)
        return optax.apply_updates(variables, updates), opt_state, value

    images, steps = (
        ShapeDtypeStruct((batch, 32, 32, 3), dtype),
        ShapeDtypeStruct((batch,), "float32"),
    )
    variables = jax.eval_shape(model.init, jax.random.key(0), images, steps)
    return Work(step, (variables, jax.eval_shape(SGD.init, variables), images, steps, images))
