"""MobileNetV2 and EfficientNet-B0, laid out as in timm."""

import itertools
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._sweep.choice import Implementation
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import Layer, static
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.dropout import Dropout
from jaxops.nn.layers.normalization import BatchNorm
from jaxops.nn.layers.resampling import GlobalAvgPool
from jaxops.nn.layers.residual import InvertedResidual
from jaxops.nn.layers.squeeze_excite import SqueezeExcite
from jaxops.nn.models.classifier import Classifier, State, dense_head

_STEM_WIDTH, _NECK_WIDTH = 32, 1280


class EfficientNet(Classifier):
    """A `stem`, `stages` of inverted residual blocks, a 1 x 1 `neck`, an average pool and a `head`.

    MobileNetV2 is one too. `taps` are the stages whose results `feature_maps` returns, and
    `dropout` is applied before the head.

    >>> model = jax.eval_shape(jaxops.nn.efficientnet_b0, jax.random.key(0))
    >>> print([len(stage) for stage in model.stages], model.head.weight.shape)
    [1, 2, 2, 3, 3, 4, 1] (1280, 1000)
    """

    neck: Any
    taps: tuple[int, ...] = static((0, 1, 2, 4, 6))
    dropout: float = static(0.0)

    def __check_init__(self) -> None:
        super().__check_init__()
        check.layers(self, "neck")
        check.number(self, "dropout", 1)

    def init_state(self) -> State:
        return super().init_state() | {"neck": self.neck.init_state()}

    def _maps(self, x: Array, state: State, mode: Any) -> tuple[list[Array], State]:
        maps, state = self._stages(*self._stem(x, state, mode), mode)
        return [maps[1:][stage] for stage in self.taps], state

    def _pooled(self, x: Array, state: State, mode: Any) -> tuple[Array, State]:
        x, neck_state = self.neck(x, state["neck"], **mode)
        return super()._pooled(x, state | {"neck": neck_state}, mode)

    def _head(self, x: Array, state: State, mode: Any) -> tuple[Array, State]:
        if self.dropout:
            x, _ = Dropout(self.dropout)(x, **mode)
        return super()._head(x, state, mode)

    def _chain(self, state: State) -> list[tuple[Layer, Any]]:
        neck = [(self.neck, state["neck"]), (GlobalAvgPool(), None)]
        return [(self.stem, state["stem"]), *self._blocks(state), *neck]


class _Stage(NamedTuple):
    width: int
    depth: int
    window: int
    stride: int
    expansion: int = 6


class _Architecture(NamedTuple):
    stages: tuple[_Stage, ...]
    activation: str
    excites: bool


_MOBILENET_V2 = _Architecture(
    (
        _Stage(16, depth=1, window=3, stride=1, expansion=1),
        _Stage(24, depth=2, window=3, stride=2),
        _Stage(32, depth=3, window=3, stride=2),
        _Stage(64, depth=4, window=3, stride=2),
        _Stage(96, depth=3, window=3, stride=1),
        _Stage(160, depth=3, window=3, stride=2),
        _Stage(320, depth=1, window=3, stride=1),
    ),
    "relu6",
    excites=False,
)
_EFFICIENTNET_B0 = _Architecture(
    (
        _Stage(16, depth=1, window=3, stride=1, expansion=1),
        _Stage(24, depth=2, window=3, stride=2),
        _Stage(40, depth=2, window=5, stride=2),
        _Stage(80, depth=3, window=3, stride=2),
        _Stage(112, depth=3, window=5, stride=1),
        _Stage(192, depth=4, window=5, stride=2),
        _Stage(320, depth=1, window=3, stride=1),
    ),
    "silu",
    excites=True,
)


def mobilenet_v2(
    key: Array,
    num_classes: int = 1000,
    implementation: Implementation | None = None,
    *,
    dropout: float = 0.0,
    drop_path: float = 0.0,
) -> EfficientNet:
    """A randomly initialised MobileNetV2, as timm's `mobilenetv2_100`.

    `dropout` is applied before the head. The blocks' drop rates rise from 0 towards `drop_path`.
    With `num_classes=0` it has no head.

    >>> model = jax.eval_shape(jaxops.nn.mobilenet_v2, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    3504872
    """
    return _build(_MOBILENET_V2, key, num_classes, implementation, dropout, drop_path)


def efficientnet_b0(
    key: Array,
    num_classes: int = 1000,
    implementation: Implementation | None = None,
    *,
    dropout: float = 0.0,
    drop_path: float = 0.0,
) -> EfficientNet:
    """A randomly initialised EfficientNet-B0, as timm's. The options are `mobilenet_v2`'s.

    >>> model = jax.eval_shape(jaxops.nn.efficientnet_b0, jax.random.key(0))
    >>> print(sum(leaf.size for leaf in jax.tree.leaves(model)))
    5288548
    """
    return _build(_EFFICIENTNET_B0, key, num_classes, implementation, dropout, drop_path)


def _build(
    architecture: _Architecture,
    key: Array,
    num_classes: int,
    implementation: Implementation | None,
    dropout: float,
    drop_path: float,
) -> EfficientNet:
    keys = (jax.random.fold_in(key, i) for i in itertools.count())
    total = sum(stage.depth for stage in architecture.stages)
    drop_rates = (drop_path * i / total for i in itertools.count())
    activation = architecture.activation

    def unit(
        inputs: int,
        outputs: int,
        window: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: str | None = activation,
    ) -> ConvNorm:
        conv = Conv2d.init(
            next(keys), inputs, outputs, window, stride=stride, padding=window // 2, groups=groups
        )
        norm = BatchNorm.init(
            outputs, activation=activation, unbiased=True, implementation=implementation
        )
        return ConvNorm(conv, norm)

    def block(inputs: int, stage: _Stage, stride: int) -> InvertedResidual:
        wide, excite = inputs * stage.expansion, None
        if architecture.excites:
            excite = SqueezeExcite.init(next(keys), wide, inputs // 4, activation=activation)
        layer = InvertedResidual(
            expand=unit(inputs, wide) if stage.expansion > 1 else None,
            depthwise=unit(wide, wide, stage.window, stride, groups=wide),
            excite=excite,
            project=unit(wide, stage.width, activation=None),
            residual=stride == 1 and inputs == stage.width,
        )
        rate = next(drop_rates)
        return layer.replace(drop_path=rate) if rate and layer.residual else layer

    stem, stages, inputs = unit(3, _STEM_WIDTH, 3, 2), [], _STEM_WIDTH
    for stage in architecture.stages:
        first = block(inputs, stage, stage.stride)
        stages.append((first, *(block(stage.width, stage, 1) for _ in range(stage.depth - 1))))
        inputs = stage.width
    neck = unit(inputs, _NECK_WIDTH)
    head = dense_head(next(keys), _NECK_WIDTH, num_classes, implementation)
    return EfficientNet(stem, tuple(stages), head, neck, dropout=dropout)
