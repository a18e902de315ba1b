"""What accelerated Flax programs move and keep on an H100 that is not there, over Flax's own."""

import json

import jax
import pytest

from tests.support.basics import run_python

pytestmark = [pytest.mark.kernel, pytest.mark.cuda_plugin]


def counted(*arguments):
    return json.loads(run_python("-m", "tests.support.accelerated_counts", *arguments))


@pytest.mark.newest_plugin
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="attention needs a card to compile")
def test_short_networks_keep_their_gains():
    limits = {"ConvNeXt": (0.85, 0.77), "ViT": (0.94, 0.89), "U-Net": (0.88, 1.01)}
    if jax.__version_info__ >= (0, 12, 2):  # Its XLA leaves less to gain, and group norms stay.
        limits = {"ConvNeXt": (0.85, 0.88), "ViT": (0.94, 0.97), "U-Net": (1.01, 1.01)}
    for name, ratios in counted("networks").items():
        moved, scratch = limits[name]
        assert ratios["moved"] <= moved and ratios["scratch"] <= scratch, (name, ratios)


def test_layers_are_no_worse_without_kernels():
    names = ["group norm + SiLU in float32", "dense + GELU", "bilinear resize"]
    for name, ratios in counted("layers", "both passes", *names).items():
        assert ratios["moved"] <= 1.01 and ratios["scratch"] <= 1.05, (name, ratios)
        assert ratios["launches"] <= 2, (name, ratios)


@pytest.mark.parametrize("name", ["Llama", "Gemma", "Flax RMSNorm", "DiT"])
def test_norms_are_no_worse_in_any_kind_of_stack(name):
    found = counted("norms", name)
    for case, ratios in found.items():
        assert ratios["moved"] <= 1.01 and ratios["scratch"] <= 1.05, (case, ratios)
    assert found["scan, auto"]["scratch"] < 0.9 and found["unrolled, pallas-large"]["moved"] < 1
