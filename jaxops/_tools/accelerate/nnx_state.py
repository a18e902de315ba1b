"""Carrying Flax NNX's objects into a trace and their changes out, as `nnx.jit` does."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


def is_nnx_object(value: Any) -> bool:
    nnx: Any = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


class NnxState:
    """The NNX objects among a call's arguments. NNX lets a trace change only its own copies."""

    def __init__(self, objects: list[Any]) -> None:
        self._nnx: Any = sys.modules["flax.nnx"]
        self._objects = objects

    @contextlib.contextmanager
    def crossing(self) -> Iterator[None]:
        """Inside this block, NNX remembers which copy stands for which object."""
        with self._nnx.update_context(self):
            self._given = self._split(self._objects, self)
            yield

    def copies(self) -> list[Any]:
        graph, state = self._given
        if not all(
            isinstance(a, jax.Array | np.ndarray | int | float) for a in jax.tree.leaves(state)
        ):
            return self._objects  # Its variables are references, which JAX itself updates.
        with self._nnx.merge_context(self, True) as context:
            return list(context.merge(graph, jax.tree.map(lambda array: array, state)))

    def snapshot(self, copies: list[Any]) -> tuple[Any, dict[Any, list[Any]], Any]:
        """Return the structure, each variable's arrays, and the state that they are in."""
        graph, state = self._split(copies, None)
        arrays = {path: jax.tree.leaves(leaf) for path, leaf in self._nnx.to_flat_state(state)}
        return (graph, jax.tree.structure(state)), arrays, state

    def changes(self, copies: list[Any], before: Any, returned: list[Any]) -> tuple[Any, Any]:
        """Return the new graph, or `None` if it is the old one, and the state to go with it."""
        structure, arrays, state = self.snapshot(copies)
        if returned or structure != before[0]:
            return self._split([copies, returned], self)
        changed = [
            (path, leaf)
            for path, leaf in self._nnx.to_flat_state(state)
            if any(a is not b for a, b in zip(arrays[path], before[1][path], strict=True))
        ]
        return None, self._nnx.from_flat_state(changed)

    def apply(self, graph: Any, state: Any) -> list[Any]:
        """Update the caller's objects, and return those that the function returned."""
        given: Any = dict(self._nnx.to_flat_state(self._given[1]))
        paths = dict(self._nnx.to_flat_state(state)) if graph is None else given
        for variable in (given[path] for path in paths if is_nnx_object(given.get(path))):
            # This raises for a variable from outside the current transformation, as assigning to
            # it would. Updating may not, and merging would already have emptied its module.
            variable.set_metadata(dict(variable.get_metadata()))
        if graph is None:
            self._nnx.update(self._objects, state)
            return []
        with self._nnx.merge_context(self, False) as context:
            return list(context.merge(graph, state)[1])

    def _split(self, objects: Any, tag: Any) -> tuple[Any, Any]:
        with self._nnx.split_context(tag) as context:
            graph, state = context.split(objects)
        return graph, state
