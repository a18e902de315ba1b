"""ResNet v1.5 and its D, ResNeXt, wide and squeeze-and-excite forms, laid out as in timm."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._kernels.choice import Implementation
from jaxops._ops.pooling import avg_pool
from jaxops.nn.layers.base import Stateless
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.dropout import DropPath
from jaxops.nn.layers.plan import STEM_POOL
from jaxops.nn.layers.resampling import AvgPool
from jaxops.nn.layers.residual import ResidualBlock
from jaxops.nn.layers.sequential import Sequential
from jaxops.nn.models.classifier import Chain, Classifier
from jaxops.nn.models.family import Maker, Options, Place, Stride, Variant


class ResNet(Classifier):
    """A `stem`, a max pool, `stages` of residual blocks, an average pool and a `head`.

    The stem is a `ConvNorm`, or in the D forms a tuple of three.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> print([len(stage) for stage in model.stages], model.head.weight.shape)
    [2, 2, 2, 2] (512, 1000)
    """

    only_calls_parts = True

    def chain(self) -> Chain:
        first, *rest = self.stages or [()]
        return super().chain()._replace(levels=[self.stem, [STEM_POOL, first], *rest])


class UnstridedAvgPool(Stateless):
    """The mean of 2 x 2 pixels at every pixel, leaving out those beyond the edge."""

    def apply(self, x: Array) -> Array:
        return avg_pool(jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)), "edge"), 2, stride=1)


class ResNetVariant(NamedTuple):
    depths: tuple[int, ...]
    bottleneck: bool = True
    is_d: bool = False  # A stem of three convolutions, and shortcuts that stride in a pool.
    excites: bool = False
    groups: int = 1
    group_width: int = 64


_18, _34, _101, _152 = (2, 2, 2, 2), (3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3)
ROWS = {
    "resnet18": ResNetVariant(_18, bottleneck=False),
    "resnet26": ResNetVariant(_18),
    "resnet34": ResNetVariant(_34, bottleneck=False),
    "resnet50": ResNetVariant(_34),
    "resnet101": ResNetVariant(_101),
    "resnet152": ResNetVariant(_152),
    "resnet18d": ResNetVariant(_18, bottleneck=False, is_d=True),
    "resnet26d": ResNetVariant(_18, is_d=True),
    "resnet34d": ResNetVariant(_34, bottleneck=False, is_d=True),
    "resnet50d": ResNetVariant(_34, is_d=True),
    "resnet101d": ResNetVariant(_101, is_d=True),
    "resnet152d": ResNetVariant(_152, is_d=True),
    "resnext50_32x4d": ResNetVariant(_34, groups=32, group_width=4),
    "resnext50d_32x4d": ResNetVariant(_34, is_d=True, groups=32, group_width=4),
    "resnext101_32x4d": ResNetVariant(_101, groups=32, group_width=4),
    "resnext101_32x8d": ResNetVariant(_101, groups=32, group_width=8),
    "resnext101_64x4d": ResNetVariant(_101, groups=64, group_width=4),
    "wide_resnet50_2": ResNetVariant(_34, group_width=128),
    "wide_resnet101_2": ResNetVariant(_101, group_width=128),
    "seresnet18": ResNetVariant(_18, bottleneck=False, excites=True),
    "seresnet34": ResNetVariant(_34, bottleneck=False, excites=True),
    "seresnet50": ResNetVariant(_34, excites=True),
    "seresnet101": ResNetVariant(_101, excites=True),
    "seresnet152": ResNetVariant(_152, excites=True),
    "seresnet152d": ResNetVariant(_152, is_d=True, excites=True),
    "seresnext26d_32x4d": ResNetVariant(_18, is_d=True, excites=True, groups=32, group_width=4),
    "seresnext50_32x4d": ResNetVariant(_34, excites=True, groups=32, group_width=4),
    "seresnext101_32x4d": ResNetVariant(_101, excites=True, groups=32, group_width=4),
    "seresnext101_32x8d": ResNetVariant(_101, excites=True, groups=32, group_width=8),
    "seresnext101_64x4d": ResNetVariant(_101, excites=True, groups=64, group_width=4),
}


def resnet18(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-18. With `num_classes=0` it has no head.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    11689512
    """
    return build(ROWS["resnet18"], Maker(key, Options(num_classes, implementation)))


def resnet34(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-34.

    >>> model = jax.eval_shape(jaxops.nn.resnet34, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    21797672
    """
    return build(ROWS["resnet34"], Maker(key, Options(num_classes, implementation)))


def resnet50(
    key: Array, num_classes: int = 1000, implementation: Implementation | None = None
) -> ResNet:
    """A randomly initialised ResNet-50, with the stride on each block's 3 x 3 convolution.

    >>> model = jax.eval_shape(jaxops.nn.resnet50, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    25557032
    """
    return build(ROWS["resnet50"], Maker(key, Options(num_classes, implementation)))


def build(row: ResNetVariant, make: Maker) -> ResNet:
    drop_rates = make.drop_rates(sum(row.depths) - 1)
    last_scale = 0 if make.options.zero_init_last else 1

    def conv_norm(*size: int, activation: Any = None, scale: float = 1) -> ConvNorm:
        return make.conv_norm(*size, activation=activation, scale=scale, counts_groups=False)

    def bias(inputs: int, outputs: int) -> Array:
        """timm leaves a ResNet's biases and its head as PyTorch draws them."""
        return make.uniform((outputs,), inputs**-0.5)

    def head(width: int, classes: int) -> Dense:
        return make.dense(make.uniform((width, classes), width**-0.5), bias(width, classes))

    def shortcut(inputs: int, outputs: int, step: Stride) -> Any:
        if step.stride == 1 and inputs == outputs:
            return None
        if not row.is_d or step == Stride():
            return conv_norm(inputs, outputs, 1, step.stride)
        pool = AvgPool(2, ceil_mode=True) if step.stride > 1 else UnstridedAvgPool()
        return Sequential((pool, conv_norm(inputs, outputs)))

    def block(inputs: int, width: int, outputs: int, step: Stride) -> ResidualBlock:
        strided = (3, step.stride, step.first_dilation, row.groups)
        sizes: list[Any] = [(inputs, width, *strided), (width, outputs, 3, 1, step.dilation)]
        if row.bottleneck:
            sizes = [(inputs, width), (width, width, *strided), (width, outputs)]
        *first, last = sizes
        side = shortcut(inputs, outputs, step)
        path = [conv_norm(*size, activation="relu") for size in first]
        tail: list[Any] = [make.excite(outputs, max(8, outputs // 16), bias)] if row.excites else []
        tail += [DropPath(rate)] if (rate := next(drop_rates)) else []
        if tail:
            return ResidualBlock(
                (*path, conv_norm(*last, scale=last_scale), *tail), side, activation="relu"
            )
        return ResidualBlock((*path, conv_norm(*last, activation="relu", scale=last_scale)), side)

    inputs, stages = make.options.in_channels, []
    sizes = [(inputs, 32, 3, 2), (32, 32, 3), (32, 64, 3)] if row.is_d else [(inputs, 64, 7, 2)]
    stem, inputs = tuple(conv_norm(*size, activation="relu") for size in sizes), 64
    for i, step in enumerate(make.steps(4, [1, *[2] * (len(row.depths) - 1)])):
        width, outputs = row.groups * row.group_width << i, (256 if row.bottleneck else 64) << i
        blocks = range(row.depths[i])
        stages.append(
            tuple(block(outputs if j else inputs, width, outputs, step.of_block(j)) for j in blocks)
        )
        inputs = outputs
    return ResNet(stem if row.is_d else stem[0], tuple(stages), make.head(inputs, head))


def _timm_name(row: ResNetVariant, place: Place) -> str:
    is_norm = place[-1] == "norm"
    kind = "bn" if is_norm else "conv"
    match place:
        case ("stages", stage, block, "path", _, "reduce" | "expand" as part):
            return f"layer{int(stage) + 1}.{block}.se.fc{1 + (part == 'expand')}"
        case ("stages", stage, block, "path", index, _):
            return f"layer{int(stage) + 1}.{block}.{kind}{int(index) + 1}"
        case ("stages", stage, block, "shortcut", *_):
            return f"layer{int(stage) + 1}.{block}.downsample.{row.is_d + is_norm}"
        case ("stem", index, part) if (index, part) != ("2", "norm"):
            return f"conv1.{3 * int(index) + is_norm}"
    return {"stem": f"{kind}1", "head": "fc"}[place[0]]


VARIANTS = {
    name: Variant(
        functools.partial(build, row), functools.partial(_timm_name, row), {"act_layer": ("relu",)}
    )
    for name, row in ROWS.items()
}
