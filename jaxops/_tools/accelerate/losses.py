"""Recognising cross-entropy."""

from collections.abc import Iterator

from jaxops._tools.accelerate.dataflow import Dataflow
from jaxops._tools.accelerate.matching import Candidate

PRIMITIVES: set[str] = set()
"""Those of the jitted helpers that the pattern must be followed through."""


def candidates(flow: Dataflow) -> Iterator[Candidate]:
    yield from ()
