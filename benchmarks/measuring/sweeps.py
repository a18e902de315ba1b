"""Taking an op apart into its kernels, so that each can be timed alone."""

from typing import Any

import jax
from jax import ShapeDtypeStruct

from benchmarks.workloads import Work
from jaxops import _kernels
from jaxops._kernels.kernel import launches_in


def kernels_alone(work: Work) -> list[Work]:
    """Return each kernel that `work` launches. It gets its booleans packed, as it would there."""

    def operand(_: str, shape: tuple[int, ...], dtype: Any) -> Any:
        plain = ShapeDtypeStruct(shape, dtype)
        return jax.eval_shape(_kernels.pack, plain) if plain.dtype == bool else plain

    def alone(kernel: Any) -> Work:
        operands = kernel.make_operands(operand)
        return Work(kernel.launch, operands if isinstance(operands, tuple) else (operands,))

    traced = jax.jit(work.function).trace(*work.args)
    return [alone(launch.kernel) for launch in launches_in(traced.jaxpr)]


def bytes_of(work: Work) -> int:
    """Return the bytes of the arguments and the results."""
    arrays = jax.tree.leaves((work.args, jax.eval_shape(lambda *a: work.function(*a), *work.args)))
    return sum(a.size * a.dtype.itemsize for a in arrays)
