"""What the windowed ops trace to under "plain", which is what converters read."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.basics import normal, value_and_pullback

pytestmark = pytest.mark.oldest_jax


def traced(op, *shapes, dtype="float32", **options):
    """Return the names of the nested calls, and of the primitives, in order."""
    calls, primitives = [], []

    def walk(jaxpr):
        read = {id(v) for eqn in jaxpr.eqns for v in eqn.invars} | set(map(id, jaxpr.outvars))
        for eqn in jaxpr.eqns:
            assert set(map(id, eqn.outvars)) <= read, f"dead code: {eqn}"
            if eqn.primitive.name == "jit":
                calls.append(eqn.params["name"])
                walk(eqn.params["jaxpr"].jaxpr)
            elif eqn.primitive.name == "custom_vjp_call":
                walk(eqn.params["call_jaxpr"].jaxpr)
            else:
                primitives.append(eqn.primitive.name)

    with jaxops.default_implementation("plain"):
        function = functools.partial(getattr(jaxops, op), **options)
        walk(jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(s, dtype) for s in shapes)).jaxpr)
    return calls, primitives


@pytest.mark.parametrize("channel_axis", [-1, 1])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_each_op_is_one_named_call_of_one_windowed_primitive(axes, channel_axis):
    x, w = (4,) * (axes + 2), (4,) * (axes + 2)
    options = {"stride": 2, "padding": 1, "channel_axis": channel_axis}
    convolution = ["conv_general_dilated"]
    for op, shapes, more, want in [
        ("max_pool", [x], {"window": 3, "ceil_mode": True}, ["reduce_window_max"]),
        ("relu_max_pool", [x], {"window": 3}, ["reduce_window_max", "max"]),
        ("avg_pool", [x], {"window": 3}, ["reduce_window_sum", "div"]),
        (f"conv{axes}d", [x, w], {"dtype": "bfloat16"}, convolution),
        (f"conv{axes}d", [x, w, (4,)], {}, [*convolution, "reshape", "add"]),
        (f"conv_transpose{axes}d", [x, w], {}, ["rev", *convolution]),
    ]:
        assert traced(op, *shapes, **options, **more) == ([op], want)


def test_options_that_shapes_do_not_show_are_in_the_names_of_calls():
    x, w = (1, 4, 4, 2), (3, 3, 1, 2)
    calls, primitives = traced("conv2d", x, w, groups=2, padding=1, padding_mode="reflect")
    assert calls == ["reflect_pad", "conv2d"]
    assert set(primitives) == {"slice", "rev", "concatenate", "conv_general_dilated"}
    assert traced("resize", x, size=7, method="nearest")[0] == ["resize", "nearest"]
    aligned = traced("resize", x, size=7, method="bicubic", align_corners=True)
    assert aligned[0][:2] == ["resize", "bicubic_align_corners"]
    pooled = traced("adaptive_avg_pool", x, size=2)
    assert pooled == (["adaptive_avg_pool"], ["reduce_window_sum", "div"])


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", ["max_pool", "relu_max_pool"])
@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
def test_max_pools_treat_ties_nan_and_empty_windows_as_they_otherwise_do(name, dtype):
    x = np.round(normal("x", (2, 9, 2))).at[0, 3].set(jnp.nan).astype(dtype)
    op, g = (
        functools.partial(getattr(jaxops, name), window=2, padding=3),
        np.ones((2, 7, 2), x.dtype),
    )
    want = value_and_pullback(op, g, x)
    with jaxops.default_implementation("plain"):
        got = value_and_pullback(op, g, x)
    np.testing.assert_equal(*jax.tree.map(lambda a: np.asarray(a, np.float32), (got, want)))
