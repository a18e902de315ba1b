"""Under "plain", everything traces to what other people's converters know."""

import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import nn
from jaxops._kernels.formulas.activation_table import ACTIVATIONS, ActivationName
from jaxops.nn.models import create_model
from tests.support.op_table import TABLE, batch_norm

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
    assert not set(primitives(TABLE[name].function, *TABLE[name].arguments())) - STANDARD


@pytest.mark.parametrize("training", [False, True])
def test_a_convolution_with_its_norm_is_made_of_standard_operations(training):
    def unit(x, w, vector):
        options = {"training": training, "activation": "relu", "residual": x}
        stats = jaxops.RunningStats(vector, vector)
        return jaxops.conv_batch_norm(x, w, vector, vector, stats, **options)

    arrays = (np.ones(shape, np.float32) for shape in [(2, 8, 8, 4), (1, 1, 4, 4), (4,)])
    assert not set(primitives(unit, *arrays)) - STANDARD


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "seresnext26d_32x4d",
        "mobilenetv2_100",
        "efficientnet_b0",
        "mobilenetv3_small_100",
        "mobilenetv4_conv_blur_medium",
        "convnextv2_atto",
    ],
)
def test_a_model_of_each_family_has_standard_operations_and_real_convolutions(name):
    key = jax.random.key(0)
    model, state = jax.eval_shape(lambda: (m := create_model(name, key), m.init_state()))
    x = jax.ShapeDtypeStruct((1, 224, 224, 3), "float32")
    found = primitives(lambda model, *args: model(*args, training=False)[0], model, x, state)
    assert not set(found) - STANDARD
    filters = [a for a in jax.tree.leaves(model) if a.ndim == 4]
    assert found.count("conv_general_dilated") >= len(filters) > 0
    assert "select_n" not in found or "convnext" in name  # Its layer norms guard their variance.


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
