"""Running an elementwise kernel over the flat array, with 16 neighbouring bytes for each thread.

So many rows are folded into one that it is a whole number of tiles. A block that walks down the
folded rows sees the same channel in each register, and so keeps its values and its sums there.

For example, (4096, 96) in bfloat16 folds 32 rows into 3 tiles, and runs as (128, 3, 128, 8): folded
rows, columns of tiles, threads, and a thread's elements.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._kernels.kernel import Kernel
from jaxops._kernels.mosaic.launch import launch
from jaxops._kernels.mosaic.tiling import Tiling, vector_length
from jaxops._kernels.mosaic.tuning import MOST_INDEX, THREADS

_LEAST_FOLDS = 16  # With fewer, the repeated values for each channel are a large part of the data.


def run_flat(kernel: Kernel, operands: list[Array]) -> list[Array] | None:
    """Return the outputs, in any shape, or `None` for a kernel that does not suit this layout."""
    if (grouped := _in_groups(kernel)) is None:
        return None
    *examples, rows, channels, group = grouped.shape
    row, channel = len(examples), len(examples) + 1
    vector = group if group > 1 else vector_length(grouped)
    tile = THREADS * vector // group  # In channels.
    fold = tile // math.gcd(tile, channels)
    folds, left = divmod(rows, fold)
    specs = grouped.operands + grouped.outputs
    if (
        any(row in spec.axes and channel not in spec.axes for spec in specs)
        or any(spec.summed and row not in spec.summed for spec in specs)
        or (fold > 1 and folds < _LEAST_FOLDS)
        or (examples and group == 1)  # Each would have its own tile of sums in every block.
        or (left and (examples or kernel.in_place or math.prod(kernel.shape) > MOST_INDEX))
    ):
        return None

    grouped = grouped.with_float32_sums() if fold > 1 else grouped
    operands, columns = grouped.as_operands(operands), fold * channels // tile
    folded = grouped.reshaped(
        [*examples, folds, columns, THREADS, vector],
        [*range(channel), channel, channel, channel + (group > 1)],
    )
    period = max(1, THREADS * channels // tile) if columns == 1 and fold > 1 else None
    tiling = Tiling(
        folded, channel + 1, row, lanes=1, vector=vector, holds_rows=True, period=period
    )
    by_channel = (channel in spec.axes and row not in spec.axes for spec in grouped.operands)
    tables = [i for i, flag in enumerate(by_channel) if flag and fold > 1]
    arrays = [jnp.repeat(a, fold, row) if i in tables else a for i, a in enumerate(operands)]
    outputs = launch(tiling, arrays, tables, grouped.output_types)

    for i, (spec, like) in enumerate(zip(grouped.outputs, grouped.output_types, strict=True)):
        if spec.summed:  # Each of the rows in a fold has its own sums.
            outputs[i] = outputs[i].reshape(*like.shape[:row], -1, *like.shape[channel:]).sum(row)
    outputs = grouped.as_outputs(outputs)
    return _with_last_rows(grouped, left, operands, outputs) if left else outputs


def _in_groups(kernel: Kernel) -> Kernel | None:
    """Return it over (..., rows, channels, group), where a group stays with one thread.

    A group is eight elements whose booleans share a byte, or else one element.
    """
    *leading, last = kernel.shape
    axes = list(range(len(kernel.shape)))
    by_row = (spec.axes and axes[-1] not in spec.axes for spec in kernel.operands + kernel.outputs)
    if last == 8 and (kernel.reduces or any(by_row)):
        return kernel if len(leading) > 1 else kernel.reshaped([*leading, 1, 8], [0, 0, 1])
    if kernel.reduces:
        return None
    if leading == [1]:  # It has no channels.
        return kernel.reshaped([last, 1, 1], [1, 1, 1])
    return kernel.reshaped([*kernel.shape, 1], [*axes, axes[-1]])


def _with_last_rows(
    kernel: Kernel, count: int, operands: list[Array], outputs: list[Array]
) -> list[Array]:
    """Let XLA write the rows that fill no fold, in place. To pad would copy the arrays."""
    start = kernel.shape[0] - count
    tails = kernel.reshaped([count, *kernel.shape[1:]]).through_xla(
        *(a[start:] if len(a) > 1 else a for a in operands)
    )
    # Without a barrier, the next kernel's last rows would be read from before this, out of a copy.
    return [
        a + tail
        if spec.summed
        else lax.optimization_barrier(lax.dynamic_update_slice_in_dim(a, tail, start, 0))
        for a, tail, spec in zip(outputs, tails, kernel.outputs, strict=True)
    ]
