"""Models whose convolutions multiply in int8."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from jaxops._core import compat
from jaxops._core.jaxprs import equations_in
from jaxops.nn.transforms.int8_errors import ErrorMeasure
from tests.support.basics import assert_close, normal
from tests.support.models import KEY, assert_same_bits, predict

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, UNSEEN = np.asarray(normal("x", (2, 16, 4, 4, 16)))


def error(got, want):
    return np.linalg.norm(np.asarray(got) - want) / np.linalg.norm(want)


def unit(seed, window, activation="relu", groups=1):
    key = jax.random.fold_in(KEY, seed)
    conv = nn.Conv2d.init(key, 16, 16, window, padding=window // 2, groups=groups)
    return nn.ConvNorm(conv, nn.BatchNorm.init(16, activation=activation))


@pytest.fixture(scope="module")
def pair():
    blocks = [
        nn.ResidualBlock([unit(1, 3), unit(2, 1)]),
        nn.ResidualBlock([unit(3, 3, groups=16), unit(4, 1)], unit(5, 1, None)),
    ]
    model = nn.Sequential([unit(0, 3), *blocks, nn.Dense.init(KEY, 16, 8)])
    return model, model.init_state()


@pytest.fixture(scope="module")
def small(pair):
    return nn.for_inference(*pair, int8=True, examples=X, tolerance=0.1)


def test_all_but_the_first_and_the_depthwise_layer_multiply_in_int8(pair, small):
    *small, report = small
    slow = {p: form for p, form in report.forms.items() if form not in ("int8 products", "folded")}
    assert slow == {"layers[0].conv": "int8 weights", "layers[2].path[0].conv": "int8 weights"}
    lines = predict.lower(*small, X).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line or ".convolution" in line]
    assert sum("xi8>) ->" in line and line.endswith("xi32>") for line in products) >= 3
    assert report.error == pytest.approx(error(predict(*small, X), predict(*pair, X)), rel=0.01)
    assert 0.005 < error(predict(*small, UNSEEN), predict(*pair, UNSEEN)) < 0.05


def test_a_nan_reaches_its_own_example_and_no_other(small):
    x = X.copy()
    x[0, 1, 2, 3], x[1, 0, 0, 0], x[2] = np.nan, -np.inf, 1e6
    y = np.asarray(predict(*small[:2], x))
    assert np.isnan(y[:2]).all() and np.isfinite(y[2]).all()
    np.testing.assert_array_equal(y[3:], predict(*small[:2], X)[3:])
    checks = [
        e
        for e in equations_in(predict.trace(*small[:2], x).jaxpr)
        if e.primitive is jax.lax.is_finite_p
    ]
    assert len(checks) == 1


def test_a_part_that_runs_by_itself_looks_for_nans_too(small):
    class Outer(nn.Stateless):
        conv: nn.Layer

        def apply(self, x):
            return shared(self.conv, x)

    conv, x = small[0][1].path[0].conv, X.copy()
    x[0, 0, 0, 0], shared = np.nan, jax.jit(lambda conv, x: conv.apply(x))
    # JAX reuses the trace that it made inside a model that had checked already.
    for y in Outer(conv)(x)[0], shared(conv, x), jaxops.hybrid_conv2d(x, conv.weight):
        assert np.isnan(y).all((1, 2, 3)).tolist() == [True] + [False] * 15


def test_a_further_input_may_hold_infinities_but_no_nan(small):
    class Gated(nn.Layer):
        conv: nn.Layer

        def __call__(self, x, state, t, *, training):
            return self.conv.apply(x * jax.nn.sigmoid(t)[:, None, None, None]), state

    t = np.float32([np.nan, -np.inf, 0])
    y, _ = Gated(small[0][1].path[0].conv)(X[:3], None, t, training=False)
    assert np.isnan(y).any((1, 2, 3)).tolist() == [True, False, False]


def test_only_layers_that_the_raw_input_reaches_get_no_range():
    class Skipping(nn.Stateless):
        only_calls_parts = True
        convs: list

        def apply(self, x):
            first, second, last = (conv.apply for conv in self.convs)
            return last(second(first(jaxops.avg_pool(x / 255, 1))) + x)

    model = Skipping([unit(seed, 1).conv for seed in range(3)])
    forms = nn.for_inference(model, None, True, examples=X, tolerance=0.1)[2].forms
    assert list(forms.values()) == ["int8 weights", "int8 products", "int8 weights"]


@pytest.mark.parametrize("x", [0 * X, X[:, :1, :1] + 0 * X], ids=["zeros", "flat colours"])
def test_constant_examples_are_refused(pair, x):
    with pytest.raises(ValueError, match="examples must vary"):
        nn.for_inference(*pair, int8=True, examples=x)


def test_constant_examples_inside_a_function_are_refused():
    model = nn.Sequential([unit(0, 3).conv, unit(1, 3).conv])
    with pytest.raises(ValueError, match="examples must vary"):
        nn.for_inference(model, (None,) * 2, True, examples=lambda *pair: predict(*pair, 0 * X + 1))


@pytest.mark.parametrize("offset", [0, 1])
def test_scores_beside_coordinates_are_each_within_the_tolerance(offset):
    sizes = np.float32([1] * 4 + [600] * 12)
    head = nn.Conv2d(unit(1, 1).conv.weight * sizes[None, None, None] / 8, offset * sizes)
    # The sum makes the head round its result, within one range for all channels.
    block = nn.ResidualBlock([head], unit(2, 1).conv.replace(weight=head.weight / 4))
    pair = (model := nn.Sequential([unit(0, 1).conv, block])), model.init_state()
    *small, report = nn.for_inference(*pair, int8=True, examples=X)
    got, want = (np.asarray(predict(*p, X)).reshape(-1, 16).T for p in (small, pair))
    assert max(map(error, got[:4], want[:4])) <= report.error + 1e-6 <= 0.02


def test_logits_that_are_small_by_chance_have_no_scale_of_their_own():
    rng = np.random.default_rng(0)
    shapes = [(1, 10), (4, 10), (32, 2), (2, 1000), (10, 1000)] * 20
    flagged = [ErrorMeasure(rng.normal(size=shape)).small_channels.size > 0 for shape in shapes]
    assert np.mean(flagged) < 0.05
    units = np.logspace(0, 3, 16) * rng.normal(1, 0.1, (16, 16))
    assert ErrorMeasure(units).small_channels.tolist() == list(range(10))


def test_floats_give_the_same_where_int8_products_would_not_pay(small, monkeypatch):
    def run():
        return jax.jit(lambda conv: conv(X)[0])(small[0][1].path[0].conv)

    want = run()
    monkeypatch.setattr(compat, "cpu_is_fast_in_int8", lambda: False)
    assert_close(run(), want)


@pytest.mark.parametrize("tolerance", [0.01, 0])
def test_layers_go_back_until_the_tolerance_holds(pair, tolerance):
    *small, report = nn.for_inference(*pair, int8=True, examples=X, tolerance=tolerance)
    assert error(predict(*small, X), predict(*pair, X)) <= tolerance + 1e-5
    assert ("int8 weights" in report.forms.values()) == bool(tolerance)
    assert report.reasons == dict.fromkeys(report.in_floats, "int8 would exceed the tolerance")


def test_each_layer_of_a_scan_gets_its_own_range():
    class Scanned(nn.Stateless):
        only_calls_parts = True
        stem: nn.Layer
        stack: nn.Layer
        unused: nn.Layer

        def apply(self, x):
            return jax.lax.scan(lambda x, layer: (layer(x)[0], None), self.stem(x)[0], self.stack)[
                0
            ]

    tenfold = np.tile(10 * np.eye(16, dtype=np.float32), (3, 1, 1, 1, 1))
    model = Scanned(nn.Conv2d(tenfold[0]), nn.Conv2d(tenfold), nn.Conv2d(tenfold[0]))
    small, _, report = nn.for_inference(model, None, int8=True, examples=X, tolerance=0.1)
    ranges = np.asarray(small.stack.weight.input_range)
    np.testing.assert_allclose(ranges[1:], 10 * ranges[:-1], rtol=1e-3)
    assert report.reasons == {"unused": "the examples do not reach it"}


def test_a_model_and_examples_on_several_devices_get_the_same_ranges():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "batch")
    conv = nn.Sequential([unit(0, 1).conv] * 2)
    spread = jax.device_put(
        (conv, X), tuple(jax.NamedSharding(mesh, jax.P(a)) for a in (None, "batch"))
    )
    got, want = (
        nn.for_inference(model, (None,) * 2, True, examples=x, tolerance=0.1)[0][
            1
        ].weight.input_range
        for model, x in (spread, (conv, X))
    )
    np.testing.assert_array_equal(got, want)


def test_a_checkpoint_needs_no_examples_to_be_read(pair, small, tmp_path):
    jaxops.save(tmp_path / "small", small[:2])
    for int8 in (False, True):
        like = jax.eval_shape(lambda *pair, int8=int8: nn.for_inference(*pair, int8), *pair)
        assert_same_bits(jaxops.load(tmp_path / "small", like), small[:2])


def test_it_is_exported_at_any_batch_size(small):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 16"), np.float32)
    program = jax.export.deserialize(jax.export.export(predict)(*small[:2], x).serialize())
    assert_close(program.call(*small[:2], X), predict(*small[:2], X))


def test_save_pretrained_keeps_the_ranges(tmp_path):
    def calibrated(node):
        if isinstance(node, jaxops.Quantized) and node.values.ndim == 4:
            ends = np.float32([-1, node.values.size])
            return jaxops.Calibrated.of(node, ends, ends / 3 if node.values.size % 5 else None)
        return node

    model = nn.create_model("mobilenetv3_small_050", KEY, num_classes=2)
    model, state = nn.for_inference(model, model.init_state(), int8=True)
    model = jax.tree.map(calibrated, model, is_leaf=lambda n: isinstance(n, jaxops.Quantized))
    nn.save_pretrained(tmp_path, model, state, nn.Preprocess())
    assert_close(nn.load_pretrained(tmp_path)[0], model, 1e-6)
