"""Group norm and layer norm against NumPy in float64."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import platforms
from tests.support import reference
from tests.support.basics import assert_close, normal, value_and_pullback
from tests.support.reference import f64

SHAPE = (2, 9, 7, 6)


def truth(g, x, scale, bias, groups, activation=None, eps=1e-5):
    """Return y and the three gradients for channels-last x, by each group's Jacobian."""
    value, slope = reference.ACTIVATIONS[activation]
    g, x, scale, bias = map(f64, (g, x, scale, bias))
    x_hat, dx = np.zeros_like(x), np.zeros_like(x)
    for example in range(len(x)):
        for run in np.split(np.arange(x.shape[-1]), groups):
            at = (example, ..., slice(run[0], run[-1] + 1))
            std = np.sqrt(x[at].var() + eps)
            x_hat[at] = (x[at] - x[at].mean()) / std
            n, flat = x[at].size, x_hat[at].ravel()
            jacobian = (np.eye(n) - 1 / n - np.outer(flat, flat) / n) / std
            dz = g[at] * slope(x_hat[at] * scale[run] + bias[run])
            dx[at] = (jacobian @ (dz * scale[run]).ravel()).reshape(dz.shape)
    z, others = x_hat * scale + bias, tuple(range(x.ndim - 1))
    dz = g * slope(z)
    return value(z), (dx, (dz * x_hat).sum(others), dz.sum(others))


def arguments(shape, dtype="float32"):
    channels = shape[-1:]
    g, x = normal("g", shape, dtype), normal("x", shape, dtype)
    return g, x, normal("scale", channels), normal("bias", channels)


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    ("shape", "groups", "activation", "channel_axis", "dtype"),
    [
        (SHAPE, 3, "tanh", -1, "float32"),
        (SHAPE, 6, "relu", 1, "bfloat16"),
        (SHAPE, 1, None, 2, "float16"),
        ((3, 8), 2, None, 1, "float32"),
    ],
)
def test_group_norm(shape, groups, activation, channel_axis, dtype):
    def op(x, *rest):
        options = {"groups": groups, "activation": activation, "channel_axis": channel_axis}
        y = jaxops.group_norm(jnp.moveaxis(x, -1, channel_axis), *rest, **options)
        return jnp.moveaxis(y, channel_axis, -1)

    args = arguments(shape, dtype)
    got = value_and_pullback(op, *args)
    assert got[0].dtype == dtype
    assert_close(got, truth(*args, groups, activation))


@pytest.mark.parametrize(("shape", "dtype"), [((2, 3, 10), "bfloat16"), ((10,), "float32")])
def test_layer_norm(shape, dtype):
    g, x, scale, bias = arguments(shape, dtype)
    y, (dx, *rest) = truth(g.reshape(-1, 10), x.reshape(-1, 10), scale, bias, 1)
    got = value_and_pullback(jaxops.layer_norm, g, x, scale, bias)
    assert_close(got, (y.reshape(shape), dx.reshape(shape), rest))


def with_first(x, value):
    x = x.copy()
    x.reshape(len(x), -1)[:, 0] = value
    return x


HARD = {
    "a large mean": lambda noise: noise + 1e4,
    "a mean that leaves one bit": lambda noise: (noise > 0) + np.float32(1.6e7),
    "an outlier in front of a large mean": lambda noise: with_first(noise + 1e4, -1e3),
    "an outlier in front": lambda noise: with_first(noise, 1e6),
}


@pytest.mark.parametrize(
    ("op", "shape", "groups"),
    [(jaxops.layer_norm, (3, 300), 1), (functools.partial(jaxops.group_norm, groups=2), SHAPE, 2)],
    ids=["layer_norm", "group_norm"],
)
def test_hard_inputs(op, shape, groups):
    g, noise, scale, bias = map(np.asarray, arguments(shape))
    both = jax.jit(functools.partial(value_and_pullback, op))
    for make in HARD.values():
        x = make(noise)
        assert_close(both(g, x, scale, bias), truth(g, x, scale, bias, groups), 2e-6)
    for constant in (100.1, 1e30):
        y, _ = both(g, np.full(shape, constant, "f"), scale, bias)
        np.testing.assert_array_equal(y, np.broadcast_to(bias, shape))
    assert np.isnan(both(g, noise * 1e25, scale, bias)[0]).all()


def test_scale_and_bias_may_be_left_out_and_eps_has_a_gradient():
    g, x, *_ = arguments((3, 8))
    y, (_, deps) = value_and_pullback(
        lambda x, eps: jaxops.layer_norm(x, None, None, eps=eps), g, x, np.float32(0.5)
    )
    low, want, high = (
        truth(g, x, np.ones(8), np.zeros(8), 1, eps=e)[0] for e in (0.4999, 0.5, 0.5001)
    )
    assert_close((y, deps), (want, np.sum(f64(g) * (high - low)) / 2e-4))


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4)])
def test_empty_arrays(shape):
    y, grads = value_and_pullback(functools.partial(jaxops.group_norm, groups=2), *arguments(shape))
    assert y.shape == shape and not any(np.any(grad) for grad in grads)


@pytest.mark.oldest_jax
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    "spec", [jax.P("parts"), jax.P(None, "parts"), jax.P(*[None] * 3, "parts")]
)
def test_images_large_enough_to_be_sampled_may_be_sharded(spec):
    g, x, scale, bias = map(np.asarray, arguments((2, 4, 5, 4)))
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("parts",), axis_types=explicit)):
        op = functools.partial(jaxops.group_norm, groups=2, activation="silu")
        got = value_and_pullback(op, *jax.device_put((g, x), spec), scale, bias)
    assert_close(got, truth(g, x, scale, bias, 2, "silu"))


def test_the_sums_for_a_gpu_in_both_modes(monkeypatch):
    def results(g, *args):
        op = functools.partial(jaxops.group_norm, groups=3, activation="silu")
        return value_and_pullback(op, g, *args), jax.jvp(op, args, (g, *args[1:]))[1]

    args = arguments(SHAPE)
    want = jax.jit(lambda *a: results(*a))(*args)
    on_cuda = {"platform_dependent": lambda x, default, cuda=None, cpu=None: (cuda or default)(x)}
    monkeypatch.setattr(platforms, "lax", SimpleNamespace(**vars(jax.lax) | on_cuda))
    jax.clear_caches()
    lowered = jax.jit(results).lower(*args)
    jax.clear_caches()
    assert "complex" in lowered.as_text()
    assert_close(lowered.compile()(*args), want)
