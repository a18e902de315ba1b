"""Feature maps and `for_inference` on timm's weights."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

import jaxops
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
def test_folding_keeps_the_logits_and_int8_is_small_and_close(name, megabytes, tmp_path):
    model, state, preprocess = nn.load_pretrained(f"timm/{name}")
    x = np.stack([preprocess(nn.read_image(photo)) for photo in load_sample_images().filenames])
    logits = jax.jit(lambda model, state: model(x, state, training=False)[0])
    want = np.asarray(logits(model, state))

    def errors(pair):
        return np.linalg.norm(logits(*pair) - want, axis=1) / np.linalg.norm(want, axis=1)

    assert errors(nn.for_inference(model, state)).max() < 1e-4
    int8 = nn.for_inference(model, state, int8=True)
    jaxops.save(tmp_path / "model.safetensors", int8)
    assert (tmp_path / "model.safetensors").stat().st_size < megabytes * 1e6
    assert errors(int8).mean() < 0.05
