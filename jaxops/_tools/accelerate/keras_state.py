"""Carrying what Keras keeps beside a call's arguments and results: variables and masks."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxops._core.compat import trace_state

_MASKABLE = {"float16", "bfloat16", "float32", "float64", "int32", "int64"}


def _keras() -> Any:
    keras: Any = sys.modules.get("keras")
    return keras if keras is not None and keras.backend.backend() == "jax" else None


@contextlib.contextmanager
def held_back_updates() -> Iterator[list[tuple[Any, Any]]]:
    """List the assignments to Keras' variables, as pairs of a variable and a value, unmade."""
    keras = _keras()
    if keras is None:
        yield []
        return
    updates: list[tuple[Any, Any]] = []
    try:
        with _scope_type(keras)(updates):
            yield updates
    finally:
        # Keras fills in the variables that were made in a scope as the outermost one ends.
        with jax.ensure_compile_time_eval(), keras.StatelessScope():
            pass


@functools.cache
def _scope_type(keras: Any) -> Any:
    class Scope(keras.StatelessScope):
        def __init__(self, updates: list[tuple[Any, Any]]) -> None:
            super().__init__(collect_losses=True, initialize_variables=False)
            self.updates, self.level = updates, trace_state()
            self.inner: list[tuple[Any, tuple[Any, Any]]] = []

        def add_update(self, update: tuple[Any, Any]) -> None:
            # Keras forgets what an RNN's cell assigns in its loop, such as a dropout's seed.
            if trace_state() == self.level:
                self.updates.append(update)
            else:
                self.inner.append((trace_state(), update))

        def get_current_value(self, variable: Any) -> Any:
            here = [update for level, update in self.inner if level == trace_state()]
            for other, value in reversed(self.updates + here):
                if other is variable:
                    return value
            self.__exit__()  # The value may be that of a scope further out, as it is in `fit`.
            try:
                return variable.value
            finally:
                self.__enter__()

        def add_loss(self, loss: Any) -> None:
            raise TypeError(
                "accelerate: a Keras layer adds to its `losses`, through add_loss or an "
                "activity_regularizer, and those cannot be carried out of the function; accelerate "
                "the outermost model's stateless_call instead, which returns them"
            )

    return Scope


def masks_of(values: Sequence[Any]) -> list[Any]:
    """Return each value's Keras mask, or `None`."""
    keras = _keras()
    arrays = [a for a in values if keras and isinstance(a, jax.Array) and a.dtype.name in _MASKABLE]
    seen: list[Any] = []
    if arrays:
        _mask_layer(keras)(seen.extend, None)(arrays)
    masks = dict(zip(map(id, arrays), seen, strict=True))
    return [masks.get(id(value)) for value in values]


def attach_masks(values: Sequence[Any], masks: Sequence[Any]) -> None:
    for value, mask in zip(values, masks, strict=True):
        if mask is not None:
            _mask_layer(_keras())(lambda _: None, mask)(value)


@functools.cache
def _mask_layer(keras: Any) -> Any:
    """Keras shows masks to a layer's `call`, and takes them from its `compute_mask`."""

    class Masks(keras.Layer):
        def __init__(self, receive: Any, mask: Any) -> None:
            super().__init__(name="jaxops_masks", autocast=False)
            self.receive, self.mask, self.built = receive, mask, True

        def call(self, inputs: Any, mask: Any = None) -> Any:
            self.receive(mask)
            return inputs

        def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
            return self.mask

    return Masks
