"""A convolution and its norm, as one op where they can be."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops import _checks
from jaxops.int8 import Quantized
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Layer, Stateless
from jaxops.nn.layers.calls import is_logging, tracked
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.frozen import Frozen, unwrapped
from jaxops.nn.layers.normalization import BatchNorm
from jaxops.nn.layers.tally import Tally
from jaxops.normalization.convolved import conv_batch_norm
from jaxops.normalization.folding.unit import Unit


class ConvNorm(Layer):
    """A convolution and its batch norm, whose state and extra keywords it takes.

    A `Conv2d` without a bias and a `BatchNorm` run as one `conv_batch_norm`. Any other two layers,
    subclasses of those included, run one after the other.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 1)
    >>> layer = jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(8, activation="relu"))
    >>> print(layer(jnp.ones((2, 4, 4, 3)), layer.init_state(), training=True)[0].shape)
    (2, 4, 4, 8)
    """

    conv: Any
    norm: Any

    def __check_init__(self) -> None:
        check.layers(self, "conv", "norm")

    def init_state(self) -> Any:
        return self._joined(self.conv.init_state(), self.norm.init_state())

    def _joined(self, conv_state: Any, norm_state: Any) -> Any:
        """Only a convolution with a state, such as a frozen one, gets an entry."""
        if isinstance(self.conv, Stateless):
            return norm_state
        return {"conv": conv_state, "norm": norm_state}

    def _split(self, state: Any) -> tuple[Any, Any]:
        if isinstance(self.conv, Stateless):
            return None, state
        check.state_entries(self, state, "conv", "norm")
        return state["conv"], state["norm"]

    def __call__(
        self,
        x: Array,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
        **extras: Any,
    ) -> tuple[Any, Any]:
        conv_state, norm_state = self._split(state)
        if parts := _parts(self, state, training):
            check.floats(parts.conv, x)
            options = {**parts.options, "axis_name": axis_name, **extras}
            y, stats = conv_batch_norm(x, *parts.arrays, **options)
            return y, self._joined(conv_state, stats if parts.training else norm_state)
        x, conv_state = self.conv(x, conv_state, training=training, axis_name=axis_name)
        y, norm_state = self.norm(x, norm_state, training=training, axis_name=axis_name, **extras)
        return y, self._joined(conv_state, norm_state)


class Parts(NamedTuple):
    """A `ConvNorm` as the arguments of `conv_batch_norm`, with whatever was frozen put back."""

    conv: Conv2d
    norm: BatchNorm
    stats: Any
    training: bool

    @property
    def arrays(self) -> tuple[Any, Array, Array, Any]:
        return self.conv.weight, self.norm.scale, self.norm.bias, self.stats

    @property
    def options(self) -> dict[str, Any]:
        return {"training": self.training, **self.conv.options, **self.norm.options}


def parts_of(layer: Layer, state: Any, training: bool) -> Parts | None:
    """For a layer that would fuse a `ConvNorm` in it with more. `None` means: just call it."""
    if type(unwrapped(layer)) is not ConvNorm or is_logging():
        return None
    if isinstance(layer, Frozen):
        return _parts(*layer.constant(state), training=False)
    return _parts(layer, state, training)


@tracked
def unit_of(layer: Layer, parts: Parts, x: Array, axis_name: AxisName, fork: bool = False) -> Unit:
    """Check a call of `layer`, so that an error names it, without making the call."""
    check.floats(parts.conv, x)
    return Unit.checked(x, *parts.arrays, **parts.options, axis_name=axis_name, fork=fork)


def with_stats(layer: Any, state: Any, parts: Parts, stats: Any) -> Any:
    """Return the new state of the layer that `parts` were taken from."""
    return layer._joined(layer._split(state)[0], stats) if parts.training else state


def _parts(layer: Any, state: Any, training: bool) -> Parts | None:
    conv, norm = layer.conv, layer.norm
    if type(unwrapped(conv)) is not Conv2d or type(unwrapped(norm)) is not BatchNorm:
        return None
    training = _checks.flag("ConvNorm", "training", training)
    conv_state, stats = layer._split(state)
    if isinstance(conv, Frozen):
        conv, _ = conv.constant(conv_state)
    if isinstance(norm, Frozen):
        (norm, stats), training = norm.constant(stats), False
    if conv.bias is not None or isinstance(conv.weight, Quantized) or not jnp.ndim(conv.weight):
        return None
    return None if isinstance(stats, Tally) else Parts(conv, norm, stats, training)
