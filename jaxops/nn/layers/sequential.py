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

    only_calls_parts = True

    layers: Sequence[Layer]

    def __check_init__(self) -> None:
        check.sequence(self, "layers")
        check.layers(self, "layers")

    def init_state(self) -> tuple[Any, ...]:
        for layer in self.layers:
            check.is_a_layer(self, "layers", layer)
        return tuple(layer.init_state() for layer in self.layers)

    def split_state(self, state: Any) -> dict[str, Any]:
        if not isinstance(state, tuple | list) or len(state) != len(self.layers):
            raise ValueError(
                f"Sequential: state must come from init_state(), with {len(self.layers)} entries, "
                f"got {jax.tree.structure(state)}"
            )
        return {"layers": state}

    def join_state(self, states: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(states["layers"])

    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, tuple[Any, ...]]:
        states = list(self.split_state(state)["layers"])
        for i, layer in enumerate(self.layers):
            x, states[i] = layer(x, states[i], training=training, axis_name=axis_name)
        return x, self.join_state({"layers": states})
