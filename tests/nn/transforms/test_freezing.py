"""Freezing and thawing."""

import jax
import numpy as np
import optax
import pytest

import jaxops
from jaxops import nn
from tests.support.basics import assert_close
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


class TestFreeze:
    @pytest.mark.oldest_jax
    def test_frozen_parts_keep_their_bits_under_adamw(self):
        def parts(m):
            return [m.stem, m.stages[0], m.stages[1][0].path[0].norm]

        before, old_state = small_resnet()
        model, state = nn.freeze(before, old_state, parts)
        assert len(jax.tree.leaves(model)) == 3
        optimizer = optax.adamw(0.1, weight_decay=0.5)

        @jax.jit
        def step(model, state):
            def loss(model):
                y, new_state = model(X, state, training=True)
                return (y**2).mean(), (y, new_state)

            grads, (y, state) = jax.grad(loss, has_aux=True)(model)
            updates, _ = optimizer.update(grads, optimizer.init(model), model)
            return y, optax.apply_updates(model, updates), state

        y, *trained = step(model, state)
        assert_close(y, predict(before, old_state, X))
        after, state = nn.unfreeze(*trained)
        assert_same_bits((parts(after), state), (parts(before), old_state))
        assert not np.allclose(after.stages[1][0].path[0].conv.weight, unit("b").conv.weight)

    def test_gradients_stop_before_a_frozen_start(self):
        def products(model, state):
            loss = jax.grad(lambda m: m(X, state, training=True)[0].sum())
            text = jax.jit(loss).lower(model).as_text()
            return text.count("stablehlo.convolution")

        model, state = nn.freeze(*small_resnet(), lambda m: [m.stem, m.stages])
        forward = jax.jit(lambda m: m(X, state, training=True)[0]).lower(model).as_text()
        assert 0 < products(model, state) <= forward.count("stablehlo.convolution")

    def test_a_frozen_convolution_leaves_its_norm_training(self):
        layer, state = with_noisy_state(unit("a"))
        train = jax.jit(lambda layer, state: layer(X, state, training=True))
        frozen, frozen_state = nn.freeze(layer, state, lambda m: m.conv)
        y, frozen_state = train(frozen, frozen_state)
        assert_close((y, nn.unfreeze(frozen, frozen_state)[1]), train(layer, state))

    def test_a_frozen_shortcut_beside_a_path_that_trains(self):
        block, state = with_noisy_state(nn.ResidualBlock([unit("a", activation="relu")], unit("s")))

        @jax.jit
        def both_ways(frozen, frozen_state):
            residual, _ = block.shortcut(X, state["shortcut"], training=False)
            want = block.path[0](X, state["path"][0], training=True, residual=residual)
            y, new_state = frozen(X, frozen_state, training=True)
            return (y, new_state["path"]), want

        assert_close(*both_ways(*nn.freeze(block, state, lambda m: m.shortcut)))

    def test_it_finds_its_way_in_a_state_laid_out_by_hand(self):
        model, state = with_noisy_state(OwnLayout(unit("a"), unit("b")))
        frozen, frozen_state = nn.freeze(model, state, lambda m: m.second)
        assert frozen_state[0] == state[0]
        assert_close(predict(frozen, frozen_state, X), predict(model, state, X))
        assert_same_bits(nn.unfreeze(frozen, frozen_state), (model, state))

    def test_freezing_and_thawing_in_steps(self):
        pair = small_resnet()
        inner = nn.freeze(*pair, lambda m: layers_in(m, nn.BatchNorm))
        assert_same_bits(nn.unfreeze(*inner, lambda m: layers_in(m, nn.BatchNorm)), pair)
        outer = nn.freeze(*inner, lambda m: m.stages)
        assert_same_bits(nn.freeze(*outer, lambda m: m.stages[0][0].path[0]), outer)
        partly, _ = nn.unfreeze(*outer, lambda m: m.stages[1])
        assert [type(stage[0]) for stage in partly.stages] == [nn.Frozen, nn.ResidualBlock]
        assert_same_bits(nn.unfreeze(*outer), pair)

    def test_a_part_of_a_stateless_layer(self):
        class Outer(nn.Stateless):
            parts: list

            def apply(self, x):
                return self.parts[0].apply(x)

        pair = with_noisy_state(Outer([nn.SqueezeExcite(unit("a").conv, unit("b").conv)]))
        model, state = nn.freeze(*pair, lambda m: m.parts[0].reduce)
        assert len(jax.tree.leaves(model)) == 1
        assert_close(predict(model, state, X), predict(*pair, X))
        assert_same_bits(nn.unfreeze(model, state), pair)

    def test_one_of_two_uses_of_a_layer(self):
        model = nn.Sequential([norm("a")] * 2)
        model, _ = nn.freeze(model, model.init_state(), lambda m: m.layers[1])
        assert list(map(type, model.layers)) == [nn.BatchNorm, nn.Frozen]

    def test_a_frozen_backbone_gives_maps_and_can_be_saved(self, tmp_path):
        model, state = nn.freeze(*small_resnet(), lambda m: m)
        maps, _ = jax.eval_shape(lambda: model.feature_maps(X, state, training=True))
        assert [y.shape[1] for y in maps] == [4, 2, 2]
        jaxops.save(tmp_path / "state", state)
        assert_same_bits(jaxops.load(tmp_path / "state", model.init_state()), state)
