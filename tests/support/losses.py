"""Helpers for the tests of losses."""

import re
from unittest import mock

import jax

from jaxops._ops.losses import chunks


def in_chunks(size):
    """Lets tiny logits take several chunks, of `size` bytes each."""
    return mock.patch.object(chunks, "CHUNK_BYTES", size)


def products_in(function, *args):
    """Count the matrix products that are left once the program is compiled."""
    compiled = jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 0})
    return len(re.findall(r" dot\(", compiled.as_text()))
