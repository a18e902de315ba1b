"""A convolution and its norm, as one op where they can be."""

from typing import Any, NamedTuple

from jax import Array

from jaxops._core import checks
from jaxops._ops.int8 import Int8Weight
from jaxops._ops.normalization.convolved import conv_batch_norm
from jaxops._ops.normalization.folding.conv_bn import ConvBN
from jaxops._ops.normalization.stand_ins import StandIn
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Layer, Stateless
from jaxops.nn.layers.calls import draws_nothing, tracked
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.normalization import BatchNorm
from jaxops.nn.layers.plan import Plan, Planned, follows_plan, run


class ConvNorm(Planned):
    """A convolution and its batch norm, whose state and extra keywords it takes.

    A `Conv2d` that has no bias and pads with zeros runs with a `BatchNorm` as one
    `conv_batch_norm`. Any other two layers, such as a `Conv1d`, a `Conv3d` or a subclass, run one
    after the other.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 1)
    >>> layer = jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(8, activation="relu"))
    >>> print(layer(jnp.ones((2, 4, 4, 3)), layer.init_state(), training=True)[0].shape)
    (2, 4, 4, 8)
    """

    only_calls_parts = True
    _follows_plan = True

    conv: Any
    norm: Any

    def __check_init__(self) -> None:
        check.layers(self, "conv", "norm")

    def split_state(self, state: Any) -> dict[str, Any]:
        """Only a convolution with a state gets an entry. Otherwise the state is the norm's."""
        if isinstance(self.conv, Stateless):
            return {"conv": None, "norm": state}
        if not isinstance(state, dict) or not state.keys() >= {"conv", "norm"}:
            raise ValueError(
                f"{check.name(self)}: state must be a dict with the entries conv and norm, "
                f"got {type(state).__name__}"
            )
        return state

    def join_state(self, states: dict[str, Any]) -> Any:
        return states["norm"] if isinstance(self.conv, Stateless) else states

    def _plan(self) -> Plan:
        return Plan((self.conv, self.norm))

    def _keywords(self) -> Any:
        return self.norm._keywords() if follows_plan(self) else super()._keywords()

    def _fused(self, state: Any, training: bool) -> "Fused | None":
        if type(self.conv._inner) is not Conv2d or type(self.norm._inner) is not BatchNorm:
            return None
        states, training = self.split_state(state), checks.flag("ConvNorm", "training", training)
        conv = self.conv._opened(states["conv"], training)[0]
        norm, stats, training = self.norm._opened(states["norm"], training)
        is_plain = conv.bias is None and conv.padding_mode == "zeros"
        if not is_plain or isinstance(conv.weight, Int8Weight) or isinstance(stats, StandIn):
            return None
        return Fused(self, state, conv, norm, stats, training)

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
        **extras: Any,
    ) -> tuple[Any, Any]:
        if fused := self._fused(state, training):
            check.floats(fused.conv, x)
            options = {**fused.options, "axis_name": axis_name, **extras}
            y, stats = conv_batch_norm(x, *fused.arrays, **options)
            return y, fused.state_after(stats)
        (y,), state = run(self, self._plan(), x, state, training, axis_name, **extras)
        return y, state


class Fused(NamedTuple):
    """A `ConvNorm` and its state, with the arguments of `conv_batch_norm` that they come to."""

    layer: Layer
    state: Any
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

    def conv_bn(self, x: Array, **options: Any) -> ConvBN:
        return _conv_bn(self.layer, self, x, **options)

    def state_after(self, stats: Any) -> Any:
        if not self.training:
            return self.state
        return self.layer.join_state(self.layer.split_state(self.state) | {"norm": stats})


@tracked
def _conv_bn(layer: Layer, fused: Fused, x: Array, **options: Any) -> ConvBN:
    """Check a call of `layer`, so that an error names it, without making the call."""
    check.floats(fused.conv, x)
    weight, scale, bias, stats = fused.arrays
    return ConvBN.checked(x, weight, scale, bias, stats, **fused.options, **options)
