"""Small models with noisy states."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import nn
from tests.support.basics import normal

KEY = jax.random.key(0)
X = np.asarray(normal("x", (6, 4, 4, 4)))


def norm(name, **options):
    return nn.BatchNorm(normal(name + "scale", (4,)), normal(name + "bias", (4,)), **options)


def unit(name, window=1, **options):
    conv = nn.Conv2d(normal(name, (window, window, 4, 4)), padding=window // 2)
    return nn.ConvNorm(conv, norm(name, **options))


def with_noisy_state(model):
    def noise(path, leaf):
        return np.asarray(normal(jax.tree_util.keystr(path), leaf.shape)) ** 2 + np.float32(0.1)

    return model, jax.tree.map_with_path(noise, model.init_state())


def small_resnet():
    first = nn.ResidualBlock([unit("a", activation="relu")], unit("shortcut"))
    second = nn.ResidualBlock([unit("b", activation="relu")])
    head = nn.Dense(normal("head", (4, 2)), normal("head bias", (2,)))
    return with_noisy_state(
        nn.ResNet(unit("stem", 3, activation="relu"), ([first], [second]), head)
    )


@jax.jit
def predict(model, state, x):
    return model(x, state, training=False)[0]


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    jax.tree.map(np.testing.assert_array_equal, got, want)


def layers_in(model, kind):
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


class OwnLayout(nn.Layer):
    """Lays out its state by hand, with a counter of its own, and passes `residual` down."""

    only_calls_parts = True

    first: nn.Layer
    second: nn.Layer

    def init_state(self):
        return [jnp.zeros(()), {"2": self.second.init_state()}, self.first.init_state()]

    def split_state(self, state):
        return {"calls": state[0], "second": state[1]["2"], "first": state[2]}

    def join_state(self, states):
        return [states["calls"], {"2": states["second"]}, states["first"]]

    def __call__(self, x, state, *, training, axis_name=None):
        y, first = self.first(x, state[2], training=training)
        y, second = self.second(y, state[1]["2"], training=training, residual=x)
        return y, [state[0] + 1, {"2": second}, first]


def as_loaded(tree):
    """Mark the batch norms as `load_pretrained` does."""

    def is_norm(node):
        return isinstance(node, nn.BatchNorm)

    return jax.tree.map(
        lambda node: node.replace(pretrained=True) if is_norm(node) else node, tree, is_leaf=is_norm
    )
