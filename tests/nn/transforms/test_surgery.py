"""Carrying state into a changed model, and never losing statistics on the way."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support.models import (
    KEY,
    OwnLayout,
    assert_same_bits,
    norm,
    small_resnet,
    unit,
    with_noisy_state,
)
from tests.support.pretrained import IMAGES, logits_of, pretrained

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Pyramid(nn.Layer):
    backbone: nn.Layer
    norm: nn.Layer

    def __call__(self, x, state, **mode):
        maps, backbone = self.backbone.feature_maps(x, state["backbone"], **mode)
        return maps, state | {"backbone": backbone}


def test_layers_keep_their_states_wherever_they_move():
    old, state = small_resnet()
    other, other_state = with_noisy_state(OwnLayout(unit("c"), unit("d")))
    stem = old.stem.replace(norm=old.stem.norm.replace(decay=0.5))
    block = jax.tree.map(lambda leaf: leaf, old.stages[0][0])
    model = nn.Sequential(
        [old.stages[1][0], norm("new"), stem, block, OwnLayout(other.second, stem)]
    )
    own = [np.float32(0), {"2": state["stem"]}, other_state[1]["2"]]
    want = (
        state["stages"][1][0],
        norm("new").init_state(),
        state["stem"],
        state["stages"][0][0],
        own,
    )
    assert_same_bits(nn.carry_state(model, (old, state), (other, other_state)), want)


def test_frozen_parameters_are_carried():
    old, state = nn.freeze(*small_resnet(), lambda m: m.stem)
    model = old.replace(head=norm("head"))
    want = state | {"head": norm("head").init_state()}
    assert_same_bits(nn.carry_state(model, (old, state)), want)


def test_a_layer_that_had_two_states_keeps_that_of_its_place_or_is_refused():
    twice = norm("a")
    old, state = with_noisy_state(nn.Sequential([twice, twice]))
    assert_same_bits(nn.carry_state(old.replace(), (old, state)), state)
    with pytest.raises(ValueError, match=r"one for each of model.layers\[0\], model.layers\[1\]"):
        nn.carry_state(twice, (old, state))


def test_a_layout_by_hand_must_be_declared():
    class Stacked(nn.Layer):
        blocks: list

        def init_state(self):
            states = [block.init_state() for block in self.blocks]
            return {"blocks": list(jax.tree.map(lambda *a: np.stack(a), *states))}

        def __call__(self, x, state, **mode):
            return x, state

    pair = with_noisy_state(Stacked([unit("a"), unit("b")]))
    with pytest.raises(ValueError, match=r"another layout for blocks\[0\].* defines split_state"):
        nn.freeze(*pair, lambda m: m.blocks[0])
    assert_same_bits(nn.unfreeze(*nn.freeze(*pair, lambda m: m)), pair)


@pytest.fixture(scope="module")
def loaded():
    return pretrained("resnet18")[:2]


class TestAroundAPretrainedBackbone:
    @pytest.mark.oldest_jax
    def test_its_own_first_state_is_refused(self, loaded):
        backbone = jax.tree.map(lambda leaf: leaf, loaded[0])
        for model in nn.Sequential([backbone]), Pyramid(backbone, norm("a")):
            with pytest.raises(ValueError, match=r"nn.carry_state.*\(in layer .*stem.norm\)"):
                logits_of(model, model.init_state())
            with pytest.raises(ValueError, match="carry_state: a pretrained norm needs"):
                nn.carry_state(model)
        with pytest.raises(ValueError, match="for_inference: a pretrained norm needs"):
            nn.for_inference(backbone, backbone.init_state())

    def test_the_loaded_statistics_or_fresh_ones_can_be_asked_for(self, loaded):
        model = Pyramid(loaded[0], norm("a"))
        want = {"backbone": loaded[1], "norm": norm("a").init_state()}
        assert_same_bits(nn.carry_state(model, loaded), want)
        assert_same_bits(model.init_state() | {"backbone": loaded[1]}, want)
        new = jax.eval_shape(nn.resnet18, KEY)
        assert_same_bits(nn.carry_state(loaded[0], fresh=True), new.init_state())
        assert jax.tree.structure(new) != jax.tree.structure(loaded[0])

    def test_its_first_state_still_serves_where_values_do_not_matter(self, loaded, tmp_path):
        model, state = loaded
        jaxops.save(tmp_path / "state", state)
        for like in model.init_state(), jax.eval_shape(model.init_state):
            assert_same_bits(jaxops.load(tmp_path / "state", like), state)
        assert "ResidualBlock" in nn.summary(model, IMAGES, depth=1)
        stem = model.stem
        measured = [nn.recalibrate(stem, s, [IMAGES]) for s in (stem.init_state(), state["stem"])]
        assert_same_bits(*measured)
