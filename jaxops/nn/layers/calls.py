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
from jaxops._ops.int8 import Calibrated
from jaxops._ops.int8_convolution import with_nans_of
from jaxops.nn.layers.parts import path_along, placed

Method = TypeVar("Method", bound=Callable[..., Any])


class LayerCall:
    """One call of a layer. `step` is the way to it from the layer that calls it."""

    def __init__(self, layer: Any, parent: "LayerCall | None", given_key: Any) -> None:
        self.parent, self.given_key, self.trace = parent, given_key, trace_state()
        self.output: Any = None
        self.counts: collections.Counter[str] = collections.Counter()
        self.key = given_key if _is_key(given_key) else None
        self.layer, self.step = placed(layer), ""
        self.is_stray = False
        """Whether this may be any of several layers that share one trace."""
        if parent is None:
            return
        is_same_trace = self.trace == parent.trace
        if parent.layer._inner is parent.layer:
            self.step = _step_to(layer)
        is_copy = not is_same_trace and self.step.startswith("<") and not self.layer._random_place
        self.is_stray = parent.is_stray or is_copy
        repeat = 0
        if given_key is None:
            # Inside an inner scan or jit, a key from outside would repeat on every step or call.
            self.key = parent.key if is_same_trace else None
            repeat = parent.counts[self.step]
            if not self.step:
                self.counts = parent.counts
        parent.counts[self.step] += is_same_trace  # JAX may skip an inner trace.
        if self.step and self.key is not None:
            place = zlib.crc32(f"{self.step} {repeat}".encode())
            self.key = jax.random.fold_in(self.key, np.uint32(place))

    @property
    def path(self) -> str:
        return f"{self.parent.path}.{self.step}".strip(".") if self.parent else ""


_current: contextvars.ContextVar[LayerCall | None] = contextvars.ContextVar("call", default=None)
_log: contextvars.ContextVar[list[LayerCall] | None] = contextvars.ContextVar("log", default=None)


def tracked(method: Method) -> Method:
    """Put a layer's method on the stack. It then always accepts `key=` and `axis_name=None`."""
    signature = inspect.signature(method)
    parameters = signature.parameters
    positional = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD][1:]
    position = positional.index("key") if "key" in positional else np.inf

    takes_axis = "axis_name" in parameters or any(
        p.kind == p.VAR_KEYWORD for p in parameters.values()
    )

    @functools.wraps(method)
    def run(self: Any, /, *args: Any, **keywords: Any) -> Any:
        given = args[int(position)] if len(args) > position else keywords.get("key")
        call = LayerCall(self, _current.get(), given)
        if not takes_axis and keywords.get("axis_name") is None:
            keywords.pop("axis_name", None)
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
            if method.__name__ == "__call__" and not isinstance(call.output, tuple | list):
                raise TypeError(
                    f"{type(self).__name__}: a layer's call must return the pair (y, state), got "
                    f"one {'array' if hasattr(call.output, 'shape') else 'value'}; return the "
                    "state too, or subclass nn.Stateless and define apply"
                )
        except Exception as error:
            if type(error) is TypeError and (why := _misfit(signature, self, *args, **keywords)):
                error.args = (
                    f"{type(self).__name__}: {why}; a layer is called as "
                    "y, state = layer(x, state, training=...), starting from layer.init_state()",
                )
            _name_the_layer(error, call)
            raise
        finally:
            _current.reset(token)
        if not is_in_a_call() and _has_fixed_ranges(self):
            # Once, since a check in each layer would cost a pass over every map.
            further = args[2:], {k: v for k, v in keywords.items() if k != "state"}
            return with_nans_of(args[:1], call.output[0], further), *call.output[1:]
        return call.output

    run.parameters = parameters  # type: ignore[attr-defined]
    return cast(Method, run)


def draws_nothing(method: Method) -> Method:
    """Mark a call that takes `key` only for the layers inside, so that alike ones share a trace."""
    method.may_draw = False  # type: ignore[attr-defined]
    return method


@contextlib.contextmanager
def logged_calls() -> Iterator[list[LayerCall]]:
    """Collect the calls made meanwhile, in the order in which they start."""
    token = _log.set(log := list[LayerCall]())
    try:
        yield log
    finally:
        _log.reset(token)


def is_logging() -> bool:
    return _log.get() is not None


def is_in_a_call() -> bool:
    """A call outside this trace does not count, since JAX may reuse the trace without it."""
    return (call := _current.get()) is not None and call.trace == trace_state()


def own_key() -> Array:
    """Return the key with which the running layer is to draw."""
    call = cast(LayerCall, _current.get())
    name = type(call.layer).__name__
    if call.is_stray and call.key is not None:
        raise ValueError(
            f"{name}: a mask follows from its layer's place, got a {name} that is made in the call "
            "of a layer under jit, scan or checkpoint, where alike layers would share it; keep it "
            "in a field, or add key=None to that layer's __call__"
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


def _has_fixed_ranges(layer: Any) -> bool:
    nodes = jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, Calibrated))
    return any(isinstance(node, Calibrated) for node in nodes)


def _step_to(layer: Any) -> str:
    if layer._random_place:
        return layer._random_place[1:]
    return f"<{type(layer).__name__}>" if layer._way is None else path_along(layer._way)


def _is_key(value: Any) -> bool:
    if not hasattr(value, "dtype"):
        return False
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return bool(value.shape == ())
    return bool(value.dtype == jnp.uint32 and value.shape in ((2,), (4,)))


def _misfit(signature: inspect.Signature, /, *args: Any, **keywords: Any) -> str | None:
    """Python's own message would name the base class that defines the method."""
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        return str(error)
    return None


def _name_the_layer(error: Exception, call: LayerCall) -> None:
    if hasattr(error, "layer_path") or not (path := call.path):
        return
    error.layer_path = path  # type: ignore[attr-defined]
    if type(error) in (ValueError, TypeError) and len(error.args) == 1:
        error.args = (f"{error} (in layer {path})",)
    else:
        error.add_note(f"in layer {path}")
