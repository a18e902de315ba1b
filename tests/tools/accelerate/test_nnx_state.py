"""NNX's objects come out of an accelerated function as they come out of the function."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxops import accelerate
from tests.support.accelerating import drawn
from tests.support.basics import assert_close, run_python

pytestmark = [
    pytest.mark.usefixtures("quick_compiles", "rank_promotion"),
    pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning"),
    pytest.mark.every_jax,
]

X = drawn((4, 3, 3, 2))


@pytest.fixture
def make(nnx):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(2, 2, (1, 1), use_bias=False, rngs=rngs)
            self.norm, self.rngs = nnx.BatchNorm(2, rngs=rngs), rngs

        def __call__(self, x):
            return self.norm(self.conv(x)) + jax.random.uniform(self.rngs.noise(), ())

    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.first, self.second = Block(rngs), Block(rngs)
            self.tied = self.first

        def __call__(self, x):
            return self.tied(self.second(self.first(x)))

    return Model


def numbers(nnx, model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


def with_a_penalty(nnx, model, x):
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    return jnp.sin(model(x)).mean() + sum((w * w).sum() for w in weights)


def sowing(nnx, model, x):
    model.second.sow(nnx.Intermediate, "y", y := model(x))
    return jnp.sin(y).mean()


def evaluating(nnx, model, x):
    model.eval()
    return jnp.sin(model(x)).mean()


@pytest.mark.parametrize("loss", [with_a_penalty, sowing, evaluating])
def test_a_step_with_shared_modules_and_keys(nnx, make, loss):
    def after_a_step(loss):
        model = make()
        step = nnx.jit(nnx.value_and_grad(lambda model, x: loss(nnx, model, x)))
        result = step(model, X)
        assert model.tied is model.first and model.first.rngs is model.second.rngs
        return result, numbers(nnx, model), float(model.tied.norm.use_running_average)

    assert len(accelerate(loss).report(nnx, make(), X).replaced) == 3
    got, want = after_a_step(accelerate(loss)), after_a_step(loss)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(ravel_pytree(got)[0], ravel_pytree(want)[0], 1e-5)


def test_a_module_as_the_function_and_in_the_result(nnx, make):
    model, other = make(), make()
    assert_close(accelerate(model)(X), other(X), 1e-4)
    assert_close(accelerate(model.__call__)(X), other(X), 1e-4)
    y, part = accelerate(lambda models: (models["a"](X), models["a"].tied))({"a": model})
    assert part is model.first
    assert_close((y, numbers(nnx, model)), (other(X), numbers(nnx, other)), 1e-4)


def test_a_module_from_outside_a_transformation_may_be_read_but_not_changed(nnx, make):
    model = make()
    before = jax.device_get(jax.tree.leaves(numbers(nnx, model)))
    convolve = accelerate(lambda model, x: model.first.conv(x))
    assert_close(jax.jit(lambda x: convolve(model, x))(X), model.first.conv(X))
    for loss in (with_a_penalty, sowing):
        with pytest.raises(Exception, match="different trace level"):
            jax.jit(lambda x, loss=loss: accelerate(loss)(nnx, model, x))(X)
    assert all(map(np.array_equal, jax.tree.leaves(numbers(nnx, model)), before))


def test_a_module_that_is_closed_over_or_held_by_a_plain_object(nnx, make):
    def after_calls(wrap):
        model = make()
        model.temperature = nnx.Variable(np.float32(1))
        trainer = types.SimpleNamespace(model=model)

        @nnx.jit
        def step(model):
            return wrap(lambda x: model(x) * model.temperature[...])(X)

        results = wrap(lambda x: model(x))(X), wrap(lambda t: t.model(X))(trainer), step(model)
        return results, model(X), numbers(nnx, model)

    assert_close(after_calls(accelerate), after_calls(lambda function: function), 1e-4)


def test_a_report_changes_no_module(nnx, make):
    model, other = make(), make()
    assert len(accelerate(lambda x: sowing(nnx, model, x)).report(X).replaced) == 3
    assert_close((model(X), numbers(nnx, model)), (other(X), numbers(nnx, other)), 1e-6)


KERAS_ON_NNX = """
import os
os.environ.update(KERAS_BACKEND="jax", KERAS_NNX_ENABLED="true")
import keras, numpy as np
from jaxops import accelerate

def fitted(method):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(2, 1, use_bias=False), keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((3, 3, 2)), *layers])
    if method:
        setattr(model, method, accelerate(getattr(model, method)))
    x = np.random.default_rng(0).standard_normal((4, 3, 3, 2), np.float32)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, x, shuffle=False, verbose=0)
    model(x, training=True)
    return np.concatenate([w.ravel() for w in model.get_weights()])

want = fitted(None)
print(max(abs(fitted(method) - want).max() for method in ("stateless_call", "call")))
"""


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="it is slow, and once is enough")
def test_keras_with_its_layers_as_nnx_modules(nnx):
    assert float(run_python("-c", KERAS_ON_NNX)) < 1e-5


def test_variables_that_are_references(nnx):
    def function(counter, x):
        counter[...] += 1
        return jax.lax.conv(x, x[:1], (1, 1), "SAME")

    counter = nnx.Variable(jnp.zeros(()))
    counter = (
        nnx.with_vars(counter, ref=True) if hasattr(nnx, "with_vars") else nnx.to_refs(counter)
    )
    accelerate(function)(counter, X)
    assert counter[...] == 1
