"""Tracing one call so that it leaves no tracer, and later making the changes that it asked for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxops._tools.accelerate import keras_state, nnx_state
from jaxops._tools.accelerate.assignments import Watch, assign, mutable
from jaxops._tools.accelerate.recipes import Pieces, is_tracer


class TracedCall:
    """The function gets the arguments as they are, so its program has them as constants."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._watch = function, Watch(function, args, kwargs)
        self._arguments = args, kwargs
        self._nnx_states = nnx_state.changeable_here(self._watch.objects)

    @contextlib.contextmanager
    def lending_objects(self) -> Iterator[None]:
        """`trace` must be called in this block, which gives NNX's objects back to the caller."""
        try:
            yield
        finally:
            nnx_state.move_here(self._nnx_states)

    def trace(self, stand_ins: Callable[[], Any] | None = None) -> Any:
        """Return the call's program. With `stand_ins` for its arguments, it is only to be read."""

        def flat() -> list[Any]:
            nnx_state.move_here(self._nnx_states)
            args, kwargs = stand_ins() if stand_ins else self._arguments
            with keras_state.held_back_updates() as updates:
                try:
                    result = self._function(*args, **kwargs)
                finally:
                    changes = self._watch.taken_back(ignored=self._nnx_states)
            return self._taken_apart(result, changes, updates, will_finish=not stand_ins)

        flat.__name__ = getattr(self._function, "__name__", "function")
        leaves = Pieces(self._arguments, lambda value: isinstance(value, jax.Array)).parts
        masks = keras_state.masks_of(leaves)
        try:
            return jax.make_jaxpr(flat)()
        finally:
            keras_state.attach_masks(leaves, masks)  # Attention takes them off its inputs.

    def _taken_apart(self, result: Any, changes: Any, updates: Any, will_finish: bool) -> list[Any]:
        """Return the tracers, and keep how to put arrays in their places."""
        new = self._watch.new_objects([result, *(v for _, now in changes for v in now.values())])
        self._nnx_states += nnx_state.changeable_here(new)
        filled = self._watch.with_tracers(new)
        self._holders = [holder for holder, _ in changes + filled]
        self._variables = [variable for variable, _ in updates]
        outcome = Pieces(
            (result, [now for _, now in changes + filled], [value for _, value in updates]),
            is_tracer,
            kept={*map(id, self._watch.objects), *map(id, mutable(new))},
        )
        outputs = Pieces((outcome.parts, keras_state.masks_of(outcome.parts)), is_tracer)
        self._outcome, self._outputs = outcome.recipe, outputs.recipe
        for holder, now in filled if will_finish else ():
            assign(holder, now | {k: None for k, v in now.items() if outcome.holds_a_part(v)})
        return outputs.parts

    def finish(self, arrays: Sequence[Any]) -> Any:
        """Given the program's results, make the call's changes and return its result."""
        parts, masks = self._outputs(arrays)
        keras_state.attach_masks(parts, masks)
        result, contents, values = self._outcome(parts)
        for holder, items in zip(self._holders, contents, strict=True):
            assign(holder, items)
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        return result
