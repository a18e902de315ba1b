"""A layer's parts, which are the layers in its fields, and where their states lie in its own."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.tree_util import DictKey, KeyPath, SequenceKey, keystr


class AnyLayer:
    """The base of `Layer`, for the modules that `Layer` itself is built on."""

    _way: tuple[KeyPath, ...] | None = None
    """Set by `placed`: the place within each layer that lies around this one. JAX drops it."""
    _random_place: str | None = None
    """The same as a compared setting, in a layer that draws random numbers or has one that does."""


def is_layer(node: Any) -> bool:
    return isinstance(node, AnyLayer)


def parts(layer: Any) -> list[tuple[KeyPath, Any]]:
    """Return the layers directly inside `layer`, each with its place."""
    nodes = jax.tree.leaves_with_path(layer, is_leaf=lambda n: n is not layer and is_layer(n))
    return [(place, node) for place, node in nodes if is_layer(node)]


def walk(
    layer: Any, path: str = "", enters: Callable[[Any], bool] = is_layer
) -> Iterator[tuple[str, Any]]:
    """Yield `layer` and the layers in it, with their paths, going into those that it `enters`."""
    yield path.removeprefix("."), layer
    for place, part in parts(layer) if enters(layer) else ():
        yield from walk(part, path + keystr(place), enters)


def with_parts(layer: Any, change: Callable[[KeyPath, Any], Any]) -> Any:
    """Return a copy of `layer` with `change(place, part)` for each part."""
    return jax.tree.map_with_path(
        lambda place, node: change(place, node) if is_layer(node) else node,
        layer,
        is_leaf=lambda node: node is not layer and is_layer(node),
    )


def placed(layer: Any, way: tuple[KeyPath, ...] = ()) -> Any:
    """Return a copy in which every layer knows where it stands in `layer`.

    JAX reuses a trace for arguments of equal structure. A mask follows from its layer's place, so
    for a random layer that is part of the structure. Other alike layers can still share a trace.
    """
    is_open = layer._inner is layer
    copy = with_parts(layer, lambda place, part: placed(part, (*way, place)) if is_open else part)
    draws = is_open and (copy._draws() or any(p._random_place for _, p in parts(copy)))
    vars(copy).update(_way=way, _random_place="." + path_along(way) if draws else None)
    return copy


def path_along(way: tuple[KeyPath, ...]) -> str:
    return "".join(map(keystr, way)).removeprefix(".")


def place_of(part: Any) -> KeyPath | None:
    """Return a placed part's place, or `None` if it is not directly in a field."""
    return part._way[0] if part._way and len(part._way) == 1 else None


def by_field(layer: Any, value_of: Callable[[Any], Any]) -> dict[str, Any]:
    """Return a value for each part: by field name, and within a field laid out as the field is."""
    return {
        name: jax.tree.map(
            lambda n: value_of(n) if is_layer(n) else None, getattr(layer, name), is_leaf=is_layer
        )
        for name in dict.fromkeys(place[0].name for place, _ in parts(layer))
    }


class States:
    """A layer's state, opened with its `split_state` to read and replace its parts' states.

    A part whose state has no arrays needs no entry, and neither does a layer made on the spot.
    A part is found by the `place` that is given, or else by the one that it knows.
    """

    def __init__(self, layer: Any, state: Any, op: str | None = None) -> None:
        self.layer, self.op = layer, op or type(layer).__name__
        self.entries = layer.split_state(state)
        if not isinstance(self.entries, dict):
            raise self.misfit(f"a {type(state).__name__}")

    def get(self, part: Any, place: KeyPath | None = None) -> Any:
        place = place or place_of(part)
        if place is None or place[0].name not in self.entries:
            if jax.tree.leaves(empty := part.init_state()):
                which = keystr(place)[1:] if place else f"a {type(part).__name__} in no field"
                raise self.misfit(f"none for {which}")
            return empty
        held, state = getattr(self.layer, place[0].name), self.entries[place[0].name]
        for key in place[1:]:
            if isinstance(key, SequenceKey) and type(state) in (list, tuple):
                index, fits = key.idx, len(held) == len(state)
            else:
                index, held, state = key, _children(held), _children(state)
                fits = held.keys() == state.keys()
            if not fits:
                raise self.misfit(f"other entries than those of {place[0].name}")
            held, state = held[index], state[index]
        return state

    def set(self, part: Any, state: Any, place: KeyPath | None = None) -> None:
        place = place or place_of(part)
        if place is None or not (place[0].name in self.entries or jax.tree.leaves(state)):
            return
        if (name := place[0].name) not in self.entries:
            self.entries = self.entries | {name: by_field(self.layer, _initial)[name]}
        self.entries = _replaced(self.entries, (DictKey(name), *place[1:]), state)

    def call(self, part: Any, x: Any, **keywords: Any) -> Any:
        """Call a part with its state, keep the new one, and return the result."""
        y, state = part(x, self.get(part), **keywords)
        self.set(part, state)
        return y

    def joined(self) -> Any:
        return self.layer.join_state(self.entries)

    def misfit(self, got: str) -> ValueError:
        return ValueError(
            f"{self.op}: state must be this model's, got {got} in that of "
            f"{type(self.layer).__name__}. After changing a model, get its state from "
            "nn.carry_state; a layer that lays out its state by hand defines split_state and "
            "join_state"
        )


def _initial(part: Any) -> Any:
    return part.init_state()


def _children(tree: Any) -> dict[Any, Any]:
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return {place[0]: node for place, node in nodes if place}


def _replaced(tree: Any, place: KeyPath, value: Any) -> Any:
    if not place:
        return value
    if type(tree) in (list, tuple):  # A long `Sequential` would take quadratic time below.
        i = place[0].idx
        return type(tree)([*tree[:i], _replaced(tree[i], place[1:], value), *tree[i + 1 :]])
    return jax.tree.map_with_path(
        lambda key, node: _replaced(node, place[1:], value) if key[0] == place[0] else node,
        tree,
        is_leaf=lambda node: node is not tree,
    )
