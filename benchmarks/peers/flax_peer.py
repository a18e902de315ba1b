"""The same work in Flax, written as its documentation suggests."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from benchmarks.workloads import Function, Shape, Work, norm_work


def normalize(x: Array, scale: Array, bias: Array) -> Array:
    layer = nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=x.dtype)
    variables = {
        "params": {"scale": scale, "bias": bias},
        "batch_stats": {"mean": jnp.zeros_like(scale), "var": jnp.ones_like(scale)},
    }
    y: Any = layer.apply(variables, x, mutable="batch_stats")[0]
    return y


def batch_norm(shape: Shape, dtype: Any, residual: bool = False) -> Work:
    def function(x: Array, scale: Array, bias: Array, *residual: Array) -> Array:
        return nn.relu(sum(residual, normalize(x, scale, bias)))

    return norm_work(function, shape, dtype, residual)


class ResNet50(nn.Module):
    depths: tuple[int, ...]
    training: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = functools.partial(
            nn.BatchNorm, use_running_average=not self.training, momentum=0.9, dtype=x.dtype
        )

        def unit(x: Array, outputs: int, window: int, stride: int = 1) -> Array:
            conv = nn.Conv(
                outputs, (window, window), stride, window // 2, use_bias=False, dtype=x.dtype
            )
            return norm()(conv(x))

        x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = nn.relu(unit(nn.relu(unit(x, width, 1)), width, 3, stride))
                y = unit(y, 4 * width, 1)
                x = nn.relu(y + (x if block else unit(x, 4 * width, 1, stride)))
        return nn.Dense(1000, dtype=x.dtype)(x.mean(axis=(1, 2)))


class SmallNetwork(nn.Module):
    """The network of `examples/train.py`."""

    stages: tuple[tuple[int, bool], ...]
    hidden: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for channels, pooled in self.stages:
            x = nn.Conv(channels, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=False, momentum=0.9)(x))
            x = nn.max_pool(x, (2, 2), (2, 2)) if pooled else x
        return nn.Dense(10)(nn.relu(nn.Dense(self.hidden)(x.reshape(len(x), -1))))


def init_and_apply(module: nn.Module, image_shape: Shape) -> tuple[Function, Function]:
    def init(key: Array) -> Any:
        variables = module.init(key, jnp.ones((2, *image_shape)))
        return variables["params"], variables["batch_stats"]

    def apply(params: Any, stats: Any, images: Array) -> Any:
        variables = {"params": params, "batch_stats": stats}
        logits, updated = module.apply(variables, images, mutable="batch_stats")
        return logits, updated["batch_stats"]

    return init, apply


def without_state(module: nn.Module, image_shape: Shape) -> tuple[Function, Function]:
    def apply(variables: Any, state: None, images: Array) -> Any:
        return module.apply(variables, images), state

    return lambda key: (module.init(key, jnp.ones((2, *image_shape))), None), apply


def resnet50(
    depths: tuple[int, ...] = (3, 4, 6, 3), training: bool = True
) -> tuple[Function, Function]:
    return init_and_apply(ResNet50(depths, training), (32, 32, 3))
