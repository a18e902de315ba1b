"""What the file of a family is written with."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops import _checks
from jaxops._activation_lookup import ActivationLike
from jaxops._sweep.choice import Implementation
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.normalization import BatchNorm

Place = tuple[str, ...]
"""The way to a layer or an array in a model, such as `("stages", "0", "1", "shortcut", "conv")`."""


class Variant(NamedTuple):
    """All that loading and saving know of a model.

    Attributes:
        build: Takes a key, the number of classes and an implementation. The head is a `Dense`.
        timm_name: Gives timm's name for the convolution, dense layer or norm at a place. For an
            array of any other layer, it gives the name of the tensor itself.
        timm_options: The values that options of this family may have in a `config.json`.
    """

    build: Callable[..., Any]
    timm_name: Callable[[Place], str]
    timm_options: Mapping[str, tuple[Any, ...]]


class Maker:
    """Makes a model's layers, each from a key of its own."""

    def __init__(self, key: Array, implementation: Implementation | None) -> None:
        self._keys = (jax.random.fold_in(key, i) for i in itertools.count())
        self.implementation = implementation

    def key(self) -> Array:
        return next(self._keys)

    def unit(
        self,
        inputs: int,
        outputs: int,
        window: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        activation: ActivationLike | None = None,
    ) -> ConvNorm:
        # Explicit padding, because "SAME" shifts a strided convolution by a pixel.
        conv = Conv2d.init(
            self.key(), inputs, outputs, window, stride=stride, padding=window // 2, groups=groups
        )
        norm = BatchNorm.init(
            outputs, activation=activation, unbiased=True, implementation=self.implementation
        )
        return ConvNorm(conv, norm)

    def head(self, width: int, num_classes: int) -> Dense | None:
        if not _checks.integer("model", "num_classes", num_classes, 0):
            return None
        return Dense.init(self.key(), width, num_classes, implementation=self.implementation)
