"""Tracing one call so that it leaves no mark, and later giving it the effects that it asked for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxops._tools.accelerate import keras_state
from jaxops._tools.accelerate.assignments import Watch, assign, contents, name_of_a_tracer
from jaxops._tools.accelerate.nnx_state import NnxState, is_nnx_object
from jaxops._tools.accelerate.recipes import Pieces, is_tracer


@contextlib.contextmanager
def traced(function: Callable[..., Any], args: Any, kwargs: Any) -> Iterator["TracedCall"]:
    given = Pieces((function, args, kwargs), is_nnx_object)
    with contextlib.ExitStack() as stack:
        yield TracedCall(given, stack, getattr(function, "__name__", "function"))


class TracedCall:
    """The function gets the arguments as they are, so its program has them as constants."""

    def __init__(self, given: Pieces, stack: contextlib.ExitStack, name: str) -> None:
        self._nnx = NnxState(given.parts) if given.parts else None
        if self._nnx:
            stack.enter_context(self._nnx.crossing())
        self.can_run_again = True
        """False if the call changed an object in a way that cannot be taken back."""
        self.refusal: str | None = None
        """Why its result cannot be built from the program's."""

        def flat() -> list[Any]:
            with keras_state.held_back_updates() as updates:
                return self._call(given, updates)

        flat.__name__ = name
        masks = keras_state.masks_of(given.leaves)
        try:
            self.program = jax.make_jaxpr(flat)()
        finally:
            keras_state.attach_masks(given.leaves, masks)  # Attention takes them off its inputs.

    def _call(self, given: Pieces, updates: list[Any]) -> list[Any]:
        nnx = self._nnx
        copies = nnx.copies() if nnx else []
        before = nnx and nnx.snapshot(copies)
        built = given.recipe.every_step(copies)
        function, args, kwargs = built[-1]
        watch = Watch(built[-1], skipped=copies)
        try:
            result = function(*args, **kwargs)
        finally:
            assignments = watch.taken_back()
        self.can_run_again = not watch.has_lasting_changes

        originals = watch.objects | dict(zip(map(id, built), given.sources, strict=True))
        outcome = Pieces(
            (result, assignments, updates),
            lambda value: is_tracer(value) or bool(nnx and is_nnx_object(value)),
            originals,
        )
        self.refusal = next(filter(None, map(_refusal, outcome.leaves)), None)
        tracers = [part if is_tracer(part) else None for part in outcome.parts]
        returned = [part for part in outcome.parts if not is_tracer(part)]
        changes = nnx and nnx.changes(copies, before, returned)
        outputs = Pieces((tracers, keras_state.masks_of(tracers), changes), is_tracer)
        self._outcome, self._outputs = outcome.recipe, outputs.recipe
        return outputs.parts

    def finish(self, arrays: Sequence[Any]) -> Any:
        """Given the program's results, make the call's changes and return its result."""
        parts, masks, changes = self._outputs(arrays)
        keras_state.attach_masks(parts, masks)
        returned = iter(self._nnx.apply(*changes) if self._nnx else [])
        result, assignments, updates = self._outcome(
            [next(returned) if part is None else part for part in parts]
        )
        for holder, items in assignments:
            assign(holder, items)
        for variable, value in updates:
            variable.assign(value)
        return result


def _refusal(leaf: Any) -> str | None:
    if (name := name_of_a_tracer(contents(leaf))) is None:
        return None
    kind = type(leaf).__name__
    return (
        f"accelerate: the function returns or stores a {kind} with an array in {name!r}, but a "
        f"{kind} is not a pytree; use a dict or a NamedTuple, or register it with jax.tree_util"
    )
