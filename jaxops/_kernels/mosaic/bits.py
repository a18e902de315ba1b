"""Boolean arrays as the kernels store them: one bit per element."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._kernels.mosaic.tiling import TILE, Tiling


class Bits(NamedTuple):
    """Bit k of a word is that lane's value in row k of the word's group (see `Tiling`)."""

    words: Array
    tail: Array | None
    """The elements past the last whole tile, not packed.

    It is `None` and never empty, since an empty residual of `shard_map` crashes JAX 0.11.
    """


def _bit_positions(tiling: Tiling) -> Array:
    return jnp.arange(tiling.group, dtype=tiling.word_dtype).reshape(1, -1, 1)


def pack(values: Array) -> Bits:
    """Pack a channels-last boolean array as a kernel would have written it."""
    tiling = Tiling.of(values.size, values.shape[-1])
    body, tail = values.ravel()[: tiling.tiles * TILE], values.ravel()[tiling.tiles * TILE :]
    padded = jnp.pad(body, (0, tiling.words * tiling.group - body.size))
    rows = padded.reshape(tiling.groups, tiling.group, -1).astype(tiling.word_dtype)
    words = (rows << _bit_positions(tiling)).sum(axis=1, dtype=tiling.word_dtype)
    return Bits(words.ravel(), tail if tail.size else None)


def unpack(bits: Bits, shape: tuple[int, ...]) -> Array:
    """Undo `pack`."""
    size = math.prod(shape)
    tiling = Tiling.of(size, shape[-1])
    rows = (bits.words.reshape(tiling.groups, 1, -1) >> _bit_positions(tiling)) & 1 == 1
    body = rows.ravel()[: tiling.tiles * TILE]
    return (body[:size] if bits.tail is None else jnp.append(body, bits.tail)).reshape(shape)
