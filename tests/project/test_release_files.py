"""Every kind of file that release 0.3.0 saved opens whole, and computes as it did."""

import runpy
import zipfile

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support.basics import DATA, assert_close

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.oldest_jax]

SCRIPT = runpy.run_path(DATA / "make_release_files.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with zipfile.ZipFile(DATA / "release_0_3_0.zip") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("release"))
    return folder


def exported(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_a_checkpoint_fits_that_releases_export_and_gives_its_results(folder):
    models = jaxops.load(folder / "small.safetensors", SCRIPT["small_models"](seed=1))
    want = exported(folder / "small.export").call(*models)
    assert_close(jax.jit(SCRIPT["results"])(*models), want, 1e-4)


@pytest.mark.parametrize("form", [pytest.param("floats", marks=pytest.mark.slow), "int8"])
def test_a_pretrained_folder_gives_its_logits_and_fits_its_export(folder, form):
    model, state, preprocess = nn.load_pretrained(folder / form)
    assert preprocess == nn.Preprocess(32, 0.5, 0.25, channels=2)
    assert nn.load_class_names(folder / form) == ["cat", "dog"]
    like = {form: np.zeros((2, 2), np.float32)}
    want = jaxops.load(folder / "logits.safetensors", like, partial=True)[0][form]
    assert_close(jax.jit(SCRIPT["logits"])(model, state), want, 1e-4)
    got = exported(folder / f"{form}.export").call(model, state)
    np.testing.assert_array_equal(got, jax.tree.leaves(model)[0])
