"""Transformations that know `lax`'s convolution treat jaxops' primitive as they treat that."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, export, lax

import jaxops
from tests.support.basics import assert_close, normal

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.every_jax]
X, W = normal("x", (2, 4, 6, 6, 4)), normal("w", (2, 3, 3, 2, 4))


def ours(x, w):
    return jaxops.conv2d(x, w, groups=2)


def plain(x, w):
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (1, 1), "VALID", dimension_numbers=layouts, feature_group_count=2
    )


def gradients(function):
    return jax.grad(lambda x, w: jnp.sum(function(x, w) ** 2), (0, 1))


def assert_all_close(got, want):
    for a, b in zip(jax.device_get(got), jax.device_get(want), strict=True):
        assert_close(a, b)


def grouped_saveable(primitive, *_, **params):
    return primitive is lax.conv_general_dilated_p and params["feature_group_count"] > 1


@pytest.mark.parametrize(
    ("policy", "is_saved"),
    [
        (jax.checkpoint_policies.dots_saveable, True),
        (grouped_saveable, True),
        (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, False),
        (None, False),
    ],
)
def test_a_checkpoints_policy_decides_whether_a_convolution_runs_again(policy, is_saved):
    def block(convolve):
        return jax.checkpoint(lambda x, w: jnp.sin(convolve(x, w)), policy=policy)

    for convolve in (plain, ours, jaxops.accelerate(plain)):
        saved = jax.eval_shape(lambda x, w, f=convolve: jax.vjp(block(f), x, w)[1], X[0], W[0])
        assert ((4, 4, 4, 4) in [a.shape for a in jax.tree.leaves(saved)]) == is_saved
    assert_all_close(*(jax.jit(gradients(block(f)))(X[0], W[0]) for f in (ours, plain)))


@pytest.mark.parametrize(
    ("axes", "specs"), [((0, None), (P("a", "b"), P())), ((None, 0), (P("b"), P("a")))]
)
def test_a_mapped_axis_may_be_explicitly_sharded(axes, specs):
    arrays = [a[0] if axis is None else a for a, axis in zip((X, W), axes, strict=True)]
    want = jax.jit(jax.vmap(gradients(plain), axes))(*arrays)
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), kinds, devices=jax.devices("cpu"))):
        got = jax.jit(jax.vmap(gradients(ours), axes))(*map(jax.device_put, arrays, specs))
    assert [jax.typeof(a).sharding.spec[0] for a in got] == ["a", "a"]
    assert_all_close(got, want)


def test_per_example_gradients_export_for_any_number_of_examples():
    like = jax.ShapeDtypeStruct((*export.symbolic_shape("n"), *X.shape[1:]), X.dtype)
    mapped, want = (jax.jit(jax.vmap(gradients(f), (0, None))) for f in (ours, plain))
    assert_all_close(export.export(mapped)(like, W[0]).call(X, W[0]), want(X, W[0]))
