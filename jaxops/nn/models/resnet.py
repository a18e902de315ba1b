"""ResNet v1.5, laid out as in timm and torchvision."""

import functools
from typing import NamedTuple

from jax import Array

from jaxops._sweep.choice import Implementation
from jaxops.nn.layers.residual import ResidualBlock
from jaxops.nn.models.classifier import STEM_POOL, Chain, Classifier
from jaxops.nn.models.family import Maker, Place, Variant


class ResNet(Classifier):
    """A `stem`, a max pool, `stages` of residual blocks, an average pool and a `head`.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> print([len(stage) for stage in model.stages], model.head.weight.shape)
    [2, 2, 2, 2] (512, 1000)
    """

    only_calls_parts = True

    def chain(self) -> Chain:
        first, *rest = self.stages or [()]
        return super().chain()._replace(levels=[self.stem, [STEM_POOL, first], *rest])


class Row(NamedTuple):
    depths: tuple[int, ...]
    bottleneck: bool


ROWS = {
    "resnet18": Row((2, 2, 2, 2), bottleneck=False),
    "resnet34": Row((3, 4, 6, 3), bottleneck=False),
    "resnet50": Row((3, 4, 6, 3), bottleneck=True),
}


def resnet18(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-18. With `num_classes=0` it has no head.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    11689512
    """
    return build(ROWS["resnet18"], key, num_classes, implementation)


def resnet34(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-34.

    >>> model = jax.eval_shape(jaxops.nn.resnet34, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    21797672
    """
    return build(ROWS["resnet34"], key, num_classes, implementation)


def resnet50(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-50, with the stride on each block's 3 x 3 convolution.

    >>> model = jax.eval_shape(jaxops.nn.resnet50, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    25557032
    """
    return build(ROWS["resnet50"], key, num_classes, implementation)


def build(row: Row, key: Array, num_classes: int, implementation: Implementation | None) -> ResNet:
    make = Maker(key, implementation)

    def block(inputs: int, width: int, outputs: int, stride: int) -> ResidualBlock:
        if row.bottleneck:
            sizes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        else:
            sizes = [(inputs, width, 3, stride), (width, outputs, 3, 1)]
        reshapes = stride > 1 or inputs != outputs
        shortcut = make.unit(inputs, outputs, 1, stride) if reshapes else None
        return ResidualBlock(tuple(make.unit(*size, activation="relu") for size in sizes), shortcut)

    stem, stages, inputs = make.unit(3, 64, 7, 2, activation="relu"), [], 64
    for i, depth in enumerate(row.depths):
        width = 64 << i
        outputs = 4 * width if row.bottleneck else width
        first = block(inputs, width, outputs, stride=2 if i else 1)
        stages.append((first, *(block(outputs, width, outputs, 1) for _ in range(depth - 1))))
        inputs = outputs
    return ResNet(stem, tuple(stages), make.head(inputs, num_classes))


def _timm_name(place: Place) -> str:
    kind = "bn" if place[-1] == "norm" else "conv"
    match place:
        case ("stages", stage, block, "path", index, _):
            return f"layer{int(stage) + 1}.{block}.{kind}{int(index) + 1}"
        case ("stages", stage, block, "shortcut", part):
            return f"layer{int(stage) + 1}.{block}.downsample.{int(part == 'norm')}"
    return {"stem": f"{kind}1", "head": "fc"}[place[0]]


VARIANTS = {
    name: Variant(functools.partial(build, row), _timm_name, {"act_layer": ("relu",)})
    for name, row in ROWS.items()
}
