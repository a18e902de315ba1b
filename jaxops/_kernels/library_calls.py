"""Calls of a library's kernel, such as cuDNN's attention, for `autotune` to check."""

import abc
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxops._core.autodiff.label import labels


class LibraryCall(abc.ABC):
    """A hashable note of one call, which its op leaves in the program with `label`."""

    @abc.abstractmethod
    def make_operands(self, make: Callable[..., Array]) -> tuple[Any, ...]:
        """Return operands for the call, each of them `make(name, shape, dtype)`."""

    @abc.abstractmethod
    def through_library(self, *operands: Any) -> Array:
        """Return the result. It must be differentiable in the float operands."""

    @abc.abstractmethod
    def through_xla(self, *operands: Any) -> Array:
        """Return the same by XLA's route."""


def library_calls_in(jaxpr: Any) -> list[LibraryCall]:
    """List the distinct library calls of a traced program, in order."""
    return list(dict.fromkeys(call for call, _ in labels(jaxpr, LibraryCall)))
