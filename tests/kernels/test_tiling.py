"""How arrays are dealt out to blocks, and how their booleans are packed."""

import jax
import numpy as np
import pytest

from benchmarks.measuring.offline import CARDS
from jaxops._kernels import Tuning, pack, unpack
from jaxops._kernels.mosaic.tiling import Tiling, ceil_div


@pytest.mark.parametrize("summing", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 64, 96, 144, 1000, 1001, 2048, 40_960])
def test_three_megabytes_or_more_fill_an_h100(channels, summing):
    for size in np.geomspace(3e6 / 4, 1e9, 1500):  # float32 has the fewest elements.
        tiling = Tiling.of(ceil_div(int(size), channels) * channels, channels)
        parts = ceil_div(tiling.groups, tiling.groups_per_block(Tuning(), summing))
        assert parts * tiling.columns >= CARDS["h100"].multiprocessors, size


@pytest.mark.parametrize("shape", [(700, 5), (9000, 64), (23_000, 96)])  # 8, 4 and 16 rows a word.
def test_unpack_undoes_pack(shape):
    values = np.random.default_rng(0).random(shape) < 0.5
    np.testing.assert_array_equal(jax.jit(lambda a: unpack(pack(a), shape))(values), values)
