"""Under "plain", everything traces to what other people's converters know."""

import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import TABLE, batch_norm

import jaxops
from custom_kernels.activation_table import ACTIVATIONS
from jaxops import nn
from jaxops._activation_lookup import ActivationName

CALLS = {"jit", "custom_jvp_call", "custom_vjp_call"}
LAX = {p.name for name, p in vars(jax.lax).items() if name.endswith("_p")} | {"stop_gradient"}
STANDARD = (LAX | CALLS) - {"cond", "while", "optimization_barrier", "platform_index"}


def primitives(function, *args):
    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in jax.tree.leaves(equation.params):
                if hasattr(inner, "eqns"):
                    yield from walk(inner)

    with jaxops.default_implementation("plain"):
        return list(walk(jax.make_jaxpr(function)(*args).jaxpr))


# The folded rows choose an implementation of their own.
@pytest.mark.parametrize("name", [name for name in TABLE if name not in batch_norm.FOLDED])
def test_an_op_is_made_of_standard_operations(name):
    others = set(primitives(TABLE[name].function, *TABLE[name].arguments())) - STANDARD
    if name in ("batch_norm_forward", "batch_norm_backward"):
        others.discard("optimization_barrier")
    assert not others


@pytest.mark.parametrize("training", [False, True])
def test_a_convolution_with_its_norm_is_made_of_standard_operations(training):
    def unit(x, w, vector):
        options = {"training": training, "activation": "relu", "residual": x}
        stats = jaxops.RunningStats(vector, vector)
        return jaxops.conv_batch_norm(x, w, vector, vector, stats, **options)

    arrays = (np.ones(shape, np.float32) for shape in [(2, 8, 8, 4), (1, 1, 4, 4), (4,)])
    assert not set(primitives(unit, *arrays)) - STANDARD


@pytest.mark.parametrize(
    ("make", "convolutions"),
    [(nn.resnet18, 20), (nn.mobilenet_v2, 52), (nn.efficientnet_b0, 81)],
)
def test_a_model_has_real_convolutions_and_no_selection(make, convolutions):
    model, state = jax.eval_shape(lambda: (m := make(jax.random.key(0)), m.init_state()))
    x = jax.ShapeDtypeStruct((1, 224, 224, 3), "float32")
    found = primitives(lambda model, *args: model(*args, training=False)[0], model, x, state)
    assert not set(found) - STANDARD and "select_n" not in found
    assert found.count("conv_general_dilated") == convolutions


def test_the_usual_formulas_have_the_values_and_slopes_of_the_guarded_ones():
    def values_and_slopes(x):
        functions = [nn.Activation(name).apply for name in ACTIVATIONS]
        return [(f(x), jax.grad(lambda x, f=f: f(x).sum())(x)) for f in functions]

    x = np.append(np.arange(-8, 8, 0.25), [-100, 100, np.nan]).astype(np.float32)
    want = jax.jit(values_and_slopes)(x)
    with jaxops.default_implementation("plain"):
        got = jax.jit(values_and_slopes)(x)
        assert jaxops.relu(jnp.int8(-3)).dtype == jnp.int8
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)


def test_a_type_checker_knows_every_activations_name():
    assert set(typing.get_args(ActivationName)) == set(ACTIVATIONS)
