"""A model built around a pretrained backbone gets its statistics, or an error."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from jaxops import nn
from tests.support.models import X, assert_same_bits, norm, predict, small_resnet

pytestmark = pytest.mark.usefixtures("quick_compiles")


def pretrained(model, state):
    def is_norm(node):
        return isinstance(node, nn.BatchNorm)

    def marked(node):
        return node.replace(pretrained=True) if is_norm(node) else node

    return jax.tree.map(marked, model, is_leaf=is_norm), state


@jax.jit
def trained(model, state):
    def loss(model):
        y, new_state = model(X, state, training=True)
        return y.sum(), new_state

    grads, state = jax.grad(loss, has_aux=True)(model)
    return optax.apply_updates(model, jax.tree.map(lambda g: -1e-3 * g, grads)), state


def frozen(*pair):
    return nn.freeze(*pair, lambda m: m)


def with_unfolded_norms(model, state):
    class Undeclared(nn.Sequential):
        def __call__(self, x, state, **mode):
            return super().__call__(x, state, **mode)

    return nn.for_inference(Undeclared([model]), (state,), report=True)[:2]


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
def test_a_pretrained_backbone_never_runs_on_fresh_statistics(way):
    backbone, state = WAYS[way](*pretrained(*small_resnet()))
    model = nn.Sequential([backbone])
    with pytest.raises(ValueError, match=r"nn\.carry_state"):
        jax.eval_shape(lambda state: model(X, state, training=False), model.init_state())
    assert_same_bits(nn.carry_state(model, (backbone, state)), (state,))


@pytest.mark.parametrize("order", [1, -1])
def test_a_shared_jitted_step_keeps_random_and_pretrained_apart(order):
    step, layer = jax.jit(lambda model: model), norm("a")
    models = [layer, layer.replace(pretrained=True)][::order]
    random, loaded = [step(model).init_state() for model in models][::order]
    assert isinstance(random, jaxops.RunningStats)
    with pytest.raises(ValueError, match=r"nn\.carry_state"):
        predict(layer, loaded, X)


def test_the_blank_keeps_its_type_whatever_its_values():
    blank = pretrained(*small_resnet())[0].init_state()
    assert jax.tree.structure(jax.tree.map(jnp.zeros_like, blank)) == jax.tree.structure(blank)


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_checkpoint_comes_back_with_its_state_in_the_structure_of_like(is_pretrained, tmp_path):
    jaxops.save(tmp_path / "pair", pretrained(*small_resnet()))
    model, state = pretrained(*small_resnet()) if is_pretrained else small_resnet()
    assert_same_bits(jaxops.load(tmp_path / "pair", (model, model.init_state())), (model, state))


def test_a_blank_stays_one_if_the_file_has_no_statistics_for_it(tmp_path):
    blank = norm("a", pretrained=True).init_state()
    jaxops.save(tmp_path / "some", {"read": norm("a").init_state(), "blank": blank})
    like = dict.fromkeys(["absent", "blank", "read"], blank)
    got, _ = jaxops.load(tmp_path / "some", like, partial=True)
    assert [name for name in got if isinstance(got[name], jaxops.RunningStats)] == ["read"]


@pytest.mark.oldest_jax
@pytest.mark.parametrize("order", [1, -1])
def test_an_export_serves_random_and_pretrained_weights_alike(order):
    first, second = [norm("a"), norm("a", pretrained=True)][::order]
    state = norm("a").init_state()
    data = jax.export.export(predict)(first, state, X).serialize()
    got = jax.export.deserialize(data).call(second, state, X)
    assert_same_bits(got, predict(first, state, X))
