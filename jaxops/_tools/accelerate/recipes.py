"""Taking chosen parts out of a Python value, and building it again around others.

Unlike `jax.tree`, this keeps the order of a dict's keys, keeps one object that is in two places
one object, and builds anew only what holds a part.
"""

import collections
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

Build = Callable[[list[Any]], Any]


def opened(value: Any) -> tuple[list[Any], Build] | None:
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

    def every_step(self, parts: Sequence[Any]) -> list[Any]:
        built: list[Any] = []
        for step in self.steps:
            built.append(step(parts, built))
        return built

    def __call__(self, parts: Sequence[Any]) -> Any:
        return self.every_step(parts)[-1]


class Pieces:
    """A value, taken apart. An object whose id is in `stand_ins` is replaced and not opened."""

    def __init__(
        self, value: Any, is_part: Callable[[Any], bool], stand_ins: Mapping[int, Any] = {}
    ) -> None:
        self.parts: list[Any] = []
        self.leaves: list[Any] = []
        """Those that are neither parts nor replaced."""
        self.recipe = Recipe([])
        self.sources: list[Any] = []
        """What each step of the recipe stands for."""
        self._is_part, self._stand_ins = is_part, stand_ins
        self._places: dict[int, int] = {}
        self._changed: set[int] = set()
        self._place(value)

    def _place(self, value: Any) -> int:
        if id(value) not in self._places:
            step = self._step(value)
            self._places[id(value)] = place = len(self.sources)
            self._changed.update([place] if step else [])
            self.recipe.steps.append(step or (lambda *_: value))
            self.sources.append(value)
        return self._places[id(value)]

    def _step(self, value: Any) -> Any:
        """Return how to build `value`, or `None` if it can stay as it is."""
        if id(value) in self._stand_ins:
            other = self._stand_ins[id(value)]
            return None if other is value else lambda *_: other
        if self._is_part(value):
            index = len(self.parts)
            self.parts.append(value)
            return lambda parts, _: parts[index]
        if (inside := opened(value)) is None:
            self.leaves.append(value)
            return None
        places, build = [*map(self._place, inside[0])], inside[1]
        if self._changed.isdisjoint(places):
            return None
        return lambda _, built: build([built[place] for place in places])


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
