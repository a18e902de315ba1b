"""Models with int8 products, which stay in 8 bits in the file."""

import collections
import functools
import random

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxops
from jaxops import nn
from tests.support.exporting import as_model, disturbed, exported, normal, operators, run

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY = jax.random.key(0)
X = normal(3, 9, 8, 8)


def quantized(w):
    scale = np.abs(w).max((0, 1, 2), keepdims=True) / 127
    return jaxops.Quantized(np.round(w / scale).astype(np.int8), scale)


def calibrated(w, ends, bias=None, **options):
    w = w if isinstance(w, jaxops.Quantized) else quantized(w)
    return nn.Conv2d(jaxops.Calibrated.of(w, np.float32(ends)), bias, **options)


def reader(ends):
    """A layer that gives its input as it was rounded."""
    return calibrated(np.eye(8, dtype=np.float32)[None, None], ends)


def compared(folder, layers, step, **options):
    """A value that falls between two levels may go to either, so a few differ by one step."""
    model = nn.Sequential(layers)
    nn.export_onnx(path := folder / "model.onnx", model, model.init_state(), X[:1, :6], **options)
    x = X if options else X[:, :6]
    want = jax.jit(lambda x: model(x, model.init_state(), training=False)[0])(x)
    steps = np.abs(run(path, x)[0] - want) / step
    assert steps.max() < 1.01 and np.mean(steps > 0.01) < 0.02 and len(np.unique(want)) > 8
    return operators(path)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 3)) for seed in range(12)]
)
def test_a_random_convolution_between_roundings_gives_jaxs_levels(tmp_path, seed):
    rng = random.Random(seed)
    window, groups = rng.choice([1, 2, 3]), rng.choice([1, 1, 2, 8])
    options = {"stride": rng.choice([1, 2]), "dilation": rng.choice([1, 2]), "groups": groups}
    options["padding"] = rng.choice([0, 1, "SAME"])
    options["padding_mode"] = rng.choice(["zeros", "zeros", "zeros", "replicate"])
    w = normal(window, window, 8 // groups, 8, seed=seed) / window
    ends, next_ends = (rng.choice([(-3, 3), (0, 7), (-1, 4.5), (0, 2.5)]) for _ in range(2))
    between = [nn.Activation("relu"), nn.Activation("relu6"), nn.MaxPool(3, 1, 1)]
    layers = [calibrated(w, ends, rng.choice([None, normal(8)]), **options)]
    layers += [*rng.sample(between, rng.randrange(3)), reader(next_ends)]
    compared(tmp_path, layers, np.ptp(next_ends) / 255, **({"any_size": True} if seed % 2 else {}))


def test_dead_and_negated_channels_stay_in_integers(tmp_path):
    w = quantized(normal(3, 3, 8, 8) / 8)
    w = w._replace(scale=w.scale * np.float32([1, -1, 1e-12, 0, 1, 1, 1, 1])[None, None, None])
    layers = [calibrated(w, (-3, 3), 1 + np.abs(normal(8)), padding=1), nn.Activation("relu")]
    counts = compared(tmp_path, [*layers, nn.MaxPool(), reader((0, 4))], 4 / 255)
    assert counts["If"] == counts["QuantizeLinear"] == 1 and "Relu" not in counts


def test_the_largest_sums_are_exact_with_signed_and_with_unsigned_weights(tmp_path):
    """Which of them a file takes depends on the CPU."""
    w = np.ones((3, 3, 8, 8), np.float32) * np.resize(np.float32([1, -1]), (1, 1, 1, 8)) / 72
    compared(tmp_path, [calibrated(w, (-3, 0.5), padding=1), reader((-1, 1))], 2 / 255)
    want = run(path := tmp_path / "model.onnx", X[:, :6])
    model = onnx.load(path)
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    branches = {branch.name: branch.g for branch in choice.attribute}
    branches["then_branch"].node[0].input[:] = branches["else_branch"].node[0].input
    onnx.save(model, path)
    np.testing.assert_array_equal(run(path, X[:, :6]), want)


def test_a_bias_that_the_integers_cannot_hold_stays_in_floats(tmp_path):
    w = jaxops.Quantized(np.eye(8, dtype=np.int8)[None, None], np.ones((1, 1, 1, 8), np.float32))
    layers = [calibrated(w, (-8, 8), normal(8) / 3), reader((-1, 1))]
    assert "If" not in compared(tmp_path, layers, 2 / 255)


def test_a_float_layer_between_roundings_keeps_its_weights(tmp_path):
    first = calibrated(np.eye(8, dtype=np.float32)[None, None], (-3, 3))
    first = first.replace(weight=first.weight._replace(output_range=first.weight.input_range))
    compared(tmp_path, [first, nn.Conv2d(normal(3, 3, 8, 8) / 8), reader((-3, 3))], 6 / 255)


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(jaxops.hybrid_conv2d, w=normal(3, 3, 8, 4), padding=1, stride=2),
        functools.partial(jaxops.hybrid_conv2d, w=reader((-1, 3)).weight, padding=1),
        jaxops.fake_quantize,
        lambda x: nn.Dense(normal(8, 4)).quantized().apply(x),
    ],
    ids=["hybrid_conv2d", "calibrated", "fake_quantize", "quantized"],
)
def test_the_int8_ops_give_jaxs_values(tmp_path, function):
    exported(tmp_path, as_model(function), None, X)


@pytest.mark.parametrize(
    "layer", [reader((-3, 3)), nn.Dense(jaxops.quantize(normal(8, 4), 0))], ids=["conv", "dense"]
)
def test_a_nan_reaches_its_examples_result(tmp_path, layer):
    nn.export_onnx(path := tmp_path / "model.onnx", layer, None, X)
    for channel in 0, 3, 7:
        x = X.copy()
        x[1, 2, 2, channel] = np.nan
        y = run(path, x)[0]
        assert np.isnan(y[1, 2, 2]).all() and np.isfinite(y[::2]).all()


@pytest.mark.slow
def test_a_resnet_runs_on_integers_from_after_its_stem_to_its_last_sum(tmp_path):
    def unit(inputs, window, stride=1, activation="relu"):
        conv = nn.Conv2d.init(KEY, inputs, 16, window, stride=stride, padding=window // 2)
        return nn.ConvNorm(conv, nn.BatchNorm.init(16, activation=activation))

    def make():
        first = nn.ResidualBlock([unit(16, 3), unit(16, 3)])
        second = nn.ResidualBlock([unit(16, 3, 2), unit(16, 1)], unit(16, 1, 2, None))
        return nn.ResNet(unit(3, 7, 2), [[first], [second]], nn.Dense.init(KEY, 16, 5))

    x = normal(4, 32, 32, 3)
    model, state, report = nn.for_inference(*disturbed(make), True, examples=x, tolerance=0.1)
    nn.export_onnx(path := tmp_path / "model.onnx", model, state, x)
    want = jax.jit(lambda x: model(x, state, training=False)[0])(x)
    assert np.linalg.norm(run(path, x)[0] - want) < report.error * np.linalg.norm(want)

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    counts = collections.Counter(node.op_type for node in nodes)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QuantizeLinear"]) == (5, 1, 1)
    assert "If" not in counts
