"""Placing values in registers. A layout changes no value, so an interpreter can do without."""

from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

INTERPRETER_HAS_LAYOUTS = jax.__version_info__ >= (0, 11, 2)


def load(ref: Any, layout: Any, interpret: bool) -> Array:
    if interpret and not INTERPRETER_HAS_LAYOUTS:
        return ref[...]
    return plgpu.load(ref, layout=layout, optimized=False)


def cast(values: Array, layout: Any, interpret: bool) -> Array:
    if interpret and not INTERPRETER_HAS_LAYOUTS:
        return values
    return plgpu.layout_cast(values, layout)
