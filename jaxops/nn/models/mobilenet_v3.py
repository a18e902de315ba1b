"""MobileNetV3, laid out as in timm."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxops._ops.activation_lookup import ActivationLike
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import static
from jaxops.nn.layers.resampling import GlobalAvgPool
from jaxops.nn.models import efficientnet
from jaxops.nn.models.classifier import Chain, Classifier
from jaxops.nn.models.efficientnet import InvertedResidual
from jaxops.nn.models.family import Maker, Place, Stride, Variant, rounded


class MobileNet(Classifier):
    """MobileNetV3 or V4: a `stem`, `stages`, an average pool, a dense `neck` and a `head`.

    `feature_maps` returns the input of each stage in `cuts`, and the last stage's result.

    >>> make = lambda: jaxops.nn.create_model("mobilenetv3_small_100", jax.random.key(0))
    >>> print(jax.eval_shape(make).neck)
    Dense(weight=f32[576,1024], bias=f32[1024], activation='hard_swish')
    """

    only_calls_parts = True

    neck: Any
    cuts: tuple[int, ...] = static((), saved=False)

    def __check_init__(self) -> None:
        super().__check_init__()
        check.layers(self, "neck")

    def chain(self) -> Chain:
        bounds = itertools.pairwise([0, *self.cuts, None])
        first, *rest = (self.stages[start:stop] for start, stop in bounds)
        return Chain([[self.stem, first], *rest], [GlobalAvgPool(), self.neck], self.head)


def stages_of(
    table: Sequence[Sequence[Any]],
    make: Maker,
    inputs: int,
    width: float,
    block: Callable[..., Any],
) -> tuple[Any, int, tuple[int, ...]]:
    """Return the stages, their last width and the cuts, from a table of runs of alike blocks.

    `block` takes a run, the channels that go in and out, the block's `Stride` and the drop rate.
    """
    stages = []
    drop_rates = make.drop_rates(sum(run.depth for runs in table for run in runs))
    steps = make.steps(2, [runs[0].stride for runs in table])
    for runs, step in zip(table, steps, strict=True):
        blocks: list[Any] = []
        for run in (each for each in runs for _ in range(each.depth)):
            outputs = rounded(run.width * width)
            blocks.append(block(run, inputs, outputs, step.of_block(len(blocks)), next(drop_rates)))
            inputs = outputs
        stages.append(tuple(blocks))
    return tuple(stages), inputs, tuple(i for i, runs in enumerate(table) if runs[0].stride > 1)


class _BNeck(NamedTuple):
    width: int
    expansion: float  # 0 stands for a plain convolution.
    window: int
    stride: int = 1
    depth: int = 1
    excites: bool = False
    activation: ActivationLike = "hard_swish"


class V3Variant(NamedTuple):
    table: Sequence[Sequence[_BNeck]]
    neck: int
    width: float


_SMALL = (
    [_BNeck(16, 1, 3, stride=2, excites=True, activation="relu")],
    [_BNeck(24, 4.5, 3, stride=2, activation="relu"), _BNeck(24, 3.67, 3, activation="relu")],
    [_BNeck(40, 4, 5, stride=2, excites=True), _BNeck(40, 6, 5, depth=2, excites=True)],
    [_BNeck(48, 3, 5, depth=2, excites=True)],
    [_BNeck(96, 6, 5, stride=2, depth=3, excites=True)],
    [_BNeck(576, 0, 1)],
)
_LARGE = (
    [_BNeck(16, 1, 3, activation="relu")],
    [_BNeck(24, 4, 3, stride=2, activation="relu"), _BNeck(24, 3, 3, activation="relu")],
    [_BNeck(40, 3, 5, stride=2, depth=3, excites=True, activation="relu")],
    [_BNeck(80, 6, 3, stride=2), _BNeck(80, 2.5, 3), _BNeck(80, 2.3, 3, depth=2)],
    [_BNeck(112, 6, 3, depth=2, excites=True)],
    [_BNeck(160, 6, 5, stride=2, depth=3, excites=True)],
    [_BNeck(960, 0, 1)],
)
_DEEPER = [
    [run._replace(depth=depth) for run, depth in zip(runs, depths, strict=True)]
    for runs, depths in zip(_LARGE, [[2], [1, 2], [4], [1, 2, 2], [3], [4], [2]], strict=True)
]
ROWS = {
    "mobilenetv3_small_050": V3Variant(_SMALL, 1024, width=0.5),
    "mobilenetv3_small_075": V3Variant(_SMALL, 1024, width=0.75),
    "mobilenetv3_small_100": V3Variant(_SMALL, 1024, width=1.0),
    "mobilenetv3_large_075": V3Variant(_LARGE, 1280, width=0.75),
    "mobilenetv3_large_100": V3Variant(_LARGE, 1280, width=1.0),
    "mobilenetv3_large_150d": V3Variant(_DEEPER, 1280, width=1.5),
}


def build(row: V3Variant, make: Maker) -> MobileNet:
    def block(run: _BNeck, inputs: int, outputs: int, step: Stride, drop_rate: float) -> Any:
        conv_norm = functools.partial(make.conv_norm, activation=run.activation)
        if not run.expansion:
            return conv_norm(inputs, outputs)
        wide, residual = rounded(inputs * run.expansion), step.stride == 1 and inputs == outputs
        return InvertedResidual(
            conv_norm(inputs, wide) if run.expansion > 1 else None,
            conv_norm(wide, wide, run.window, step.stride, step.first_dilation, groups=wide),
            make.excite(wide, rounded(wide / 4), gate="hard_sigmoid") if run.excites else None,
            make.conv_norm(wide, outputs),
            residual,
            drop_rate if residual else 0.0,
        )

    inputs = rounded(16 * max(row.width, 1))
    stem = make.conv_norm(make.options.in_channels, inputs, 3, 2, activation="hard_swish")
    stages, outputs, cuts = stages_of(row.table, make, inputs, row.width, block)
    neck = make.dense(make.he_normal((outputs, row.neck)), activation="hard_swish")
    return MobileNet(stem, stages, make.head(row.neck, make.mobile_head), neck, cuts)


def timm_name(place: Place) -> str:
    match place:
        case ("stages", stage, block, part):
            return f"blocks.{stage}.{block}.{'bn1' if part == 'norm' else 'conv'}"
        case ("neck", "norm"):
            return "norm_head"
    return efficientnet.timm_name(place)


VARIANTS = {
    name: Variant(
        functools.partial(build, row), timm_name, {"act_layer": ("hard_swish",)}, dense_as_conv=True
    )
    for name, row in ROWS.items()
}
