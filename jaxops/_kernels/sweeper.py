"""Running a per-element formula over large arrays, through XLA or through a kernel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array

from jaxops._core.autodiff.cuda_only import require_cuda
from jaxops._core.barriers import barrier
from jaxops._kernels.choice import Choice
from jaxops._kernels.formula import Formula, Gate, Named, Results
from jaxops._kernels.kernel import kernel_sweep
from jaxops._kernels.xla import along, xla_sweep

__all__ = ["Sweeper", "along"]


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
            return xla_sweep(formula, shape, self.channel_axis, *operands)
        if self.implementation == "pallas":
            name = next(name for name, a in operands[0].items() if isinstance(a, Array))
            operands[0][name] = require_cuda(operands[0][name], op=self.op)
        return kernel_sweep(
            self.op,
            formula,
            shape,
            self.channel_axis,
            *operands,
            second=second,
            implementation=self.implementation,
        )

    def stored(self, arrays: Any) -> Any:
        """Make XLA write `arrays` and read them afresh, as a kernel would.

        Left alone, it stores float32 values that two sweeps have in common, which are cheaper to
        recompute, and recomputes chains of residual sums, which are cheaper to store.
        """
        return barrier(arrays) if self.implementation == "xla" else arrays


def _present(operands: Mapping[str, Any]) -> dict[str, Any]:
    return {name: a for name, a in operands.items() if a is not None}
