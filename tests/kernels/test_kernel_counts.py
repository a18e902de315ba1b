"""What kernels and fused functions compile to for an H100 that is not there."""

import json

import pytest

from tests.support.basics import run_python

pytestmark = [pytest.mark.kernel, pytest.mark.cuda_plugin]

MIB = 1 << 20


def offline(job):
    return json.loads(run_python("-m", "tests.support.kernel_jobs", job))


def test_sums_over_other_axes_than_the_rows_take_no_more_scratch_than_xlas():
    """The arrays have 32 MiB or more, beside which the rows' statistics are small."""
    for name, ((kernels, moved, scratch), (_, xla_moved, xla_scratch)) in offline(
        "scratch_of_sums"
    ).items():
        assert kernels == 2 and moved < xla_moved and scratch <= xla_scratch + MIB, name


def test_fuse_makes_no_program_worse():
    """The arrays have 36 MiB or more, beside which the blocks' sums are small."""
    for name, ((_, moved, scratch), through_xla, large) in offline("fused_beside_unfused").items():
        assert max(through_xla[1], large[1]) <= 1.01 * moved, name
        assert through_xla[2] <= 1.05 * scratch + MIB and large[2] <= 1.05 * scratch + 7 * MIB, name
        assert large[0] == (0 if name in ("modulation alone", "bias and GELU", "SwiGLU") else 2), (
            name
        )


def test_huge_arrays_and_long_formulas_are_still_kernels():
    assert offline("at_the_limits") == {"loss": 2, "relu": 2, "500 steps": 2}


def test_four_cards_keep_their_kernels_and_gather_nothing():
    for name, (kernels, largest) in offline("on_four_cards").items():
        # XLA computes the layer norm's two passes where its rows are split.
        assert kernels == (8 if "channels" in name else 10), name
        assert 0 < largest <= 64 * 64 * 256 / 32, name
