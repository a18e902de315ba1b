"""Layers applied in order."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import jax
from jax import Array

from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Layer
from jaxops.nn.layers.calls import draws_nothing
from jaxops.nn.layers.plan import Plan, Planned, run


class Sequential(Planned):
    """Layers applied in order. The state is a tuple of theirs.

    `model[i]` is a layer, and a slice is a `Sequential` whose state is that slice of the state.
    A call's `mask=` reaches each `Attention` inside, and each layer of yours that names `mask`.

    >>> model = jaxops.nn.Sequential([jaxops.nn.BatchNorm.init(3), jaxops.nn.GlobalAvgPool()])
    >>> print(model(jnp.ones((2, 4, 4, 3)), model.init_state(), training=True)[0].shape)
    (2, 3)
    >>> print(len(model), model[-1])
    2 GlobalAvgPool()
    """

    only_calls_parts = True
    _follows_plan = True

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

    def _plan(self) -> Plan:
        return Plan(self.layers)

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
        mask: Array | None = None,
    ) -> tuple[Any, Any]:
        (y,), state = run(self, self._plan(), x, state, training, axis_name, attention_mask=mask)
        return y, state

    @overload
    def __getitem__(self, index: int) -> Layer: ...
    @overload
    def __getitem__(self, index: slice) -> "Sequential": ...
    def __getitem__(self, index: int | slice) -> Layer:
        return Sequential(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __bool__(self) -> bool:
        """An empty one is still a layer, as in `if self.shortcut:`."""
        return True
