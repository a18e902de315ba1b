"""Taking an op apart into its sweeps, so that each can be timed alone."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax import ShapeDtypeStruct

import custom_kernels
from benchmarks.workloads import Work
from custom_kernels.formula import Formula
from jaxops._sweep.sweeper import Sweeper


class Sweep(NamedTuple):
    sweeper: Sweeper
    formula: Formula
    shape: tuple[int, ...]
    operands: tuple[Any, ...]

    @property
    def name(self) -> str:
        return self.formula.name

    def work(self, implementation: Any) -> Work:
        """Return the sweep alone. A kernel gets its booleans already packed, as it would."""
        sweeper = dataclasses.replace(self.sweeper, implementation=implementation)
        elements, *others = self.operands
        if implementation != "xla":
            elements = jax.tree.map(
                lambda a: jax.eval_shape(custom_kernels.pack, a) if a.dtype == bool else a, elements
            )
        return Work(lambda *a: sweeper(self.formula, self.shape, *a), (elements, *others))

    def useful_bytes(self) -> float:
        """Return the bytes of the operands and results, with a boolean as one bit."""
        work = self.work("xla")
        arrays = jax.tree.leaves((work.args, jax.eval_shape(work.function, *work.args)))
        return sum(a.size * (1 / 8 if a.dtype == bool else a.dtype.itemsize) for a in arrays)


def sweeps_of(work: Work) -> Iterator[Sweep]:
    """Yield the sweeps that tracing `work`, on the XLA path, comes across."""
    found: list[Sweep] = []
    run = Sweeper.__call__

    def record(
        sweeper: Sweeper,
        formula: Formula,
        shape: tuple[int, ...],
        elements: Any,
        per_channel: Any = None,
        per_row: Any = None,
        **options: Any,
    ) -> Any:
        types = tuple(
            {
                k: ShapeDtypeStruct(a.shape, a.dtype)
                for k, a in (named or {}).items()
                if a is not None
            }
            for named in (elements, per_channel, per_row)
        )
        found.append(Sweep(sweeper, formula, shape, types))
        return run(sweeper, formula, shape, elements, per_channel, per_row, **options)

    jax.clear_caches()
    with mock.patch.object(Sweeper, "__call__", record):
        jax.eval_shape(work.function, *work.args)
    # A forward sweep is traced for the value and then for the gradient, which is the one wanted.
    yield from {sweep.name: sweep for sweep in found}.values()
