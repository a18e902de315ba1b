"""A checkpoint refuses a model that has its shapes but computes something else."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support.layers import KEY, norm, pointwise

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Own(nn.Flatten):
    setting: object = nn.static(None)
    rate: float = nn.static(0.0, saved=False)


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    other: object = dataclasses.field(default_factory=object)


def padded(padding):
    return pointwise("w").replace(padding=padding)


def attention(heads=2, **options):
    return nn.Attention.init(KEY, 4, heads, **options)


def frozen(layer):
    return nn.freeze(layer, layer.init_state(), lambda m: m)


def resnet(**options):
    shapes = jax.eval_shape(lambda: nn.create_model("resnet18", KEY, **options).stages[2][0])
    return jax.tree.map(lambda _: np.float32(0), shapes)


DIFFERENT = {
    "/causal is True in the file and False": lambda: (attention(causal=True), attention()),
    "/heads is 2 in the file and 4": lambda: (attention(), attention(4)),
    "/path/0/conv/stride is 1 in the file and 2": lambda: (resnet(output_stride=8), resnet()),
    "/0/layer/eps is 0.001 in the file": lambda: (frozen(norm(eps=1e-3)), frozen(norm())),
    "/class is 'MaxPool' in the file and 'AvgPool'": lambda: (nn.MaxPool(), nn.AvgPool()),
    "/function is 'sin' in the file and 'cos'": lambda: (nn.Lambda(np.sin), nn.Lambda(np.cos)),
    "/layers/0/class is 'Activation' in the file and None": lambda: (
        nn.Sequential([nn.Activation()]),
        nn.Sequential([]),
    ),
    r"/setting is \[1, 2\] in the file and \[2, 1\]": lambda: (Own((1, 2)), Own((2, 1))),
    r"/setting is \[2, 2\] in the file": lambda: (Own((2, 2)), Own((2, 2, 2))),
    r"/padding is \[0, 1\] in the file": lambda: (padded((0, 1)), padded(((0, 1), (0, 1)))),
    "/setting is {'heads': 2} in the file": lambda: (Own(Config(2)), Own(Config(4))),
    "/name is .*'approximate': False} in the file and 'gelu'": lambda: (
        nn.Activation(functools.partial(jax.nn.gelu, approximate=False)),
        nn.Activation("gelu"),
    ),
    "/activation is 'relu' in the file and None": lambda: (
        resnet(),
        resnet().replace(add="after"),
    ),
}


@pytest.mark.parametrize("message", DIFFERENT)
def test_another_setting_is_named(message, tmp_path):
    saved, like = DIFFERENT[message]()
    jaxops.save(tmp_path / "model", saved)
    with pytest.raises(ValueError, match=message):
        jaxops.load(tmp_path / "model", like)
    got, left = jaxops.load(tmp_path / "model", like, partial=True)
    assert jax.tree.structure(got) == jax.tree.structure(like)
    assert message.split()[0] in left.other_settings and message.split()[0] in str(left)


@pytest.mark.every_jax
def test_what_changes_no_prediction_may_differ(tmp_path):
    pairs = [
        (norm(decay=0.5, implementation="xla", pretrained=True), norm()),
        (norm(eps=np.float32(1e-3), activation=jax.nn.relu), norm(eps=1e-3, activation="relu")),
        (pointwise("w").replace(stride=(2, 2)), pointwise("w").replace(stride=2)),
        (nn.Sequential([nn.Dropout(0.1), nn.Dropout(0.1)]), nn.Sequential([nn.DropPath(0.2)])),
        (Own(functools.partial(abs), 0.1), Own(functools.partial(abs), 0.2)),
        (resnet(drop_path=0.1), resnet()),
        (nn.MaxPool(2), nn.MaxPool((2, 2), stride=2)),
        (Own(Config(2)), Own(Config(2))),
        (Own(np.nan), Own(float("nan"))),
        (nn.Dense(np.ones((2, 2))), {"weight": np.ones((2, 2))}),
    ]
    saved, like = zip(*pairs, strict=True)
    jaxops.save(tmp_path / "model", saved)
    assert jax.tree.structure(jaxops.load(tmp_path / "model", like)) == jax.tree.structure(like)
