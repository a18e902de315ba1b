"""Tracing a model with free sizes, so that one file is right for all of them."""

import bisect
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._tools.onnx.graph import Shape
from jaxops._tools.onnx.questions import watched
from jaxops._tools.onnx.tracing import traced

_NAMES = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}


@dataclasses.dataclass(frozen=True)
class FreeSizes:
    """The batch is always free, and so are the `axes` of the first example, in steps of `unit`.

    Another example shares the batch, and those axes too if it has the same rank and sizes there.
    """

    examples: Sequence[jax.ShapeDtypeStruct]
    axes: Sequence[int]
    unit: int

    def types(self, batch: Any, counts: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """The examples with this batch size, and `counts` units along the free axes."""
        first = self.examples[0].shape

        def changed(old: Shape) -> Shape:
            is_alike = len(old) == len(first) and all(old[a] == first[a] for a in self.axes)
            new = {a: n * self.unit for a, n in zip(self.axes, counts, strict=True) if is_alike}
            return tuple((new | {0: batch}).get(axis, size) for axis, size in enumerate(old))

        return [jax.ShapeDtypeStruct(changed(x.shape), x.dtype) for x in self.examples]

    @property
    def counts(self) -> list[int]:
        return [self.examples[0].shape[axis] // self.unit for axis in self.axes]

    def trace(self, function: Callable[..., Any]) -> tuple[Any, Any]:
        """Return what `traced` does, or refuse a model that depends on the sizes."""
        with contextlib.suppress(Exception):
            return self._symbolic(function, [1] * len(self.axes))
        traced(function, *self.examples)  # An error that is not the sizes' speaks for itself.
        try:
            dataclasses.replace(self, axes=())._symbolic(function, [])
        except Exception as error:
            raise _refusal("the model must take any batch size", "", error) from error
        try:
            least = [self._least(function, i) for i in range(len(self.axes))]
            return self._symbolic(function, least)
        except Exception as error:
            advice = (
                "\nIf it takes only multiples of some number, as a U-Net does, pass multiple_of=. "
                "If it takes only one size, leave any_size out"
            )
            raise _refusal("with any_size, the model must take any size", advice, error) from error

    def _symbolic(self, function: Callable[..., Any], least: Sequence[int]) -> tuple[Any, Any]:
        names = _NAMES.get(len(least), [])
        bounds = [f"{name} >= {n}" for name, n in zip(names, least, strict=True)]
        sizes = jax.export.symbolic_shape(", ".join(["batch", *names]), constraints=bounds)
        with watched(sizes) as (batch, *counts):
            return traced(function, *self.types(batch, counts))

    def _least(self, function: Callable[..., Any], i: int) -> int:
        """The smallest size that the model itself takes, since its windows must fit."""

        def works(count: int) -> bool:
            with contextlib.suppress(Exception):
                traced(function, *self.types(1, [*self.counts[:i], count, *self.counts[i + 1 :]]))
                return True
            return False

        return bisect.bisect_left(range(self.counts[i]), True, lo=1, key=works)


def _refusal(rule: str, advice: str, error: Exception) -> ValueError:
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    return ValueError(
        f"export_onnx: {rule}, but traced with names for the free sizes, it raised "
        f"{type(error).__name__}: {error}{notes}{advice}"
    )
