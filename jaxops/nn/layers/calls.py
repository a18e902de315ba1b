"""The stack of layer calls in progress, which gives each call its path and its key.

It exists only while Python runs the model, so once under jit.
"""

import collections
import contextlib
import contextvars
import functools
import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.compat import trace_state
from jaxops.nn.layers.parts import parts, walk

Method = TypeVar("Method", bound=Callable[..., Any])


class Call:
    """One call of a layer. `step` is the way to it from the layer that calls it."""

    def __init__(self, layer: Any, parent: "Call | None", given_key: Any) -> None:
        self.parent, self.given_key, self.trace = parent, given_key, trace_state()
        self.output: Any = None
        self.counts: collections.Counter[str] = collections.Counter()
        self.key = given_key if _is_key(given_key) else None
        steps = parent.steps_to(layer, self.key is not None, self.trace) if parent else [""]
        self.step = steps[0] if len(steps) == 1 else f"<{type(layer).__name__}>"
        self.rivals: list[str] = steps if len(steps) > 1 else parent.rivals if parent else []
        if parent:
            self._derive_key(parent)
        placed = parts(layer)
        if len({id(part) for _, part in placed}) < len(placed):
            # One object stands at two places. It comes apart here, as it does under jit.
            placed = parts(layer := jax.tree.map(lambda leaf: leaf, layer))
        self.layer = layer
        self.steps = {id(part): jax.tree_util.keystr(place)[1:] for place, part in placed}

    def steps_to(self, layer: Any, has_key: bool, trace: Any) -> list[str]:
        """Return where `layer` may stand in this call's layer: nowhere if it was just made."""
        if layer is self.layer or self.layer._inner is not self.layer:
            return [""]
        if id(layer) in self.steps:
            return [self.steps[id(layer)]]
        alike = [(path, node) for path, node in walk(self.layer) if type(node) is type(layer)]
        if same := [path for path, node in alike if node is layer]:
            return same[:1]
        # checkpoint and jit hand their function a copy of a layer that is among its arguments.
        may_be_copy = has_key and (trace != self.trace or jax.tree.leaves(layer) or parts(layer))
        return [path for path, node in alike if may_be_copy and _form(node) == _form(layer)]

    def _derive_key(self, parent: "Call") -> None:
        repeat = 0
        if self.given_key is None:
            # Inside an inner scan or jit, a key from outside would repeat on every step or call.
            self.key = parent.key if self.trace == parent.trace else None
            repeat = parent.counts[self.step]
            if not self.step:
                self.counts = parent.counts
        parent.counts[self.step] += 1
        if self.step and self.key is not None:
            place = zlib.crc32(f"{self.step} {repeat}".encode())
            self.key = jax.random.fold_in(self.key, np.uint32(place))

    @property
    def path(self) -> str:
        return f"{self.parent.path}.{self.step}".strip(".") if self.parent else ""


_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)
_log: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar("log", default=None)


def tracked(method: Method) -> Method:
    """Put a layer's method on the stack. It then accepts `key=`, whether it names one or not."""
    parameters = inspect.signature(method).parameters
    positional = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD][1:]
    position = positional.index("key") if "key" in positional else np.inf

    @functools.wraps(method)
    def run(self: Any, /, *args: Any, **keywords: Any) -> Any:
        given = args[int(position)] if len(args) > position else keywords.get("key")
        call = Call(self, _current.get(), given)
        if "key" not in parameters:
            keywords.pop("key", None)
        elif call.key is not None and len(args) > position:
            args = tuple(call.key if i == position else arg for i, arg in enumerate(args))
        elif call.key is not None:
            keywords["key"] = call.key
        if (log := _log.get()) is not None:
            log.append(call)
        token = _current.set(call)
        try:
            with jax.named_scope(call.step) if call.step else contextlib.nullcontext():
                call.output = method(call.layer, *args, **keywords)
        except Exception as error:
            _name_the_layer(error, call)
            raise
        finally:
            _current.reset(token)
        return call.output

    run.parameters = parameters  # type: ignore[attr-defined]
    return cast(Method, run)


@contextlib.contextmanager
def logged_calls() -> Iterator[list[Call]]:
    """Collect the calls made meanwhile, in the order in which they start."""
    token = _log.set(log := list[Call]())
    try:
        yield log
    finally:
        _log.reset(token)


def is_logging() -> bool:
    return _log.get() is not None


def own_key() -> Array:
    """Return the key with which the running layer is to draw."""
    call = cast(Call, _current.get())
    name = type(call.layer).__name__
    if call.rivals:
        raise ValueError(
            f"{name}: a mask follows from its layer's place, got a copy of one of "
            f"{', '.join(call.rivals)}; let the function under jit or checkpoint close over the "
            "layer instead of taking it as an argument, and stack layers for a scan when you make "
            "the model"
        )
    if call.key is not None:
        return cast(Array, call.key)
    while call.parent and call.given_key is None:
        call = call.parent
    got, fix = call.given_key, "call the model with key=jax.random.fold_in(key, step)"
    if call.key is not None:
        got = None
        fix = (
            "pass key= on to layers under your own jit, scan, vmap or checkpoint, and where one "
            "runs several times, give each run jax.random.fold_in(key, i)"
        )
    raise ValueError(f"{name}: training needs one PRNG key, got {got!r}; {fix}")


def _form(layer: Any) -> Any:
    leaves, structure = jax.tree.flatten(layer)
    return structure, list(map(np.shape, leaves))


def _is_key(value: Any) -> bool:
    if not hasattr(value, "dtype"):
        return False
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return bool(value.shape == ())
    return bool(value.dtype == jnp.uint32 and value.shape in ((2,), (4,)))


def _name_the_layer(error: Exception, call: Call) -> None:
    if hasattr(error, "layer_path") or not (path := call.path):
        return
    error.layer_path = path  # type: ignore[attr-defined]
    if type(error) in (ValueError, TypeError) and len(error.args) == 1:
        error.args = (f"{error} (in layer {path})",)
    else:
        error.add_note(f"in layer {path}")
