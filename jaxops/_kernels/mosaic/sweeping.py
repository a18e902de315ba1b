"""A sweep over arrays of any shape: the kernel takes the whole tiles, and XLA the rest."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.mosaic.bits import Bits, pack
from jaxops._kernels.mosaic.block import Inputs, Launch
from jaxops._kernels.mosaic.launch import launch
from jaxops._kernels.mosaic.tile_formula import SweepFunction, TileFormula
from jaxops._kernels.mosaic.tiling import (
    MAX_REGISTERS,
    PER_THREAD,
    TILE,
    Tiling,
    ceil_div,
    current_tuning,
)

# An H100 issues about this many instructions in the time that it would take to write a thread's
# share of a broadcast, read it back, and move the rest of the tile.
_BROADCAST_INSTRUCTIONS = 700


def sweep(
    formula: SweepFunction,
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
        formula: An elementwise function. It takes the operands by name and returns two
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
    if _selection_instructions(channels) > _BROADCAST_INSTRUCTIONS:
        spread = {n: lax.broadcast_in_dim(a, shape, range(a.ndim)) for n, a in per_row.items()}
        elements, per_row = elements | spread, {}
    elements = {n: pack(a) if _is_boolean(a) else a for n, a in elements.items()}  # type: ignore[arg-type]
    bits = {n: a for n, a in elements.items() if isinstance(a, Bits)}
    flat = {n: a.ravel() for n, a in elements.items() if not isinstance(a, Bits)}
    rows = {n: a.ravel() for n, a in per_row.items()}

    tiling, tuning = Tiling.of(size, channels), current_tuning.value
    dtypes: dict[str, Any] = dict.fromkeys(per_channel | rows, jnp.float32)
    dtypes |= {n: a.dtype for n, a in flat.items()} | dict.fromkeys(bits, jnp.bool_)
    traced = TileFormula.of(formula, dtypes)
    tables = {n: per_channel[n] for n in sorted(per_channel) if traced.reads(n)}
    inputs = Inputs(
        elements={n: jnp.pad(a, (0, tiling.size - size)) for n, a in flat.items()},
        bits={n: a.words for n, a in bits.items()},
        tables=_repeated(list(tables.values()), tiling.table_size) if tables else None,
        rows=rows,
    )
    element_bytes = sum(a.dtype.itemsize for a in flat.values()) + 4 * len(rows)
    affordable = _affordable_rows(traced, element_bytes, held=len(tables) + len(bits))
    plan = Launch(
        traced,
        name,
        tiling,
        tuple(tables),
        tiling.groups_per_block(tuning, summing=bool(traced.terms)),
        tiling.rows_per_step(tuning, element_bytes, affordable),
        holds_tables=affordable > 0,
        row_length=channels if rows else 0,
        reverse=second and tuning.reverse_second_sweeps,
        interpret=interpret,
    )
    stored, words, block_sums = launch(plan, inputs)
    lanes = _by_lane(block_sums, len(traced.terms), tiling, channels) if traced.terms else []
    sums = {n: _by_channel(a[:size], 0, channels) for n, a in zip(traced.terms, lanes, strict=True)}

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


def _affordable_rows(formula: TileFormula, element_bytes: int, held: int) -> int:
    """Return how many rows of inputs fit in the registers, beside `held` other tiles."""
    held += len(formula.terms) + len(formula.results)
    free = MAX_REGISTERS - formula.working_registers - held * PER_THREAD
    return free // (element_bytes * PER_THREAD // 4)


def _selection_instructions(row_length: int) -> int:
    """Estimate what `Block.spread_rows` costs a thread: a load and some selects for each row."""
    selects = PER_THREAD // math.gcd(row_length, PER_THREAD)
    return ceil_div(TILE - 1, row_length) * (6 + 2 * selects)


def _repeated(vectors: list[Array], size: int) -> Array:
    """Return one array, so that XLA computes all of a sweep's per-channel values in one launch."""
    return jnp.concatenate([jnp.resize(a, (size,)) for a in vectors])


def _by_lane(block_sums: Array, terms: int, tiling: Tiling, channels: int) -> list[Array]:
    """Sum each term down to about a tile, or to its channels if there are more, in one launch.

    XLA spreads a sum over as many blocks as its result is wide. The barrier keeps it from merging
    this sum with the one by channel, which would leave all of the reading to a single block.
    """
    width = tiling.columns * TILE
    while width > TILE and width % (2 * channels) == 0:
        width //= 2
    parts = block_sums.reshape(terms, -1, width)
    if width == channels:  # These are the final sums, which would be copied out of a joint result.
        zeros = [np.float32(0)] * terms
        return lax.reduce(list(parts), zeros, lambda a, b: list(map(lax.add, a, b)), (0,))
    return list(lax.optimization_barrier(parts.sum(axis=1)))


def _by_channel(values: Array, start: int, channels: int) -> Array:
    """Sum values that belong to consecutive elements, the first at flat position `start`."""
    padding = (start % channels, -(start + values.size) % channels)
    return jnp.pad(values, padding).reshape(-1, channels).sum(axis=0)
