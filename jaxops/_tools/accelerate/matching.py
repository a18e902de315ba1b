"""What a matcher of a pattern hands to the rewrite."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jaxops._tools.accelerate.dataflow import Arrays, Value

MEASURED_PLATFORMS = ("cpu", "cuda")


class Op(Protocol):
    """A replacement. Given the arrays of `inputs`, `run` returns those of `outputs`."""

    @property
    def name(self) -> str: ...
    @property
    def inputs(self) -> list[Value]: ...
    @property
    def outputs(self) -> list[Value]: ...
    def run(self, arrays: Arrays) -> list[Any]: ...


class Candidate(NamedTuple):
    """Something that looks like one of jaxops' ops, and so gets a line in the report."""

    what: str
    """The report's name for it, if it is left."""
    place: Value
    """The value whose equation says where it is."""
    read: Callable[[], Op]
    """Returns the replacement, or raises a `Mismatch` with the reason for leaving it."""
