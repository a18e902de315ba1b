"""The leaf paths of the models are part of the checkpoint format, so they may never change."""

import runpy

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support.basics import DATA, assert_close


def unit_paths(depths, units, first_projects):
    yield "stem"
    for stage, depth in enumerate(depths):
        for block in range(depth):
            yield from (f"stages/{stage}/{block}/path/{unit}" for unit in range(units))
            if block == 0 and (stage or first_projects):
                yield f"stages/{stage}/{block}/shortcut"


def paths_of(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves}


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (nn.resnet18, ((2, 2, 2, 2), 2, False)),
        (nn.resnet34, ((3, 4, 6, 3), 2, False)),
        (nn.resnet50, ((3, 4, 6, 3), 3, True)),
    ],
)
def test_a_resnet_keeps_its_leaf_paths(make, layout):
    model, units = jax.eval_shape(make, jax.random.key(0)), list(unit_paths(*layout))
    leaves = ("conv/weight", "norm/scale", "norm/bias")
    parameters = {f"{unit}/{leaf}" for unit in units for leaf in leaves}
    assert paths_of(model) == parameters | {"head/weight", "head/bias"}
    statistics = {f"{unit}/{leaf}" for unit in units for leaf in ("mean", "var")}
    assert paths_of(jax.eval_shape(model.init_state)) == statistics


@pytest.mark.parametrize(
    ("make", "depths", "excites"),
    [
        (nn.mobilenet_v2, (1, 2, 3, 4, 3, 3, 1), False),
        (nn.efficientnet_b0, (1, 2, 2, 3, 3, 4, 1), True),
    ],
)
def test_an_efficientnet_keeps_its_leaf_paths(make, depths, excites):
    model = jax.eval_shape(make, jax.random.key(0))
    blocks = [f"stages/{stage}/{i}" for stage, depth in enumerate(depths) for i in range(depth)]
    units = {f"{block}/{unit}" for block in blocks for unit in ("expand", "depthwise", "project")}
    units = units - {"stages/0/0/expand"} | {"stem", "neck"}
    gates = [
        f"{block}/excite/{conv}" for block in blocks * excites for conv in ("reduce", "expand")
    ]
    leaves = ("conv/weight", "norm/scale", "norm/bias")
    parameters = {f"{unit}/{leaf}" for unit in units for leaf in leaves}
    parameters |= {f"{layer}/{leaf}" for layer in ["head", *gates] for leaf in ("weight", "bias")}
    assert paths_of(model) == parameters
    statistics = {f"{unit}/{leaf}" for unit in units for leaf in ("mean", "var")}
    assert paths_of(jax.eval_shape(model.init_state)) == statistics


@pytest.mark.usefixtures("quick_compiles")
def test_the_first_releases_checkpoints_load_and_give_its_results():
    script = runpy.run_path(str(DATA / "make_layer_checkpoints.py"))
    pairs = script["cases"](seed=1)  # Other values than the file's.
    like = {"pairs": pairs, "results": jax.eval_shape(script["results"], pairs)}
    saved = jaxops.load(DATA / "layers_version1.safetensors", like)
    assert_close(script["results"](saved["pairs"]), saved["results"], 1e-4)


def test_a_frozen_layer_keeps_its_leaf_paths():
    unit = nn.ConvNorm(nn.Conv2d(np.ones((1, 1, 1, 1))), nn.BatchNorm.init(1))
    whole = nn.freeze(unit, unit.init_state(), lambda m: m)[1]
    parameters = {"layer/conv/weight", "layer/norm/scale", "layer/norm/bias"}
    assert paths_of(whole) == parameters | {"state/mean", "state/var"}
    half = nn.freeze(unit, unit.init_state(), lambda m: m.conv)[1]
    assert paths_of(half) == {"conv/layer/weight", "norm/mean", "norm/var"}
    excite = nn.freeze(nn.SqueezeExcite(unit.conv, unit.conv), None, lambda m: m.reduce)[1]
    assert paths_of(excite) == {"reduce/layer/weight"}
