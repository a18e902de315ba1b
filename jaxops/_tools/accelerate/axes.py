"""Labels for axes that a reshape has split or joined, as a group norm splits its channels."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from jaxops._tools.accelerate.report import Mismatch


class Part(NamedTuple):
    """The digit `index // stride % size` of the index along an axis of length `whole`."""

    axis: Hashable
    whole: int
    stride: int
    size: int

    def digit(self, stride: int, size: int) -> "Part":
        return self._replace(stride=stride, size=size)


class Joined(NamedTuple):
    """The label of an axis that is not one whole labelled axis. Its last part varies fastest."""

    parts: tuple[Part, ...]


def parts_of(shape: Sequence[int], labels: Sequence[Hashable]) -> list[Part]:
    """Return an array's parts in row-major order."""
    return [
        part
        for size, label in zip(shape, labels, strict=True)
        if size != 1
        for part in (label.parts if isinstance(label, Joined) else [Part(label, size, 1, size)])
    ]


def merged(parts: Iterable[Part]) -> list[Part]:
    """Join the neighbouring digits of each axis, so that equal layouts have equal parts."""
    result: list[Part] = []
    for part in parts:
        if result and result[-1].axis == part.axis and result[-1].stride == part.stride * part.size:
            part = part.digit(part.stride, part.size * result.pop().size)
        result.append(part)
    return result


def label_of(parts: Iterable[Part]) -> Hashable:
    match merged(parts):
        case []:
            return None
        case [part] if part.size == part.whole:
            return part.axis
        case several:
            return Joined(tuple(several))


def regrouped(parts: Sequence[Part], shape: Sequence[int]) -> list[list[Part]] | None:
    """Deal the parts out to the axes of a reshape, or return `None` if one would be torn."""
    left, groups = [*parts], []
    for size in reversed(shape):
        group: list[Part] = []
        while size != 1:
            part = left.pop()
            if part.size != size and _divides(size, part.size):
                left.append(part.digit(part.stride * size, part.size // size))
                part = part.digit(part.stride, size)
            if part.size != size and not _divides(part.size, size):
                return None
            group.insert(0, part)
            size = 1 if part.size == size else size // part.size
        groups.append(group)
    return groups[::-1]


def refined(parts: Iterable[Part], by: Sequence[Part]) -> list[Part]:
    """Cut each part wherever one of `by` begins or ends."""
    result = []
    for part in parts:
        others = [other for other in by if other.axis == part.axis and other.size != other.whole]
        if not others:
            result.append(part)
            continue
        low, high = part.stride, part.stride * part.size
        ends = {end for other in others for end in (other.stride, other.stride * other.size)}
        cuts = [high, *sorted((end for end in ends if low < end < high), reverse=True), low]
        if any(a % b for a, b in itertools.pairwise(cuts)):
            raise Mismatch("its parts split one axis in ways that do not fit together")
        result += [part.digit(b, a // b) for a, b in itertools.pairwise(cuts)]
    return result


def size_of(parts: Iterable[Part]) -> int:
    return math.prod(part.size for part in parts)


def _divides(a: int, b: int) -> bool:
    """A symbolic size divides nothing."""
    return isinstance(a, int) and isinstance(b, int) and a > 0 and b % a == 0
