"""Taking an op apart into its sweeps, so that each can be timed alone."""

from typing import Any

import jax
from jax import ShapeDtypeStruct

import custom_kernels
from benchmarks.workloads import Work
from jaxops._sweep.kernel import Kernel, launches_in
from jaxops._sweep.sweeper import Sweeper


def sweeps_of(work: Work) -> list[Kernel]:
    """List the kernels that `work` launches."""
    traced = jax.jit(work.function).trace(*work.args)
    return [launch.kernel for launch in launches_in(traced.jaxpr)]


def alone(kernel: Kernel, implementation: Any) -> Work:
    """Return one sweep by itself. A kernel gets its booleans already packed, as it would."""

    def operand(_: str, shape: tuple[int, ...], dtype: Any) -> Any:
        plain = ShapeDtypeStruct(shape, dtype)
        is_packed = plain.dtype == bool and implementation != "xla"
        return jax.eval_shape(custom_kernels.pack, plain) if is_packed else plain

    sweeper = Sweeper(kernel.op, implementation, len(kernel.shape) - 1)
    return Work(
        lambda *operands: sweeper(kernel.formula, kernel.shape, *operands),
        kernel.make_operands(operand),
    )


def useful_bytes(kernel: Kernel) -> float:
    """Return the bytes of the operands and results, with a boolean as one bit."""
    work = alone(kernel, "xla")
    arrays = jax.tree.leaves((work.args, jax.eval_shape(work.function, *work.args)))
    return sum(a.size * (1 / 8 if a.dtype == bool else a.dtype.itemsize) for a in arrays)
