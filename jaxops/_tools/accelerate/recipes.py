"""Taking chosen parts out of a Python value, and building it again around others.

Unlike `jax.tree`, this keeps the order of a dict's keys, keeps one object that is in two places
one object, and builds anew only what holds a part.
"""

import collections
import functools
import types
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax

Build = Callable[[list[Any]], Any]


def _opened(value: Any) -> tuple[list[Any], Build] | None:
    """Return what `value` holds and how to build another like it, or `None` for a leaf."""
    if type(value) in (dict, collections.defaultdict):
        keys, factory = [*value], [value.default_factory] if type(value) is not dict else []
        kind: Any = type(value)
        return [*value.values()], lambda new: kind(*factory, zip(keys, new, strict=True))
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__], lambda new: types.MethodType(*new)
    if type(value) is functools.partial:
        parts = [value.func, value.args, value.keywords]
        return parts, lambda new: functools.partial(new[0], *new[1], **new[2])
    if jax.tree_util.all_leaves([value]):
        return None
    tree: Any
    children, tree = jax.tree.flatten(value, lambda child: child is not value)
    return children, tree.unflatten


class Recipe(NamedTuple):
    """Builds a value from its parts. It holds on to none of the parts that were taken out."""

    steps: list[Callable[[Sequence[Any], list[Any]], Any]]
    """Each takes the parts and what the earlier steps built. The last builds the whole."""

    def __call__(self, parts: Sequence[Any]) -> Any:
        built: list[Any] = []
        for step in self.steps:
            built.append(step(parts, built))
        return built[-1]


class Pieces:
    """A value, taken apart. An object whose id is in `kept` is not opened."""

    def __init__(
        self, value: Any, is_part: Callable[[Any], bool], kept: Container[int] = ()
    ) -> None:
        self.parts: list[Any] = []
        self.recipe = Recipe([])
        self._sources: list[Any] = []  # Held, so that no other object takes one's id.
        self._is_part, self._kept = is_part, kept
        self._places: dict[int, int] = {}
        self._changed: set[int] = set()
        self._place(value)

    def holds_a_part(self, value: Any) -> bool:
        return self._places[id(value)] in self._changed

    def _place(self, value: Any) -> int:
        if id(value) not in self._places:
            step = self._step(value)
            self._places[id(value)] = place = len(self._sources)
            self._changed.update([place] if step else [])
            self.recipe.steps.append(step or (lambda *_: value))
            self._sources.append(value)
        return self._places[id(value)]

    def _step(self, value: Any) -> Any:
        """Return how to build `value`, or `None` if it can stay as it is."""
        if self._is_part(value):
            index = len(self.parts)
            self.parts.append(value)
            return lambda parts, _: parts[index]
        if id(value) in self._kept or (inside := _opened(value)) is None:
            return None
        places, build = [*map(self._place, inside[0])], inside[1]
        if self._changed.isdisjoint(places):
            return None
        return lambda _, built: build([built[place] for place in places])


def is_tracer(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer)
