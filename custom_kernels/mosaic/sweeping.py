"""A sweep over arrays of any shape: the kernel takes the whole tiles, and XLA the rest."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from custom_kernels.mosaic.bits import Bits, pack
from custom_kernels.mosaic.block import Formula, Inputs, Plan
from custom_kernels.mosaic.launch import formula_types, launch
from custom_kernels.mosaic.tiling import TILE, Tiling, current_tuning

# A tile holds so many shorter rows that selecting among them costs more than a broadcast.
_MIN_ROW_LENGTH = 8


def sweep(
    formula: Formula,
    elements: dict[str, Array | Bits],
    per_channel: dict[str, Array],
    per_row: dict[str, Array],
    *,
    shape: tuple[int, ...],
    name: str,
    second: bool = False,
    interpret: bool = False,
) -> tuple[dict[str, Array | Bits], dict[str, Array]]:
    """Apply `formula` to every element in one pass, and sum its terms per channel.

    Args:
        formula: A hashable elementwise function. It takes the operands by name and returns two
            dicts: results to store, and float32 terms to sum.
        elements: Arrays of `shape`, with 16-bit or 32-bit elements, or booleans.
        per_channel: float32 arrays of shape `shape[-1:]`.
        per_row: Float arrays of shape `shape[:-1]`. The formula gets them as float32.
        shape: Not empty, and with at most `MAX_ELEMENTS` elements.
        name: The kernel's name in compiled programs and profiles.
        second: Whether the sweep before this one read the same arrays.
        interpret: Whether to run under the Mosaic GPU interpreter, with race detection.

    Returns:
        The results, of `shape` or as `Bits` where boolean, and the sums, of shape `shape[-1:]`.
    """
    size, channels = math.prod(shape), shape[-1]
    if channels < _MIN_ROW_LENGTH:
        spread = {n: lax.broadcast_in_dim(a, shape, range(a.ndim)) for n, a in per_row.items()}
        elements, per_row = elements | spread, {}
    elements = {n: pack(a) if _is_boolean(a) else a for n, a in elements.items()}  # type: ignore[arg-type]
    bits = {n: a for n, a in elements.items() if isinstance(a, Bits)}
    flat = {n: a.ravel() for n, a in elements.items() if not isinstance(a, Bits)}
    rows = {n: a.ravel() for n, a in per_row.items()}

    tiling, tuning = Tiling.of(size, channels), current_tuning.value
    inputs = Inputs(
        elements={n: jnp.pad(a, (0, tiling.size - size)) for n, a in flat.items()},
        bits={n: a.words for n, a in bits.items()},
        tables={n: jnp.resize(a, (tiling.table_size,)) for n, a in per_channel.items()},
        rows=rows,
    )
    plan = Plan(
        formula,
        name,
        tiling,
        tiling.groups_per_block(tuning, summing=bool(formula_types(formula, inputs)[1])),
        tiling.rows_per_step(tuning, len(flat)),
        row_length=channels if rows else 0,
        reverse=second and tuning.reverse_second_sweeps,
        interpret=interpret,
    )
    stored, words, lane_sums = launch(plan, inputs)
    sums = {n: _by_channel(a[:size], 0, channels) for n, a in lane_sums.items()}

    # The tail is written into the kernel's output in place; padding instead would copy the arrays.
    tails: dict[str, Array] = {}
    if (start := tiling.tiles * TILE) < size:
        row, channel = np.divmod(np.arange(start, size, dtype=np.int32), channels)
        tails, terms = formula(
            **{n: a[start:] for n, a in flat.items()},
            **{n: a.tail for n, a in bits.items()},
            **{n: a[channel] for n, a in per_channel.items()},
            **{n: a[row[0] :][row - row[0]].astype(jnp.float32) for n, a in rows.items()},
        )
        stored = {n: lax.dynamic_update_slice(a, tails[n], (start,)) for n, a in stored.items()}
        sums = {n: a + _by_channel(terms[n], start, channels) for n, a in sums.items()}

    results: dict[str, Array | Bits] = {n: a[:size].reshape(shape) for n, a in stored.items()}
    return results | {n: Bits(a, tails.get(n)) for n, a in words.items()}, sums


def _is_boolean(a: Array | Bits) -> bool:
    return not isinstance(a, Bits) and a.dtype == bool


def _by_channel(values: Array, start: int, channels: int) -> Array:
    """Sum values that belong to consecutive elements, the first at flat position `start`."""
    padding = (start % channels, -(start + values.size) % channels)
    return jnp.pad(values, padding).reshape(-1, channels).sum(axis=0)
