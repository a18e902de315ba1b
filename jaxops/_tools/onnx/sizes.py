"""Tracing a model with free sizes, so that one file is right for all of them."""

import bisect
import contextlib
import dataclasses
import dis
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import jax
from jax.core import max_dim

from jaxops._tools.onnx.graph import Shape
from jaxops._tools.onnx.tracing import traced

_NAMES = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
# These are written for symbolic sizes, and compare them only to choose between equal results.
_TRUSTED = {"jax", "jaxlib", "numpy", "jaxops", "custom_kernels", *sys.stdlib_module_names}
_WATCHING = threading.RLock()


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
        batch, *counts = jax.export.symbolic_shape(", ".join(["batch", *names]), constraints=bounds)
        with _no_guessing(batch):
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


@contextlib.contextmanager
def _no_guessing(size: Any) -> Iterator[None]:
    """Refuse `n == 1`, `n in {1, 2}` or `if n % 2` in a model, where the answer depends on n.

    JAX refuses `n > 1` for a symbolic n, but answers these as if n differed from every number, so
    the file would hold one branch for all sizes. It has no setting for that. So while the model is
    traced, the class of `size` gets methods that look out for it. Other traces' sizes are let be.
    """
    kind, errors = type(size), []

    def check(n: Any, difference: Callable[[], Any], question: Callable[[], str]) -> None:
        frame = sys._getframe(2)
        if frame.f_globals.get("__name__", "").partition(".")[0] in _TRUSTED:
            return
        if n.scope is size.scope and _may_be_0(difference()):
            errors.append(
                ValueError(f"{_place(frame)} asks {question()}, which depends on the size")
            )
            raise errors[-1]

    def comparing(method: Callable[..., bool]) -> Callable[..., bool]:
        def compare(n: Any, other: Any) -> bool:
            if hasattr(other, "__index__") or getattr(other, "scope", None) is n.scope:
                check(n, lambda: n - other, lambda: f"whether {n} == {other}")
            return method(n, other)

        return compare

    def truth(n: Any) -> bool:
        check(n, lambda: n, lambda: f"whether {n} == 0")
        return True

    def hashed(n: Any) -> int:
        frame = sys._getframe(1)
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "CONTAINS_OP":
            check(n, lambda: n - 1, lambda: f"whether {n} is in a set")
        return before["__hash__"](n)

    with _WATCHING:
        before = dict(vars(kind))
        watching: dict[str, Any] = {name: comparing(before[name]) for name in ("__eq__", "__ne__")}
        watching |= {"__bool__": truth, "__hash__": hashed}
        for name, method in watching.items():
            setattr(kind, name, method)
        try:
            yield
        finally:
            for name in watching:
                setattr(kind, name, before[name]) if name in before else delattr(kind, name)
    if errors:  # The model caught it.
        raise errors[0]


def _may_be_0(n: Any) -> bool:
    return jax.export.is_symbolic_dim(n) and max_dim(n, 1) != n and max_dim(-n, 1) != -n


def _place(frame: FrameType) -> str:
    return f"line {frame.f_lineno} of {frame.f_code.co_filename}"
