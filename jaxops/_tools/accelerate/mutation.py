"""Carrying over what a function assigns in its arguments, as NNX's layers do with their statistics.

Tracing hands the function a copy of each argument, so such an update would otherwise be lost.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax

_ADVICE = "make the function return what it changes"


class Snapshot:
    """A pytree as it is now, level by level."""

    def __init__(self, pytree: Any, positions: Iterator[int] | None = None) -> None:
        positions = positions or itertools.count()
        self.pytree = pytree
        children, self.tree = _opened(pytree)
        self.children: list[Snapshot | tuple[int, Any]] = [
            (next(positions), child) if _is_leaf(child) else Snapshot(child, positions)
            for _, child in children
        ]

    def changes(self, pytree: Any) -> dict[int, Any]:
        """Return the leaves that have been assigned since, by their position."""
        try:
            children, tree = _opened(pytree)
        except ValueError:  # Equinox's `State` can no longer be read once it has a successor.
            return {}
        if tree != self.tree:
            raise TypeError(f"accelerate: the function changed an argument's structure; {_ADVICE}")
        changes: dict[int, Any] = {}
        for old, (_, new) in zip(self.children, children, strict=True):
            if isinstance(old, Snapshot):
                changes |= old.changes(new)
            elif new is not old[1]:
                if pytree is not self.pytree:
                    raise TypeError(
                        f"accelerate: the function replaced a {type(pytree).__name__} inside an "
                        f"argument; {_ADVICE}"
                    )
                changes[old[0]] = new
        return changes


def write_back(pytree: Any, changes: dict[int, Any]) -> None:
    places = [*_places(pytree)] if changes else []
    slots = {i: _slot(places, *places[i]) for i in changes}
    for i, slot in slots.items():
        holder = places[i][0]
        if isinstance(holder, dict | list):
            holder[slot] = changes[i]
        else:
            setattr(holder, slot, changes[i])


def _opened(holder: Any) -> tuple[list[Any], Any]:
    """Flatten one level: return the children with their keys, and the structure."""
    return jax.tree.flatten_with_path(holder, lambda node: node is not holder)


def _is_leaf(node: Any) -> bool:
    return jax.tree_util.all_leaves([node])


def _places(holder: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each leaf after the object that holds it and its key there."""
    for (key,), child in _opened(holder)[0]:
        if _is_leaf(child):
            yield holder, key, child
        else:
            yield from _places(child)


def _slot(places: list[Any], holder: Any, key: Any, leaf: Any) -> Any:
    """Return the one key or attribute under which `holder` keeps `leaf`."""
    kind = type(holder).__name__
    if sum(other is holder and other_key == key for other, other_key, _ in places) > 1:
        raise TypeError(
            f"accelerate: the function changed a {kind} that is in its arguments twice; {_ADVICE}"
        )
    if isinstance(holder, dict | list):
        return key.key if isinstance(holder, dict) else key.idx
    # Not through a property of the key's name, whose setter has already run on the copy.
    state: Any = object.__getstate__(holder)
    parts = state if isinstance(state, tuple) else (state,)
    names = [name for part in parts if part for name, value in part.items() if value is leaf]
    names = [key.name] if getattr(key, "name", None) in names else names
    if len(names) != 1:
        raise TypeError(f"accelerate: the function changed a {kind} among its arguments; {_ADVICE}")
    return names[0]
