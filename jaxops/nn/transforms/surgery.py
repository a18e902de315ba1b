"""Changing the layers inside a model together with their states."""

import collections
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxops._core import checks
from jaxops._ops.normalization.stand_ins import MissingStats, is_missing, started_anew
from jaxops.nn.layers.base import Layer, Stateless
from jaxops.nn.layers.parts import States, is_layer, parts, walk, with_parts

_OP = "carry_state"


def carry_state(model: Layer, *sources: tuple[Layer, Any], fresh: bool = False) -> Any:
    """Return a state for `model` in which layers taken from other models keep their states.

    Each source is a pair of a model and its state. A layer is known by being the same object, or
    by having the very same arrays, as after `replace`. All others get their `init_state()`. For a
    pretrained norm that is refused, unless `fresh=True` lets it start from mean 0 and variance 1.

    >>> norm, stats = jaxops.nn.BatchNorm.init(1), jaxops.RunningStats(jnp.ones(1), jnp.ones(1))
    >>> model = jaxops.nn.Sequential([jaxops.nn.BatchNorm.init(1), norm])
    >>> print(*(entry.mean for entry in jaxops.nn.carry_state(model, (norm, stats))))
    [0.] [1.]
    """
    check_model(_OP, model)
    wanted = {_identity(layer) for _, layer in walk(model)}
    known: dict[Hashable, list[tuple[str, Any]]] = collections.defaultdict(list)
    for source in sources:
        if not isinstance(source, tuple | list) or len(source) != 2 or not is_layer(source[0]):
            raise TypeError(
                f"{_OP}: each source must be a pair (model, state), got {type(source).__name__}"
            )
        found = [entry for entry in located(_OP, *source) if _identity(entry[1]) in wanted]
        if not found:
            raise ValueError(
                f"{_OP}: model must have a layer of each source, got none of a "
                f"{type(source[0]).__name__}; carry the state before casting or training the model"
            )
        for path, layer, read in found:
            known[_identity(layer)].append((path, read))

    def state_of(layer: Layer, path: str) -> Any:
        places, state = known.get(_identity(layer), []), layer.init_state()
        if not jax.tree.leaves(state) or not any(_identity(n) in known for _, n in walk(layer)):
            return state
        if len(places := [place for place in places if place[0] == path] or places) > 1:
            raise ValueError(
                f"{_OP}: model{path} must have one state, got one for each of "
                f"{', '.join('model' + way for way, _ in places)}; pass the layer that you mean "
                "and its state as the source"
            )
        if places:
            return places[0][1]()
        states = checked_states(_OP, layer, state)
        for place, part in parts(layer):
            states.set(part, state_of(part, path + keystr(place)), place)
        return states.joined()

    state = state_of(model, "")
    if checks.flag(_OP, "fresh", fresh):
        return started_anew(state)
    if any(map(is_missing, jax.tree.leaves(state, is_leaf=is_missing))):
        raise MissingStats.refusal(_OP)
    return state


def _identity(layer: Layer) -> Hashable:
    arrays = [] if parts(layer) else jax.tree.leaves(layer)
    return (type(layer), *map(id, arrays)) if arrays else id(layer)


def located(op: str, model: Layer, state: Any) -> Iterator[tuple[str, Layer, Callable[[], Any]]]:
    """Yield each layer with its path and a function that reads its state, if that is needed."""

    def visit(layer: Layer, path: str, read: Callable[[], Any]) -> Iterator[Any]:
        yield path, layer, read
        states = functools.cache(lambda: checked_states(op, layer, read()))
        for place, part in parts(layer):
            inner = functools.partial(lambda *at: states().get(*at), part, place)
            yield from visit(part, path + keystr(place), inner)

    return visit(model, "", lambda: state)


def check_model(op: str, model: Any) -> None:
    if not is_layer(model):
        raise TypeError(f"{op}: model must be a Layer, got {type(model).__name__}")


def selection(op: str, model: Any, where: Any, name: str = "where") -> tuple[Any, dict[Layer, str]]:
    """Return a copy of the model, and the layers chosen in it with their paths."""
    check_model(op, model)
    if not callable(where) or is_layer(where):
        raise TypeError(
            f"{op}: {name} must be a function such as lambda m: [m.stem], "
            f"got {type(where).__name__}"
        )
    # In the copy, a layer that stood at two places is two objects.
    model = jax.tree.map(lambda leaf: leaf, model)
    paths = {layer: path for path, layer in walk(model)}
    chosen = jax.tree.leaves(where(model), is_leaf=is_layer)
    for node in chosen:
        if not is_layer(node) or node not in paths:
            got = (
                f"another model's {type(node).__name__}" if is_layer(node) else type(node).__name__
            )
            raise ValueError(
                f"{op}: {name} must return layers of the model that it is given, got {got}"
            )
    return model, {layer: paths[layer] for layer in chosen}


def only_calls_parts(layer: Layer) -> bool:
    """A declaration covers only the methods that its class has."""
    for members in map(vars, type(layer).__mro__):
        if "only_calls_parts" in members:
            return members["only_calls_parts"]
        names = [name for name in members if name == "__call__" or not name.startswith("__")]
        if any(inspect.isfunction(members[n]) or isinstance(members[n], property) for n in names):
            break
    return False


def inputs_of(model: Layer, batch: Any) -> tuple[Any, ...]:
    """A tuple is x and the further inputs, if the model's call takes any after its state."""
    named = list(type(model._inner).__call__.parameters.values())[3:]  # type: ignore[attr-defined]
    takes_more = any(
        p.kind in (p.POSITIONAL_OR_KEYWORD, p.POSITIONAL_ONLY, p.VAR_POSITIONAL)
        and p.name not in ("training", "axis_name", "key")
        for p in named
    )
    return batch if takes_more and isinstance(batch, tuple) else (batch,)


def contains(layer: Layer, kind: type) -> bool:
    return any(isinstance(node, kind) for _, node in walk(layer))


def map_parts(
    op: str, layer: Layer, state: Any, change: Callable[[Any, Any], tuple[Any, Any]]
) -> tuple[Any, Any]:
    """Apply `change` to each part and its state."""
    states = checked_states(op, layer, state)

    def changed(place: Any, part: Layer) -> Layer:
        new_part, new_state = change(part, states.get(part, place))
        states.set(part, new_state, place)
        return new_part

    result = with_parts(layer, changed)
    checked_states(op, result, state := result.join_state(states.entries))
    return result, state


def checked_states(op: str, layer: Layer, state: Any) -> States:
    """Open a state, having checked on the first state that `split_state` finds each part's."""
    if not isinstance(layer, Stateless):
        first = States(layer, layer.init_state(), op)
        for place, part in parts(layer):
            if _shapes(first.get(part, place)) != _shapes(part.init_state()):
                raise first.misfit(f"another layout for {keystr(place)[1:]}")
    return States(layer, state, op)


def _shapes(state: Any) -> list[Any]:
    return [(place, np.shape(leaf)) for place, leaf in jax.tree.leaves_with_path(state)]


def replaced(layer: Any, new: Mapping[str, Any], path: str = "") -> Any:
    """Return a copy with other layers, which need the same states, at some paths."""
    if (name := path.removeprefix(".")) in new:
        return new[name]
    return with_parts(layer, lambda place, part: replaced(part, new, path + keystr(place)))
