"""Noticing what a traced function assigns in its arguments, and taking that back.

The function gets the caller's own objects, so whatever it stores in them is a tracer. That is taken
out at once, and the assignment is made again when the arrays have been computed.
"""

import collections
import random
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._tools.accelerate.recipes import Pieces, is_tracer, opened

_HOLD_NOTHING = (jax.Array, np.ndarray, int, float, str, type, types.ModuleType, types.FunctionType)
_COLLECTIONS = (list, collections.deque, set)
_ADVANCE_UNSEEN = (Iterator, random.Random, np.random.Generator, np.random.RandomState)


def contents(holder: Any) -> dict[Any, Any]:
    """Return a dict's items, a list's or set's by their index, or another object's attributes."""
    if isinstance(holder, _HOLD_NOTHING):
        return {}
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, _COLLECTIONS):
        return dict(enumerate(holder))
    state: Any = object.__getstate__(holder)
    dicts = state if isinstance(state, tuple) else [state]  # The second has the slots.
    return {name: value for part in dicts if part for name, value in part.items()}


def assign(holder: Any, new: dict[Any, Any]) -> None:
    if isinstance(holder, dict):
        holder.clear()
        holder.update(new)
    elif isinstance(holder, list | collections.deque):
        holder.clear()
        holder.extend(new.values())
    else:
        # Past the class's own `__setattr__`, which has already seen these values.
        for name in contents(holder).keys() - new.keys():
            object.__delattr__(holder, name)
        for name, value in new.items():
            object.__setattr__(holder, name, value)


def name_of_a_tracer(items: dict[Any, Any]) -> Any:
    return next((name for name, value in items.items() if Pieces(value, is_tracer).parts), None)


class _Snapshot(NamedTuple):
    holder: Any
    before: dict[Any, Any]
    is_pytree: bool
    """All of its state is in view, so that putting that back leaves it as it was."""


class Watch:
    """Watches the pytrees in a value, its other objects, and the pytrees in their attributes."""

    def __init__(self, value: Any, skipped: list[Any]) -> None:
        self.objects = {id(other): other for other in skipped}
        self._watched: list[_Snapshot] = []
        self.has_lasting_changes = False
        queue = collections.deque([(value, True)])
        while queue:
            holder, is_in_pytree = queue.popleft()
            if id(holder) in self.objects:
                continue
            self.objects[id(holder)] = holder
            if isinstance(holder, _HOLD_NOTHING):
                continue
            self.has_lasting_changes |= isinstance(holder, _ADVANCE_UNSEEN)
            inside = opened(holder)
            if inside or is_in_pytree or isinstance(holder, (dict, *_COLLECTIONS)):
                before, is_pytree = contents(holder), is_in_pytree and inside is not None
                self._watched.append(_Snapshot(holder, before, is_pytree))
                children = [*before.values(), *(inside[0] if inside else [])]
                queue += [(child, is_pytree) for child in children]

    def taken_back(self) -> list[tuple[Any, dict[Any, Any]]]:
        """Undo the assignments, and return each holder with what it should come to hold."""
        changes = []
        for holder, before, is_pytree in self._watched:
            now = contents(holder)
            new = {key: a for key, a in now.items() if key not in before or a is not before[key]}
            if new or [*now] != [*before]:
                self.has_lasting_changes |= not is_pytree
                if is_pytree or name_of_a_tracer(new) is not None:
                    assign(holder, before)
                    changes.append((holder, now))
        return changes
