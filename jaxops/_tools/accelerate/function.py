"""`accelerate`: from a Python function to its traced program and back."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import jax

from jaxops._core.leaves import Leaves
from jaxops._tools.accelerate.mutation import Snapshot, write_back
from jaxops._tools.accelerate.programs import rewritten
from jaxops._tools.accelerate.report import Finding, Report

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Accelerated(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def report(self, *args: P.args, **kwargs: P.kwargs) -> Report: ...


def accelerate(function: Callable[P, R]) -> Accelerated[P, R]:
    """Return `function` with jaxops' convolutions, pools and batch norms inside.

    It takes the same arguments and gives the same results and gradients, up to rounding, so
    differentiate and jit it as before. `function` is traced, as by `jax.jit`, and may use Flax,
    Keras, Equinox or plain JAX. Arguments and results that are not arrays stay as they are.
    Whatever does not match one of the ops exactly is left alone.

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

    @functools.wraps(function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        given = Leaves.of((args, kwargs))
        arrays, returned = _call(function, given, given.arrays, [])
        result, changes = returned.filled(arrays)
        write_back((args, kwargs), changes)
        return result

    def report(*args: Any, **kwargs: Any) -> Report:
        given, findings = Leaves.of((args, kwargs)), list[Finding]()
        jax.eval_shape(lambda arrays: _call(function, given, arrays, findings)[0], given.arrays)
        replaced = tuple(finding for finding in findings if finding.why is None)
        return Report(replaced, tuple(finding for finding in findings if finding.why))

    accelerated: Any = fast
    accelerated.report = report
    return accelerated


def _call(
    function: Callable[..., Any], given: Leaves, arrays: list[Any], findings: list[Finding]
) -> tuple[list[Any], Leaves]:
    """Return the arrays in the result and in the changes to the arguments, and where they go."""
    returned = []

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = copies = given.filled(arrays)
        before = Snapshot(copies)
        result = function(*args, **kwargs)
        leaves = Leaves.of((result, before.changes(copies)), jax.Array)
        returned.append(leaves.emptied())  # No tracer may outlive its trace.
        return leaves.arrays

    flat.__name__ = getattr(function, "__name__", flat.__name__)
    return rewritten(jax.make_jaxpr(flat)(*arrays), arrays, findings), returned[0]
