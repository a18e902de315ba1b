"""The supported models, and what timm calls their parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxops._sweep.choice import Implementation
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.dense import Dense
from jaxops.nn.models.efficientnet import efficientnet_b0, mobilenet_v2
from jaxops.nn.models.resnet import resnet18, resnet34, resnet50

Place = tuple[str, ...]
"""The way to a layer in a model, and to its statistics in the state."""


class Modules(NamedTuple):
    """timm's names for a convolution or dense layer, and for the batch norm after it."""

    linear: str
    norm: str | None = None


def _resnet_modules(place: Place) -> Modules:
    match place:
        case ("stages", stage, block, "path", index):
            start, number = f"layer{int(stage) + 1}.{block}", int(index) + 1
            return Modules(f"{start}.conv{number}", f"{start}.bn{number}")
        case ("stages", stage, block, "shortcut"):
            start = f"layer{int(stage) + 1}.{block}.downsample"
            return Modules(f"{start}.0", f"{start}.1")
    return {"stem": Modules("conv1", "bn1"), "head": Modules("fc")}[place[0]]


def _efficientnet_modules(place: Place) -> Modules:
    match place:
        case ("stages", stage, block, "excite", part):
            return Modules(f"blocks.{stage}.{block}.se.conv_{part}")
        case ("stages", stage, block, part):
            convs = {"expand": "conv_pw", "depthwise": "conv_dw", "project": "conv_pwl"}
            if stage == "0":  # It does not expand.
                convs = {"depthwise": "conv_dw", "project": "conv_pw"}
            start = f"blocks.{stage}.{block}"
            return Modules(f"{start}.{convs[part]}", f"{start}.bn{list(convs).index(part) + 1}")
    ends = {"stem": ("conv_stem", "bn1"), "neck": ("conv_head", "bn2"), "head": ("classifier",)}
    return Modules(*ends[place[0]])


class Architecture(NamedTuple):
    build: Callable[..., Any]
    modules: Callable[[Place], Modules]
    activation_names: tuple[str, ...]


RESNETS = {
    "resnet18": Architecture(resnet18, _resnet_modules, ("relu",)),
    "resnet34": Architecture(resnet34, _resnet_modules, ("relu",)),
    "resnet50": Architecture(resnet50, _resnet_modules, ("relu",)),
}
ARCHITECTURES = RESNETS | {
    "mobilenetv2_100": Architecture(mobilenet_v2, _efficientnet_modules, ("relu6",)),
    "efficientnet_b0": Architecture(efficientnet_b0, _efficientnet_modules, ("silu", "swish")),
}


def template(name: str, classes: int, implementation: Implementation | None = None) -> Any:
    """Return the model with shapes for leaves, and without a head for 0 classes."""
    model = _with_one_class(name, implementation)
    shapes = {"weight": (model.head.weight.shape[0], classes), "bias": (classes,)}
    leaves = {field: jax.ShapeDtypeStruct(shape, "float32") for field, shape in shapes.items()}
    return model.replace(head=model.head.replace(**leaves) if classes else None)


@functools.cache
def _with_one_class(name: str, implementation: Implementation | None) -> Any:
    return jax.eval_shape(lambda: ARCHITECTURES[name].build(jax.random.key(0), 1, implementation))


def is_unit(node: Any) -> bool:
    """A unit is a layer that is stored by itself."""
    return isinstance(node, ConvNorm | Conv2d | Dense)


def place_of(path: Any) -> Place:
    return tuple(jax.tree_util.keystr(path, simple=True, separator=" ").split())


def units(model: Any) -> dict[Place, Any]:
    return {
        place_of(path): unit for path, unit in jax.tree.leaves_with_path(model, is_leaf=is_unit)
    }
