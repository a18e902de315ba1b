"""What a matcher of a pattern hands to the rewrite."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend import backend

from jaxops._kernels.choice import verdicts
from jaxops._kernels.recorded import default_device
from jaxops._tools.accelerate.dataflow import Arrays, Value
from jaxops._tools.accelerate.report import Mismatch

MEASURED_PLATFORMS = ("cpu", "cuda")


def default_platform() -> str:
    """Return that of the default device: "cuda" or "rocm" where JAX would say "gpu"."""
    device = default_device()
    names = (name for name, client in backend.backends().items() if client is device.client)
    return next(names, "cuda" if device.platform == "gpu" else str(device.platform))


def why_no_kernel_in(op: "Op") -> str | None:
    """Trace an op, and tell why its first choice fell on XLA, if it made one and it did."""
    log: list[str | None] = []
    token, inputs = verdicts.set(log), [*dict.fromkeys(op.inputs)]
    try:
        jax.make_jaxpr(lambda *a: op.run(dict(zip(inputs, a, strict=True))))(
            *(value.aval for value in inputs)
        )
    finally:
        verdicts.reset(token)
    return log[0] if log else None


def require_a_kernel_on_a_gpu(op: "Op") -> None:
    """For an op that XLA, on a GPU, runs no better than the user's own steps."""
    if default_platform() != "cpu" and (reason := why_no_kernel_in(op)):
        raise Mismatch(f"on a GPU it gains only as a kernel, and {reason}")


class Op(Protocol):
    """A replacement. Given the arrays of `inputs`, `run` returns those of `outputs`."""

    @property
    def name(self) -> str: ...
    @property
    def inputs(self) -> list[Value]: ...
    @property
    def outputs(self) -> list[Value]: ...
    def run(self, arrays: Arrays) -> list[Any]: ...


class Candidate(NamedTuple):
    """Something that looks like one of jaxops' ops, and so gets a line in the report."""

    what: str
    """The report's name for it, if it is left."""
    place: Value
    """The value whose equation says where it is."""
    read: Callable[[], Op]
    """Returns the replacement, or raises a `Mismatch` with the reason for leaving it."""
