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
from jaxops.nn.models.family import Maker, Place, Stride, Variant
from jaxops.nn.models.mobilenet_v3 import MobileNet

_NECK_WIDTH = 1280


class BlurPool(Stateless):
    """Blur with the weights 1, 2, 1 along height and width, and keep every second pixel."""

    def apply(self, x: Array) -> Array:
        weight = np.tile(np.outer([1, 2, 1], [1, 2, 1])[..., None, None] / 16, x.shape[-1])
        return conv2d(x, weight.astype(x.dtype), stride=2, padding=1, groups=x.shape[-1])


class _UIB(NamedTuple):
    """Alike blocks in a row, most of them universal inverted bottlenecks."""

    width: int
    first_window: int  # 0 leaves the depthwise convolution out, here and for `window`.
    window: int
    expansion: int = 4
    stride: int = 1
    depth: int = 1
    kind: Literal["universal", "edge", "plain"] = "universal"


class V4Variant(NamedTuple):
    table: Sequence[Sequence[_UIB]]
    stem: int
    width: float = 1.0
    pool: Layer | None = None  # It takes over the blocks' strides.


_plain = functools.partial(_UIB, first_window=0, kind="plain")
_EDGE, _LAST = [_UIB(48, 0, 3, stride=2, kind="edge")], [_plain(960, window=1)]
# fmt: off
_SMALL = (
    [_plain(32, window=3, stride=2), _plain(32, window=1)],
    [_plain(96, window=3, stride=2), _plain(64, window=1)],
    [_UIB(96, 5, 5, 3, stride=2), _UIB(96, 0, 3, 2, depth=4), _UIB(96, 3, 0)],
    [_UIB(128, 3, 3, 6, stride=2), _UIB(128, 5, 5), _UIB(128, 0, 5), _UIB(128, 0, 5, 3),
     _UIB(128, 0, 3, depth=2)],
    _LAST,
)
_MEDIUM = (
    _EDGE,
    [_UIB(80, 3, 5, stride=2), _UIB(80, 3, 3, 2)],
    [_UIB(160, 3, 5, 6, stride=2), _UIB(160, 3, 3, depth=2), _UIB(160, 3, 5), _UIB(160, 3, 3),
     _UIB(160, 3, 0), _UIB(160, 0, 0, 2), _UIB(160, 3, 0)],
    [_UIB(256, 5, 5, 6, stride=2), _UIB(256, 5, 5), _UIB(256, 3, 5, depth=2), _UIB(256, 0, 0),
     _UIB(256, 3, 0), _UIB(256, 3, 5, 2), _UIB(256, 5, 5), _UIB(256, 0, 0, depth=2),
     _UIB(256, 5, 0, 2)],
    _LAST,
)
_LARGE = (
    _EDGE,
    [_UIB(96, 3, 5, stride=2), _UIB(96, 3, 3)],
    [_UIB(192, 3, 5, stride=2), _UIB(192, 3, 3, depth=3), _UIB(192, 3, 5),
     _UIB(192, 5, 3, depth=5), _UIB(192, 3, 0)],
    [_UIB(512, 5, 5, stride=2, depth=4), _UIB(512, 5, 0), _UIB(512, 5, 3),
     _UIB(512, 5, 0, depth=2), _UIB(512, 5, 3), _UIB(512, 5, 5), _UIB(512, 5, 0, depth=3)],
    _LAST,
)
# fmt: on
ROWS = {
    "mobilenetv4_conv_small_035": V4Variant(_SMALL, stem=32, width=0.35),
    "mobilenetv4_conv_small_050": V4Variant(_SMALL, stem=32, width=0.5),
    "mobilenetv4_conv_small": V4Variant(_SMALL, stem=32),
    "mobilenetv4_conv_medium": V4Variant(_MEDIUM, stem=32),
    "mobilenetv4_conv_large": V4Variant(_LARGE, stem=24),
    "mobilenetv4_conv_aa_medium": V4Variant(_MEDIUM, stem=32, pool=AvgPool(2)),
    "mobilenetv4_conv_blur_medium": V4Variant(_MEDIUM, stem=32, pool=BlurPool()),
    "mobilenetv4_conv_aa_large": V4Variant(_LARGE, stem=24, pool=AvgPool(2)),
}


def build(row: V4Variant, make: Maker) -> MobileNet:
    def conv_norm(inputs: int, outputs: int, window: int, step: Stride, groups: int = 1) -> Any:
        if row.pool and step.stride > 1:
            return conv_norm(
                inputs, outputs, window, step._replace(stride=1), groups
            ), row.pool.replace()
        return make.conv_norm(inputs, outputs, window, *step[:2], groups, activation="relu")

    def block(run: _UIB, inputs: int, outputs: int, step: Stride, drop_rate: float) -> Any:
        if run.kind == "plain":
            return conv_norm(inputs, outputs, run.window, step)
        wide, residual = inputs * run.expansion, step.stride == 1 and inputs == outputs
        if run.kind == "edge":
            expand, depthwise = conv_norm(inputs, wide, run.window, step), None
        else:
            expand = conv_norm(inputs, wide, 1, Stride())
            depthwise = conv_norm(wide, wide, run.window, step, wide) if run.window else None
        if run.first_window:
            first = make.conv_norm(inputs, inputs, run.first_window, 1, step.first_dilation, inputs)
            expand = first, expand
        project, drop_rate = make.conv_norm(wide, outputs), drop_rate if residual else 0.0
        return InvertedResidual(expand, depthwise, None, project, residual, drop_rate)

    stem = make.conv_norm(make.options.in_channels, row.stem, 3, 2, activation="relu")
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
            module = {"expand": "pw_exp", "depthwise": "dw_mid", "project": "pw_proj"}[part]
            module = "dw_start" if (part, index) == ("expand", "0") else module
            return f"blocks.{stage}.{block}.{module}.{'bn' if is_norm else 'conv'}"
    return mobilenet_v3.timm_name(place)


VARIANTS = {
    name: Variant(
        functools.partial(build, row), _timm_name, {"act_layer": ("relu",)}, dense_as_conv=True
    )
    for name, row in ROWS.items()
}
