"""Which layers go to int8, how well they are rounded, and their checkpoints."""

import functools
import runpy

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_wine

import jaxops
from jaxops import nn
from tests.support.basics import DATA, assert_close, normal
from tests.support.models import (
    KEY,
    OwnLayout,
    X,
    assert_same_bits,
    norm,
    predict,
    small_resnet,
    unit,
    with_noisy_state,
)

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.filterwarnings("ignore:for_inference"),
]


def in_int8(model):
    nodes = jax.tree.leaves_with_path(model)
    return [jax.tree_util.keystr(path[:-2])[1:] for path, leaf in nodes if leaf.dtype == np.int8]


def error(got, want):
    return np.linalg.norm(np.asarray(got) - want) / np.linalg.norm(want)


def dense(name="d", **options):
    return nn.Dense(normal(name, (4, 4)), **options)


def conv(name="c"):
    return unit(name).conv


@pytest.fixture(scope="module")
def wine():
    """A model trained on features of 0.1 to 1,700, in their own units."""
    x, labels = load_wine(return_X_y=True)
    x, optimizer, (first, last) = x.astype(np.float32), optax.adam(0.01), jax.random.split(KEY)
    hidden = [nn.Dense.init(first, 13, 32), nn.BatchNorm.init(32, activation="relu")]
    model = nn.Sequential([*hidden, nn.Dense.init(last, 32, 3)])

    def loss(model, state):
        logits, state = model(x, state, training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    def step(_, run):
        grads, state = jax.grad(loss, has_aux=True)(*run[:2])
        updates, moments = optimizer.update(grads, run[2])
        return optax.apply_updates(run[0], updates), state, moments

    run = jax.lax.fori_loop(0, 800, step, (model, model.init_state(), optimizer.init(model)))
    return run[:2], x, labels


class TestRawInput:
    def test_wine_keeps_its_accuracy(self, wine):
        pair, x, labels = wine
        small, state = nn.for_inference(*pair, int8=True)
        assert in_int8(small) == ["layers[2]"]
        assert np.mean(predict(small, state, x).argmax(1) == labels) >= 0.99

    def test_examples_find_the_layer_that_would_ruin_it(self, wine):
        pair, x, _ = wine
        small, state, report = nn.for_inference(*pair, int8=True, examples=x)
        want = np.asarray(predict(*pair, x))
        assert report.forms["layers[0]"] != "int8 products" == report.forms["layers[2]"]
        assert report.error == pytest.approx(error(predict(small, state, x), want), rel=0.01)
        assert report.error <= 0.02 and report.by_layer["layers[0]"] > 0.3

    def test_a_quantized_dense_layer_keeps_its_accuracy_on_it(self, wine):
        pair, x, labels = wine
        (first, *rest), state = nn.for_inference(*pair)
        logits = predict(nn.Sequential([first.quantized(), *rest]), state, x)
        assert np.mean(logits.argmax(1) == labels) >= 0.99

    @pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
    def test_a_quantized_dense_layer_takes_and_gives_any_units(self, transform):
        rng, units = np.random.default_rng(0), np.float32([50_000, 40, 0.01])
        x, weight = rng.random((200, 3)) * units, rng.normal(size=(3, 3)) / units[:, None] * units
        small = transform(nn.Dense.quantized)(nn.Dense(np.float32(weight)))
        assert small.weight.values.dtype == np.int8
        assert_close(predict(small, None, np.float32(x)) / units[None], x @ weight / units, 0.01)

    def test_a_layer_of_unknown_order_is_told_the_true_reason_and_examples_mend_it(self):
        class Four(nn.Stateless):
            only_calls_parts = True
            convs: list

            def apply(self, x):
                return functools.reduce(lambda x, conv: conv(x)[0], self.convs, x)

        model = Four([conv(name) for name in "abcd"])
        with pytest.warns(UserWarning, match="Four does not say in which order") as caught:
            nn.for_inference(model, None, int8=True)
        assert "only_calls_parts" not in str(caught[0].message)
        assert len(in_int8(nn.for_inference(model, None, True, examples=X, tolerance=1)[0])) == 4

    @pytest.mark.parametrize(
        ("layers", "rounded"),
        [
            ([nn.Flatten(), dense(), nn.LayerNorm.init(4), dense()], []),
            ([norm("a"), dense()], ["[1]"]),
            ([conv(), conv()], ["[1]"]),
            ([nn.Conv2d(normal("w", (1, 1, 1, 4)), groups=4), conv(), conv()], ["[2]"]),
            ([nn.ResidualBlock([conv(), conv()]), conv(), conv()], ["[0].path[1]", "[2]"]),
            ([nn.ResidualBlock([conv()], conv()), conv()], ["[1]"]),
            ([nn.SqueezeExcite(conv(), conv()), conv()], []),
            (
                [OwnLayout(nn.Sequential([conv(), conv()]), unit("b")), conv()],
                ["[0].first.layers[1]"],
            ),
            ([conv(), OwnLayout(conv(), unit("b"))], ["[1].first", "[1].second.conv"]),
            ([conv(), nn.Dense(np.ones((140_000, 1), np.float32))], []),
        ],
    )
    def test_a_layer_that_may_read_it_stays_in_floats(self, layers, rounded):
        model = nn.Sequential(layers)
        small, _ = nn.for_inference(model, model.init_state(), int8=True)
        assert in_int8(small) == [f"layers{path}" for path in rounded]

    def test_a_model_that_stays_large_says_so(self):
        with pytest.warns(UserWarning, match=r"100% of the weights stay in floats: layers\[0\]"):
            nn.for_inference(nn.Sequential([dense()]), (None,), int8=True)


class ReadsWeight(nn.Stateless):
    conv: nn.Conv2d

    def apply(self, x):
        return self.conv.apply(x) / abs(self.conv.weight).max()


class Scanned(nn.Layer):
    only_calls_parts = True

    stack: nn.Layer

    def __call__(self, x, state, time, *, training):
        return jax.lax.scan(lambda x, layer: (layer(x + time)[0], None), x, self.stack)[0], state


class TestChoosing:
    def test_a_layer_that_reads_a_weight_keeps_its_floats(self):
        model = nn.Sequential([conv(), ReadsWeight(conv("b")), conv("c")])
        small = nn.for_inference(model, model.init_state(), int8=True)
        assert in_int8(small[0]) == ["layers[2]"]
        assert_close(predict(*small, X), predict(model, model.init_state(), X), 0.02)

    def test_layers_are_left_out_whole_and_frozen_ones_too(self):
        frozen = nn.freeze(*small_resnet(), lambda m: m.stages[0])
        small, _ = nn.for_inference(*frozen, int8=True, leave_out=lambda m: [m.stages[0], m.head])
        assert in_int8(small) == ["stages[1][0].path[0].conv"]

    def test_the_error_is_brought_within_the_tolerance(self):
        pair = small_resnet()
        loose = nn.for_inference(*pair, int8=True, examples=X, tolerance=1)[2]
        *small, report = nn.for_inference(*pair, int8=True, examples=X, tolerance=loose.error / 3)
        assert not loose.in_floats and report.forms[next(iter(report.by_layer))] != "int8 products"
        assert error(predict(*small, X), np.asarray(predict(*pair, X))) <= loose.error / 3 + 1e-6

    def test_examples_that_show_no_error_are_refused(self):
        for layer, x in (dense(), X * np.nan), (nn.Dense(np.zeros((4, 4), np.float32)), X):
            with pytest.raises(ValueError, match="examples must be finite and not all 0"):
                nn.for_inference(layer, None, int8=True, examples=x)

    def test_a_function_gives_further_inputs_to_a_stack_of_layers(self):
        def results(model, state):
            return model(X, state, 0.5, training=False)[0].ravel()

        model = Scanned(nn.Dense(normal("stack", (3, 4, 4))))
        small, state, report = nn.for_inference(model, None, True, examples=results, tolerance=1)
        assert in_int8(small) == ["stack"]
        want = np.asarray(results(model, None))
        assert report.error == pytest.approx(error(results(small, state), want), rel=0.01)


class TestRounding:
    def test_errors_cancel_and_equal_weights_do_not_overshoot(self):
        weight = np.array(normal("w", (1, 1, 200, 4)))
        weight[..., 2], weight[..., 3], weight[0, 0, 0, 3] = 0, 10.2, 127
        model = nn.Sequential([nn.FoldedNorm(), nn.Conv2d(weight)])
        q = nn.for_inference(model, model.init_state(), int8=True)[0].layers[1].weight
        errors = (q.values - weight / np.where(q.scale == 0, 1, q.scale))[0, 0]
        assert np.abs(errors).max() < 0.6
        assert np.abs(errors[:, :3].sum(0)).max() <= 0.5

    def test_the_bias_takes_up_the_mean_error_also_under_jit(self):
        first = nn.BatchNorm(np.full(4, 0.01, np.float32), np.float32([90, 1, 30, -5]), "relu")
        path = [nn.ConvNorm(conv(), first), nn.SqueezeExcite.init(KEY, 4, 2), unit("project")]
        model = nn.Sequential([nn.ResidualBlock(path)])
        # On zeros, the first norm gives its bias, which is then the projection's mean input.
        pair, x = (model, model.init_state()), np.zeros((1, 1, 1, 4), np.float32)

        def shrunk(*pair):
            return nn.for_inference(*pair, True, leave_out=lambda m: m.layers[0].path[1])

        for small in (shrunk(*pair), jax.jit(shrunk)(*pair)):
            assert in_int8(small[0]) == ["layers[0].path[2].conv"]
            assert_close(predict(*small, x), predict(*pair, x), 1e-5)

    def test_no_shape_is_compiled(self, caplog):
        def shrink(width):
            first = nn.ConvNorm(nn.Conv2d.init(KEY, 4, width, 3), nn.BatchNorm.init(width))
            second = nn.ConvNorm(nn.Conv2d.init(KEY, width, 4, 1), norm("b"))
            block = nn.ResidualBlock([first, second])
            nn.for_inference(block, block.init_state(), int8=True)

        shrink(5)
        with jax.log_compiles():
            shrink(7)
        assert "Compiling" not in caplog.text


class TestCheckpoints:
    @pytest.mark.parametrize("partial", [False, True])
    def test_released_ones_load_whole_though_fewer_layers_are_rounded_now(self, partial):
        script = runpy.run_path(str(DATA / "make_int8_checkpoints.py"))
        pairs = script["cases"](seed=1)  # Other values than the file's.
        like = {"pairs": pairs, "results": jax.eval_shape(script["results"], pairs)}
        saved = jaxops.load(DATA / "int8_version1.safetensors", like, partial=partial)
        if partial:
            saved, left = saved
            assert not any(left)
        assert "stem.conv" in set(in_int8(saved["pairs"]["resnet"][0])) - set(
            in_int8(pairs["resnet"][0])
        )
        assert_close(script["results"](saved["pairs"]), saved["results"], 1e-5)

    def test_a_template_of_shapes_serves_whatever_was_left_out(self, tmp_path):
        pair = with_noisy_state(small_resnet()[0])
        small = nn.for_inference(*pair, int8=True, leave_out=lambda m: m.head)
        jaxops.save(tmp_path / "small", small)
        like = jax.eval_shape(lambda *pair: nn.for_inference(*pair, int8=True), *pair)
        assert_same_bits(jaxops.load(tmp_path / "small", like), small)

    def test_a_weight_of_another_shape_is_still_refused(self, tmp_path):
        jaxops.save(tmp_path / "small", dense().quantized())
        with pytest.raises(ValueError, match="missing from the file: /weight; only in the file"):
            jaxops.load(tmp_path / "small", nn.Dense(normal("wide", (4, 5))))
