"""Letting a traced function change the Flax NNX objects that its caller could change.

Each such object has a `TraceState`, which says under which JAX transformation it was made, and NNX
refuses changes under any other. `accelerate` is not one, as far as its user can tell.
"""

import sys
from collections.abc import Iterable
from typing import Any


def changeable_here(objects: Iterable[Any]) -> list[Any]:
    """Return the `TraceState`s among `objects` that allow changes under the current trace."""
    tracers: Any = sys.modules.get("flax.nnx.tracers")
    return [o for o in objects if tracers and type(o) is tracers.TraceState and o.is_valid()]


def move_here(states: Iterable[Any]) -> None:
    for state in states:
        state.__init__()
