"""How a built-in op states a pass over memory: a formula for one element, and a sweep to run it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from jax import Array

Named = dict[str, Array]
Results = tuple[Named, Named]
"""What a formula returns: values to store for each element, and terms to sum for each channel."""

Gate = Array
"""Booleans that one sweep wrote for another to read. A kernel packs eight into a `uint8`."""


@dataclasses.dataclass(frozen=True)
class Formula:
    """A function with its options bound. Its name is that of its kernel."""

    function: Callable[..., Results]
    options: tuple[tuple[str, Any], ...]
    name: str

    @classmethod
    def of(cls, function: Callable[..., Results], **options: Any) -> "Formula":
        return cls(function, tuple(options.items()), function.__name__.lstrip("_"))

    def __call__(self, **operands: Array) -> Results:
        return self.function(**operands, **dict(self.options))


class Sweep(Protocol):
    """One pass over arrays of one shape, through XLA or as a kernel."""

    def __call__(
        self,
        formula: Formula,
        shape: tuple[int, ...],
        elements: Mapping[str, Gate | None],
        per_channel: Mapping[str, Array | None] | None = None,
        per_row: Named | None = None,
        *,
        second: bool = False,
    ) -> Results:
        """Apply `formula`, and return its results and the per-channel sums of its terms.

        `elements` broadcast to `shape`. Operands that are `None` are left out. A boolean result is
        a `Gate`. `second` says that the previous sweep read the same arrays.
        """
