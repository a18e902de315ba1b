"""Layers applied in order."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Layer


class Sequential(Layer):
    """Layers applied in order. The state is a tuple of theirs.

    >>> model = jaxops.nn.Sequential([jaxops.nn.BatchNorm.init(3), jaxops.nn.GlobalAvgPool()])
    >>> print(model(jnp.ones((2, 4, 4, 3)), model.init_state(), training=True)[0].shape)
    (2, 3)
    """

    layers: Sequence[Layer]

    def __check_init__(self) -> None:
        check.sequence(self, "layers")
        check.layers(self, "layers")

    def init_state(self) -> tuple[Any, ...]:
        for layer in self.layers:
            check.is_a_layer(self, "layers", layer)
        return tuple(layer.init_state() for layer in self.layers)

    def __call__(
        self,
        x: Array,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, tuple[Any, ...]]:
        if not isinstance(state, tuple | list) or len(state) != len(self.layers):
            raise ValueError(
                f"Sequential: state must come from init_state(), with {len(self.layers)} entries, "
                f"got {jax.tree.structure(state)}"
            )
        new_state = []
        for layer, layer_state in zip(self.layers, state, strict=True):
            x, layer_state = layer(x, layer_state, training=training, axis_name=axis_name)
            new_state.append(layer_state)
        return x, tuple(new_state)
