"""A kernel: one pass over some arrays, which applies a program and stores or sums its outputs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._core.dtypes import cast, widen
from jaxops._core.jaxprs import equations_in
from jaxops._kernels.choice import Choice
from jaxops._kernels.mosaic.tuning import Tuning, current_tuning
from jaxops._kernels.program import Axes, Program

REDUCERS: Mapping[str, Callable[..., Array]] = {
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
}


class ArraySpec(NamedTuple):
    """An operand or an output. Its array has the kernel's rank, with 1 where it does not vary."""

    dtype: Any
    axes: Axes
    summed: Axes = ()
    """Those of an output's axes over which it is added up, in float32."""
    is_iota: bool = False
    """It holds 0, 1, 2 and so on along the last axis, so it need not be read."""

    def type_in(self, shape: Sequence[int]) -> jax.ShapeDtypeStruct:
        stored = set(self.axes) - set(self.summed)
        sizes = [size if axis in stored else 1 for axis, size in enumerate(shape)]
        return jax.ShapeDtypeStruct(sizes, self.dtype)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Its program may reduce along a row, which is the last axis. It has no derivative."""

    name: str
    program: Program
    shape: tuple[int, ...]
    operands: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    implementation: Choice
    op: str = dataclasses.field(compare=False)
    in_place: tuple[int, int] | None = None
    """An operand, and the output that may be written over it."""
    backwards: bool = False
    """Start where the kernel before it ended, since that data may still be in the L2 cache."""
    rounds_products: bool = False
    """No product may be fused into an addition. The compilers might do that in only one of two
    places, and a value would then differ from the row's maximum that it is."""
    tuning: Tuning = dataclasses.field(default_factory=lambda: current_tuning.value)

    def __repr__(self) -> str:
        most = max(len(spec.axes) for spec in self.operands)
        dtypes = dict.fromkeys(str(spec.dtype) for spec in self.operands if len(spec.axes) == most)
        return f"{self.name} on {self.shape} {', '.join(dtypes)}"

    def __call__(self, *operands: Array) -> list[Array]:
        return _kernel_p.bind(*operands, kernel=self)

    @property
    def operand_types(self) -> list[jax.ShapeDtypeStruct]:
        return [spec.type_in(self.shape) for spec in self.operands]

    @property
    def output_types(self) -> list[jax.ShapeDtypeStruct]:
        return [spec.type_in(self.shape) for spec in self.outputs]

    def as_operands(self, arrays: Sequence[Array]) -> list[Array]:
        """Give arrays of the right sizes the operands' shapes and dtypes."""
        return list(map(retyped, arrays, self.operand_types))

    def as_outputs(self, arrays: Sequence[Array]) -> list[Array]:
        return list(map(retyped, arrays, self.output_types))

    @property
    def reduces(self) -> bool:
        return any(step.is_reduction for step in self.program.steps)

    def reshaped(self, shape: Sequence[int], origins: Sequence[int] | None = None) -> "Kernel":
        """Return it over another shape, each axis of which plays the part of its origin."""
        origins = range(len(shape)) if origins is None else origins

        def moved(spec: ArraySpec) -> ArraySpec:
            axes, summed = (
                tuple(axis for axis, origin in enumerate(origins) if origin in old)
                for old in (spec.axes, spec.summed)
            )
            return ArraySpec(spec.dtype, axes, summed, spec.is_iota and shape[-1] == self.shape[-1])

        operands, outputs = (tuple(map(moved, specs)) for specs in (self.operands, self.outputs))
        return dataclasses.replace(self, shape=tuple(shape), operands=operands, outputs=outputs)

    def with_float32_sums(self) -> "Kernel":
        """Return it for a caller that will add more to its sums."""
        wide = jnp.dtype(jnp.float32)
        outputs = tuple(spec._replace(dtype=wide) if spec.summed else spec for spec in self.outputs)
        return dataclasses.replace(self, outputs=outputs)

    def through_xla(
        self, *operands: Array, reducers: Mapping[str, Callable[..., Array]] = REDUCERS
    ) -> list[Array]:
        """Compute what the kernel does as ordinary JAX code."""

        def spread(reducer: Callable[..., Array], x: Array) -> Array:
            return jnp.broadcast_to(reducer(x, axis=-1, keepdims=True), self.shape).astype(x.dtype)

        def stored(values: Array, spec: ArraySpec) -> Array:
            own = values[tuple(slice(None if i in spec.axes else 1) for i in range(values.ndim))]
            total = widen(own).sum(spec.summed, keepdims=True) if spec.summed else own
            return cast(total, spec.dtype)

        outputs = self.program.run(
            [jnp.broadcast_to(a, self.shape) for a in operands],
            {name: functools.partial(spread, reducer) for name, reducer in reducers.items()},
        )
        return list(map(stored, outputs, self.outputs))


def retyped(array: Array, like: Any) -> Array:
    return cast(jnp.asarray(array), like.dtype).reshape(like.shape)


def kernels_in(jaxpr: Any) -> list[Kernel]:
    """List the distinct kernels of a traced program, in order."""
    found = (eqn.params["kernel"] for eqn in equations_in(jaxpr) if eqn.primitive is _kernel_p)
    return list(dict.fromkeys(found))


# A primitive, because only lowering knows the platform, and the shape on each device.
_kernel_p = Primitive("kernel")
_kernel_p.multiple_results = True


@_kernel_p.def_abstract_eval
def _output_types(*_: Any, kernel: Kernel) -> list[Any]:
    return [jax.core.ShapedArray(like.shape, like.dtype) for like in kernel.output_types]


@_kernel_p.def_impl
def _run_now(*operands: Array, kernel: Kernel) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(Kernel.__call__, static_argnums=0)(kernel, *operands)


def _lower(ctx: Any, *operands: Any, kernel: Kernel, is_cuda: bool) -> Any:
    if kernel.implementation == "pallas" and not is_cuda:
        raise ValueError(
            f"{kernel.op}: implementation='pallas' needs an NVIDIA GPU, but the program is "
            f"compiled for {', '.join(ctx.module_context.platforms)}; use implementation="
            '"interpret" to run the same kernel here, or use implementation="xla" or leave it unset'
        )
    run: Callable[..., list[Array]] = kernel.through_xla
    if is_cuda or kernel.implementation == "interpret":
        from jaxops._kernels.mosaic.arranging import run_on_gpu  # It loads Pallas.

        run = functools.partial(run_on_gpu, kernel)
    # Without the axes of a `shard_map` that they vary over, which mean nothing on one device.
    types = [jax.core.ShapedArray(like.shape, like.dtype) for like in ctx.avals_in]
    return mlir.lower_fun(run, multiple_results=True)(ctx.replace(avals_in=types), *operands)


mlir.register_lowering(_kernel_p, functools.partial(_lower, is_cuda=False))
mlir.register_lowering(_kernel_p, functools.partial(_lower, is_cuda=True), platform="cuda")
