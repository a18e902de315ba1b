"""The leaf paths of the ResNets are part of checkpoint format 1, so they may never change."""

import jax
import pytest

from jaxops import nn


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
