"""Carrying over what a function assigns in its arguments, as NNX's layers do with their statistics.

Tracing hands the function a copy of each argument, so such an update would otherwise be lost.
"""

from collections.abc import Iterator
from typing import Any

import jax

_ADVICE = "make the function return what it changes"


class Snapshot:
    def __init__(self, pytree: Any) -> None:
        self.pytree = pytree
        self.tree: Any = jax.tree.structure(pytree)
        self.places = [*_places(pytree)]

    def changes(self) -> dict[int, Any]:
        """Return the leaves that have been assigned since, by their position."""
        if self.tree != jax.tree.structure(self.pytree):
            raise TypeError(f"accelerate: the function changed an argument's structure; {_ADVICE}")
        changes = {}
        for i, (old, new) in enumerate(zip(self.places, _places(self.pytree), strict=True)):
            if new[2] is not old[2]:
                if new[0] is not old[0]:
                    raise TypeError(
                        f"accelerate: the function replaced a {type(old[0]).__name__} inside an "
                        f"argument; {_ADVICE}"
                    )
                changes[i] = new[2]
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


def _places(holder: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each leaf after the object that holds it and its key there."""
    for (key,), child in jax.tree.leaves_with_path(holder, lambda node: node is not holder):
        if jax.tree_util.all_leaves([child]):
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
