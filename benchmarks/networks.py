"""Networks that are not classifiers, each described once for JAX and for PyTorch."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxops
from benchmarks.convolution_table import Convolve, Layer
from benchmarks.workloads import Shape, Work

OPTIMIZER = optax.sgd(1e-4, momentum=0.9)


class Library(Protocol):
    """Its layers take their weights in the order of their calls."""

    def conv(self, x: Any, outputs: int, window: int, **options: Any) -> Any: ...
    def instance_norm_relu(self, x: Any) -> Any: ...
    def leaky_relu(self, x: Any) -> Any: ...
    def join(self, a: Any, b: Any) -> Any: ...


Network = Callable[[Library, Any], Any]


def unet(library: Library, x: Any) -> Any:
    """A U-Net over volumes, laid out as in nnU-Net."""

    def block(x: Any, width: int, stride: int = 1) -> Any:
        x = library.instance_norm_relu(library.conv(x, width, 3, stride=stride))
        return library.instance_norm_relu(library.conv(x, width, 3))

    skips = [block(x, 16)]
    for width in (32, 64, 128):
        skips.append(block(skips[-1], width, 2))
    x = skips.pop()
    for width in (64, 32, 16):
        x = library.conv(x, width, 2, stride=2, transposed=True)
        x = block(library.join(x, skips.pop()), width)
    return library.conv(x, 3, 1)


def vocoder(library: Library, x: Any) -> Any:
    """HiFi-GAN's third generator, from 80 mel bands to 256 samples for each frame."""

    def branch(x: Any, width: int, window: int, dilations: tuple[int, int]) -> Any:
        for dilation in dilations:
            x = x + library.conv(library.leaky_relu(x), width, window, dilation=dilation)
        return x

    x = library.conv(x, 256, 7)
    for width, stride in [(128, 8), (64, 8), (32, 4)]:
        x = library.conv(library.leaky_relu(x), width, 2 * stride, stride=stride, transposed=True)
        x = sum(branch(x, width, *b) for b in [(3, (1, 2)), (5, (2, 6)), (7, (3, 12))]) / 3
    return library.conv(library.leaky_relu(x), 1, 7)


def atari(library: Library, x: Any) -> Any:
    """DQN's network. Its dense layers are convolutions over the whole image."""
    for outputs, window, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1), (512, 7, 1)]:
        x = library.leaky_relu(library.conv(x, outputs, window, stride=stride, padded=False))
    return library.conv(x, 18, 1)


NETWORKS: dict[str, tuple[Network, Shape]] = {
    "unet3d": (unet, (1, 64, 64, 64, 1)),
    "vocoder": (vocoder, (8, 32, 80)),
}


@dataclasses.dataclass
class InJax:
    next_weight: Callable[[Shape], Array]
    form: Callable[[Layer], Convolve]

    def conv(self, x: Array, outputs: int, window: int, **options: Any) -> Array:
        layer = Layer(x.shape, outputs, window, **options)
        return self.form(layer)(x, self.next_weight(layer.types(x.dtype)[1].shape))

    def instance_norm_relu(self, x: Array) -> Array:
        scale, bias = (self.next_weight(x.shape[-1:]) for _ in range(2))
        return jaxops.group_norm(x, scale, bias, groups=x.shape[-1], activation="relu")

    def leaky_relu(self, x: Array) -> Array:
        return jax.nn.leaky_relu(x)

    def join(self, a: Array, b: Array) -> Array:
        return jnp.concatenate([a, b], -1)


def step_work(network: Network, shape: Shape, form: Any = Layer.op) -> Work:
    """Return `step((weights, momentum), x)` on a squared loss, and its arguments."""
    rng, weights = np.random.default_rng(0), []

    def draw(shape: Shape) -> Array:
        weights.append(rng.standard_normal(shape, np.float32) / float(np.prod(shape[:-1])) ** 0.5)
        return jnp.asarray(weights[-1])

    def loss(weights: list[Array], x: Array) -> Array:
        remaining = iter(weights)
        return jnp.mean(network(InJax(lambda _: next(remaining), form), x) ** 2)

    def step(carried: Any, x: Array) -> Any:
        weights, momentum = carried
        value, grads = jax.value_and_grad(loss)(weights, x)
        updates, momentum = OPTIMIZER.update(grads, momentum)
        return (optax.apply_updates(weights, updates), momentum), value

    x = rng.standard_normal(shape, np.float32)
    jax.eval_shape(lambda x: network(InJax(draw, form), x), x)
    return Work(step, jax.device_put(((weights, OPTIMIZER.init(weights)), x)))
