"""A folded convolution and batch norm is as accurate as the two ops, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TOLERANCE

import jaxops
from benchmarks import reference
from benchmarks.reference import f64, relative_error

SHAPE, OUTPUTS = (4, 16, 16, 16), 48
NAMES = ("y", "mean", "var", "dx", "dw", "dscale", "dbias", "dresidual")


def ordinary(rng):
    y_shape = (*SHAPE[:-1], OUTPUTS)
    return {
        "g": rng.normal(size=y_shape),
        "x": np.maximum(rng.normal(size=SHAPE), 0),
        "w": rng.normal(size=(1, 1, SHAPE[-1], OUTPUTS)) / 4,
        "scale": rng.uniform(0.5, 1.5, OUTPUTS),
        "bias": rng.normal(size=OUTPUTS) / 2,
        "residual": rng.normal(size=y_shape),
    }


def large_mean(a, rng):
    return {"x": 1e3 + 8 * rng.normal(size=SHAPE)}


def large_mean_that_the_filter_cancels(a, rng):
    return large_mean(a, rng) | {"w": a["w"] - a["w"].mean(2, keepdims=True)}


def outliers(a, rng):
    return {"x": a["x"] + 1e3 * (rng.random(SHAPE) < 2e-4)}


def correlated_channels(a, rng):
    shared = 100 * rng.normal(size=(*SHAPE[:-1], 1))
    return {"x": a["x"] + shared, "w": a["w"] - a["w"].mean(2, keepdims=True)}


def zero_and_negative_scales(a, rng):
    return {"scale": a["scale"] * rng.choice([-1, 0, 1, 1e-4], OUTPUTS)}


def dead_filters_and_inputs(a, rng):
    x = np.where(rng.random(SHAPE[-1]) < 0.3, rng.choice([0, 7.3], SHAPE[-1]), a["x"])
    return {"x": x, "w": a["w"] * rng.choice([0, 1e-6, 1], OUTPUTS)}


def a_gradient_with_a_mean(a, rng):
    return {"g": a["g"] + 10}


def small_gradients_of_large_inputs(a, rng):
    return {"g": a["g"] / 8, "x": a["x"] * 200}


CASES = [
    lambda a, rng: {},
    large_mean,
    large_mean_that_the_filter_cancels,
    outliers,
    correlated_channels,
    zero_and_negative_scales,
    dead_filters_and_inputs,
    a_gradient_with_a_mean,
    small_gradients_of_large_inputs,
]


def arguments(case, dtype, seed=0):
    rng = np.random.default_rng(seed)
    arrays = ordinary(rng)
    arrays |= case(arrays, rng)
    wide = ("w", "scale", "bias")
    return [a.astype(np.float32 if name in wide else jnp.dtype(dtype)) for name, a in arrays.items()]


@functools.partial(jax.jit, static_argnames=("training", "activation"))
def run(g, x, w, scale, bias, residual, stats, *, training, activation):
    def op(x, w, scale, bias, residual):
        options = {"training": training, "activation": activation, "decay": 0.0}
        return jaxops.conv_batch_norm(x, w, scale, bias, stats, residual=residual, **options)

    y, pullback, stats = jax.vjp(op, x, w, scale, bias, residual, has_aux=True)
    return y, *stats, *pullback(g)


def in_float64(g, x, w, scale, bias, residual, *, training, activation):
    """Return the results in the order of NAMES. Evaluation uses the batch's own statistics."""
    x, w = f64(x), f64(w)[0, 0]
    product = x @ w
    stats = [a if training else a.astype(np.float32) for a in reference.moments(product)]
    y, (dproduct, *grads) = reference.batch_norm(
        g, product, scale, bias, residual, activation=activation, running=None if training else stats
    )
    dw = np.tensordot(x, dproduct, [(0, 1, 2)] * 2)[None, None]
    return y, *stats, dproduct @ w.T, dw, *grads


def losses_of_accuracy(args, dtype, **options):
    """Return the results that are worse folded than three times the two ops, or one rounding."""
    want = in_float64(*args, **options)
    stats = jaxops.RunningStats(*map(np.float32, want[1:3]))
    errors = []
    for setting in ("xla-folded", "xla-unfolded"):
        with jaxops.default_implementation(setting):
            errors.append(map(relative_error, run(*args, stats, **options), want))
    return {
        name: (folded, unfolded)
        for name, folded, unfolded in zip(NAMES, *errors, strict=True)
        if not folded <= max(3 * unfolded, TOLERANCE[dtype])
    }


# A smooth activation shows the arithmetic; at a kink, one flipped element outweighs all of it.
@pytest.mark.parametrize("activation", ["silu", "relu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_training_is_as_accurate_as_the_two_ops(dtype, activation):
    for case in CASES:
        args = arguments(case, dtype)
        assert not losses_of_accuracy(args, dtype, training=True, activation=activation), case
