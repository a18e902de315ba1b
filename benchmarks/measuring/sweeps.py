"""Taking an op apart into its kernels, so that each can be timed alone."""

import jax

from benchmarks.workloads import Work
from jaxops._kernels.kernel import kernels_in


def kernels_alone(work: Work) -> list[Work]:
    """Return each kernel that `work` launches."""
    kernels = kernels_in(jax.jit(work.function).trace(*work.args).jaxpr)
    return [Work(kernel, tuple(kernel.operand_types)) for kernel in kernels]


def bytes_of(work: Work) -> int:
    """Return the bytes of the arguments and the results."""
    arrays = jax.tree.leaves((work.args, jax.eval_shape(lambda *a: work.function(*a), *work.args)))
    return sum(a.size * a.dtype.itemsize for a in arrays)
