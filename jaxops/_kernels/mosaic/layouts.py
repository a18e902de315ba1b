"""Placing a tile in registers, and moving values between the threads of a block."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir.dialects import arith

from jaxops._core.compat import interpreter_has_layouts
from jaxops._kernels.mosaic.tuning import THREADS

_ON_FLOATS = {"reduce_max": arith.maximumf, "reduce_min": arith.minimumf}
_ON_INTEGERS = {"reduce_sum": arith.addi, "reduce_max": arith.maxsi, "reduce_min": arith.minsi}


@dataclasses.dataclass(frozen=True)
class Layouts:
    """For a tile in which `lanes` threads share a row, with `vector` neighbouring channels each."""

    lanes: int
    vector: int
    interpret: bool

    @functools.cached_property
    def tile(self) -> Any:
        """A tiling cuts the matrix again and again.

        The other arguments say which of the axes that this leaves go to the four warps, to a
        warp's 32 threads, and into one access.
        """
        rows, width = THREADS // self.lanes, self.lanes * self.vector
        tiles: list[tuple[int, ...]]
        threads: tuple[int, ...]
        match self.lanes:
            case 1:
                tiles, warps, threads = [(32, width)], -4, (-2,)
            case 32:
                tiles, warps, threads = [(self.vector,)], -3, (-2,)
            case 64:  # Each warp has half of its threads on each of two rows.
                tiles, warps, threads = [(rows, width // 4), (self.vector,)], -4, (-3, -2)
            case 128:
                tiles, warps, threads = [(width // 4,), (self.vector,)], -3, (-2,)
            case _:
                tiles, warps, threads = [(rows // 4, width), (self.vector,)], -5, (-3, -2)
        return plgpu.Layout.TILED(plgpu.Tiling(((rows, width), *tiles)), (warps,), threads, -1)

    @property
    def rows(self) -> Any:
        """That of one value for each row."""
        return self.tile.reduce(1)

    @property
    def channels(self) -> Any:
        """That of one value for each channel."""
        return self.tile.reduce(0)

    @property
    def _are_ignored(self) -> bool:
        return self.interpret and not interpreter_has_layouts()

    def cast(self, values: Array, layout: Any) -> Array:
        return values if self._are_ignored else plgpu.layout_cast(values, layout)

    def load(self, ref: Any, layout: Any) -> Array:
        return ref[...] if self._are_ignored else plgpu.load(ref, layout=layout, optimized=False)

    def store(self, ref: Any, values: Array, layout: Any) -> None:
        values = self.cast(values, layout)
        if self.interpret:
            ref[...] = values
            return

        # From JAX 0.12 on, assignment refuses a store that does not fill whole sectors of memory.
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
        def write(_: Any, memory: Any, registers: Any) -> None:
            registers.store_untiled(memory, optimized=False)

        write(ref, values)

    def barrier(self) -> None:
        """Let no thread go on until all have finished their accesses."""
        if not self.interpret:
            plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()

    def keep_loads_above(self) -> None:
        """ptxas would put some loads off until after a row's first sum, and so wait twice."""
        if not self.interpret:
            plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()

    def rounded(self, values: Array) -> Array:
        """Keep the product that made `values` from being fused into the addition that follows.

        The compilers may do that in one place and not in another. This adds a -0.0 that they cannot
        see through, which is fused in its stead.
        """
        if self.interpret:
            return values
        sign = ~(lax.optimization_barrier(lax.axis_index("block")) << 1) & np.int32(-(2**31))
        return values + lax.bitcast_convert_type(lax.optimization_barrier(sign), jnp.float32)

    def along_rows(self, primitive: Any, tile: Array) -> Array:
        """Apply a reduction to each row. Every thread of the row gets the same bits."""
        tile, is_float = self.cast(tile, self.tile), tile.dtype == jnp.float32
        if is_float and primitive is lax.reduce_sum_p:
            # A lone product would be fused into the first addition, unrounded on this thread only.
            is_alone = tile.shape[1] == self.lanes
            return lax.reduce_sum(self.rounded(tile) if is_alone else tile, (1,))
        if self.interpret:
            return getattr(lax, primitive.name)(tile, (1,))
        result = plgpu.ShapeDtypeStruct(tile.shape[:1], tile.dtype, layout=self.rows)

        # Mosaic's own choice of instruction for these is one that a T4 lacks.
        @plgpu.inline_mgpu(arg_types=(self.tile, plgpu.RefType()), return_type=result)
        def reduce(_: Any, registers: Any, scratch: Any) -> Any:
            join = (_ON_FLOATS if is_float else _ON_INTEGERS)[primitive.name]
            return registers.reduce(join, 1, scratch)

        return pl.run_scoped(functools.partial(reduce, tile), plgpu.SMEM((THREADS,), tile.dtype))

    def store_folded(self, ref: Any, tile: Array) -> None:
        """Cut a tile into pieces of `ref`'s shape, and store their sum there."""
        rows = ref.shape[0]
        if rows == len(tile):
            return self.store(ref, tile.astype(ref.dtype), self.tile)
        layout = plgpu.Layout.WG_STRIDED(
            ref.shape, vec_size=4 if ref.size % (4 * THREADS) == 0 else 1
        )

        def through(shared: Any) -> None:
            self.store(shared, tile, self.tile)
            self.barrier()
            pieces = (
                self.load(shared.at[pl.ds(i, rows)], layout) for i in range(0, len(tile), rows)
            )
            ref[...] = self.cast(functools.reduce(lax.add, pieces).astype(ref.dtype), layout)
            self.barrier()

        return pl.run_scoped(through, plgpu.SMEM(tile.shape, tile.dtype))
