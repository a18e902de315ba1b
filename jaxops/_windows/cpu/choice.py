"""Which form of a convolution a CPU runs."""

from typing import TYPE_CHECKING

import jax
from jax import Array, export

from jaxops._windows import patches
from jaxops._windows.cpu import products
from jaxops._windows.cpu.depthwise import Depthwise
from jaxops._windows.native import Native

if TYPE_CHECKING:
    from jaxops._windows.convolving import Convolution


def best_on_cpu(conv: "Convolution", arrays: list[Array]) -> type[Native]:
    windows, images = conv.windows, (conv.x_shape, conv.y_shape)
    inputs, outputs = (shape[windows.channel_axis] for shape in images)
    needs_patches = patches.are_needed(windows, conv.groups, arrays, on_cpu=True)
    general = patches.Patches if needs_patches else Native
    if len(windows.slides) != 2 or any(export.is_symbolic_dim(s.size) for s in windows.slides):
        return general
    # Explicit sharding refuses to slice or merge a sharded axis, unless it is the batch.
    if any(any(jax.typeof(a).sharding.spec[int(a.shape in images) :]) for a in arrays):
        return general
    if conv.groups > 1:
        return Depthwise if conv.groups == inputs else general
    if export.is_symbolic_dim(inputs) or export.is_symbolic_dim(outputs):
        return general
    is_sound = windows.is_pointwise or not needs_patches
    return products.Products if is_sound and products.pays(windows, inputs, outputs) else general
