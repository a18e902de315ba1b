"""Every kind of file that releases 0.3.0 and 0.4.0 saved opens whole, and computes as it did."""

import re
import runpy
import zipfile

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support.basics import DATA, assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

SCRIPT = runpy.run_path(str(DATA / "make_release_files.py"))
LATER_SCRIPT = runpy.run_path(str(DATA / "make_release_0_4_0_files.py"))

reads_stored_exports = pytest.mark.skipif(
    jax.__version_info__[:3] != (0, 11, 1),
    reason="JAX reads an export for only six months, so the version that wrote these reads them",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with zipfile.ZipFile(DATA / "release_0_3_0.zip") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("release"))
    with zipfile.ZipFile(DATA / "release_0_4_0.zip") as archive:
        archive.extractall(folder / "0.4.0")
    return folder


@pytest.fixture(scope="module")
def small_models(folder):
    return jaxops.load(folder / "small.safetensors", SCRIPT["small_models"](seed=1))


def test_a_checkpoint_gives_its_results(folder, small_models):
    got = jax.jit(SCRIPT["results"])(*small_models)
    assert_close(got, jaxops.load(folder / "results.safetensors", got), 1e-4)


@pytest.mark.parametrize("form", [pytest.param("floats", marks=pytest.mark.slow), "int8"])
def test_a_pretrained_folder_gives_its_logits(folder, form):
    model, state, preprocess = nn.load_pretrained(folder / form)
    assert preprocess == nn.Preprocess(32, 0.5, 0.25, channels=2)
    assert nn.load_class_names(folder / form) == ["cat", "dog"]
    got = jax.jit(SCRIPT["logits"])(model, state)
    want = jaxops.load(folder / "logits.safetensors", {form: got}, partial=True)[0][form]
    assert_close(got, want, 1e-4)


@pytest.mark.every_jax
@reads_stored_exports
@pytest.mark.parametrize("form", ["small", "floats", "int8"])
def test_an_export_takes_todays_models(folder, small_models, form):
    trees = small_models if form == "small" else nn.load_pretrained(folder / form)[:2]
    program = jax.export.deserialize(bytearray((folder / f"{form}.export").read_bytes()))
    np.testing.assert_array_equal(program.call(*trees), jax.tree.leaves(trees)[0])


def test_todays_exports_name_the_classes_as_the_stored_ones_do(folder, small_models):
    today = jax.export.export(jax.jit(SCRIPT["first_leaf"]))(*small_models).serialize()
    stored = (folder / "small.export").read_bytes()
    ours, theirs = (set(re.findall(rb"jaxops\.[\w.]+\0", bytes(data))) for data in (today, stored))
    assert len(theirs) > 30 and ours == theirs


def test_a_checkpoint_of_the_later_layers_gives_its_results(folder):
    models = jaxops.load(folder / "0.4.0/small.safetensors", LATER_SCRIPT["small_models"](seed=1))
    got = jax.jit(LATER_SCRIPT["results"])(*models)
    assert_close(got, jaxops.load(folder / "0.4.0/results.safetensors", got), 1e-4)


@pytest.mark.every_jax
@reads_stored_exports
def test_an_export_takes_layers_that_have_gained_settings(folder):
    trees = LATER_SCRIPT["small_models"](seed=1)
    program = jax.export.deserialize(bytearray((folder / "0.4.0/small.export").read_bytes()))
    np.testing.assert_array_equal(program.call(*trees), jax.tree.leaves(trees)[0])
