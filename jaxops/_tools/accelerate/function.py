"""`accelerate`: from a Python function to its traced program and back."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import numpy as np

from jaxops._core.jaxprs import trace_with_any_named_axes
from jaxops._core.settings import current_default, is_plain
from jaxops._tools.accelerate.matching import MEASURED_PLATFORMS, default_platform
from jaxops._tools.accelerate.programs import Rewrite
from jaxops._tools.accelerate.recipes import Pieces
from jaxops._tools.accelerate.report import Finding, Report, asks_about_kernels, report_of
from jaxops._tools.accelerate.tracing import TracedCall

P = ParamSpec("P")
R = TypeVar("R")


def accelerate(function: Callable[P, R]) -> "Accelerated[P, R]":
    """Return `function` with jaxops' convolutions, pools, norms, attention and losses inside.

    It takes the same arguments and gives the same results and gradients, up to rounding, so
    differentiate and jit it as before. `function` is traced, as by `jax.jit`, and may use Flax,
    Keras, Equinox or plain JAX. Its Python runs once for each call, and the arrays that it stores
    in its arguments or in objects that it closes over are carried over. Whatever does not match one
    of the ops exactly is left alone, and so is a whole program for any platform but a CPU or an
    NVIDIA GPU.

    The result's `report(*args, **kwargs)` gives a `Report` of that call, without running it.
    Arrays may be given there as `jax.ShapeDtypeStruct`.

    >>> def layer(x, w):
    ...     y = jax.lax.conv(x, w, (1, 1), "SAME")
    ...     mean, var = y.mean((0, 2, 3), keepdims=True), y.var((0, 2, 3), keepdims=True)
    ...     return jax.nn.relu((y - mean) * jax.lax.rsqrt(var + 1e-5))
    >>> print(jaxops.accelerate(layer).report(jnp.ones((2, 3, 8, 8)), jnp.ones((4, 3, 3, 3))))
    replaced 1
      1 x conv_batch_norm + relu
    left 0
    """
    if not callable(function):
        raise TypeError(f"accelerate: function must be callable, got {type(function).__name__}")
    return Accelerated(function)


class Accelerated(Generic[P, R]):
    """What `accelerate` returns. It binds and pickles as its function does."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if _why_left_whole():
            return self.__wrapped__(*args, **kwargs)
        call = TracedCall(self.__wrapped__, args, kwargs)
        with call.lending_objects():
            program = call.trace()
        result: R = call.finish(Rewrite.outermost(program).run())
        return result

    def report(self, /, *args: P.args, **kwargs: P.kwargs) -> Report:
        """Say what this call would replace and leave, without running it."""
        if why := _why_left_whole():
            return Report((), (Finding("everything", "the top level", why),))
        kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
        given = Pieces((args, kwargs), lambda value: isinstance(value, kinds))
        call = TracedCall(self.__wrapped__, args, kwargs)
        findings: list[Finding] = []

        def plan(*arrays: Any) -> None:
            program = call.trace(lambda: given.recipe(arrays))
            findings.extend(Rewrite.outermost(program).findings)

        expects_kernels = (
            default_platform() != "cpu" or current_default.value.implementation != "xla"
        )
        with call.lending_objects(), asks_about_kernels(expects_kernels):
            trace_with_any_named_axes(plan, given.parts)
        return report_of(findings)

    def __get__(self, instance: Any, owner: type | None = None) -> "Accelerated[..., R]":
        bind = getattr(type(self.__wrapped__), "__get__", None)
        if instance is None or bind is None:
            return self
        return Accelerated(bind(self.__wrapped__, instance, owner))

    def __reduce__(self) -> Any:
        # A decorated function has given up its name, under which pickle would look for it.
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(self.__module__)
        found = functools.reduce(lambda o, part: getattr(o, part, None), name.split("."), module)
        return name if found is self else (accelerate, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"accelerate({self.__wrapped__!r})"


def _why_left_whole() -> str | None:
    if is_plain():
        return 'the default implementation is "plain", which asks for standard operations'
    if (platform := default_platform()) not in MEASURED_PLATFORMS:
        return f"jaxops is not known to be as fast as plain JAX on {platform}"
    return None
