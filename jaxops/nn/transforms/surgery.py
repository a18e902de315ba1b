"""Replacing layers inside a model, together with their states.

A layer may lay out its state as it likes. To find where a child's state goes, the child is made to
answer `init_state` with a marker, and the marker is looked for in the parent's `init_state`.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxops.nn.layers.base import Layer, is_layer

Change = Callable[[Layer, Any], tuple[Layer, Any]]


@dataclasses.dataclass(frozen=True)
class _Marker:
    child: int


def check_model(op: str, model: Any) -> None:
    if not is_layer(model):
        raise TypeError(f"{op}: model must be a Layer, got {type(model).__name__}")


def children(layer: Layer) -> list[tuple[str, Layer]]:
    """Return the layers directly inside `layer`, each with the way to it."""
    nodes = jax.tree.leaves_with_path(layer, is_leaf=lambda n: n is not layer and is_layer(n))
    return [(jax.tree_util.keystr(place), node) for place, node in nodes if is_layer(node)]


def walk(layer: Layer, path: str = "") -> Iterator[tuple[str, Layer]]:
    """Yield `layer` and all layers inside it, with their paths."""
    yield path.removeprefix("."), layer
    for step, child in children(layer):
        yield from walk(child, path + step)


def map_children(op: str, layer: Layer, state: Any, change: Change) -> tuple[Layer, Any]:
    """Apply `change` to each child and its state. A child whose state cannot be found is kept."""
    nodes, layout = jax.tree.flatten(layer, is_leaf=lambda n: n is not layer and is_layer(n))
    states = {i: node.init_state() for i, node in enumerate(nodes) if is_layer(node)}
    stateful = {i for i, inner in states.items() if jax.tree.leaves(inner)}
    if not states:
        return layer, state
    old_places = jax.tree.leaves_with_path(_marked_state(layout, nodes, stateful))
    found = _markers(old_places)
    lost = {i for i in stateful if found[i] != 1}
    for place, leaf in old_places:
        if isinstance(leaf, _Marker):
            states[leaf.child] = _entry(op, layer, state, place)

    changed = list(nodes)
    for i in sorted(states.keys() - lost):
        changed[i], states[i] = change(nodes[i], states[i])
    if all(new is old for new, old in zip(changed, nodes, strict=True)):
        return layer, state

    stateful = {i for i, inner in states.items() if jax.tree.leaves(inner)}
    marked = _marked_state(layout, changed, stateful - lost)
    found = _markers(jax.tree.leaves_with_path(marked))
    if homeless := [changed[i] for i in stateful - lost if found[i] != 1]:
        step = dict((node, way) for way, node in children(jax.tree.unflatten(layout, changed)))
        raise ValueError(
            f"{op}: the init_state of {type(layer).__name__} must have a place for the state of "
            f"{step[homeless[0]].removeprefix('.')}; {op} the whole {type(layer).__name__}, or "
            "give it the automatic init_state of Layer"
        )

    def filled(place: Any, leaf: Any) -> Any:
        return states[leaf.child] if isinstance(leaf, _Marker) else _entry(op, layer, state, place)

    return jax.tree.unflatten(layout, changed), jax.tree.map_with_path(filled, marked)


def _marked_state(layout: Any, nodes: Sequence[Any], marked: set[int]) -> Any:
    probes = list(nodes)
    for i in marked:
        probes[i] = copy.copy(nodes[i])
        vars(probes[i])["init_state"] = lambda i=i: _Marker(i)
    try:
        return jax.tree.unflatten(layout, probes).init_state()
    except (TypeError, AttributeError, ValueError):
        if not marked:
            raise
        return None  # It computes with its children's states, as in stacking them for a scan.


def _markers(places: Sequence[tuple[Any, Any]]) -> collections.Counter[int]:
    return collections.Counter(leaf.child for _, leaf in places if isinstance(leaf, _Marker))


def _entry(op: str, layer: Layer, state: Any, place: Any) -> Any:
    try:
        for step in place:
            if isinstance(step, jax.tree_util.GetAttrKey):
                state = getattr(state, step.name)
            else:
                state = state[step.key if isinstance(step, jax.tree_util.DictKey) else step.idx]
    except (LookupError, TypeError, AttributeError):
        raise ValueError(
            f"{op}: state must be this model's, got one with no {jax.tree_util.keystr(place)} "
            f"for its {type(layer).__name__}"
        ) from None
    return state
