"""The base of all layers: a pytree whose leaves are all trainable arrays."""

import abc
import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform

import jax
import wadler_lindig
from jax import Array

from jaxops.nn.layers import pytree
from jaxops.nn.layers.calls import tracked

AxisName: TypeAlias = Hashable | None
"""The name of a `vmap` or `shard_map` axis that the batch is split over, or a tuple of names."""


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a layer's field as a hashable setting that is not a leaf.

    >>> class Scale(jaxops.nn.Stateless):
    ...     factor: float = jaxops.nn.static(2.0)
    ...     def apply(self, x):
    ...         return self.factor * x
    >>> print(jax.tree.leaves(Scale()))
    []
    """
    return dataclasses.field(default=default, metadata={"static": True})


def _keeping_empty_state(call: Any) -> Any:
    """Let a layer that holds only stateless layers return `None`, and still fit a scan's carry."""

    @functools.wraps(call)
    def run(self: Any, /, *args: Any, **keywords: Any) -> Any:
        result = call(self, *args, **keywords)
        state = args[1] if len(args) > 1 else keywords.get("state")
        is_dropped = type(result) is tuple and len(result) == 2 and result[1] is None
        if is_dropped and isinstance(state, dict) and not jax.tree.leaves(state):
            return result[0], state
        return result

    return run


@dataclass_transform(frozen_default=True, eq_default=False)
class Layer(abc.ABC):
    """The base of all layers. A subclass is a frozen dataclass and a pytree.

    Call it as `y, state = layer(x, state, training=..., axis_name=None, key=None)`, starting from
    `layer.init_state()`. Images are NHWC. Parameters are float32, and `y` has x's dtype.

    A subclass need not pass `key` on, nor take it at all: each layer that it calls gets a key of
    its own. One that draws random numbers itself takes `key`.

    >>> print(jaxops.nn.MaxPool(2).replace(stride=1))
    MaxPool(stride=1)
    """

    _is_wrapper: ClassVar[bool] = False  # A wrapper adds no step to the paths of the layers in it.

    def __init_subclass__(cls) -> None:
        # Compared by identity, so that a layer is hashable, as jax.jit(layer) needs.
        pytree.register(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))
        if not hasattr(call := cls.__call__, "_is_tracked"):
            if cls.init_state is Layer.init_state:
                call = _keeping_empty_state(call)
            cls.__call__ = tracked(call)  # type: ignore[method-assign]

    def __check_init__(self) -> None:  # noqa: B027
        """Refuse bad settings. This runs when a layer is made, but not when JAX rebuilds it."""

    def init_state(self) -> Any:
        """Return the states of the layers in this one by field name, or `None` if it has none."""
        states = {}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            nodes, layout = jax.tree.flatten(getattr(self, field.name), is_leaf=is_layer)
            if not field.metadata.get("static") and any(map(is_layer, nodes)):
                inner = [node.init_state() if is_layer(node) else None for node in nodes]
                states[field.name] = jax.tree.unflatten(layout, inner)
        return states or None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values in some fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        return wadler_lindig.pformat(self, width=100, custom=_shape_and_dtype)

    @tracked
    @abc.abstractmethod
    def __call__(
        self,
        x: Array,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Any, Any]: ...


def is_layer(node: Any) -> bool:
    return isinstance(node, Layer)


def _named_parts(layer: Layer) -> tuple[list[tuple[str, Any]], Any]:
    parts, layout = jax.tree.flatten_with_path(layer, lambda n: n is not layer and is_layer(n))
    return [(jax.tree_util.keystr(p, simple=True, separator="/"), n) for p, n in parts], layout


def _shape_and_dtype(node: Any) -> wadler_lindig.AbstractDoc | None:
    if is_layer(node) or not isinstance(getattr(node, "shape", None), tuple):
        return None
    return wadler_lindig.array_summary(node.shape, str(getattr(node, "dtype", "")), None)


class Stateless(Layer):
    """A layer that is the same in training and evaluation. A subclass defines `apply`.

    >>> class Square(jaxops.nn.Stateless):
    ...     def apply(self, x):
    ...         return x * x
    >>> print(Square()(3.0))
    (9.0, None)
    """

    @abc.abstractmethod
    def apply(self, x: Array) -> Array: ...

    def init_state(self) -> Any:
        """Return `None`, unless the parameters of layers in this one are frozen."""
        parts = {name: node for name, node in _named_parts(self)[0] if hasattr(node, "_filled")}
        states = {name: node.init_state() for name, node in parts.items()}
        return {name: state for name, state in states.items() if jax.tree.leaves(state)} or None

    def _filled(self, state: Any) -> Any:
        """Put the frozen parameters back, since `apply` gets no state."""
        if not isinstance(state, dict):
            return self
        parts, layout = _named_parts(self)
        return layout.unflatten(
            node._filled(state[name]) if name in state and hasattr(node, "_filled") else node
            for name, node in parts
        )

    def __call__(
        self,
        x: Array,
        state: Any = None,
        *,
        training: bool = False,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, Any]:
        return self._filled(state).apply(x), state
