"""Rounding a layer's weight to int8."""

from typing import Any

import jax

from jaxops.int8 import Quantized, quantize
from jaxops.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from jaxops.nn.dense import Dense

_INPUT_AXES: dict[Any, tuple[int, ...]] = {
    Dense: (-2,),
    Conv1d: (-3, -2),
    Conv2d: (-4, -3, -2),
    ConvTranspose2d: (-4, -3, -1),
}


@jax.jit
def balanced_int8(layer: Any) -> Quantized:
    return quantize(layer.weight, _INPUT_AXES[type(layer)])
