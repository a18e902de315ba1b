"""Small layers, and their results in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import nn
from tests.support.basics import normal

KEY = jax.random.key(0)
X = np.asarray(normal("x", (4, 3, 3, 4)))


def pointwise(name, bias=False, cls=nn.Conv2d):
    return cls(normal(name, (1, 1, 4, 4)), normal(name + "b", (4,)) if bias else None)


def norm(**options):
    return nn.BatchNorm(normal("scale", (4,)), normal("bias", (4,)), **options)


def run(model, x=X, key=None, training=True, **extras):
    call = jax.jit(lambda m, x, key: m(x, m.init_state(), training=training, key=key, **extras))
    return call(model, x, key)


def product(conv, x=X):
    bias = 0 if conv.bias is None else np.asarray(conv.bias)
    return x.astype(float) @ np.asarray(conv.weight)[0, 0] + bias


def normalized(layer, x, axes=(0, 1, 2)):
    x_hat = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + layer.eps)
    return x_hat * np.asarray(layer.scale) + np.asarray(layer.bias)


class Twice(nn.Layer):
    """It neither takes a key nor passes one on."""

    inner: nn.Layer

    def __call__(self, x, state, *, training, axis_name=None):
        first, _ = self.inner(x, state["inner"], training=training, axis_name=axis_name)
        second, _ = self.inner(x, state["inner"], training=training, axis_name=axis_name)
        return jnp.stack([first, second]), state
