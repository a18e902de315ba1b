"""Keeping the processes of a distributed run in step."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def from_every_process(value: Any) -> list[Any]:
    """Return each process's `value`, which JSON can hold. All must call this together."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in texts]


def from_any_process(value: Any) -> Any:
    """Return the first process's `value` that is not `None`, if there is one."""
    return next((each for each in from_every_process(value) if each is not None), None)
