"""A formula that works along rows, as a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxops._core.autodiff.cuda_only import require_cuda
from jaxops._core.settings import Implementation
from jaxops._kernels.kernel import launched
from jaxops._kernels.row_formula import RowFormula, Shape


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """One formula over (examples, rows, channels). It has no derivative of its own."""

    formula: RowFormula
    shape: Shape
    implementation: Implementation
    op: str = dataclasses.field(compare=False)

    def __call__(self, operands: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        if self.implementation == "pallas":
            operands = [require_cuda(operands[0], op=self.op), *operands[1:]]
        return self.launch(operands)

    def __repr__(self) -> str:
        parts = self.formula.operands
        dtypes = dict.fromkeys(str(p.dtype) for p in parts if p.by_row and p.by_channel)
        shape = self.shape[1:] if self.shape[0] == 1 else self.shape
        return f"{self.formula.name} on {shape} {', '.join(dtypes)}"

    def launch(self, operands: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        from jaxops._kernels.mosaic.row_sweeping import sweep_rows  # It loads Pallas.

        return launched(self, functools.partial(sweep_rows, self.formula, self.shape), [operands])

    def make_operands(self, make: Callable[..., Any]) -> list[Any]:
        """Return operands for the kernel, each of them `make(name, shape, dtype)`."""
        parts = enumerate(self.formula.operands)
        return [make(f"x{i}", part.shape_in(self.shape), part.dtype) for i, part in parts]
