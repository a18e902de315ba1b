"""ResNet v1.5, laid out as in timm and torchvision."""

import itertools
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._sweep.choice import Implementation
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.conv_norm import ConvNorm, parts_of, unit_of, with_stats
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.normalization import BatchNorm
from jaxops.nn.layers.resampling import GlobalAvgPool, MaxPool
from jaxops.nn.layers.residual import ResidualBlock
from jaxops.nn.models.classifier import Classifier, State, dense_head
from jaxops.normalization.folding.calls import max_pooled

_POOL = MaxPool(3, stride=2, padding=1)


class ResNet(Classifier):
    """A `stem`, a max pool, `stages` of residual blocks, an average pool and a `head`.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> print([len(stage) for stage in model.stages], model.head.weight.shape)
    [2, 2, 2, 2] (512, 1000)
    """

    def _stem(self, x: Array, state: State, mode: Any) -> tuple[Array, State]:
        if parts := parts_of(self.stem, state["stem"], mode["training"]):
            x, stats = max_pooled(unit_of(self.stem, parts, x, mode["axis_name"]), _POOL.apply)
            return x, state | {"stem": with_stats(self.stem, state["stem"], parts, stats)}
        x, state = super()._stem(x, state, mode)
        return _POOL(x)[0], state

    def _maps(self, x: Array, state: State, mode: Any) -> tuple[list[Array], State]:
        unpooled, state = super()._stem(x, state, mode)
        maps, state = self._stages(_POOL(unpooled)[0], state, mode)
        return [unpooled, *maps[1:]], state

    def _chain(self, state: State) -> list[tuple[Layer, Any]]:
        stem = [(self.stem, state["stem"]), (_POOL, None)]
        return [*stem, *self._blocks(state), (GlobalAvgPool(), None)]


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
    """A randomly initialised ResNet-18. With `num_classes=0` it has no head.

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
    head = dense_head(next(keys), inputs, num_classes, implementation)
    return ResNet(stem, tuple(stages), head)
