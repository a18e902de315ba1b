"""MobileNetV2 and EfficientNet, laid out as in timm."""

import functools
import math
from typing import Any, NamedTuple

from jax import Array

from jaxops._kernels.choice import Implementation
from jaxops._ops.activation_lookup import ActivationLike
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import static
from jaxops.nn.layers.dropout import Dropout, DropPath
from jaxops.nn.layers.plan import Plan, links
from jaxops.nn.layers.resampling import GlobalAvgPool
from jaxops.nn.layers.residual import Block
from jaxops.nn.models.classifier import Chain, Classifier
from jaxops.nn.models.family import Maker, Options, Place, Stride, Variant, rounded

_STEM_WIDTH, _NECK_WIDTH = 32, 1280


class InvertedResidual(Block):
    """The block of the MobileNets and EfficientNet: `expand`, `depthwise`, `excite` and `project`.

    Each is a layer, a tuple of layers or `None`. With `residual`, x is added to the result, which
    training first drops for a share `drop_path` of the examples. `add` and `fork` are as in
    `ResidualBlock`.

    >>> block = jax.eval_shape(jaxops.nn.mobilenet_v2, jax.random.key(0)).stages[1][1]
    >>> print(block.depthwise.conv, block.residual)
    Conv2d(weight=f32[3,3,1,144], padding=1, groups=144) True
    """

    only_calls_parts = True

    expand: Any
    depthwise: Any
    excite: Any
    project: Any
    residual: bool = static(False)
    drop_path: float = static(0.0, saved=False)

    def __check_init__(self) -> None:
        check.layers(self, "expand", "depthwise", "excite", "project")
        check.number(self, "drop_path", 1)
        super().__check_init__()

    def _plan(self) -> Plan:
        drop = DropPath(self.drop_path) if self.residual and self.drop_path else None
        path = links([self.expand, self.depthwise, self.excite, self.project, drop])
        return self._residual_plan(path) if self.residual else Plan(path)


class EfficientNet(Classifier):
    """A `stem`, `stages` of inverted residual blocks, a 1 x 1 `neck`, an average pool and a `head`.

    MobileNetV2 is one too. `taps` are the stages whose results `feature_maps` returns, and
    `dropout` is applied before the head.

    >>> model = jax.eval_shape(jaxops.nn.efficientnet_b0, jax.random.key(0))
    >>> print([len(stage) for stage in model.stages], model.head.weight.shape)
    [1, 2, 2, 3, 3, 4, 1] (1280, 1000)
    """

    only_calls_parts = True

    neck: Any
    taps: tuple[int, ...] = static((0, 1, 2, 4, 6), saved=False)
    dropout: float = static(0.0, saved=False)

    def __check_init__(self) -> None:
        super().__check_init__()
        check.layers(self, "neck")
        check.number(self, "dropout", 1)

    def chain(self) -> Chain:
        first, *rest = self.stages or [()]
        head = [Dropout(self.dropout) if self.dropout else None, self.head]
        return Chain([[self.stem, first], *rest], [self.neck, GlobalAvgPool()], head)

    def feature_maps(self, x: Any, state: Any, **mode: Any) -> tuple[list[Array], Any]:
        """Return the results of the stages in `taps`, and the new state."""
        maps, state = super().feature_maps(x, state, **mode)
        return [maps[stage] for stage in self.taps], state


class _Stage(NamedTuple):
    width: int
    depth: int
    window: int
    stride: int
    expansion: int = 6


class Scaling(NamedTuple):
    stages: tuple[_Stage, ...]
    activation: ActivationLike
    excites: bool
    width: float = 1.0
    depth: float = 1.0


_MOBILENET_V2 = (
    _Stage(16, depth=1, window=3, stride=1, expansion=1),
    _Stage(24, depth=2, window=3, stride=2),
    _Stage(32, depth=3, window=3, stride=2),
    _Stage(64, depth=4, window=3, stride=2),
    _Stage(96, depth=3, window=3, stride=1),
    _Stage(160, depth=3, window=3, stride=2),
    _Stage(320, depth=1, window=3, stride=1),
)
_EFFICIENTNET = (
    _Stage(16, depth=1, window=3, stride=1, expansion=1),
    _Stage(24, depth=2, window=3, stride=2),
    _Stage(40, depth=2, window=5, stride=2),
    _Stage(80, depth=3, window=3, stride=2),
    _Stage(112, depth=3, window=5, stride=1),
    _Stage(192, depth=4, window=5, stride=2),
    _Stage(320, depth=1, window=3, stride=1),
)
ROWS = {
    "mobilenetv2_050": Scaling(_MOBILENET_V2, "relu6", excites=False, width=0.5),
    "mobilenetv2_100": Scaling(_MOBILENET_V2, "relu6", excites=False),
    "mobilenetv2_140": Scaling(_MOBILENET_V2, "relu6", excites=False, width=1.4),
    "efficientnet_b0": Scaling(_EFFICIENTNET, "silu", excites=True),
    "efficientnet_b1": Scaling(_EFFICIENTNET, "silu", excites=True, depth=1.1),
    "efficientnet_b2": Scaling(_EFFICIENTNET, "silu", excites=True, width=1.1, depth=1.2),
    "efficientnet_b3": Scaling(_EFFICIENTNET, "silu", excites=True, width=1.2, depth=1.4),
    "efficientnet_b4": Scaling(_EFFICIENTNET, "silu", excites=True, width=1.4, depth=1.8),
}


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
    make = Maker(key, Options(num_classes, implementation, drop_path=drop_path))
    return build(ROWS["mobilenetv2_100"], make).replace(dropout=dropout)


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
    make = Maker(key, Options(num_classes, implementation, drop_path=drop_path))
    return build(ROWS["efficientnet_b0"], make).replace(dropout=dropout)


def build(row: Scaling, make: Maker) -> EfficientNet:
    conv_norm = functools.partial(make.conv_norm, activation=row.activation)
    depths = [math.ceil(stage.depth * row.depth) for stage in row.stages]
    drop_rates = make.drop_rates(sum(depths))

    def block(inputs: int, outputs: int, stage: _Stage, step: Stride) -> InvertedResidual:
        wide, residual = inputs * stage.expansion, step.stride == 1 and inputs == outputs
        drop_rate = next(drop_rates)
        return InvertedResidual(
            conv_norm(inputs, wide) if stage.expansion > 1 else None,
            conv_norm(wide, wide, stage.window, step.stride, step.first_dilation, groups=wide),
            make.excite(wide, inputs // 4, activation=row.activation) if row.excites else None,
            make.conv_norm(wide, outputs),
            residual,
            drop_rate if residual else 0.0,
        )

    inputs, stages = rounded(_STEM_WIDTH * row.width), []
    stem = conv_norm(make.options.in_channels, inputs, 3, 2)
    steps = make.steps(2, [stage.stride for stage in row.stages])
    for stage, depth, step in zip(row.stages, depths, steps, strict=True):
        width = rounded(stage.width * row.width)
        stages.append(
            tuple(
                block(width if i else inputs, width, stage, step.of_block(i)) for i in range(depth)
            )
        )
        inputs = width
    width = rounded(_NECK_WIDTH * max(row.width, 1))
    return EfficientNet(
        stem, tuple(stages), make.head(width, make.mobile_head), conv_norm(inputs, width)
    )


def timm_name(place: Place) -> str:
    is_norm = place[-1] == "norm"
    match place:
        case ("stages", stage, block, "excite", part):
            return f"blocks.{stage}.{block}.se.conv_{part}"
        case ("stages", stage, block, part, _):
            convs = {"expand": "conv_pw", "depthwise": "conv_dw", "project": "conv_pwl"}
            if stage == "0":  # It does not expand.
                convs = {"depthwise": "conv_dw", "project": "conv_pw"}
            name = f"bn{list(convs).index(part) + 1}" if is_norm else convs[part]
            return f"blocks.{stage}.{block}.{name}"
    ends = {"stem": ("conv_stem", "bn1"), "neck": ("conv_head", "bn2"), "head": ("classifier",)}
    return ends[place[0]][is_norm]


_TIMM_ACTIVATIONS: dict[Any, tuple[str, ...]] = {"relu6": ("relu6",), "silu": ("silu", "swish")}
VARIANTS = {
    name: Variant(
        functools.partial(build, row), timm_name, {"act_layer": _TIMM_ACTIVATIONS[row.activation]}
    )
    for name, row in ROWS.items()
}
