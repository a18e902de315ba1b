"""One file for each family of models: its blocks, its variants and its timm names."""

import difflib

from jax import Array

from jaxops._kernels.choice import Implementation
from jaxops.nn.models import convnext, efficientnet, mobilenet_v3, mobilenet_v4, resnet
from jaxops.nn.models.classifier import Classifier
from jaxops.nn.models.family import Maker, Options

_FAMILIES = resnet, efficientnet, mobilenet_v3, mobilenet_v4, convnext
VARIANTS = {name: variant for family in _FAMILIES for name, variant in family.VARIANTS.items()}
"""Every model, by timm's name."""


def create_model(
    name: str,
    key: Array,
    num_classes: int = 1000,
    in_channels: int = 3,
    drop_path: float = 0.0,
    *,
    output_stride: int = 32,
    zero_init_last: bool = True,
    implementation: Implementation | None = None,
) -> Classifier:
    """A randomly initialised model, by timm's name. `load_pretrained` gives trained ones.

    Each parameter is drawn from the distribution that timm uses, so timm's recipes carry over.

    Args:
        name: One of `list_models()`.
        key: Decides the weights.
        num_classes: With 0 there is no head, and the model returns its pooled features.
        in_channels: The number of channels of an image.
        drop_path: In training, each residual block is skipped for a share of the examples. That
            rises from 0 in the first block towards this, and the model's call then needs `key=`.
        output_stride: How many times smaller than the image the last feature map is: 32, 16 or 8.
            Later strides become dilations.
        zero_init_last: In a ResNet, each block's last norm starts with a scale of 0, so that a new
            block passes its input on. The layers before it get no gradient in the first step.
        implementation: As for the layers.

    >>> model = jaxops.nn.create_model("mobilenetv3_small_050", jax.random.key(0), num_classes=10)
    >>> print(type(model).__name__, model.head.weight.shape)
    MobileNet (1024, 10)
    """
    if not isinstance(name, str):
        raise TypeError(f"create_model: name must be a string, got {type(name).__name__}")
    if name not in VARIANTS:
        is_of_weights = "." in name or "/" in name
        hint = ". For trained weights, use load_pretrained" if is_of_weights else ""
        raise ValueError(f"create_model: {name} is not supported; {nearest(name)}{hint}")
    options = Options(
        num_classes, implementation, in_channels, drop_path, output_stride, zero_init_last
    )
    return VARIANTS[name].build(Maker(key, options))


def list_models() -> list[str]:
    """Return the names that `create_model` takes, which `load_pretrained` also supports.

    >>> print([name for name in jaxops.nn.list_models() if name.startswith("wide")])
    ['wide_resnet50_2', 'wide_resnet101_2']
    """
    return list(VARIANTS)


def nearest(name: str) -> str:
    """Return the advice for a name that is not a variant's."""
    bare = name.rpartition("/")[2].partition(".")[0].lower()
    names = ", ".join(difflib.get_close_matches(bare, VARIANTS, cutoff=0))
    return f"the nearest supported names are {names}, and nn.list_models() gives them all"
