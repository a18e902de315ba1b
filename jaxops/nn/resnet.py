"""ResNet v1.5, laid out as in timm and torchvision."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._sweep.choice import Implementation
from jaxops.nn.layers import (
    AxisName,
    BatchNorm,
    Conv2d,
    Dense,
    GlobalAvgPool,
    Layer,
    MaxPool,
)


class ConvNorm(Layer):
    """A convolution and its batch norm, whose state and extra keywords it takes.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 1)
    >>> layer = jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(8, activation="relu"))
    >>> print(layer(jnp.ones((2, 4, 4, 3)), layer.init_state(), training=True)[0].shape)
    (2, 4, 4, 8)
    """

    conv: Conv2d
    norm: BatchNorm

    def init_state(self) -> Any:
        return self.norm.init_state()

    def __call__(
        self, x: Array, state: Any, *, training: bool, axis_name: AxisName = None, **extras: Any
    ) -> tuple[Any, Any]:
        return self.norm(
            self.conv.apply(x), state, training=training, axis_name=axis_name, **extras
        )


class ResidualBlock(Layer):
    """`path` applied in order, with `shortcut(x)`, or `x`, added before the last activation.

    `x` may be the pair that a previous block returns when it is called with `fork=True`.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 3, 1)
    >>> block = jaxops.nn.ResidualBlock([jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(3))])
    >>> print(block(jnp.ones((2, 4, 4, 3)), block.init_state(), training=True)[0].shape)
    (2, 4, 4, 3)
    """

    path: Sequence[ConvNorm]
    shortcut: ConvNorm | None = None

    def init_state(self) -> dict[str, Any]:
        return {
            "path": tuple(layer.init_state() for layer in self.path),
            "shortcut": self.shortcut and self.shortcut.init_state(),
        }

    def __call__(
        self, x: Any, state: Any, *, training: bool, axis_name: AxisName = None, fork: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        mode: Any = {"training": training, "axis_name": axis_name}
        x, residual = x if isinstance(x, tuple) else (x, x)
        shortcut_stats, path_stats = None, []
        if self.shortcut:
            residual, shortcut_stats = self.shortcut(residual, state["shortcut"], **mode)
        for i, (layer, stats) in enumerate(zip(self.path, state["path"], strict=True), 1):
            last = {"residual": residual, "fork": fork} if i == len(self.path) else {}
            x, stats = layer(x, stats, **mode, **last)
            path_stats.append(stats)
        return x, {"path": tuple(path_stats), "shortcut": shortcut_stats}


class ResNet(Layer):
    """A `stem`, `stages` of residual blocks, and a `head`: `(N, H, W, 3)` gives `(N, classes)`.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> print([len(stage) for stage in model.stages], model.head.weight.shape)
    [2, 2, 2, 2] (512, 1000)
    """

    stem: ConvNorm
    stages: Sequence[Sequence[ResidualBlock]]
    head: Dense

    def init_state(self) -> dict[str, Any]:
        stages = tuple(tuple(block.init_state() for block in stage) for stage in self.stages)
        return {"stem": self.stem.init_state(), "stages": stages}

    def __call__(
        self, x: Array, state: Any, *, training: bool, axis_name: AxisName = None
    ) -> tuple[Array, dict[str, Any]]:
        features, state = self.features(x, state, training=training, axis_name=axis_name)
        return self.head.apply(features), state

    def features(
        self, x: Array, state: Any, *, training: bool, axis_name: AxisName = None
    ) -> tuple[Array, dict[str, Any]]:
        """Return what the head is given, `(N, width)`, and the new state."""
        depths = list(map(len, self.stages))
        if not isinstance(state, dict) or list(map(len, state.get("stages", ()))) != depths:
            raise ValueError(
                f"ResNet: state must come from this model's init_state(), for stages of {depths} "
                f"blocks, got a {type(state).__name__} with {len(jax.tree.leaves(state))} leaves"
            )
        mode: Any = {"training": training, "axis_name": axis_name}
        x, stem_stats = self.stem(x, state["stem"], **mode)
        x = MaxPool(3, stride=2, padding=1).apply(x)
        remaining, stages = sum(depths), []
        for stage, stage_state in zip(self.stages, state["stages"], strict=True):
            blocks = []
            for block, block_state in zip(stage, stage_state, strict=True):
                remaining -= 1
                x, block_state = block(x, block_state, fork=remaining > 0, **mode)
                blocks.append(block_state)
            stages.append(tuple(blocks))
        return GlobalAvgPool().apply(x), {"stem": stem_stats, "stages": tuple(stages)}


class Architecture(NamedTuple):
    depths: tuple[int, ...]
    bottleneck: bool


ARCHITECTURES = {
    "resnet18": Architecture((2, 2, 2, 2), bottleneck=False),
    "resnet34": Architecture((3, 4, 6, 3), bottleneck=False),
    "resnet50": Architecture((3, 4, 6, 3), bottleneck=True),
}


def resnet18(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-18.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    11689512
    """
    return build(ARCHITECTURES["resnet18"], key, num_classes, implementation)


def resnet34(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-34.

    >>> model = jax.eval_shape(jaxops.nn.resnet34, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    21797672
    """
    return build(ARCHITECTURES["resnet34"], key, num_classes, implementation)


def resnet50(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-50, with the stride on each block's 3 x 3 convolution.

    >>> model = jax.eval_shape(jaxops.nn.resnet50, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    25557032
    """
    return build(ARCHITECTURES["resnet50"], key, num_classes, implementation)


def build(
    architecture: Architecture, key: Array, num_classes: int, implementation: Implementation | None
) -> ResNet:
    keys = (jax.random.fold_in(key, i) for i in itertools.count())

    def unit(inputs: int, outputs: int, window: int, stride: int, relu: bool = True) -> ConvNorm:
        # Explicit padding, because "SAME" shifts a strided convolution by a pixel.
        conv = Conv2d.init(next(keys), inputs, outputs, window, stride=stride, padding=window // 2)
        norm = BatchNorm.init(
            outputs,
            activation="relu" if relu else None,
            unbiased=True,
            implementation=implementation,
        )
        return ConvNorm(conv, norm)

    def block(inputs: int, width: int, outputs: int, stride: int) -> ResidualBlock:
        if architecture.bottleneck:
            sizes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        else:
            sizes = [(inputs, width, 3, stride), (width, outputs, 3, 1)]
        reshapes = stride > 1 or inputs != outputs
        shortcut = unit(inputs, outputs, 1, stride, relu=False) if reshapes else None
        return ResidualBlock(tuple(unit(*size) for size in sizes), shortcut)

    stem, stages, inputs = unit(3, 64, 7, 2), [], 64
    for i, depth in enumerate(architecture.depths):
        width = 64 << i
        outputs = 4 * width if architecture.bottleneck else width
        first = block(inputs, width, outputs, stride=2 if i else 1)
        stages.append((first, *(block(outputs, width, outputs, 1) for _ in range(depth - 1))))
        inputs = outputs
    head = Dense.init(next(keys), inputs, num_classes, implementation=implementation)
    return ResNet(stem, tuple(stages), head)
