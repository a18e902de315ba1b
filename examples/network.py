"""The network and the optimiser that train.py uses."""

from typing import Any

import jax
import optax

from jaxops import nn, quantize

STAGES = ((32, True), (64, True), (64, False))
"""Each convolution's channels, and whether a pool follows it."""
HIDDEN = 128


def build(
    key: jax.Array, image_shape: tuple[int, ...], classes: int, implementation: Any = None
) -> nn.Sequential:
    *conv_keys, hidden_key, head_key = jax.random.split(key, len(STAGES) + 2)
    height, width, inputs = image_shape
    if min(height, width) < (least := 2 ** sum(pooled for _, pooled in STAGES)):
        raise ValueError(
            f"the network needs images of at least {least} x {least} pixels, got {height} x {width}"
        )
    layers: list[nn.Layer] = []
    for conv_key, (channels, pooled) in zip(conv_keys, STAGES, strict=True):
        layers.append(nn.Conv2d.init(conv_key, inputs, channels, 3, padding=1))
        layers.append(nn.BatchNorm.init(channels, activation="relu", implementation=implementation))
        if pooled:
            layers.append(nn.MaxPool(2))
            height, width = height // 2, width // 2
        inputs = channels
    features, options = height * width * inputs, {"implementation": implementation}
    layers.append(nn.Flatten())
    layers.append(nn.Dense.init(hidden_key, features, HIDDEN, activation="relu", **options))
    layers.append(nn.Dense.init(head_key, HIDDEN, classes, **options))
    return nn.Sequential(layers)


def with_int8_dense_layers(model: nn.Sequential) -> nn.Sequential:
    """The dense layers multiply in int8, which suits them since they come after batch norms."""

    def in_int8(layer: Any) -> Any:
        is_dense = type(layer) is nn.Dense
        return layer.replace(weight=quantize(layer.weight, axis=0)) if is_dense else layer

    return nn.Sequential([in_int8(layer) for layer in model])


def make_optimizer(steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.1, steps // 10, steps)
    return optax.chain(
        optax.add_decayed_weights(5e-4), optax.sgd(schedule, momentum=0.9, nesterov=True)
    )
