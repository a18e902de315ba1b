"""Seeded random models: each file runs in ONNX Runtime, and gives JAX's values at other sizes."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import nn
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from tests.support.exporting import as_model, assert_same, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Each step takes a random generator, an NHWC array of any size, and the arrays that came before it.


def vector(rng, x):
    return normal(x.shape[-1], seed=rng.randrange(99))


def convolution(rng, x, earlier):
    window, groups = rng.choice([1, 2, 3]), rng.choice([1, 1, x.shape[-1]])
    w = normal(window, window, x.shape[-1] // groups, groups * rng.choice([1, 2, 8 // groups or 1]))
    options = {"stride": rng.choice([1, 1, 2, (1, 3)]), "groups": groups}
    options["padding"] = rng.choice(["SAME", window // 2, ((window, 0), (0, window))])
    options["padding_mode"] = "zeros" if options["padding"] == "SAME" else rng.choice(PADDINGS)
    return jaxops.conv2d(x, w / window, rng.choice([None, vector(rng, w)]), **options)


def transposed(rng, x, earlier):
    w, stride = normal(*[rng.choice([1, 2, 3])] * 2, 2, x.shape[-1]) / 2, rng.choice([1, 2])
    return jaxops.conv_transpose2d(x, w, stride=stride, padding=rng.choice([0, "SAME"]))


def pool(rng, x, earlier):
    options = rng.choice([{"padding": "SAME"}, {"padding": 1}, {"padding": 1, "ceil_mode": True}])
    function = rng.choice([jaxops.max_pool, jaxops.avg_pool])
    return function(x, rng.choice([2, 3]), stride=rng.choice([1, 2]), **options)


def window(rng, x, earlier):
    start, combine = rng.choice([(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    sizes = rng.choice([(1, 2, 2, 1), (1, 3, 1, 1), (1, 1, 1, 3), (2, 1, 2, 1)])
    return lax.reduce_window(x, start, combine, sizes, (1, 1, rng.choice([1, 2]), 1), "SAME")


def resampling(rng, x, earlier):
    size = rng.choice([1, 5, (2, 7), rng.choice(earlier).shape[1:3], (2 * x.shape[1], x.shape[2])])
    if (method := rng.choice(["nearest", "bilinear", "bicubic", "mean"])) == "mean":
        return jaxops.adaptive_avg_pool(x, size)
    corners = method != "nearest" and rng.random() < 0.3
    return jaxops.resize(x, size, method=method, align_corners=corners)


def norm(rng, x, earlier):
    scale, bias, groups = vector(rng, x), vector(rng, x), rng.choice([1, x.shape[-1]])
    stats = jaxops.RunningStats(vector(rng, x), np.exp(vector(rng, x)))
    return rng.choice(
        [
            lambda: jaxops.batch_norm(x, scale, bias, stats, training=False)[0],
            lambda: jaxops.layer_norm(x, scale, bias, eps=0.1),
            lambda: jaxops.group_norm(x, scale, bias, groups=groups, eps=0.1),
            lambda: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 0.1),
        ]
    )()


def activation(rng, x, earlier):
    return nn.Activation(rng.choice([*ACTIVATIONS, jax.nn.elu, jnp.sin])).apply(x)


def arithmetic(rng, x, earlier):
    constant = rng.choice([2.0, -0.5, 1.0, 2 + np.abs(vector(rng, x))[None, None, None]])
    reduced = rng.choice([jnp.mean, jnp.max])(x, rng.choice([0, 1, 3, (1, 2)]), keepdims=True)
    return rng.choice(
        [x * constant, x / constant, x + constant, constant - x, x - reduced, x * jnp.tanh(reduced)]
    )


def moving(rng, x, earlier):
    sides = ((0, 0), (1, 0), (1, 2), (0, 0))
    return rng.choice(
        [
            lambda: x.swapaxes(1, 2),
            lambda: jnp.flip(x, rng.randrange(4)),
            lambda: x[:, ::2, :1],
            lambda: jnp.pad(x, sides, constant_values=rng.choice([0, 0, 1])),
            lambda: lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 1), (1, -1, 0), (0, 0, 0)]),
            lambda: nn.Upsample(2).apply(x),
            lambda: x.reshape(x.shape[0], 1, -1, x.shape[-1]),
            lambda: x @ normal(x.shape[-1], 3) / 2,
        ]
    )()


def joining(rng, x, earlier):
    other = jaxops.resize(rng.choice(earlier), x.shape[1:3])
    if other.shape[-1] not in (1, x.shape[-1]):
        return jnp.concatenate([x, other], -1)
    return rng.choice([jnp.add, jnp.subtract, jnp.maximum])(x, other)


PADDINGS = ["zeros", "zeros", "replicate"]
STEPS = [convolution, convolution, transposed, pool, window, resampling, resampling]
STEPS += [norm, activation, arithmetic, moving, moving, joining]


def random_function(seed, x):
    rng, arrays = random.Random(seed), [x]
    for _ in range(rng.randint(2, 7)):
        arrays.append(rng.choice(STEPS)(rng, arrays[-1], arrays))
    return arrays[-1], rng.choice(arrays)


@pytest.mark.parametrize("any_size", [False, True])
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 5)) for seed in range(25)]
)
def test_a_random_model_gives_jaxs_values(tmp_path, seed, any_size):
    rng, path = random.Random(seed), tmp_path / "model.onnx"
    model = as_model(functools.partial(random_function, 2 * seed + any_size))
    shape = (rng.choice([1, 3]), rng.randint(1, 9), rng.randint(1, 9), rng.choice([1, 3, 8]))
    example = normal(2, *((8, 6) if any_size else shape[1:3]), shape[3])
    nn.export_onnx(path, model, None, example, any_size=any_size)
    assert_same(path, model, None, normal(*shape), least_scale=0.1)  # Steps may cancel.
