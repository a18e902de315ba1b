"""Noticing what a traced function assigns in the objects that it can reach, and taking that back.

The function gets the caller's own objects, so whatever it stores in them is a tracer. That is taken
out at once, and the assignment is made again when the arrays have been computed.
"""

import collections
import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._tools.accelerate.recipes import is_tracer

Contents = dict[Any, Any]

_SEQUENCES = (list, collections.deque)
_IMMUTABLE = (tuple, types.MethodType, functools.partial)
_SPECIAL_ATTRIBUTES = {
    types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
}


def contents(holder: Any) -> Contents:
    """Return a dict's items, a list's by their index, or another object's attributes."""
    kind = type(holder)  # A proxy's own `__class__` may run code.
    if issubclass(kind, dict):
        return dict(holder)
    if issubclass(kind, (*_SEQUENCES, tuple)):
        return dict(enumerate(holder))
    if kind is types.CellType:
        with contextlib.suppress(ValueError):
            return {"cell_contents": holder.cell_contents}
    for special, names in _SPECIAL_ATTRIBUTES.items():
        if issubclass(kind, special):
            return {name: getattr(holder, name) for name in names}
    state: Any = object.__getstate__(holder)
    dicts = state if isinstance(state, tuple) else [state]  # The second has the slots.
    return {name: value for part in dicts if part for name, value in part.items()}


def assign(holder: Any, new: Contents) -> None:
    old = contents(holder)
    if isinstance(holder, _SEQUENCES):
        holder.clear()
        holder.extend(new.values())
        return
    # An object gets them past its class's own `__setattr__`, which has already seen these values.
    is_dict = isinstance(holder, dict)
    remove = holder.__delitem__ if is_dict else functools.partial(object.__delattr__, holder)
    put = holder.__setitem__ if is_dict else functools.partial(object.__setattr__, holder)
    if is_dict and [key for key in old if key in new] != [*new][: len(old.keys() & new.keys())]:
        holder.clear()  # Its keys have changed places.
        old = {}
    for key in old.keys() - new.keys():
        remove(key)
    for key, value in _differing(new, old).items():
        put(key, value)


def _differing(new: Contents, old: Contents) -> Contents:
    return {key: value for key, value in new.items() if key not in old or value is not old[key]}


class _Snapshot(NamedTuple):
    holder: Any
    contents: Contents
    is_in_pytree: bool
    """It is a pytree in an argument, so no other thread is expected to change it."""


def _reachable(roots: Iterable[Any], skipped: Container[int] = ()) -> dict[int, _Snapshot]:
    found: dict[int, _Snapshot] = {}
    queue = collections.deque((root, True) for root in roots)
    while queue:
        holder, is_in_pytree = queue.popleft()
        kind: type = type(holder)
        if id(holder) in found or id(holder) in skipped or _holds_nothing(kind):
            continue
        is_in_pytree &= issubclass(kind, _IMMUTABLE) or not _is_leaf(holder)
        found[id(holder)] = snapshot = _Snapshot(holder, contents(holder), is_in_pytree)
        children = snapshot.contents.values()
        if not all(map(_holds_nothing, {*map(type, children)})):  # A data set is passed quickly.
            queue += [(child, is_in_pytree) for child in children]
    return found


@functools.lru_cache(1024)
def _holds_nothing(kind: type) -> bool:
    arrays = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
    return issubclass(kind, (*arrays, int, float, str, bytes, type(None), type, types.ModuleType))


def _is_leaf(value: Any) -> bool:
    return jax.tree_util.all_leaves([value])


def _named_globals(function: Any) -> tuple[Contents, list[Any]]:
    """Return a function's globals, and those that it and its module's other functions name."""
    function = inspect.unwrap(getattr(function, "func", function))
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    module: Contents = getattr(function, "__globals__", {})
    named: Contents = {}
    codes = [function.__code__] if module else []
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        for name in (module.keys() & code.co_names) - named.keys():
            named[name] = value = module[name]
            if type(value) is types.FunctionType and value.__globals__ is module:
                codes.append(value.__code__)
    return module, [*named.values()]


class Watch:
    """Watches every object that a call can reach by its arguments, closure and own globals."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        module, named = _named_globals(function)
        self._before = _reachable([function, args, kwargs, types.SimpleNamespace(named=named)])
        self._before[id(module)] = _Snapshot(module, dict(module), False)

    @property
    def objects(self) -> list[Any]:
        return [snapshot.holder for snapshot in self._before.values()]

    def new_objects(self, roots: Iterable[Any]) -> list[Any]:
        return [snapshot.holder for snapshot in _reachable(roots, self._before).values()]

    def taken_back(self, ignored: Iterable[Any]) -> list[tuple[Any, Contents]]:
        """Undo what was assigned in pytrees or holds a tracer. Return each holder's new contents.

        Other changes stay, such as a counter's.
        """
        changes, skipped = [], {*map(id, ignored)}
        for holder, before, is_in_pytree in self._before.values():
            if id(holder) in skipped:
                continue
            now = contents(holder)
            if [*now] != [*before] or not all(map(operator.is_, now.values(), before.values())):
                new = _differing(now, before)
                inside = map(contents, self.new_objects(new.values()))
                if is_in_pytree or any(is_tracer(v) for c in [new, *inside] for v in c.values()):
                    assign(holder, before)
                    changes.append((holder, now))
        return changes

    def with_tracers(self, new_objects: list[Any]) -> list[tuple[Any, Contents]]:
        """Return the new objects that can be changed and hold a tracer, with their contents."""

        def holds(value: Any) -> bool:
            is_opened = issubclass(type(value), _IMMUTABLE) and id(value) not in self._before
            return any(map(holds, contents(value).values())) if is_opened else is_tracer(value)

        pairs = ((holder, contents(holder)) for holder in mutable(new_objects))
        return [(holder, items) for holder, items in pairs if any(map(holds, items.values()))]


def mutable(objects: Iterable[Any]) -> Iterator[Any]:
    return (holder for holder in objects if not issubclass(type(holder), _IMMUTABLE))
