"""Single Flax layers of the kinds that transformers and diffusion models have."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from benchmarks.workloads import Function, Shape, Work, forward_and_backward


def _doubled(method: str) -> Function:
    def layer(x: Array) -> Array:
        batch, height, width, channels = x.shape
        return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), method)

    return layer


def _dense(x: Array) -> Array:
    return nn.Dense(x.shape[-1], dtype=x.dtype)(x)


def _added_and_normalised(x: Array) -> Array:
    x = x + _dense(x)
    return x + _dense(nn.LayerNorm(dtype=x.dtype)(x))


LAYERS: dict[str, Function] = {
    "layer norm": lambda x: nn.LayerNorm(dtype=x.dtype)(x),
    "layer norm + GELU": lambda x: nn.gelu(nn.LayerNorm(dtype=x.dtype)(x)),
    "residual + layer norm": _added_and_normalised,
    "RMS norm": lambda x: nn.RMSNorm(dtype=x.dtype)(x),
    "group norm + SiLU": lambda x: nn.silu(nn.GroupNorm(32, dtype=x.dtype)(x)),
    "layer norm to float32": lambda x: nn.LayerNorm()(x),
    "group norm + SiLU in float32": lambda x: nn.silu(nn.GroupNorm(32)(x)).astype(x.dtype),
    "instance norm": lambda x: nn.InstanceNorm(dtype=x.dtype)(x),
    "dense + ReLU": lambda x: _dense(nn.relu(_dense(x))),
    "dense + GELU": lambda x: _dense(nn.gelu(_dense(x))),
    "dense + exact GELU": lambda x: _dense(nn.gelu(_dense(x), approximate=False)),
    "dense + tanh": lambda x: _dense(nn.tanh(_dense(x))),
    "nearest resize": _doubled("nearest"),
    "bilinear resize": _doubled("bilinear"),
}
JOBS = ("forward", "both passes", "input's gradient", "gradient penalty")


class _Module(nn.Module):
    layer: str

    @nn.compact
    def __call__(self, x: Array) -> Any:
        return LAYERS[self.layer](x)


def work(layer: str, job: str, shape: Shape, dtype: Any, wrap: Function) -> Work:
    """`wrap` is given the layer's `apply`, and returns the function to measure."""
    module, x = _Module(layer), ShapeDtypeStruct(shape, dtype)
    y, variables = jax.eval_shape(module.init_with_output, jax.random.key(0), x)
    apply = wrap(module.apply)

    def for_the_input(g: Array, variables: Any, x: Array) -> Any:
        return forward_and_backward(lambda x: apply(variables, x))(g, x)

    def penalty(variables: Any, x: Array) -> Array:
        return jnp.square(jax.grad(lambda x: jnp.tanh(apply(variables, x)).sum())(x)).sum()

    functions: dict[str, Function] = {
        "forward": lambda g, *args: apply(*args),
        "both passes": forward_and_backward(apply),
        "input's gradient": for_the_input,
        "gradient penalty": lambda g, *args: jax.grad(penalty, (0, 1))(*args),
    }
    return Work(functions[job], (y, variables, x))
