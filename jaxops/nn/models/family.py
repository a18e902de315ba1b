"""What the file of a family is written with."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._core import checks
from jaxops._kernels.choice import Implementation
from jaxops._ops.activation_lookup import ActivationLike
from jaxops.nn.layers import initial
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.normalization import BatchNorm
from jaxops.nn.layers.squeeze_excite import SqueezeExcite

Place = tuple[str, ...]
"""The way to a layer or an array in a model, such as `("stages", "0", "1", "shortcut", "conv")`."""


class Variant(NamedTuple):
    """All that loading and saving know of a model.

    Attributes:
        build: Makes the model. Its head is a `Dense`, and its first weight the stem's filter.
        timm_name: Gives timm's name for the convolution, dense layer or norm at a place. For an
            array of any other layer, it gives the name of the tensor itself.
        timm_options: The values that options of this family may have in a `config.json`.
        dense_as_conv: Whether timm has 1 x 1 convolutions for the dense layers before the head.
    """

    build: Callable[["Maker"], Any]
    timm_name: Callable[[Place], str]
    timm_options: Mapping[str, tuple[Any, ...]]
    dense_as_conv: bool = False


@dataclasses.dataclass(frozen=True)
class Options:
    """What the caller chooses about a model of any family."""

    num_classes: int = 1000
    implementation: Implementation | None = None
    in_channels: int = 3
    drop_path: float = 0.0
    output_stride: int = 32
    zero_init_last: bool = True

    def __post_init__(self) -> None:
        checks.integer("model", "num_classes", self.num_classes, 0)
        checks.integer("model", "in_channels", self.in_channels, 1)
        checks.flag("model", "zero_init_last", self.zero_init_last)
        if not isinstance(self.drop_path, numbers.Real) or not 0 <= self.drop_path <= 1:
            raise ValueError(f"model: drop_path must be between 0 and 1, got {self.drop_path!r}")
        if self.output_stride not in (8, 16, 32):
            raise ValueError(
                f"model: output_stride must be 8, 16 or 32, got {self.output_stride!r}"
            )


class Stride(NamedTuple):
    """A stage's stride, and the dilations of the layer that has it and of the layers after that."""

    stride: int = 1
    first_dilation: int = 1
    dilation: int = 1

    def of_block(self, index: int) -> "Stride":
        return Stride(1, self.dilation, self.dilation) if index else self


class Maker:
    """Makes a model's layers, each from a key of its own, and drawn as timm draws them."""

    def __init__(self, key: Any, options: Options) -> None:
        self._keys = (jax.random.fold_in(key, i) for i in itertools.count())
        self.options = options

    def normal(self, shape: tuple[int, ...], deviation: float) -> Array:
        return initial.normal(next(self._keys), shape, deviation)

    def uniform(self, shape: tuple[int, ...], bound: float) -> Array:
        return initial.uniform(next(self._keys), shape, bound)

    def full(self, size: int, value: float) -> Array:
        return initial.full(size, value)

    def he_normal(self, shape: tuple[int, ...], groups: int = 1) -> Array:
        """Return a weight whose variance is 2 over its fan-out, in one of `groups` groups."""
        return self.normal(shape, math.sqrt(2 * groups / math.prod((*shape[:-2], shape[-1]))))

    def norm(self, channels: int, activation: ActivationLike | None, scale: float = 1) -> BatchNorm:
        arrays = self.full(channels, scale), self.full(channels, 0)
        implementation = self.options.implementation
        return BatchNorm(*arrays, activation, unbiased=True, implementation=implementation)

    def conv_norm(
        self,
        inputs: int,
        outputs: int,
        window: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        *,
        activation: ActivationLike | None = None,
        scale: float = 1,
        counts_groups: bool = True,
    ) -> ConvNorm:
        shape = (window, window, inputs // groups, outputs)
        weight = self.he_normal(shape, groups if counts_groups else 1)
        # Explicit padding, because "SAME" shifts a strided convolution by a pixel.
        conv = Conv2d(weight, None, stride, window // 2 * dilation, dilation, groups)
        return ConvNorm(conv, self.norm(outputs, activation, scale))

    def excite(
        self,
        channels: int,
        hidden: int,
        bias: Callable[..., Array] | None = None,
        **activations: Any,
    ) -> SqueezeExcite:
        reduce, expand = (
            Conv2d(self.he_normal((1, 1, *sizes)), bias(*sizes) if bias else self.full(sizes[1], 0))
            for sizes in ((channels, hidden), (hidden, channels))
        )
        return SqueezeExcite(reduce, expand, **activations)

    def dense(
        self, weight: Array, bias: Array | None = None, activation: ActivationLike | None = None
    ) -> Dense:
        bias = self.full(weight.shape[1], 0) if bias is None else bias
        return Dense(weight, bias, activation, self.options.implementation)

    def head(self, width: int, draw: Callable[[int, int], Dense] | None = None) -> Dense | None:
        """Return `draw(width, classes)`, which by default starts with logits of about 1."""
        if not (classes := self.options.num_classes):
            return None
        return (
            draw(width, classes)
            if draw
            else self.dense(self.uniform((width, classes), width**-0.5))
        )

    def mobile_head(self, width: int, classes: int) -> Dense:
        """As in the TensorFlow code of the MobileNets and EfficientNet, which timm follows."""
        return self.dense(self.uniform((width, classes), classes**-0.5))

    def drop_rates(self, steps: int) -> Iterator[float]:
        """Yield each block's rate: 0, and then rising to reach `drop_path` after `steps` blocks."""
        return (self.options.drop_path * (i / max(steps, 1)) for i in itertools.count())

    def steps(self, reduction: int, strides: Iterable[int]) -> Iterator[Stride]:
        """The stem shrinks by `reduction`. Strides past `output_stride` turn into dilations."""
        dilation = 1
        for stride in strides:
            if reduction * stride > self.options.output_stride:
                yield Stride(1, dilation, dilation := dilation * stride)
            else:
                reduction *= stride
                yield Stride(stride, dilation, dilation)


class ShapeMaker(Maker):
    """Makes layers with shapes for leaves, many times faster than `jax.eval_shape` would."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def normal(self, shape: tuple[int, ...], deviation: float) -> Any:
        return jax.ShapeDtypeStruct(shape, "float32")

    def uniform(self, shape: tuple[int, ...], bound: float) -> Any:
        return self.normal(shape, bound)

    def full(self, size: int, value: float) -> Any:
        return self.normal((size,), value)


def rounded(channels: float) -> int:
    """Return the nearest multiple of 8, or the next one if that would lose over a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest
