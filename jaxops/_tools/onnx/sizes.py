"""Tracing a model with free sizes, so that one file is right for all of them."""

import bisect
import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._core.dtypes import is_float
from jaxops._tools.onnx.tracing import traced

_NAMES = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
_ANY_BATCH = (
    "the model must take any batch size",
    "Python cannot count with a free size, so write x.shape[0] in place of len(x)",
)
_ANY_SIZE = (
    "with any_size, the model must take any size",
    "If it takes only multiples of some number, as a U-Net does, pass multiple_of=. "
    "If it takes only one size, leave any_size out",
)

Types = Sequence[jax.ShapeDtypeStruct]


class FreeSize(NamedTuple):
    """A size that the file takes in steps of `unit`, at `places`: pairs of an input and an axis."""

    name: str
    places: Sequence[tuple[int, int]]
    in_example: int
    unit: int = 1
    least: int = 1
    """Like `in_example`, a number of units."""


class FreeTrace(NamedTuple):
    """The model's program, the types of its results, and its free sizes from the batch on."""

    program: Any
    like: Any
    sizes: Sequence[FreeSize]


def trace_freely(
    function: Callable[..., Any], examples: Types, axes: Sequence[int], unit: int
) -> FreeTrace:
    """Free the batch, and these axes of the first example. Refuse a model that depends on them.

    The positions of the other examples then get sizes of their own, wherever the model allows that.
    """
    places = [(i, 0) for i, x in enumerate(examples) if x.ndim]
    batch = FreeSize("batch", places, examples[0].shape[0])
    spatial = [
        FreeSize(name, list(_sharing(examples, axes, axis)), examples[0].shape[axis] // unit, unit)
        for name, axis in zip(_NAMES.get(len(axes), []), axes, strict=True)
    ]
    try:
        found = _symbolic(function, examples, [batch, *spatial])
    except Exception:
        traced(function, *examples)  # An error that is not the sizes' speaks for itself.
        with _refusing(*_ANY_BATCH):
            _symbolic(function, examples, [batch])
        with _refusing(*_ANY_SIZE):
            spatial = [_with_least(function, examples, size) for size in spatial]
            found = _symbolic(function, examples, [batch, *spatial])
    for size in _further_sizes(examples) if axes else ():
        with contextlib.suppress(Exception):
            size = _with_least(function, examples, size)
            found = _symbolic(function, examples, [*found.sizes, size])
    return found


def trials(
    function: Callable[..., Any], examples: Types, sizes: Sequence[FreeSize]
) -> Iterator[tuple[Any, Types]]:
    """Yield programs and their inputs' types: the examples', and those at 1, 2 and another size.

    The batch is 1 where the other sizes are not, so that neither hides a branch on the other.
    """
    # The symbolic trace may have done without knowing how small a map the windows fit.
    sizes = [sizes[0], *(_with_least(function, examples, size) for size in sizes[1:])]
    other_batch = 5 if sizes[0].in_example == 3 else 3
    tried = [
        [1, *(size.least + 1 for size in sizes[1:])],
        [2, *(size.least for size in sizes[1:])],
        [other_batch, *(size.in_example + 2 * i + 1 for i, size in enumerate(sizes[1:]))],
    ]
    for types in dict.fromkeys([tuple(examples), *(_types(examples, sizes, n) for n in tried)]):
        with _refusing(*(_ANY_SIZE if sizes[1:] else _ANY_BATCH)):
            program, _ = traced(function, *types)
        yield program, types


def _positions(examples: Types) -> Iterator[tuple[int, int, int]]:
    """Yield each further input's index, axes and sizes, less its batch and any channels.

    Integers and booleans have no channels, and an axis of size 1 may be meant to broadcast.
    """
    for i, x in enumerate(examples[1:], 1):
        axes = range(1, x.ndim - is_float(x.dtype))
        yield from ((i, axis, x.shape[axis]) for axis in axes if x.shape[axis] > 1)


def _sharing(examples: Types, axes: Sequence[int], axis: int) -> Iterator[tuple[int, int]]:
    """Yield the places that are as long as this axis of the first example, as a mask's are."""
    first = examples[0].shape
    for i, x in enumerate(examples):
        if x.ndim == len(first) and all(x.shape[a] == first[a] for a in axes):
            yield i, axis
    if len(axes) == 1:
        yield from ((i, a) for i, a, size in _positions(examples) if size == first[axis])


def _further_sizes(examples: Types) -> list[FreeSize]:
    """Inputs that have one length share it, as a context and its mask do."""
    places = collections.defaultdict(list)
    seen: collections.Counter[Any] = collections.Counter()
    for i, axis, size in _positions(examples):
        places[size, seen[i, size]].append((i, axis))
        seen[i, size] += 1
    return [FreeSize(f"length_{n}", at, key[0]) for n, (key, at) in enumerate(places.items(), 1)]


def _types(examples: Types, sizes: Sequence[FreeSize], counts: Sequence[Any]) -> Types:
    """A later size takes a place over from an earlier one."""
    shapes = [list(x.shape) for x in examples]
    for size, count in zip(sizes, counts, strict=True):
        for i, axis in size.places:
            shapes[i][axis] = count * size.unit
    return tuple(jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, examples, strict=True))


def _symbolic(function: Callable[..., Any], examples: Types, sizes: list[FreeSize]) -> FreeTrace:
    bounds = [f"{size.name} >= {size.least}" for size in sizes]
    counts = jax.export.symbolic_shape(", ".join(s.name for s in sizes), constraints=bounds)
    return FreeTrace(*traced(function, *_types(examples, sizes, counts)), sizes)


def _with_least(function: Callable[..., Any], examples: Types, size: FreeSize) -> FreeSize:
    """Find the smallest size that the model itself takes, since its windows must fit."""

    def works(count: int) -> bool:
        with contextlib.suppress(Exception):
            traced(function, *_types(examples, [size], [count]))
            return True
        return False

    if works(size.least):
        return size
    return size._replace(least=bisect.bisect_left(range(size.in_example), True, lo=1, key=works))


@contextlib.contextmanager
def _refusing(rule: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
        raise ValueError(
            f"export_onnx: {rule}, but traced for other sizes than the example's, it raised "
            f"{type(error).__name__}: {error}{notes}\n{advice}"
        ) from error
