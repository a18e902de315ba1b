"""A sweep along rows, over arrays of any size."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops._kernels.mosaic.launch import launch
from jaxops._kernels.mosaic.row_block import RowLaunch, in_memory
from jaxops._kernels.mosaic.row_tiling import RowTiling
from jaxops._kernels.mosaic.tiling import current_tuning
from jaxops._kernels.row_formula import Part, RowFormula, Shape


def sweep_rows(
    formula: RowFormula, shape: Shape, operands: Sequence[Array], *, interpret: bool = False
) -> tuple[list[Array], list[Array]]:
    """Apply `formula` to every row in one pass. Return its results, and its terms' sums.

    `shape` is (examples, rows, channels), with at least two channels. A sum is over the rows of
    each example.
    """
    tiling = RowTiling.of(formula, shape, current_tuning.value)
    examples, rows, channels = shape

    def flattened(a: Array, part: Part) -> Array:
        if part.by_row and rows < tiling.height:
            a = jnp.pad(a, ((0, 0), (0, tiling.height - rows), (0, 0)))
        return a.astype(in_memory(a.dtype)).reshape((-1, channels) if part.by_channel else -1)

    def result(a: Array, part: Part) -> Array:
        return a.reshape(examples, tiling.stored_rows, -1)[:, :rows].astype(part.dtype)

    def total(of_blocks: Array, part: Part) -> Array:
        if not part.by_channel:
            return of_blocks.reshape(examples, -1, 1).sum(1, keepdims=True)
        sums = of_blocks.reshape(examples, tiling.parts, -1).sum(1, keepdims=True)
        last = tiling.spans[-1]
        end = last.start + last.repeated
        if not last.repeated:
            return sums
        return jnp.concatenate([sums[..., :end], sums[..., end + last.repeated :]], axis=-1)

    inputs = list(map(flattened, operands, formula.operands))
    results, sums = launch(RowLaunch(formula, tiling, interpret), inputs)
    return list(map(result, results, formula.results)), list(map(total, sums, formula.terms))
