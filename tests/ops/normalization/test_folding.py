"""A folded convolution and batch norm is as accurate as the two ops, against float64."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support import reference
from tests.support.basics import TOLERANCE, normal, timm_weights
from tests.support.reference import f64, relative_error

SHAPE, OUTPUTS = (4, 16, 16, 64), 96
NAMES = ("y", "mean", "var", "dx", "dw", "dscale", "dbias", "dresidual")


def ordinary(rng):
    y_shape = (*SHAPE[:-1], OUTPUTS)
    return {
        "g": rng.normal(size=y_shape),
        "x": np.maximum(rng.normal(size=SHAPE), 0),
        "w": rng.normal(size=(1, 1, SHAPE[-1], OUTPUTS)) / 8,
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


def large_mean_with_a_border(a, rng):
    x = 100 + rng.normal(size=SHAPE)
    x[:, 0] = 0
    return large_mean_that_the_filter_cancels(a, rng) | {"x": x}


def zero_and_negative_scales(a, rng):
    return {"scale": a["scale"] * rng.choice([-1, 0, 1, 1e-4], OUTPUTS)}


def dead_filters_and_inputs(a, rng):
    x = np.where(rng.random(SHAPE[-1]) < 0.3, rng.choice([0, 7.3], SHAPE[-1]), a["x"])
    return {"x": x, "w": a["w"] * rng.choice([0, 1e-6, 1], OUTPUTS)}


def a_gradient_with_a_mean(a, rng):
    return {"g": a["g"] + 10}


def small_gradients_of_large_inputs(a, rng):
    return {"g": a["g"] / 8, "x": a["x"] * 200}


def small_scales_of_wide_inputs(a, rng):
    quiet = {"bias": 0 * a["bias"], "residual": 0 * a["residual"], "g": 100 * a["g"]}
    return quiet | {"x": 30 * rng.normal(size=SHAPE), "scale": 1e-3 * a["scale"]}


def tiny_scales(a, rng):
    return small_scales_of_wide_inputs(a, rng) | {"x": a["x"], "scale": 1e-5 * a["scale"]}


def inputs_of_many_sizes(a, rng):
    sizes = 10 ** rng.uniform(-2, 3, SHAPE[-1])
    return {"x": a["x"] * sizes, "w": a["w"] / sizes[:, None]}


def all_scales_zero(a, rng):
    return {"scale": 0 * a["scale"]}


def nothing_special(a, rng):
    return {}


CASES = [
    nothing_special,
    large_mean,
    large_mean_that_the_filter_cancels,
    outliers,
    correlated_channels,
    zero_and_negative_scales,
    dead_filters_and_inputs,
    a_gradient_with_a_mean,
    small_gradients_of_large_inputs,
    small_scales_of_wide_inputs,
    tiny_scales,
    inputs_of_many_sizes,
    all_scales_zero,
]


def arguments(case, dtype):
    rng = np.random.default_rng(0)
    arrays = ordinary(rng)
    return typed(arrays | case(arrays, rng), dtype)


def typed(arrays, dtype):
    wide = ("w", "scale", "bias")
    return [np.asarray(a).astype("float32" if n in wide else dtype) for n, a in arrays.items()]


@functools.partial(jax.jit, static_argnames=("training", "activation"))
def run(g, x, w, scale, bias, residual, stats, *, training, activation):
    def op(x, w, scale, bias, residual):
        options = {"training": training, "activation": activation, "decay": 0.0}
        return jaxops.conv_batch_norm(x, w, scale, bias, stats, residual=residual, **options)

    y, pullback, stats = jax.vjp(op, x, w, scale, bias, residual, has_aux=True)
    return y, *stats, *pullback(g)


def in_float64(g, x, w, *rest, training, activation):
    """Return the results in the order of NAMES. Evaluation uses the batch's own statistics."""
    x, w = f64(x), f64(w)[0, 0]
    stats = [a if training else a.astype(np.float32) for a in reference.moments(x @ w)]
    options = {"activation": activation, "running": None if training else stats}
    y, (dproduct, *grads) = reference.batch_norm(g, x @ w, *rest, **options)
    dw = np.tensordot(x, dproduct, [(0, 1, 2)] * 2)[None, None]
    return y, *stats, dproduct @ w.T, dw, *grads


def losses_of_accuracy(args, dtype, training, activation):
    """Return the results that are worse folded than three times the two ops, or one rounding."""
    g, *args = args
    if activation in ("relu", "relu6"):
        # Which side of a kink an element falls on is luck within a rounding of it, and a single
        # one outweighs all of the arithmetic.
        z = in_float64(g, *args, training=training, activation=None)[0]
        g = np.where(np.minimum(abs(z), abs(z / 6 - 1)) < 3 * TOLERANCE[dtype], 0, g).astype(
            g.dtype
        )
    options = {"training": training, "activation": activation}
    want = in_float64(g, *args, **options)
    stats, errors = jaxops.RunningStats(*map(np.float32, want[1:3])), []
    for setting in ("xla-folded", "xla-unfolded"):
        with jaxops.default_implementation(setting):
            got = run(g, *args, stats, **options)
        errors.append(dict(zip(NAMES, map(relative_error, got, want), strict=True)))
        # A mean may be near 0. It needs to be as good as y is, in standard deviations.
        errors[-1]["mean"] = np.linalg.norm(f64(got[1]) - want[1]) / np.sqrt(want[2].sum())
    folded, unfolded = errors
    unfolded["mean"] = max(unfolded["mean"], unfolded["y"])
    return {
        name: (folded[name], unfolded[name])
        for name in NAMES
        if not folded[name] <= max(3 * unfolded[name], TOLERANCE[dtype])
    }


@pytest.mark.parametrize(
    ("dtype", "training", "activation"),
    [
        pytest.param("bfloat16", True, "relu", marks=pytest.mark.oldest_jax),
        ("bfloat16", True, "silu"),
        ("float16", True, "silu"),
        ("bfloat16", False, "relu"),
    ],
)
def test_as_accurate_as_the_two_ops(dtype, training, activation):
    losses = {
        case.__name__: losses_of_accuracy(arguments(case, dtype), dtype, training, activation)
        for case in CASES
    }
    assert not {name: loss for name, loss in losses.items() if loss}


def test_a_variance_that_is_far_below_that_of_the_inputs():
    args = arguments(large_mean_with_a_border, "bfloat16")
    assert "var" not in losses_of_accuracy(args, "bfloat16", True, "relu")


def test_grey_photos_in_three_channels():
    from sklearn.datasets import load_sample_image

    grey = load_sample_image("china.jpg")[None, :128, :128, 1:2]
    x, w = np.tile(grey, 3).astype("bfloat16"), np.asarray(normal("w", (1, 1, 3, 64)))
    one = np.ones(64, np.float32)
    with jaxops.default_implementation("xla-folded"):
        y, _ = jaxops.conv_batch_norm(x, w, one, 0 * one, (one, one), training=True)
    want = f64(x) @ f64(w.astype(x.dtype))[0, 0]
    assert abs(f64(y) - (want - want.mean((0, 1, 2))) / want.std((0, 1, 2))).max() < 0.04
    assert abs(f64(y).std((0, 1, 2)) - 1).max() < 0.005


@pytest.mark.parametrize(
    ("inputs", "window", "means", "most"),
    [
        (3, 3, (228, 228), 0.01),
        (64, 3, (288, 288), 0.02),
        (64, 3, (-288, 288), 0.02),
        (64, 1, (288, 288), 0.07),
        (16, 1, (-288, 288), 0.01),
    ],
)
def test_evaluation_leaves_each_mean_where_training_put_it(inputs, window, means, most):
    rng = np.random.default_rng(0)
    x = rng.uniform(*means, inputs) + 10 * rng.normal(size=(4, 24, 24, inputs))
    w, one = np.float32(rng.normal(size=(window, window, inputs, 96)) / 8), np.ones(96, "f")

    @jax.jit
    def both_modes(x, w):
        op = functools.partial(jaxops.conv_batch_norm, x, w, one, one / 4)
        trained, stats = op((one, one), training=True, decay=0.0)
        return trained, op(stats, training=False)[0]

    with jaxops.default_implementation("xla-folded"):
        trained, evaluated = map(f64, both_modes(x.astype("bfloat16"), w))
    assert abs((trained - evaluated).mean((0, 1, 2))).max() < most
    assert abs(evaluated.std((0, 1, 2)) - 1).max() < 0.02


@pytest.mark.slow
def test_as_accurate_on_timm_weights_and_photos():
    from sklearn.datasets import load_sample_images

    model, state = nn.load_timm_resnet(timm_weights("resnet50"))
    photos = np.stack(load_sample_images().images)[:, 100:356, 200:456] / np.float32(64) - 2

    @jax.jit
    def last_inputs(model, state, x):
        """Return what the last convolution of two blocks is given, with that layer."""
        maps, found = model.feature_maps(x, state, training=False)[0], []
        for i in (0, 2):
            h, path, states = maps[i + 1], model.stages[i][1].path, state["stages"][i][1]["path"]
            for layer, stats in zip(path[:2], states, strict=False):
                h, _ = layer(h, stats, training=False)
            found.append((h, maps[i + 1], path[2]))
        return found

    for x, residual, unit in last_inputs(model, state, photos):
        arrays = {"g": normal("g", residual.shape), "x": x, "w": unit.conv.weight}
        arrays |= {"scale": unit.norm.scale, "bias": unit.norm.bias, "residual": residual}
        for dtype in ("bfloat16", "float16"):
            assert not losses_of_accuracy(typed(arrays, dtype), dtype, True, "relu"), dtype
