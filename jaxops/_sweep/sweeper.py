"""Running a per-element formula over large arrays, through XLA or through a kernel."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import custom_kernels
from custom_kernels.formula import Formula, Gate, Named, Results
from jaxops._autodiff.cuda_only import require_cuda
from jaxops._autodiff.tangents import jvp_of_perturbed
from jaxops._compat import vary, varying_axes
from jaxops._sweep.choice import Choice
from jaxops._sweep.sums import sum_together


@dataclasses.dataclass(frozen=True)
class Sweeper:
    """A `Sweep` over the arrays of one call of one op."""

    op: str
    implementation: Choice
    channel_axis: int | None
    """Non-negative, or `None` for arrays without channels."""

    def __call__(
        self,
        formula: Formula,
        shape: tuple[int, ...],
        elements: Mapping[str, Gate | None],
        per_channel: Mapping[str, Array | None] | None = None,
        per_row: Named | None = None,
        *,
        second: bool = False,
    ) -> Results:
        operands = (_present(elements), _present(per_channel or {}), per_row or {})
        if self.implementation == "xla" or 0 in shape:
            return _xla_sweep(formula, shape, self.channel_axis, *operands)
        if self.implementation == "pallas":
            name = next(name for name, a in operands[0].items() if isinstance(a, Array))
            operands[0][name] = require_cuda(operands[0][name], op=self.op)
        return self._kernel_sweep(formula, shape, second, *operands)

    def stored(self, arrays: Any) -> Any:
        """Make XLA write `arrays` and read them afresh, as a kernel would.

        Left alone, it stores float32 values that two sweeps have in common, which are cheaper to
        recompute, and recomputes chains of residual sums, which are cheaper to store.
        """
        return lax.optimization_barrier(arrays) if self.implementation == "xla" else arrays

    def _kernel_sweep(
        self, formula: Formula, shape: tuple[int, ...], second: bool, elements: Any, *others: Named
    ) -> Results:
        # Kernels are channels-last. Next to a GPU convolution, which is too, the transposes vanish.
        axis = self.channel_axis

        def to_kernel(a: Array) -> Array:
            a = jnp.broadcast_to(a, shape)
            return a.reshape(-1, 1) if axis is None else jnp.moveaxis(a, axis, -1)

        def from_kernel(a: Array) -> Array:
            return a.reshape(shape) if axis is None else jnp.moveaxis(a, -1, axis)

        elements = _map_arrays(to_kernel, elements)
        if axis is None:
            moved = (math.prod(shape), 1)
        else:
            moved = (*shape[:axis], *shape[axis + 1 :], shape[axis])
        kernel = _kernel(formula, moved, self.implementation, second)
        results, sums = kernel(elements, *others)
        return _map_arrays(from_kernel, results), sums


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Shape a per-channel vector to broadcast against arrays with channels on `axis`."""
    return jnp.expand_dims(vector, [i for i in range(ndim) if i != axis])


def _xla_sweep(
    formula: Formula,
    shape: tuple[int, ...],
    axis: int | None,
    elements: Named,
    per_channel: Named,
    per_row: Named,
) -> Results:
    results, terms = formula(
        **{name: jnp.broadcast_to(a, shape) for name, a in elements.items()},
        **{name: along(a, axis or 0, len(shape)) for name, a in per_channel.items()},
        **{name: a[..., None] for name, a in per_row.items()},
    )
    others = tuple(i for i in range(len(shape)) if i != axis)
    return results, sum_together(terms, others)


def _kernel(
    formula: Formula, shape: tuple[int, ...], implementation: Choice, second: bool
) -> Callable[..., Results]:
    """Return the kernel, with XLA's version of it standing in wherever it is differentiated."""
    from custom_kernels.mosaic.sweeping import sweep  # It loads Pallas.

    def twin(elements: Any, *others: Named) -> Any:
        plain = {
            name: custom_kernels.unpack(a, shape) if isinstance(a, custom_kernels.Bits) else a
            for name, a in elements.items()
        }
        results, sums = _xla_sweep(formula, shape, len(shape) - 1, plain, *others)
        packed = _map_arrays(lambda a: custom_kernels.pack(a) if a.dtype == bool else a, results)
        operands = (elements, others)
        outputs = jax.tree.map(lambda a: _mapped_with(operands, a), (packed, sums))
        return vary(outputs, varying_axes(operands))

    def launch(*operands: Any) -> Any:
        outputs = sweep(
            formula,
            *operands,
            shape=shape,
            name=formula.name,
            second=second,
            interpret=implementation == "interpret",
        )
        # Only the unpacked tails of booleans do not come out of the kernel.
        outputs = jax.tree.map(
            lambda a: _mapped_with(operands, a) if a.dtype == bool else a, outputs
        )
        return vary(outputs, varying_axes(operands))

    @jax.custom_jvp
    def kernel(*operands: Any) -> Any:
        if implementation == "pallas_on_cuda":
            return lax.platform_dependent(*operands, cuda=launch, default=twin)
        return launch(*operands)

    kernel.defjvp(functools.partial(jvp_of_perturbed, twin), symbolic_zeros=True)
    return kernel


def _mapped_with(operands: Any, result: Array) -> Array:
    """Have vmap map `result` if it maps any operand, as it does for a kernel's outputs.

    A `custom_jvp` whose function and rule disagree about that goes wrong without an error.
    """
    nothing = [a.ravel()[:0].astype(bool) for a in jax.tree.leaves(operands)]
    return jnp.where(jnp.concatenate(nothing).all(), result, jnp.zeros_like(result))


def _present(operands: Mapping[str, Any]) -> dict[str, Any]:
    return {name: a for name, a in operands.items() if a is not None}


def _map_arrays(function: Callable[[Array], Any], named: dict[str, Any]) -> dict[str, Any]:
    """Apply `function` to the arrays, and pass packed bits through."""
    return {name: function(a) if isinstance(a, Array) else a for name, a in named.items()}
