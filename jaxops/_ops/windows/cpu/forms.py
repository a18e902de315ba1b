"""Which form of a convolution a CPU runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from jaxops._ops.windows import patches
from jaxops._ops.windows.cpu import depthwise, products, winograd
from jaxops._ops.windows.geometry import Windows
from jaxops._ops.windows.native import Native

if TYPE_CHECKING:
    from jaxops._ops.windows.convolving import Convolution

Form = Callable[[Windows, int, Any], Native]

_FASTEST_PRECISIONS = (None, "default", lax.Precision.DEFAULT)


def best_on_cpu(conv: "Convolution", arrays: list[Array]) -> Form:
    windows, images = conv.windows, (conv.x_shape, conv.y_shape)
    inputs, outputs = (shape[windows.channel_axis] for shape in images)
    needs_patches = patches.are_needed(windows, conv.groups, arrays, on_cpu=True)
    general = patches.Patches if needs_patches else Native
    if len(windows.slides) != 2 or any(map(export.is_symbolic_dim, (*conv.x_shape[1:], outputs))):
        return general
    # Explicit sharding refuses to slice or merge a sharded axis, unless it is the batch.
    if any(any(jax.typeof(a).sharding.spec[int(a.shape in images) :]) for a in arrays):
        return general
    if 1 < conv.groups == inputs and depthwise.pays(windows, outputs // inputs):
        return depthwise.Depthwise
    batch = 1 if export.is_symbolic_dim(conv.x_shape[0]) else conv.x_shape[0]
    may_round_more = conv.fast_math and conv.groups == 1 and conv.precision in _FASTEST_PRECISIONS
    # Products still leave some passes to XLA, unless the window is one cell.
    is_sound = not needs_patches or (windows.is_pointwise and conv.groups == 1)
    form: type[Native]
    if may_round_more and winograd.pays(windows, batch, inputs, outputs):
        form = winograd.Winograd
    elif is_sound and products.pays(windows, inputs, outputs):
        form = products.Products if conv.groups == 1 else products.Grouped
    else:
        return general
    return form if windows.channel_axis == 3 else functools.partial(_ChannelsFirst, form=form)


@dataclasses.dataclass(frozen=True)
class _ChannelsFirst(Native):
    """A channels-last form between transposes, which XLA would put around its own code too."""

    form: type[Native]

    def convolve(self, x: Array, w: Array) -> Array:
        return jnp.moveaxis(self._last.convolve(jnp.moveaxis(x, 1, 3), w), 3, 1)

    def data_gradient(self, w: Array, g: Array) -> Array:
        return jnp.moveaxis(self._last.data_gradient(w, jnp.moveaxis(g, 1, 3)), 3, 1)

    def filter_gradient(self, x: Array, g: Array) -> Array:
        return self._last.filter_gradient(jnp.moveaxis(x, 1, 3), jnp.moveaxis(g, 1, 3))

    @property
    def _last(self) -> Native:
        windows = dataclasses.replace(self.windows, channel_axis=3)
        return self.form(windows, self.groups, self.precision)
