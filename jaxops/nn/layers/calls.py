"""The stack of layer calls in progress.

It lets an error name its layer's path, a key reach a layer through containers that know nothing of
keys, and `summary` see every output. It exists only while Python runs the model, so once under jit.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

Method = TypeVar("Method", bound=Callable[..., Any])

_trace_state = getattr(core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state  # type: ignore[attr-defined]
# Far from the small numbers with which a layer splits or folds the same key itself.
_FIRST_DRAW = 0x6A00_0000


@dataclasses.dataclass
class Call:
    layer: Any
    parent: "Call | None"
    given_key: Any
    keywords: dict[str, Any]
    output: Any = None

    def __post_init__(self) -> None:
        self.key = self.given_key if is_key(self.given_key) else None
        self._trace = None if self.key is None else _trace_state()
        self._draws = 0
        self._calls_of: collections.Counter[int] = collections.Counter()
        if self.parent:
            # One object may stand at several places in its parent.
            self._repeat = self.parent._calls_of[id(self.layer)]
            self.parent._calls_of[id(self.layer)] += 1
            # A layer may well hand its own key to all of the layers in it.
            if self.key is not None and self.key is self.parent.given_key:
                self.key = self.parent._draw()

    def next_key(self) -> Array | None:
        # Inside an inner scan or jit, a key from outside would repeat on every step or cached call.
        return None if self.key is None or self._trace != _trace_state() else self._draw()

    def _draw(self) -> Array:
        self._draws += 1
        return jax.random.fold_in(cast(Array, self.key), _FIRST_DRAW + self._draws)

    @property
    def step(self) -> str:
        """The way from the parent's layer to this one, or nothing where they are the same."""
        if not self.parent or self.parent.layer is self.layer or self.parent.layer._is_wrapper:
            return ""
        nodes = jax.tree.leaves_with_path(self.parent.layer, is_leaf=lambda n: n is self.layer)
        if places := [place for place, node in nodes if node is self.layer]:
            return jax.tree_util.keystr(places[self._repeat % len(places)])
        return f".<{type(self.layer).__name__}>"

    @property
    def path(self) -> str:
        return (self.parent.path + self.step).removeprefix(".") if self.parent else ""


_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)
_log: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar("log", default=None)


def tracked(method: Method) -> Method:
    """Put a layer's method on the stack. It then accepts `key=`, whether it names one or not."""
    if hasattr(method, "_is_tracked"):
        return method
    parameters = inspect.signature(method).parameters
    takes_key = "key" in parameters
    is_positional = takes_key and parameters["key"].kind != inspect.Parameter.KEYWORD_ONLY
    position = list(parameters).index("key") if is_positional else None

    @functools.wraps(method)
    def run(self: Any, /, *args: Any, **keywords: Any) -> Any:
        parent = _current.get()
        if position is not None and len(args) >= position:
            key = args[position - 1]
        else:
            key = keywords.get("key") if takes_key else keywords.pop("key", None)
            if key is None and parent:
                key = parent.next_key()
                if takes_key and key is not None:
                    keywords["key"] = key
        call = Call(self, parent, key, keywords)
        if (log := _log.get()) is not None:
            log.append(call)
        token = _current.set(call)
        try:
            step = call.step.removeprefix(".")
            with jax.named_scope(step) if step else contextlib.nullcontext():
                result = method(self, *args, **keywords)
        except Exception as error:
            _name_the_layer(error, call)
            raise
        finally:
            _current.reset(token)
        if log is not None:
            call.output = result
        return result

    run._is_tracked = True  # type: ignore[attr-defined]
    return cast(Method, run)


@contextlib.contextmanager
def logged_calls() -> Iterator[list[Call]]:
    """Collect the calls made meanwhile, in the order in which they start."""
    log: list[Call] = []
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)


def own_key() -> Array:
    """Return the key with which the running layer is to draw."""
    call = innermost = _current.get()
    assert innermost
    if innermost.key is not None:
        return cast(Array, innermost.key)
    while call and call.given_key is None:
        call = call.parent
    if call and call.key is not None:
        got, fix = "None", "pass key= on to layers under your own jit, scan, vmap or checkpoint"
    else:
        got, fix = (
            repr(call and call.given_key),
            "call the model with key=jax.random.fold_in(key, step)",
        )
    raise ValueError(
        f"{type(innermost.layer).__name__}: training needs one PRNG key, got {got}; {fix}"
    )


def is_logging() -> bool:
    return _log.get() is not None


def is_key(value: Any) -> bool:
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
