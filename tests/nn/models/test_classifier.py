"""The chain of a model, and its feature maps."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops import nn
from jaxops.nn.transforms import recalibration
from tests.support.basics import assert_close
from tests.support.models import KEY, X, norm, small_resnet, unit

pytestmark = pytest.mark.usefixtures("quick_compiles")


class TestFeatureMaps:
    @pytest.mark.parametrize(
        ("make", "widths"),
        [
            (nn.resnet18, [64, 64, 128, 256, 512]),
            (nn.mobilenet_v2, [16, 24, 32, 96, 320]),
            pytest.param(nn.efficientnet_b0, [16, 24, 40, 112, 320], marks=pytest.mark.slow),
        ],
    )
    def test_they_have_timms_shapes(self, make, widths):
        def maps(x):
            model = make(KEY, num_classes=0)
            return model.feature_maps(x, model.init_state(), training=False)[0]

        got = jax.eval_shape(maps, jax.ShapeDtypeStruct((1, 64, 96, 3), jnp.float32))
        assert [y.shape for y in got] == [(1, 32 >> i, 48 >> i, c) for i, c in enumerate(widths)]

    def test_the_model_is_its_maps_and_then_classify(self):
        @jax.jit
        def both_ways(model, state):
            maps, halfway = model.feature_maps(X, state, training=True)
            pooled = model.replace(head=None)(X, state, training=True)[0]
            parts = model.classify(maps[-1], halfway, training=True)
            return (parts, maps[-1].mean((1, 2))), (model(X, state, training=True), pooled)

        assert_close(*both_ways(*small_resnet()))

    def test_a_head_gets_a_state_entry_only_for_arrays(self):
        def new_state(head, state):
            call = model.replace(head=head)
            return jax.eval_shape(lambda: call(X, state, training=True, key=KEY)[1])

        model, state = small_resnet()
        assert new_state(nn.Sequential([nn.Dropout(0.5), model.head]), state).keys() == state.keys()
        state = model.replace(head=norm("h")).init_state()
        assert isinstance(new_state(norm("h"), state)["head"], jaxops.RunningStats)


class Own(nn.Classifier):
    neck: nn.Layer

    def chain(self):
        levels = [[self.stem, nn.AvgPool(2)], *self.stages]
        return nn.Chain(levels, [nn.GlobalAvgPool(), self.neck], self.head)


def test_a_chain_of_ones_own_gives_the_call_and_the_maps():
    first, second = (nn.ResidualBlock([unit(name)]) for name in "ab")
    model = Own(unit("stem"), [[first], [second]], None, norm("neck"))
    layers = [model.stem, nn.AvgPool(2), first, second, nn.GlobalAvgPool(), model.neck]

    @jax.jit
    def both_ways(x):
        state, steps = model.init_state(), [x]
        for layer in layers:
            steps.append(layer(steps[-1], layer.init_state(), training=True)[0])
        maps = model.feature_maps(x, state, training=True)[0]
        return (maps, model(x, state, training=True)[0]), (steps[2:5], steps[-1])

    assert_close(*both_ways(X))


def test_subclasses_are_recalibrated_link_by_link(monkeypatch):
    class Empty(nn.ResNet):
        pass

    def run(link, state, x):
        seen.add(type(link))
        return x, recalibration._tallies(state)

    seen, model = set(), small_resnet()[0]
    monkeypatch.setattr(recalibration, "_run", run)
    for other in Empty(model.stem, model.stages, None), Own(model.stem, [], None, norm("n")):
        with pytest.raises(ValueError, match="must reach a batch norm"):  # The stand-in runs none.
            nn.recalibrate(other, other.init_state(), [X])
    assert {nn.ConvNorm, nn.ResidualBlock, nn.BatchNorm} <= seen and not seen & {Empty, Own}


def test_a_resnet_pools_first_forks_and_shares_its_shortcuts_product(monkeypatch):
    from jaxops.nn.layers import plan

    def note(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: seen.append((name, a[0])) or function(*a))

    note(plan, "max_pooled")
    note(plan, "with_shortcut")
    plain = small_resnet()
    for model, state in plain, nn.freeze(*plain, lambda m: [m.stem, m.stages[0]]):
        seen = []
        jax.eval_shape(lambda m, s: m(X, s, training=True), model, state)
        got = [(name, unit.norm.mode.fork) for name, unit in seen]
        assert got == [("max_pooled", False), ("with_shortcut", True)]
