"""Folding norms away, and int8."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support.basics import assert_close, normal
from tests.support.models import (
    OwnLayout,
    X,
    assert_same_bits,
    layers_in,
    norm,
    predict,
    small_resnet,
    unit,
    with_noisy_state,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


def mixed_model():
    up = nn.ConvTranspose2d(normal("up", (2, 2, 2, 4)), normal("up bias", (4,)), 2, groups=2)
    block = nn.ResidualBlock([nn.Conv2d(normal("c", (1, 1, 4, 4))), norm("c", activation="relu6")])
    layers = [up, norm("up"), block, OwnLayout(unit("a"), unit("b", activation="silu", eps=0.3))]
    layers += [nn.Lambda(lambda x: x[:, 0]), nn.Conv1d(normal("1d", (3, 4, 4))), norm("1d")]
    layers += [nn.Dense(normal("d", (4, 4))), norm("d")]
    return with_noisy_state(nn.Sequential(layers))


class TestForInference:
    @pytest.mark.parametrize("make", [small_resnet, mixed_model])
    def test_every_norm_is_folded(self, make):
        model, state = make()
        folded = nn.for_inference(*nn.freeze(model, state, lambda m: layers_in(m, nn.BatchNorm)))
        assert not layers_in(folded, nn.BatchNorm | jaxops.RunningStats)
        assert_close(predict(*folded, X), predict(model, state, X))

    def test_the_stacked_layers_of_a_scan(self):
        def both(*pair):
            return jax.vmap(predict, (0, 0, None))(*pair, X)

        pairs = with_noisy_state(unit("a")), with_noisy_state(unit("b"))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *pairs)
        assert_close(both(*nn.for_inference(*stacked)), both(*stacked))

    def test_int8_is_close_and_leaves_only_the_readers_of_raw_input(self):
        model, state = mixed_model()
        small = nn.for_inference(model, state, int8=True)
        assert len(layers_in(small, jaxops.Quantized)) == 5
        assert not isinstance(small[0].layers[0].weight, jaxops.Quantized)
        assert_close(predict(*small, X), predict(model, state, X), 0.03)
        assert_same_bits(nn.for_inference(*small, int8=True), small)

    def test_a_norm_stays_where_folding_would_be_wrong(self):
        class Squared(nn.Conv2d):
            def apply(self, x):
                return super().apply(x) ** 2

        class Stacked(nn.Sequential):
            def init_state(self):
                return jax.tree.map(lambda a: a[None], super().init_state())

        conv = Squared(normal("w", (1, 1, 4, 4)))
        layers = [conv, norm("a"), nn.ConvNorm(conv, norm("b"))]
        layers += [nn.Dense(normal("d", (4, 4)), activation="relu"), norm("c")]
        layers += [Stacked([unit("f")])]
        # The stem's result is a feature map, so the norm is not its only reader.
        layers += [nn.Classifier(unit("e").conv, [[norm("e")]], None)]
        pair = with_noisy_state(nn.Sequential(layers))
        *same, report = nn.for_inference(*pair, report=True)
        assert_same_bits(tuple(same), pair)
        assert len(report.reasons) == 5
        assert "Stacked has a method" in report.reasons["layers[5].layers[0].norm"]
        assert "runs straight into it" in report.reasons["layers[1]"]

    def test_a_subclass_with_a_method_is_named_and_folded_once_it_is_declared(self):
        class Counted(nn.Sequential):
            def count(self):
                return len(self)

        class Declared(Counted):
            only_calls_parts = True

        layers = [unit("a").conv, norm("a")]
        with pytest.warns(
            UserWarning, match=r"layers\[1\]: Counted has a method.*only_calls_parts"
        ):
            nn.for_inference(*with_noisy_state(Counted(layers)))
        pair = with_noisy_state(Declared(layers))
        *folded, report = nn.for_inference(*pair, report=True)
        assert report.forms == {"layers[0]": "floats", "layers[1]": "folded"} and not report.reasons
        assert_close(predict(*folded, X), predict(*pair, X))
        assert_same_bits(nn.for_inference(*pair, leave_out=lambda m: m[1]), pair)


class ReachesIn(nn.Layer):
    unit: nn.Layer

    def __call__(self, x, state, **mode):
        return self.unit.conv(x)[0] + self.unit(x, state["unit"], **mode)[0], state


class SumsOutputs(nn.Layer):
    body: nn.Sequential

    def __call__(self, x, state, **mode):
        total = 0
        for layer, layer_state in zip(self.body.layers, state["body"], strict=True):
            x = layer(x, layer_state, **mode)[0]
            total += x
        return total, state


class Overrides(nn.Classifier):
    def __call__(self, x, state, **mode):
        return self.stem.conv(x)[0] + super().__call__(x, state, **mode)[0][:, None, None], state


@pytest.mark.parametrize(
    "make",
    [
        lambda *pair: ReachesIn(nn.ConvNorm(*pair)),
        lambda *pair: SumsOutputs(nn.Sequential(pair)),
        lambda *pair: Overrides(nn.ConvNorm(*pair), [], None),
    ],
)
def test_a_layer_that_reaches_into_its_parts_keeps_its_results(make):
    one = np.ones((1, 1, 1, 1), np.float32)
    model = nn.Sequential([make(nn.Conv2d(one), nn.BatchNorm(3 * one[0, 0, 0], one[0, 0, 0]))])
    with pytest.warns(UserWarning, match="may look inside its parts"):
        assert_close(predict(*nn.for_inference(model, model.init_state()), 2 * one), 9 * one)


def test_a_subclass_without_methods_is_folded_also_under_jit():
    class Empty(nn.ResNet):
        pass

    model, state = small_resnet()
    folded = jax.jit(nn.for_inference)(Empty(model.stem, model.stages, model.head), state)
    assert not layers_in(folded, nn.BatchNorm)
    assert_close(predict(*folded, X), predict(model, state, X))
