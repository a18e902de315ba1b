"""Running a built-in op's formula over large arrays, through XLA or as a kernel."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.barriers import barrier
from jaxops._core.compat import vary, varying_axes
from jaxops._core.sums import sum_together
from jaxops._kernels.choice import Choice
from jaxops._kernels.rules import KernelCall, KernelOptions

_BYTE = 8

Named = dict[str, Array]
Results = tuple[Named, Named]
"""What a formula returns: values to store for each element, and terms to sum for each channel."""

Gate = Array
"""Booleans that one sweep wrote for another to read. A kernel packs eight into a `uint8`."""


@dataclasses.dataclass(frozen=True)
class Formula:
    """A function with its options bound. Its name is that of its kernel."""

    function: Callable[..., Results]
    options: tuple[tuple[str, Any], ...]
    name: str

    @classmethod
    def of(cls, function: Callable[..., Results], **options: Any) -> "Formula":
        return cls(function, tuple(options.items()), function.__name__.lstrip("_"))

    def __call__(self, **operands: Array) -> Results:
        return self.function(**operands, **dict(self.options))


@dataclasses.dataclass(frozen=True)
class Sweeper:
    """Makes passes over the arrays of one call of one op."""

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
        """Apply `formula`, and return its results and the per-channel sums of its terms.

        `elements` broadcast to `shape`. Operands that are `None` are left out. A boolean result is
        a `Gate`. `second` says that the previous sweep read the same arrays.
        """
        axis, rank = self.channel_axis, len(shape)
        operands = {name: a for name, a in elements.items() if a is not None}
        tables = {name: a for name, a in (per_channel or {}).items() if a is not None}
        small = {name: along(a, axis or 0, rank) for name, a in tables.items()}
        small |= {name: a[..., None] for name, a in (per_row or {}).items()}
        if self.implementation == "xla" or 0 in shape:
            results, terms = formula(
                **{n: jnp.broadcast_to(a, shape) for n, a in operands.items()}, **small
            )
            return results, sum_together(terms, tuple(i for i in range(rank) if i != axis))

        # Kernels are channels-last. Next to a GPU convolution, which is too, the transposes vanish.
        def moved(a: Array) -> Array:
            a = lax.expand_dims(a, range(rank - a.ndim))
            return a if axis is None else jnp.moveaxis(a, axis, -1)

        def back(a: Array) -> Array:
            return a if axis is None else jnp.moveaxis(a, -1, axis)

        choice = self.implementation
        options = KernelOptions(self.op, formula.name, choice, choice == "pallas", None, second)
        results, sums = _as_kernel(
            formula, options, jax.tree.map(moved, operands | small), axis is not None
        )
        return jax.tree.map(back, results), sums

    def stored(self, arrays: Any) -> Any:
        """Make XLA write `arrays` and read them afresh, as a kernel would.

        Left alone, it stores float32 values that two sweeps have in common, which are cheaper to
        recompute, and recomputes chains of residual sums, which are cheaper to store.
        """
        return barrier(arrays) if self.implementation == "xla" else arrays


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Shape a per-channel vector to broadcast against arrays with channels on `axis`."""
    return jnp.expand_dims(vector, [i for i in range(ndim) if i != axis])


def _as_kernel(
    formula: Formula, options: KernelOptions, operands: Named, by_channel: bool
) -> Results:
    """Gates are packed into bits by cutting the last axis into rows of eight."""
    operands = vary(operands, varying_axes(operands))
    is_packed = {name: a.dtype == jnp.uint8 for name, a in operands.items()}
    shape = jnp.broadcast_shapes(*(a.shape for name, a in operands.items() if not is_packed[name]))

    def on_booleans(operands: Named) -> Results:
        return formula(**operands)

    types = {
        name: jax.ShapeDtypeStruct(shape, jnp.bool_ if is_packed[name] else a.dtype)
        for name, a in operands.items()
    }
    outputs = jax.eval_shape(on_booleans, types)
    writes_a_gate = any(like.dtype == jnp.bool_ for like in outputs[0].values())
    in_eights = any(is_packed.values()) or (writes_a_gate and _can_be_packed(operands, shape))
    if in_eights:
        operands = {
            name: a[..., None]
            if is_packed[name] or a.shape[-1] == 1
            else a.reshape(*a.shape[:-1], -1, _BYTE)
            for name, a in operands.items()
        }
    others = tuple(range(len(shape) - 1 if by_channel else len(shape) + in_eights))

    def function(*arrays: Array) -> list[Array]:
        named = dict(zip(operands, jnp.broadcast_arrays(*arrays), strict=True))
        results, terms = formula(
            **{n: _unpacked(a) if is_packed[n] else a for n, a in named.items()}
        )
        stored = {n: _packed(a) if in_eights and a.dtype == bool else a for n, a in results.items()}
        return jax.tree.leaves((stored, {name: a.sum(others) for name, a in terms.items()}))

    leaves = KernelCall(options, function, function)(*operands.values())
    results, sums = jax.tree.unflatten(jax.tree.structure(outputs), leaves)
    return (
        {name: a if a.dtype == jnp.uint8 else a.reshape(shape) for name, a in results.items()},
        {name: a.reshape(shape[-1:] if by_channel else ()) for name, a in sums.items()},
    )


def _can_be_packed(operands: Named, shape: tuple[int, ...]) -> bool:
    """Only a kernel over the flat array is fast on rows of eight, and it takes no value by row."""
    if not shape:
        return False
    sharding = jax.typeof(max(operands.values(), key=lambda a: a.size)).sharding
    devices = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[-1]))
    is_flat = all(a.shape == shape or a.size == a.shape[-1] for a in operands.values())
    return is_flat and shape[-1] % (devices * _BYTE) == 0


def _bits(like: Array) -> Array:
    return 1 << lax.broadcasted_iota(jnp.int32, like.shape, like.ndim - 1)


def _packed(gates: Array) -> Array:
    return jnp.where(gates, _bits(gates), 0).sum(-1, dtype=jnp.int32).astype(jnp.uint8)


def _unpacked(words: Array) -> Array:
    return words.astype(jnp.int32) & _bits(words) != 0
