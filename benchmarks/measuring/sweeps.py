"""Taking an op apart into its sweeps, so that each can be timed alone."""

import dataclasses
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct

import jaxops
from benchmarks.workloads import Function, Shape, Work, forward_and_backward
from jaxops import _kernels
from jaxops._kernels.kernel import Kernel, launches_in
from jaxops._kernels.rows import RowKernel
from jaxops._kernels.sweeper import Sweeper


def folded_norm(shape: Shape, dtype: Any, implementation: Any) -> Work:
    """Return the end of a ResNet block whose output has `shape`, with its norm folded."""
    channels, inputs = shape[-1], shape[-1] // 4

    def function(x: Array, w: Array, scale: Array, residual: Array) -> Array:
        stats = jaxops.RunningStats.init(channels)
        options: Any = {"activation": "relu", "implementation": implementation}
        with jaxops.default_implementation("xla-folded"):
            return jaxops.conv_batch_norm(
                x, w, scale, scale, stats, training=True, residual=residual, **options
            )[0]

    x, y = ShapeDtypeStruct((*shape[:-1], inputs), dtype), ShapeDtypeStruct(shape, dtype)
    w, scale = (ShapeDtypeStruct(s, "float32") for s in [(1, 1, inputs, channels), (channels,)])
    return Work(forward_and_backward(function), (y, x, w, scale, y))


def sweeps_of(work: Work) -> list[Kernel | RowKernel]:
    """List the kernels that `work` launches."""
    traced = jax.jit(work.function).trace(*work.args)
    return [launch.kernel for launch in launches_in(traced.jaxpr)]


def alone(kernel: Kernel | RowKernel, implementation: Any) -> Work:
    """Return one sweep by itself. A kernel gets its booleans already packed, as it would."""

    def operand(_: str, shape: tuple[int, ...], dtype: Any) -> Any:
        plain = ShapeDtypeStruct(shape, dtype)
        is_packed = plain.dtype == bool and implementation != "xla"
        return jax.eval_shape(_kernels.pack, plain) if is_packed else plain

    if isinstance(kernel, RowKernel):
        return Work(_along_rows(kernel, implementation), (kernel.make_operands(operand),))
    sweeper = Sweeper(kernel.op, implementation, len(kernel.shape) - 1)
    return Work(
        lambda *operands: sweeper(kernel.formula, kernel.shape, *operands),
        kernel.make_operands(operand),
    )


def _along_rows(kernel: RowKernel, implementation: Any) -> Function:
    def through_xla(operands: list[Array]) -> Any:
        results, terms = kernel.formula.through_xla(kernel.shape, operands)
        return results, [term.sum(1, keepdims=True) for term in terms]

    if implementation == "xla":
        return through_xla
    return dataclasses.replace(kernel, implementation=implementation)


def useful_bytes(kernel: Kernel | RowKernel) -> float:
    """Return the bytes of the operands and results, with a boolean as one bit."""
    work = alone(kernel, "xla")
    arrays = jax.tree.leaves((work.args, jax.eval_shape(work.function, *work.args)))
    return sum(a.size * (1 / 8 if a.dtype == bool else a.dtype.itemsize) for a in arrays)
