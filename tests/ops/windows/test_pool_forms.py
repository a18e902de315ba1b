"""Each platform's form of the pools, run on the CPU against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.ops.windows.test_any_rank import noise, sent_back, sources
from tests.support.basics import assert_close, value_and_pullback
from tests.support.reference import f64

pytestmark = pytest.mark.usefixtures("quick_compiles")

# The sizes, window, stride and padding.
GEOMETRIES = {
    "small": ((5, 6), (3, 3), (2, 2), ((1, 1), (1, 0))),
    "a long window": ((330,), (301,), (1,), ((3, 2),)),
    "a long window with a stride": ((150,), (45,), (6,), ((50, 0),)),
    "global": ((9, 37), (9, 37), (9, 37), ((0, 0),) * 2),
    "many overlaps": ((6, 5, 9), (5, 3, 9), (1, 1, 2), ((1, 2), (2, 0), (4, 4))),
}


@pytest.fixture(params=["cpu", "cuda", "tpu"])
def platform(request, monkeypatch):
    """Run the branches that a machine of this platform would."""

    def chosen(*args, default=None, **branches):
        return branches.get(request.param, default)(*args)

    monkeypatch.setattr(lax, "platform_dependent", chosen)
    monkeypatch.setattr(jax, "default_backend", lambda: request.param.replace("cuda", "gpu"))
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_values_and_gradients_with_ties_and_nan(platform, geometry):
    size, window, stride, padding = GEOMETRIES[geometry]
    shape, first = (1, *size, 3), geometry in ("small", "a long window with a stride")
    at = sources(shape, window, stride, padding, [1] * len(size))
    x, g = (np.float32(a) for a in noise(shape, at.shape[:-1]))
    hard = np.round(2 * x - 4)
    hard[..., 1] = np.where(x[..., 1] > 1.5, np.nan, hard[..., 1])
    if platform != "tpu":  # A CPU's native gradient, unlike a TPU's, lets the padding win ties.
        hard[..., 2] = np.where(x[..., 2] < 2.5, -np.inf, hard[..., 2])

    def pool(name, x):
        axis = 1 if first else -1
        options = {"stride": stride, "padding": padding, "channel_axis": axis}
        y = getattr(jaxops, name)(jnp.moveaxis(x, -1, axis), window, **options)
        return jnp.moveaxis(y, axis, -1)

    name = "relu_max_pool" if geometry == "small" else "max_pool"
    cells = np.append(-np.inf, f64(hard))[at]
    y = np.where(at.any(-1), cells.max(-1), np.finfo("float32").min)
    # As ranks, so that the padding is below even the cells that hold -inf.
    winner = np.where(at > 0, np.nan_to_num(cells, nan=99, neginf=-99), -100).argmax(-1)
    passed = np.where(y <= 0, 0, g) if name == "relu_max_pool" else g
    y = np.maximum(y, 0) if name == "relu_max_pool" else y
    dx = sent_back(np.take_along_axis(at, winner[..., None], -1)[..., 0], passed, shape)
    got, (got_dx,) = value_and_pullback(functools.partial(pool, name), g, hard)
    np.testing.assert_array_equal(got, y)
    np.testing.assert_array_equal(pool(name, hard), y)
    np.testing.assert_allclose(got_dx, dx, atol=1e-5)

    want = np.append(0, f64(x))[at].mean(-1), sent_back(at, g[..., None] / at.shape[-1], shape)
    assert_close(value_and_pullback(functools.partial(pool, "avg_pool"), g, x), want)


@pytest.mark.every_jax
@pytest.mark.parametrize("size", [16, 17])
def test_bfloat16_maxima_of_tiles_keep_nan_and_infinity(size):
    (x,) = noise((8, size, size, 64))
    x = np.select([x > 2, x > 1.8, x < 0], [np.nan, np.inf, -np.inf], x).astype(jnp.bfloat16)
    want = f64(x)[:, :16, :16].reshape(8, 8, 2, 8, 2, 64).max((2, 4))
    np.testing.assert_array_equal(f64(jaxops.max_pool(x, 2)), want)


def test_many_overlapping_gradients_are_added_in_float32(platform):
    x = np.zeros((1, 1200, 1), jnp.bfloat16)
    x[0, 600] = 1
    dx = jaxops.max_pool_backward(x, np.ones((1, 689, 1), x.dtype), 512, stride=1)
    assert dx[0, 600, 0] == 512  # A sum in bfloat16 stops growing at 256.


@pytest.mark.every_jax
@pytest.mark.parametrize("explicit", [False, True])
def test_large_windows_under_sharding_vmap_and_forward_mode(explicit):
    def loss(x):
        pools = (jaxops.max_pool(x, 67, stride=1, padding=2), jaxops.avg_pool(x, 67, stride=1))
        return sum(jnp.sin(y).sum() for y in pools)

    def results(x):
        return jax.jvp(jax.vmap(jax.grad(loss)), (x,), (x,))

    def plain(x):
        walk = (1, 67, 1), (1, 1, 1)
        largest = lax.reduce_window(x, -np.inf, lax.max, *walk, ((0, 0), (2, 2), (0, 0)))
        total = lax.reduce_window(x, 0.0, lax.add, *walk, "VALID")
        return jnp.sin(largest).sum() + jnp.sin(total / 67).sum()

    x = np.float32(noise((2, 4, 140, 2))[0])
    want = jax.jit(lambda x: jax.jvp(jax.vmap(jax.grad(plain)), (x,), (x,)))(x)
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(kind,))):
        compiled = jax.jit(results).lower(x := jax.device_put(x, jax.P(None, "data"))).compile()
        assert_close(compiled(x), want)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.every_jax
def test_the_average_of_ones_is_exactly_one(platform):
    def averages(x):
        pools = [jaxops.avg_pool(x[:, :n], n) for n in (41, 47, 49, 55, 61, 82, 83, 94, 97)]
        return jnp.concatenate([*pools, jaxops.avg_pool(x, 49, ceil_mode=True)], 1)

    x = np.broadcast_to(np.float32([1, -np.inf, 0]), (1, 139, 3))
    np.testing.assert_array_equal(jax.jit(averages)(x), x[:, :12])


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    "op",
    [
        functools.partial(jaxops.avg_pool, window=5, stride=2, padding=2),
        functools.partial(jaxops.adaptive_avg_pool, size=3),
        functools.partial(jaxops.resize, size=11),
    ],
    ids=lambda op: op.func.__name__,
)
def test_linear_transpose(op):
    x, g = (
        np.float32(a) for a in noise((1, 8, 8, 2), jax.eval_shape(op, np.ones((1, 8, 8, 2))).shape)
    )
    (back,) = jax.jit(jax.linear_transpose(op, x))(g)
    assert np.vdot(back, x) == pytest.approx(np.vdot(g, op(x)), rel=1e-4)
