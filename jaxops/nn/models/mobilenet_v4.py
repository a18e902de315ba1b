"""MobileNetV4's convolutional models, laid out as in timm.

Its blocks are `InvertedResidual`s too. Some have no `depthwise`, and in some `expand` is a pair: a
depthwise convolution, and then the 1 x 1 one.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

from jaxops._ops.convolution import conv2d
from jaxops.nn.layers.base import Layer, Stateless
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.resampling import AvgPool
from jaxops.nn.models import mobilenet_v3
from jaxops.nn.models.efficientnet import InvertedResidual
from jaxops.nn.models.family import Maker, Place, Step, Variant
from jaxops.nn.models.mobilenet_v3 import MobileNet

_NECK_WIDTH = 1280


class BlurPool(Stateless):
    """Blur with the weights 1, 2, 1 along height and width, and keep every second pixel."""

    def apply(self, x: Array) -> Array:
        weight = np.tile(np.outer([1, 2, 1], [1, 2, 1])[..., None, None] / 16, x.shape[-1])
        return conv2d(x, weight.astype(x.dtype), stride=2, padding=1, groups=x.shape[-1])


class _Run(NamedTuple):
    width: int
    first_window: int  # 0 leaves the depthwise convolution out, here and for `window`.
    window: int
    expansion: int = 4
    stride: int = 1
    depth: int = 1
    kind: Literal["universal", "edge", "plain"] = "universal"


class Row(NamedTuple):
    table: Sequence[Sequence[_Run]]
    stem: int
    width: float = 1.0
    pool: Layer | None = None  # It takes over the blocks' strides.


_plain = functools.partial(_Run, first_window=0, kind="plain")
_EDGE, _LAST = [_Run(48, 0, 3, stride=2, kind="edge")], [_plain(960, window=1)]
# fmt: off
_SMALL = (
    [_plain(32, window=3, stride=2), _plain(32, window=1)],
    [_plain(96, window=3, stride=2), _plain(64, window=1)],
    [_Run(96, 5, 5, 3, stride=2), _Run(96, 0, 3, 2, depth=4), _Run(96, 3, 0)],
    [_Run(128, 3, 3, 6, stride=2), _Run(128, 5, 5), _Run(128, 0, 5), _Run(128, 0, 5, 3),
     _Run(128, 0, 3, depth=2)],
    _LAST,
)
_MEDIUM = (
    _EDGE,
    [_Run(80, 3, 5, stride=2), _Run(80, 3, 3, 2)],
    [_Run(160, 3, 5, 6, stride=2), _Run(160, 3, 3, depth=2), _Run(160, 3, 5), _Run(160, 3, 3),
     _Run(160, 3, 0), _Run(160, 0, 0, 2), _Run(160, 3, 0)],
    [_Run(256, 5, 5, 6, stride=2), _Run(256, 5, 5), _Run(256, 3, 5, depth=2), _Run(256, 0, 0),
     _Run(256, 3, 0), _Run(256, 3, 5, 2), _Run(256, 5, 5), _Run(256, 0, 0, depth=2),
     _Run(256, 5, 0, 2)],
    _LAST,
)
_LARGE = (
    _EDGE,
    [_Run(96, 3, 5, stride=2), _Run(96, 3, 3)],
    [_Run(192, 3, 5, stride=2), _Run(192, 3, 3, depth=3), _Run(192, 3, 5),
     _Run(192, 5, 3, depth=5), _Run(192, 3, 0)],
    [_Run(512, 5, 5, stride=2, depth=4), _Run(512, 5, 0), _Run(512, 5, 3),
     _Run(512, 5, 0, depth=2), _Run(512, 5, 3), _Run(512, 5, 5), _Run(512, 5, 0, depth=3)],
    _LAST,
)
# fmt: on
ROWS = {
    "mobilenetv4_conv_small_035": Row(_SMALL, stem=32, width=0.35),
    "mobilenetv4_conv_small_050": Row(_SMALL, stem=32, width=0.5),
    "mobilenetv4_conv_small": Row(_SMALL, stem=32),
    "mobilenetv4_conv_medium": Row(_MEDIUM, stem=32),
    "mobilenetv4_conv_large": Row(_LARGE, stem=24),
    "mobilenetv4_conv_aa_medium": Row(_MEDIUM, stem=32, pool=AvgPool(2)),
    "mobilenetv4_conv_blur_medium": Row(_MEDIUM, stem=32, pool=BlurPool()),
    "mobilenetv4_conv_aa_large": Row(_LARGE, stem=24, pool=AvgPool(2)),
}


def build(row: Row, make: Maker) -> MobileNet:
    def unit(inputs: int, outputs: int, window: int, step: Step, groups: int = 1) -> Any:
        if row.pool and step.stride > 1:
            return unit(
                inputs, outputs, window, step._replace(stride=1), groups
            ), row.pool.replace()
        return make.unit(inputs, outputs, window, *step[:2], groups, activation="relu")

    def block(run: _Run, inputs: int, outputs: int, step: Step, drop_rate: float) -> Any:
        if run.kind == "plain":
            return unit(inputs, outputs, run.window, step)
        wide, residual = inputs * run.expansion, step.stride == 1 and inputs == outputs
        if run.kind == "edge":
            expand, depthwise = unit(inputs, wide, run.window, step), None
        else:
            expand = unit(inputs, wide, 1, Step())
            depthwise = unit(wide, wide, run.window, step, wide) if run.window else None
        if run.first_window:
            first = make.unit(inputs, inputs, run.first_window, 1, step.first_dilation, inputs)
            expand = first, expand
        project, drop_rate = make.unit(wide, outputs), drop_rate if residual else 0.0
        return InvertedResidual(expand, depthwise, None, project, residual, drop_rate)

    stem = make.unit(make.options.in_channels, row.stem, 3, 2, activation="relu")
    stages, outputs, cuts = mobilenet_v3.stages_of(row.table, make, row.stem, row.width, block)
    widen = Dense(make.he_normal((outputs, _NECK_WIDTH)))
    neck = ConvNorm(widen, make.norm(_NECK_WIDTH, "relu"))
    return MobileNet(stem, stages, make.head(_NECK_WIDTH, make.mobile_head), neck, cuts)


def _timm_name(place: Place) -> str:
    is_norm = place[-1] == "norm"
    match place:
        case ("stages", "0", block, "expand" | "project" as part, *_):
            names = {"expand": ("conv_exp", "bn1"), "project": ("conv_pwl", "bn2")}[part]
            return f"blocks.0.{block}.{names[is_norm]}"
        case ("stages", stage, block, "expand" | "depthwise" | "project" as part, index, *_):
            unit = {"expand": "pw_exp", "depthwise": "dw_mid", "project": "pw_proj"}[part]
            unit = "dw_start" if (part, index) == ("expand", "0") else unit
            return f"blocks.{stage}.{block}.{unit}.{'bn' if is_norm else 'conv'}"
    return mobilenet_v3.timm_name(place)


VARIANTS = {
    name: Variant(
        functools.partial(build, row), _timm_name, {"act_layer": ("relu",)}, dense_as_conv=True
    )
    for name, row in ROWS.items()
}
