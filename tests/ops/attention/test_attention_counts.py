"""What attention moves and keeps on a card that is not there."""

import json

import pytest

from tests.support.basics import run_python

pytestmark = [pytest.mark.kernel, pytest.mark.cuda_plugin, pytest.mark.slow]


def counted(case):
    return json.loads(run_python("-m", "tests.support.attention_counts", case))


def test_long_and_short_sequences_beside_plain_jax():
    long, short = counted("op")
    assert long["moved"] <= 0.75 and long["scratch"] <= 0.2, long
    assert short["moved"] <= 1 and short["scratch"] <= 1, short


def test_an_accelerated_decoder_beside_itself():
    ratios = counted("decoder")
    assert ratios["moved"] <= 0.9 and ratios["scratch"] <= 0.17, ratios


def test_the_layer_compiles_for_a_t4_in_bfloat16_and_needs_little_scratch():
    assert counted("layer") < 1e9
