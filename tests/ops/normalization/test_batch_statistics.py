"""Batch norm's statistics on structured images, and in steps that go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import RunningStats
from jaxops._ops.normalization.moments import _sample
from tests.support import reference
from tests.support.basics import assert_close, normal

SHAPE = (32, 32, 32)


def patterns():
    """Return one channel for each pattern."""
    rng, index = np.random.default_rng(0), np.s_
    places = [index[:, :, column] for column in (0, 16, 31)] + [index[:, row] for row in (0, 16)]
    places += [index[:, :, ::2], index[:, 16, 16], index[16], index[:, 4:-4, 4:-4], index[:3]]
    places += [rng.random(SHAPE) < share for share in (1e-2, 1e-3, 1e-4)]
    # One spike, just where the estimate of the mean looks.
    sampled = _sample(jnp.arange(np.prod(SHAPE)).reshape(*SHAPE, 1), 3, 128)[0, 0]
    places.append(np.unravel_index(int(sampled), SHAPE))
    x = np.zeros((*SHAPE, len(places)), np.float32)
    for channel, place in enumerate(places):
        x[..., channel][place] = 0.9
    return x


def test_stripes_borders_padding_and_sparse_images(implementation):
    x = patterns()
    x = np.concatenate([x, 100 - x], axis=-1)[..., :: 1 if implementation == "xla" else 7]
    one, stats = np.ones(x.shape[-1], np.float32), RunningStats.init(x.shape[-1])
    options = {"training": True, "decay": 0.0, "eps": 0.0, "implementation": implementation}
    y, stats = jax.jit(lambda x: jaxops.batch_norm(x, one, 0 * one, stats, **options))(x)
    np.testing.assert_allclose(stats, reference.moments(x), rtol=1e-5)
    want, _ = reference.batch_norm(x, x, 1, 0, eps=0)
    assert_close(list(np.moveaxis(y, -1, 0)), list(np.moveaxis(want, -1, 0)))


@pytest.mark.parametrize("channel_axis", [0, 1])
def test_the_sample_follows_the_channel_axis(channel_axis):
    x = np.float32([1e4, -1e4, 1e5]) + np.asarray(normal("x", (20, 10, 3)))
    one, options = np.ones(3, np.float32), {"training": True, "decay": 0.0}
    moved = np.moveaxis(x, -1, channel_axis)
    _, stats = jaxops.batch_norm(moved, one, one, (one, one), channel_axis=channel_axis, **options)
    assert_close(stats, reference.moments(x))


@pytest.mark.parametrize(
    ("x_spec", "stats_spec"), [(jax.P("d", None), jax.P("d")), (jax.P(None, "d"), jax.P(None))]
)
def test_the_statistics_keep_their_explicit_sharding(x_spec, stats_spec):
    x, one = np.asarray(normal("x", (200, 2))), np.ones(2, np.float32)
    explicit = (jax.sharding.AxisType.Explicit,)
    step = jax.jit(lambda x, a: jaxops.batch_norm(x, one, one, (a, a), training=True, decay=0.0)[1])
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",), axis_types=explicit)):
        stats = step(jax.device_put(x, x_spec), jax.device_put(one, stats_spec))
    assert [jax.typeof(a).sharding.spec for a in stats] == [stats_spec] * 2
    assert_close(stats, reference.moments(x))


def test_a_float16_step_that_overflows_is_skipped_whole(implementation):
    optimizer, stats = optax.apply_if_finite(optax.sgd(0.1), 5), RunningStats.init(2)

    @jax.jit
    def step(scale, x):
        def loss(scale):
            options = {"training": True, "implementation": implementation}
            y, new = jaxops.batch_norm(x * 1000, scale, 0 * scale, stats, **options)
            return (y**3).sum(), (y, new)

        grads, (y, new) = jax.grad(loss, has_aux=True)(scale)
        return y, new, optimizer.update(grads, optimizer.init(scale))[0]

    y, new, updates = step(jnp.ones(2), np.float16([[1, 1], [100, 3]]))
    assert np.isfinite(y).tolist() == [[False, True]] * 2
    np.testing.assert_allclose(new, [[0, 200], [1, 0.9 + 1e5]], rtol=1e-6)
    assert not updates.any()


def test_an_infinite_gradient_stops_at_a_closed_relu(implementation):
    one = np.ones(1, np.float32)

    def loss(x, scale):
        options = {"training": True, "activation": "relu", "implementation": implementation}
        return jnp.sqrt(jaxops.batch_norm(x, scale, 0 * one, (one, one), **options)[0]).sum()

    x = np.float32([[-1], [0], [4]])
    y, _ = reference.batch_norm(x, x, 1, 0, activation="relu")
    _, want = reference.batch_norm((y > 0) / 2 / np.sqrt(y.max()), x, 1, 0, activation="relu")
    assert_close(jax.jit(jax.grad(loss, (0, 1)))(x, one), want[:2], 1e-4)


def test_for_accelerate_a_variance_that_overflows_normalises_to_zero():
    x, bias = np.float32([[1e20, 1], [0, 3], [0, 1], [0, 3]]), np.float32([5, 0])

    def normalize(x):
        options = {"training": True, "eps": 0.0, "_zero_on_overflow": True}
        return jaxops.batch_norm_forward(x, jnp.ones(2), bias, (bias, bias), **options)[0]

    y, pullback = jax.vjp(normalize, x)
    assert y.T.tolist() == [[5, 5, 5, 5], [-1, 1, -1, 1]]
    assert pullback(jnp.ones_like(y))[0][:, 0].tolist() == [0, 0, 0, 0]
