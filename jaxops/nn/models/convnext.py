"""ConvNeXt and ConvNeXt V2, laid out as in timm."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core import checks
from jaxops._core.dtypes import cast, widen
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import Stateless, static
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.dropout import DropPath
from jaxops.nn.layers.layer_scale import LayerScale
from jaxops.nn.layers.normalization import LayerNorm
from jaxops.nn.layers.plan import Plan, links
from jaxops.nn.layers.resampling import GlobalAvgPool
from jaxops.nn.layers.residual import Block
from jaxops.nn.layers.sequential import Sequential
from jaxops.nn.models.classifier import Chain, Classifier
from jaxops.nn.models.family import Maker, Place, Variant

_EPS, _DEVIATION, _FIRST_SCALE = 1e-6, 0.02, 1e-6


class GlobalResponseNorm(Stateless):
    """`x * (1 + scale * n) + bias`, where n is each channel's length over the channels' mean one.

    A length is the L2 norm over one image's height and width. Its gradient at 0 is 0.

    >>> layer = jaxops.nn.GlobalResponseNorm(scale=jnp.full(2, 2.0), bias=jnp.zeros(2))
    >>> print(layer(jnp.array([1.0, 3.0]).reshape(1, 1, 1, 2))[0].ravel().round())
    [ 2. 12.]
    """

    scale: Array
    bias: Array

    def apply(self, x: Array) -> Array:
        check.floats(self, x)
        checks.has_rank(check.name(self), "x", x.shape, 4)
        wide = widen(x)
        scale, bias = (
            cast(checks.per_channel(check.name(self), name, value, x, 3), wide.dtype)[None]
            for name, value in (("scale", self.scale), ("bias", self.bias))
        )
        squares = jnp.sum(wide * wide, (1, 2))
        length = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
        gain = 1 + scale * length / (length.mean(1, keepdims=True) + _EPS)
        return cast(wide * gain[:, None, None] + bias[:, None, None], x.dtype)


class ConvNeXtBlock(Block):
    """x plus the result of `depthwise`, `norm`, `expand`, `response`, `project` and `scale`.

    `response` is V2's `GlobalResponseNorm`, and `scale` the first version's `LayerScale`; the other
    is `None`. Training drops the result for a share `drop_path` of the examples.

    >>> model = jax.eval_shape(lambda: jaxops.nn.create_model("convnext_atto", jax.random.key(0)))
    >>> print(model.stages[0][0].expand)
    Dense(weight=f32[40,160], bias=f32[160], activation='gelu_exact')
    """

    only_calls_parts = True

    depthwise: Any
    norm: Any
    expand: Any
    response: Any
    project: Any
    scale: Any
    drop_path: float = static(0.0, saved=False)

    def __check_init__(self) -> None:
        check.layers(self, "depthwise", "norm", "expand", "response", "project", "scale")
        check.number(self, "drop_path", 1)
        super().__check_init__()

    def _plan(self) -> Plan:
        drop = DropPath(self.drop_path) if self.drop_path else None
        mlp = self.expand, self.response, self.project
        return self._residual_plan(links([self.depthwise, self.norm, mlp, self.scale, drop]))


class ConvNeXt(Classifier):
    """A `stem`, `stages` of `ConvNeXtBlock`s, an average pool, a layer `norm` and a `head`.

    Each stage but the first starts with a `Sequential` that halves the image.

    >>> model = jax.eval_shape(lambda: jaxops.nn.create_model("convnext_atto", jax.random.key(0)))
    >>> print([len(stage) for stage in model.stages], model.head.weight.shape)
    [2, 3, 7, 3] (320, 1000)
    """

    only_calls_parts = True

    norm: Any

    def __check_init__(self) -> None:
        super().__check_init__()
        check.layers(self, "norm")

    def chain(self) -> Chain:
        first, *rest = self.stages or [()]
        return Chain([[self.stem, first], *rest], [GlobalAvgPool(), self.norm], self.head)


class ConvNeXtVariant(NamedTuple):
    width: int
    depths: tuple[int, ...]
    dense_as_conv: bool
    is_v2: bool = False


_SIZES = {
    "atto": ConvNeXtVariant(40, (2, 2, 6, 2), True),
    "femto": ConvNeXtVariant(48, (2, 2, 6, 2), True),
    "pico": ConvNeXtVariant(64, (2, 2, 6, 2), True),
    "nano": ConvNeXtVariant(80, (2, 2, 8, 2), True),
    "tiny": ConvNeXtVariant(96, (3, 3, 9, 3), False),
    "small": ConvNeXtVariant(96, (3, 3, 27, 3), False),
    "base": ConvNeXtVariant(128, (3, 3, 27, 3), False),
    "large": ConvNeXtVariant(192, (3, 3, 27, 3), False),
}
ROWS = {f"convnext_{size}": row for size, row in _SIZES.items()}
ROWS |= {f"convnextv2_{size}": row._replace(is_v2=True) for size, row in _SIZES.items()}


def build(row: ConvNeXtVariant, make: Maker) -> ConvNeXt:
    drop_rates = make.drop_rates(sum(row.depths) - 1)

    def weights(*shape: int) -> tuple[Array, Array]:
        return make.normal(shape, _DEVIATION), make.full(shape[-1], 0)

    def norm(width: int) -> LayerNorm:
        return LayerNorm(make.full(width, 1), make.full(width, 0), _EPS)

    def block(width: int, dilation: int) -> ConvNeXtBlock:
        wide, implementation = 4 * width, make.options.implementation
        return ConvNeXtBlock(
            Conv2d(*weights(7, 7, 1, width), 1, 3 * dilation, dilation, groups=width),
            norm(width),
            Dense(*weights(width, wide), "gelu_exact", implementation),
            GlobalResponseNorm(make.full(wide, 0), make.full(wide, 0)) if row.is_v2 else None,
            Dense(*weights(wide, width)),
            None if row.is_v2 else LayerScale(make.full(width, _FIRST_SCALE)),
            drop_path=next(drop_rates),
        )

    patches = Conv2d(*weights(4, 4, make.options.in_channels, row.width), stride=4)
    stem, stages = ConvNorm(patches, norm(row.width)), []
    for i, step in enumerate(make.steps(4, [1, *[2] * (len(row.depths) - 1)])):
        width = row.width << i
        layers: list[Any] = [block(width, step.dilation) for _ in range(row.depths[i])]
        if i:
            geometry: Any = step.stride, 0 if step.stride > 1 else "SAME", step.first_dilation
            conv = Conv2d(*weights(2, 2, width // 2, width), *geometry)
            layers.insert(0, Sequential((norm(width // 2), conv)))
        stages.append(tuple(layers))
    head = make.head(width, lambda *shape: make.dense(*weights(*shape)))
    return ConvNeXt(stem, tuple(stages), head, norm(width))


_TIMM_PARTS: dict[Place, str] = {
    ("depthwise",): "conv_dw",
    ("norm",): "norm",
    ("expand",): "mlp.fc1",
    ("response", "scale"): "mlp.grn.weight",
    ("response", "bias"): "mlp.grn.bias",
    ("project",): "mlp.fc2",
    ("scale", "scale"): "gamma",
}


def _timm_name(place: Place) -> str:
    match place:
        case ("stages", stage, _, "layers", index):
            return f"stages.{stage}.downsample.{index}"
        case ("stages", stage, index, *part):
            return f"stages.{stage}.blocks.{int(index) - (stage != '0')}.{_TIMM_PARTS[tuple(part)]}"
        case ("stem", part):
            return f"stem.{int(part == 'norm')}"
    return {"norm": "head.norm", "head": "head.fc"}[place[0]]


_TIMM_OPTIONS = {"act_layer": ("gelu",), "norm_layer": ("layernorm",), "bn_eps": ()}
VARIANTS = {
    name: Variant(functools.partial(build, row), _timm_name, _TIMM_OPTIONS, row.dense_as_conv)
    for name, row in ROWS.items()
}
