"""Feature maps and `for_inference` on timm's weights."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

from benchmarks.suites import inference
from jaxops import nn
from tests.support.basics import DATA, assert_close, timm_weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]


@pytest.fixture(autouse=True)
def _needs_the_hub():
    timm_weights("resnet18")


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "mobilenetv2_100.ra_in1k"])
def test_feature_maps_are_timms(name):
    @jax.jit
    def means(model, state, x):
        return [y.mean((0, 1, 2)) for y in model.feature_maps(x, state, training=False)[0]]

    images = np.random.default_rng(0).normal(size=(1, 64, 64, 3)).astype(np.float32)
    got = np.concatenate(means(*nn.load_pretrained(f"timm/{name}")[:2], images))
    assert_close(got, np.load(DATA / "timm_maps.npz")[name], 1e-4)


@pytest.mark.parametrize(
    ("name", "megabytes"), [("resnet18.a1_in1k", 12.5), ("mobilenetv2_100.ra_in1k", 3.8)]
)
def test_folding_keeps_the_logits_and_int8_is_small_and_close(name, megabytes):
    _, folded, int8 = inference.rows(f"timm/{name}", load_sample_images().filenames, repeats=1)
    folded, int8 = (dict(zip(inference.HEADER, row, strict=True)) for row in (folded, int8))
    assert float(folded["worst photo"]) < 1e-4
    assert float(int8["MB"]) < megabytes and float(int8["logit error"]) < 0.05
