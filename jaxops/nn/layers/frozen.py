"""A layer whose parameters live in its state."""

import dataclasses
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from jaxops.nn.layers import pytree
from jaxops.nn.layers.base import AxisName, Layer, static
from jaxops.nn.layers.calls import draws_nothing, tracked


@pytree.register
@dataclasses.dataclass(frozen=True)
class Absent:
    """Marks the place of a frozen parameter. It is a pytree without leaves."""

    shape: tuple[int, ...] = static()
    dtype: str = static()


def is_absent(node: Any) -> bool:
    return isinstance(node, Absent)


class FrozenState(NamedTuple):
    """The state of a `Frozen` layer: the `layer` with its parameters, and that layer's `state`.

    >>> norm = jaxops.nn.BatchNorm.init(2)
    >>> _, state = jaxops.nn.freeze(norm, norm.init_state(), lambda m: m)
    >>> print(state.layer.scale, state.state.mean)
    [1. 1.] [0. 0.]
    """

    layer: Any
    state: Any


export.register_namedtuple_serialization(FrozenState, serialized_name="jaxops.nn.FrozenState")


class Frozen(Layer):
    """What `freeze` puts in a layer's place. It has no leaves, and always runs in evaluation mode.

    `layer` keeps the structure and the settings. The parameters are in a `FrozenState`, so
    `init_state()` can give only their shapes.

    >>> norm = jaxops.nn.BatchNorm.init(2)
    >>> print(jaxops.nn.freeze(norm, norm.init_state(), lambda m: m)[0])
    Frozen(layer=BatchNorm(scale=f32[2], bias=f32[2]))
    """

    layer: Layer

    def __check_init__(self) -> None:
        if jax.tree.leaves(self.layer):
            raise TypeError("Frozen: make one with freeze, which moves the parameters to the state")

    def __getattr__(self, name: str) -> Any:
        """Let the layer around this one go on reading its fields."""
        layer = vars(self).get("layer")
        if layer is None or name not in (field.name for field in dataclasses.fields(layer)):
            raise AttributeError(f"Frozen has no attribute {name!r}; unfreeze the layer first")
        return getattr(layer, name)

    def init_state(self) -> FrozenState:
        layer = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), self.layer, is_leaf=is_absent
        )
        return FrozenState(layer, layer.init_state())

    def thawed(self, state: Any) -> tuple[Any, Any]:
        """Return the layer with its parameters, and its own state."""
        layout: Any = jax.tree.structure(self.layer, is_leaf=is_absent)
        if state is None and not jax.tree.leaves(empty := self.init_state()):
            state = empty
        values = jax.tree.leaves(state.layer) if isinstance(state, FrozenState) else None
        if values is None or len(values) != layout.num_leaves:
            raise ValueError(
                f"Frozen: state must be what freeze returned, which holds the parameters of this "
                f"{type(self.layer).__name__}, got {type(state).__name__}"
            )
        return jax.tree.unflatten(layout, values), state.state

    @property
    def _inner(self) -> Layer:
        return self.layer

    def _keywords(self) -> Any:
        return self.layer._keywords()

    def _opened(self, state: Any, training: bool) -> tuple[Any, Any, bool]:
        layer, inner = self.thawed(state)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(layer)):
            raise ValueError(
                "Frozen: state must be what freeze returned, got that of init_state(), which "
                "cannot know the frozen parameters; nn.carry_state takes them into a new model"
            )
        return lax.stop_gradient(layer), inner, False

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any = None,
        *inputs: Any,
        training: bool = False,
        axis_name: AxisName = None,
        key: Array | None = None,
        **extras: Any,
    ) -> tuple[Any, Any]:
        return self._run("__call__", x, state, *inputs, axis_name=axis_name, **extras)

    @tracked
    def features(self, x: Any, state: Any, *inputs: Any, **options: Any) -> tuple[Array, Any]:
        """Call `features` of a frozen model."""
        return self._run("features", x, state, *inputs, **options)

    @tracked
    def feature_maps(
        self, x: Any, state: Any, *inputs: Any, **options: Any
    ) -> tuple[list[Array], Any]:
        """Call `feature_maps` of a frozen model."""
        return self._run("feature_maps", x, state, *inputs, **options)

    @tracked
    def classify(self, x: Any, state: Any, *inputs: Any, **options: Any) -> tuple[Array, Any]:
        """Call `classify` of a frozen model."""
        return self._run("classify", x, state, *inputs, **options)

    def apply(self, x: Array) -> NoReturn:
        raise TypeError(
            f"Frozen: this {type(self.layer).__name__} has its parameters in its state, which "
            "apply does not take; call layer(x, state), or freeze the layer around it"
        )

    def _run(
        self, method: str, x: Any, state: Any, *inputs: Any, **options: Any
    ) -> tuple[Any, Any]:
        layer, inner, _ = self._opened(state, False)
        return getattr(layer, method)(x, inner, *inputs, **options | {"training": False})[0], state


def frozen(layer: Layer, state: Any) -> tuple[Frozen, FrozenState]:
    def absent(leaf: Any) -> Absent:
        return Absent(getattr(leaf, "shape", ()), jnp.result_type(leaf).name)

    return Frozen(jax.tree.map(absent, layer)), FrozenState(layer, state)
