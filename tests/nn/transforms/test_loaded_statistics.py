"""A model built around a checkpoint's backbone gets its statistics, or an error."""

import pickle

import jax
import optax
import pytest

import jaxops
from jaxops import nn
from tests.support.models import X, assert_same_bits, norm, predict, small_resnet

pytestmark = pytest.mark.usefixtures("quick_compiles")


def through_a_file(folder, pair):
    jaxops.save(folder / "pair", pair)
    return jaxops.load(folder / "pair", jax.eval_shape(lambda: pair))


def trained(model, state):
    @jax.jit
    def step(model, state):
        def loss(model):
            y, new_state = model(X, state, training=True)
            return y.sum(), new_state

        grads, state = jax.grad(loss, has_aux=True)(model)
        return optax.apply_updates(model, jax.tree.map(lambda g: -1e-3 * g, grads)), state

    return step(model, state)


def frozen(*pair):
    return nn.freeze(*pair, lambda m: m)


def with_unfolded_norms(model, state):
    class Undeclared(nn.Sequential):
        def __call__(self, x, state, **mode):
            return super().__call__(x, state, **mode)

    return nn.for_inference(Undeclared([model]), (state,))


WAYS = {
    "as loaded": lambda *pair: pair,
    "replace": lambda model, state: (model.replace(head=None), state),
    "cast": lambda model, state: (jax.tree.map(lambda a: a.astype("bfloat16"), model), state),
    "pickle": lambda *pair: pickle.loads(pickle.dumps(pair)),
    "freeze": frozen,
    "unfreeze": lambda *pair: nn.unfreeze(*frozen(*pair)),
    "for_inference": with_unfolded_norms,
    "a training step": trained,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_loaded_backbone_never_runs_on_fresh_statistics(way, tmp_path):
    backbone, state = WAYS[way](*through_a_file(tmp_path, small_resnet()))
    model = nn.Sequential([backbone])
    with pytest.raises(ValueError, match=r"nn\.carry_state"):
        jax.eval_shape(lambda state: model(X, state, training=False), model.init_state())
    assert_same_bits(nn.carry_state(model, (backbone, state)), (state,))


def test_one_that_was_saved_frozen_does_not_either(tmp_path):
    model, _ = nn.unfreeze(*through_a_file(tmp_path, frozen(*small_resnet())))
    with pytest.raises(ValueError, match=r"nn\.carry_state"):
        predict(model, model.init_state(), X)


def test_a_norm_that_was_not_read_starts_anew_and_the_template_stays_as_it_was(tmp_path):
    jaxops.save(tmp_path / "one", nn.Sequential([norm("old")]))
    like = nn.Sequential([norm("a"), norm("b")])
    model, _ = jaxops.load(tmp_path / "one", like, partial=True)
    states = (*model.init_state(), *like.init_state())
    assert [isinstance(s, jaxops.RunningStats) for s in states] == [False, True, True, True]
