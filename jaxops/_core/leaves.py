"""Separating the arrays in a pytree from the leaves that cannot be traced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Leaves(NamedTuple):
    tree: Any
    leaves: list[Any]
    places: list[int]
    """Which of the leaves are arrays."""

    @classmethod
    def of(cls, pytree: Any, kinds: Any = _ARRAYS) -> "Leaves":
        leaves, tree = jax.tree.flatten(pytree)
        return cls(tree, leaves, [i for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)])

    @property
    def arrays(self) -> list[Any]:
        return [self.leaves[i] for i in self.places]

    def filled(self, arrays: Sequence[Any]) -> Any:
        """Return a copy of the pytree with other arrays in it."""
        new = dict(zip(self.places, arrays, strict=True))
        return self.tree.unflatten(new.get(i, leaf) for i, leaf in enumerate(self.leaves))
