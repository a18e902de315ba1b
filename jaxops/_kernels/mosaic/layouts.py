"""Placing values in registers. A layout changes no value, so an interpreter can do without."""

from typing import Any

import jax
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

INTERPRETER_HAS_LAYOUTS = jax.__version_info__ >= (0, 11, 2)


def load(ref: Any, layout: Any, interpret: bool) -> Array:
    if interpret and not INTERPRETER_HAS_LAYOUTS:
        return ref[...]
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, values: Array, layout: Any, interpret: bool, *, ordered: bool) -> None:
    """With `ordered`, all of the block's threads finish this store before any goes on."""
    values = cast(values, layout, interpret)
    if interpret:
        ref[...] = values
        return

    # From JAX 0.12 on, assignment refuses a store that does not fill whole sectors of memory.
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def write(_: Any, memory: Any, registers: Any) -> None:
        registers.store_untiled(memory, optimized=False)
        if ordered:
            mgpu.warpgroup_barrier()

    write(ref, values)


def cast(values: Array, layout: Any, interpret: bool) -> Array:
    if interpret and not INTERPRETER_HAS_LAYOUTS:
        return values
    return plgpu.layout_cast(values, layout)


def of_rows(lanes: int, vector: int) -> Any:
    """Return the layout of a matrix in which `lanes` threads share a row, `vector` channels each.

    A tiling cuts the matrix again and again. The other arguments say which of the axes that this
    leaves go to the four warps, to a warp's 32 threads, and into one access.
    """
    rows, width = 128 // lanes, lanes * vector
    tiles: list[tuple[int, ...]]
    threads: tuple[int, ...]
    if lanes == 32:
        tiles, warps, threads = [(rows, width)], -3, (-2,)
    elif lanes == 128:
        tiles, warps, threads = [(rows, width), (width // 4,)], -3, (-2,)
    elif lanes == 64:  # Each warp has half of its threads on each of two rows.
        tiles, warps, threads = [(rows, width), (rows, width // 4)], -4, (-3, -2)
    else:
        tiles, warps, threads = [(rows, width), (rows // 4, width)], -5, (-3, -2)
    return plgpu.Layout.TILED(plgpu.Tiling((*tiles, (vector,))), (warps,), threads, -1)
