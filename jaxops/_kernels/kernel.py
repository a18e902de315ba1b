"""A sweep as a kernel, with XLA's version of it standing in wherever it is differentiated."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff.label import label, labels
from jaxops._core.autodiff.mapping import mapped_with
from jaxops._core.autodiff.tangents import jvp_of_perturbed
from jaxops._core.autodiff.unsharded import require_unsharded
from jaxops._core.compat import vary, varying_axes
from jaxops._kernels.choice import Choice
from jaxops._kernels.formula import Formula, Named, Results
from jaxops._kernels.mosaic.bits import Bits, pack, unpack
from jaxops._kernels.xla import xla_sweep

OperandTypes = tuple[tuple[tuple[str, Any], ...], ...]
"""The names and dtypes of the elements, the per-channel values and the per-row values."""


def with_twin(
    launch: Callable[..., Any], twin: Callable[..., Any], choice: Choice
) -> Callable[..., Any]:
    """Return `launch`, with `twin` standing in where it is differentiated or finds no CUDA."""

    @jax.custom_jvp
    def run(*operands: Any) -> Any:
        if choice == "pallas_on_cuda":
            return lax.platform_dependent(*operands, cuda=launch, default=twin)
        return launch(*operands)

    run.defjvp(functools.partial(jvp_of_perturbed, twin), symbolic_zeros=True)
    return run


def launched(kernel: Any, sweep: Callable[..., Any], operands: Any) -> Any:
    """Return `sweep(*operands)`, marked as the work of `kernel` and typed as its operands are."""
    operands = jax.tree.map(functools.partial(require_unsharded, op=kernel.op), operands)
    outputs = sweep(*operands, interpret=kernel.implementation == "interpret")
    outputs = jax.tree.map(lambda a: label(a, _Output(kernel, a.size)), outputs)
    return vary(mapped_with(outputs, operands), varying_axes(operands))


def unpacked(arrays: dict[str, Any], shape: tuple[int, ...]) -> Named:
    """Unpack the booleans among the `arrays` of a kernel over `shape`."""
    return {name: unpack(a, shape) if isinstance(a, Bits) else a for name, a in arrays.items()}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One formula over channels-last arrays of one shape."""

    formula: Formula
    shape: tuple[int, ...]
    operand_types: OperandTypes
    second: bool
    implementation: Choice
    op: str = dataclasses.field(compare=False)

    def __call__(self, *operands: Any) -> Results:
        return with_twin(self.launch, self.twin, self.implementation)(*operands)

    def __repr__(self) -> str:
        dtypes = dict.fromkeys(str(t) for _, t in self.operand_types[0] if t != jnp.bool_)
        return f"{self.formula.name} on {self.shape} {', '.join(dtypes)}"

    def launch(self, *operands: Any) -> Any:
        from jaxops._kernels.mosaic.sweeping import sweep  # It loads Pallas.

        options: Any = {"shape": self.shape, "name": self.formula.name, "second": self.second}
        return launched(self, functools.partial(sweep, self.formula, **options), operands)

    def twin(self, elements: Any, *others: Named) -> Any:
        """Compute what `launch` does, packed booleans included, through XLA."""
        shape = self.shape
        results, sums = xla_sweep(
            self.formula, shape, len(shape) - 1, unpacked(elements, shape), *others
        )
        packed = _map_arrays(lambda a: pack(a) if a.dtype == bool else a, results)
        operands = (elements, others)
        return vary(mapped_with((packed, sums), operands), varying_axes(operands))

    def make_operands(self, make: Callable[..., Any]) -> tuple[dict[str, Any], ...]:
        """Return operands for the kernel, each of them `make(name, shape, dtype)`."""
        shapes = (self.shape, self.shape[-1:], self.shape[:-1])
        return tuple(
            {name: make(name, shape, dtype) for name, dtype in types}
            for types, shape in zip(self.operand_types, shapes, strict=True)
        )


class _Output(NamedTuple):
    kernel: Any
    size: int


class Launch(NamedTuple):
    kernel: Any
    """A `Kernel` or a `RowKernel`."""
    examples: int
    """How many examples vmap has folded into it."""

    def __str__(self) -> str:
        return f"{self.kernel}" + (f", mapped {self.examples} times" if self.examples > 1 else "")


def launches_in(jaxpr: Any) -> list[Launch]:
    """List the distinct kernel launches of a traced program, in order."""
    outputs = labels(jaxpr, _Output)
    found = (Launch(kernel, math.prod(shape) // size) for (kernel, size), shape in outputs)
    return [launch for launch in dict.fromkeys(found) if launch.examples]


def kernel_sweep(
    op: str,
    formula: Formula,
    shape: tuple[int, ...],
    axis: int | None,
    elements: dict[str, Any],
    per_channel: Named,
    per_row: Named,
    *,
    second: bool,
    implementation: Choice,
) -> Results:
    # Kernels are channels-last. Next to a GPU convolution, which is too, the transposes vanish.
    def to_kernel(a: Array) -> Array:
        a = jnp.broadcast_to(a, shape)
        return a.reshape(-1, 1) if axis is None else jnp.moveaxis(a, axis, -1)

    def from_kernel(a: Array) -> Array:
        return a.reshape(shape) if axis is None else jnp.moveaxis(a, -1, axis)

    operands = (_map_arrays(to_kernel, elements), per_channel, per_row)
    moved: tuple[int, ...] = (math.prod(shape), 1)
    if axis is not None:
        moved = (*shape[:axis], *shape[axis + 1 :], shape[axis])
    types = tuple(tuple((name, _dtype(a)) for name, a in named.items()) for named in operands)
    results, sums = Kernel(formula, moved, types, second, implementation, op)(*operands)
    return _map_arrays(from_kernel, results), sums


def _dtype(a: Any) -> Any:
    return jnp.dtype(bool) if isinstance(a, Bits) else a.dtype


def _map_arrays(function: Callable[[Array], Any], named: dict[str, Any]) -> dict[str, Any]:
    """Apply `function` to the arrays, and pass packed bits through."""
    return {name: function(a) if isinstance(a, Array) else a for name, a in named.items()}
