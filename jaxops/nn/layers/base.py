"""The base of all layers: a pytree whose leaves are all trainable arrays."""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Mapping
from inspect import Parameter
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform

import jax
import numpy as np
import wadler_lindig
from jax import Array

from jaxops.nn.layers import pytree
from jaxops.nn.layers.calls import draws_nothing, tracked
from jaxops.nn.layers.parts import AnyLayer, States, by_field, is_layer, with_parts

AxisName: TypeAlias = Hashable | None
"""The name of a `vmap` or `shard_map` axis that the batch is split over, or a tuple of names."""


def static(default: Any = dataclasses.MISSING, *, saved: bool = True) -> Any:
    """Declare a layer's field as a hashable setting that is not a leaf.

    A checkpoint records it, and `load` refuses a layer that has another value. Pass `saved=False`
    for a setting that predictions do not depend on, such as a rate of dropout.

    >>> class Scale(jaxops.nn.Stateless):
    ...     factor: float = jaxops.nn.static(2.0)
    ...     def apply(self, x):
    ...         return self.factor * x
    >>> print(jax.tree.leaves(Scale()))
    []
    """
    return dataclasses.field(default=default, metadata={"static": True, "saved": saved})


@dataclass_transform(frozen_default=True, eq_default=False)
class Layer(AnyLayer, abc.ABC):
    """The base of all layers. A subclass is a frozen dataclass and a pytree.

    Call it as `y, state = layer(x, state, training=..., axis_name=None, key=None)`, starting from
    `layer.init_state()`. Images are NHWC. Parameters are float32, and `y` has x's dtype.

    A subclass need not pass `key` on, nor take it at all: each layer that it calls gets a key of
    its own. One that draws random numbers itself takes `key`.

    >>> print(jaxops.nn.MaxPool(2).replace(stride=1))
    MaxPool(stride=1)
    """

    only_calls_parts: ClassVar[bool] = False
    """Set this if the layer never looks inside the layers in its fields, so that `for_inference`
    may rewrite them. A subclass that defines a method has to set it again."""

    def __init_subclass__(cls) -> None:
        is_made_by_init = hasattr(cls, "init") and "__init__" not in vars(cls)
        # Compared by identity, so that a layer is hashable, as jax.jit(layer) needs.
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        pytree.register(cls, "_random_place")
        _check_when_made(cls, is_made_by_init)
        if not hasattr(cls.__call__, "parameters"):
            cls.__call__ = tracked(cls.__call__)  # type: ignore[method-assign]

    def __check_init__(self) -> None:
        """Refuse bad settings. This runs when a layer is made, but not when JAX rebuilds it."""

    def init_state(self) -> Any:
        """Return the first states of the layers in this one, joined, or `None` if it has none."""
        return self.join_state(by_field(self, lambda part: part.init_state()))

    def split_state(self, state: Any) -> dict[str, Any]:
        """Return the states of the layers in this one by field name, laid out as each field is.

        Any other entry is the layer's own. By default the state is that dict already.
        """
        return {} if state is None else state

    def join_state(self, states: dict[str, Any]) -> Any:
        """Undo `split_state`."""
        return states or None

    @property
    def _inner(self) -> "Layer":
        """The layer that does the work, which is another one only for a wrapper."""
        return self

    def _opened(self, state: Any, training: bool) -> tuple[Any, Any, bool]:
        """Return `_inner` with all of its parameters, and the state and mode that it runs with."""
        return self, state, training

    def _keywords(self) -> Mapping[str, Parameter]:
        """Return the parameters of the call that this layer's keywords end up in."""
        return type(self._inner).__call__.parameters  # type: ignore[attr-defined]

    def _as_read(self, x: Any) -> Any:
        """Return x as the layer reads it, which is rounded if it starts with int8 products."""
        return x

    def _draws(self) -> bool:
        """Whether the layer itself may draw random numbers, which one of yours says with `key`."""
        call: Any = type(self).__call__
        return "key" in call.parameters and getattr(call, "may_draw", True)

    def _saved_settings(self) -> dict[str, Any] | None:
        """Return what a checkpoint records, or `None` if the layer does nothing at inference."""
        saved = (f.name for f in _fields(self) if f.metadata.get("saved"))
        return {name: getattr(self, name) for name in saved}

    def _canonical(self) -> Self:
        """Return the one that a checkpoint records, of several ways to write this layer."""
        return self

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values in some fields."""
        names = [field.name for field in _fields(self)]
        for name in changes.keys() - names:
            raise TypeError(
                f"{type(self).__name__}.replace: got the unknown field {name!r}; the fields are "
                f"{', '.join(names)}"
            )
        kept = {k: v for k, v in vars(self).items() if k in (*names, "_way", "_random_place")}
        copy = pytree.filled(type(self), kept | changes)
        copy.__check_init__()
        return copy

    def __repr__(self) -> str:
        return wadler_lindig.pformat(self, width=100, custom=_shape_and_dtype)

    @tracked
    @abc.abstractmethod
    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Any, Any]: ...


def _fields(layer: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(layer) if field.init]


def _check_when_made(cls: Any, is_made_by_init: bool) -> None:
    fill, name = cls.__init__, cls.__name__
    trained = [field.name for field in _fields(cls) if not field.metadata.get("static")]

    @functools.wraps(fill)
    def make(self: Any, /, *args: Any, **keywords: Any) -> None:
        first = args[0] if args else keywords.get("weight")
        if is_made_by_init and type(first) is int and _fields(cls)[0].name in trained:
            raise TypeError(
                f"{name}: the class takes the parameters themselves, got the number {first}; to "
                f"make a layer from its sizes, call {name}.init"
            )
        fill(self, *args, **keywords)
        if type(self) is not cls:  # A subclass that calls this has yet to fill its own fields.
            return
        self.__check_init__()
        for field in trained:
            for leaf in jax.tree.leaves(getattr(self, field), is_leaf=is_layer):
                if isinstance(leaf, int | float | np.number):
                    raise TypeError(
                        f"{name}: {field} is trained, so it must hold arrays or layers, got the "
                        f"number {leaf}; declare a setting with nn.static, or pass an array"
                    )

    cls.__init__ = make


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
        """Return `None`, unless the parameters of layers in this one are kept in the state."""

        def state_of(part: Layer) -> Any:
            is_kept = isinstance(part, Stateless) or part._inner is not part
            return part.init_state() if is_kept else None

        return self.join_state(by_field(self, state_of))

    def join_state(self, states: dict[str, Any]) -> Any:
        return {name: state for name, state in states.items() if jax.tree.leaves(state)} or None

    def _opened(self, state: Any, training: bool) -> tuple[Any, Any, bool]:
        if not isinstance(state, dict):
            return self, state, training
        states = States(self, state)

        def opened(place: Any, part: Layer) -> Any:
            inner = states.get(part, place) if place[0].name in state else None
            return part._opened(inner, training)[0]

        return with_parts(self, opened), None, training

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any = None,
        *,
        training: bool = False,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, Any]:
        return self._opened(state, training)[0].apply(x), state
