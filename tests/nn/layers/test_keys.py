"""Dropout, and the keys that reach it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jaxops import nn
from tests.support.layers import KEY, Twice, X, run

pytestmark = pytest.mark.usefixtures("quick_compiles")


class TestDropout:
    ONES = np.ones((64, 64), np.float32)

    def test_it_drops_its_rate_and_keeps_the_mean(self):
        y = np.asarray(run(nn.Dropout(0.25), self.ONES, KEY)[0])
        assert set(y.ravel()) == {0, np.float32(4 / 3)}
        assert abs((y == 0).mean() - 0.25) < 0.02

    def test_a_small_rate_survives_half_precision(self):
        y = run(nn.Dropout(0.001), np.ones((256, 256), jnp.bfloat16), KEY)[0]
        assert y.dtype == jnp.bfloat16 and 40 < (np.asarray(y) == 0).sum() < 95

    def test_rate_one_gives_zeros_and_finite_gradients(self):
        total = jax.value_and_grad(lambda x: nn.Dropout(1)(x, training=True, key=KEY)[0].sum())
        value, grad = jax.jit(total)(self.ONES)
        assert value == 0 and not np.any(grad)

    def test_evaluation_and_rate_zero_need_no_key(self):
        assert nn.Dropout(0.5)(X, training=False)[0] is nn.Dropout(0.0)(X, training=True)[0] is X

    def test_drop_path_drops_whole_examples(self):
        y = np.asarray(run(nn.DropPath(0.5), self.ONES, KEY)[0])
        assert set(y.sum(axis=1)) == {0, 128}

    @pytest.mark.oldest_jax
    def test_every_use_gets_its_own_key_through_any_container(self):
        model = Twice(nn.Sequential([Twice(nn.ResidualBlock([nn.Dropout(0.5)]))]))
        call = jax.jit(lambda key: model(self.ONES, model.init_state(), training=True, key=key)[0])
        masks = np.concatenate([call(KEY), call(jax.random.key(1))]).reshape(8, -1)
        assert np.abs(np.corrcoef(masks) - np.eye(8)).max() < 0.08
        assert np.array_equal(call(KEY), call(KEY))

    @pytest.mark.oldest_jax
    def test_a_scan_does_not_silently_repeat_a_key(self):
        class Loop(nn.Layer):
            inner: nn.Layer

            def __call__(self, x, state, *, training, axis_name=None):
                return jax.lax.map(lambda row: self.inner(row, training=training)[0], x), state

        with pytest.raises(ValueError, match=r"pass key= on to .* \(in layer inner\)"):
            run(Loop(nn.Dropout(0.5)), self.ONES, KEY)

    def test_shards_draw_different_masks(self):
        mesh = jax.sharding.Mesh(jax.devices(), ("batch",))

        def both(x):
            named = jax.vmap(
                lambda row: layer(row, training=True, key=KEY, axis_name="v")[0], axis_name="v"
            )
            return layer(x, training=True, key=KEY)[0], named(x)

        layer = nn.Dropout(0.5)
        sharded = jax.shard_map(both, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
        for y in jax.jit(sharded)(self.ONES):
            assert len(np.unique(y, axis=0)) == 64


ONES = np.ones((64, 64), np.float32)
DROP = nn.Sequential([nn.Dropout(0.5)])


def call(layer, x, key):
    return layer(x, layer.init_state(), training=True, key=key)[0]


WAYS = {
    "plain": call,
    "closure": lambda layer, x, key: jax.checkpoint(functools.partial(call, layer))(x, key),
    "argument": lambda *args: jax.checkpoint(lambda *inner: call(*inner))(*args),
    "shared": jax.checkpoint(jax.jit(call)),  # JAX reuses its traces.
    "implicit": lambda layer, x, key: call(layer, x, None),
}


class Caller(nn.Layer):
    """Hands its own key to the layers at `order`, and stacks their results."""

    layers: list
    order: tuple = nn.static()
    way: str = nn.static("plain")

    def __call__(self, x, state, *, training, key=None):
        return jnp.stack([WAYS[self.way](self.layers[i], x, key) for i in self.order]), state


def masks(layers, order, way="plain"):
    return np.asarray(run(Caller(layers, order, way), ONES, KEY)[0]) != 0


def are_independent(first, second):
    return 0.45 < np.mean(first == second) < 0.55


@pytest.mark.oldest_jax
@pytest.mark.parametrize("way", ["closure", "argument", "shared"])
def test_one_key_and_one_place_give_one_mask_with_or_without_checkpoint(way):
    plain = masks([DROP], (0,) * 4)
    assert (plain == plain[0]).all() and 0.45 < plain.mean() < 0.55
    assert np.array_equal(masks([DROP], (0,) * 4, way), plain)


@pytest.mark.parametrize("way", ["closure", "argument", "shared", "implicit"])
def test_each_place_has_its_mask_whatever_else_runs(way):
    first, second = masks([DROP, DROP], (0, 1))
    assert are_independent(first, second)
    assert np.array_equal(masks([DROP, DROP], (1, 0), way), [second, first])


def test_one_object_at_two_places_draws_as_it_does_under_jit():
    model = Caller([DROP, DROP], (1, 0))
    assert np.array_equal(call(model, ONES, KEY) != 0, masks([DROP, DROP], (1, 0)))


def test_alike_blocks_in_alike_stages_drop_independently_under_one_checkpoint():
    class Stage(nn.Layer):
        blocks: list

        def __call__(self, x, state, *, training, key=None):
            for block in self.blocks:
                x = WAYS["shared"](block, x, key)
            return x, state

    block = nn.Sequential([nn.DropPath(0.5)])
    model = nn.Sequential([Stage([block]), Stage([block] * 4)])
    y = np.asarray(run(model, np.ones((20_000, 1), np.float32), KEY)[0])
    assert np.mean(y != 0) == pytest.approx(1 / 32, rel=0.15)
    assert y.mean() == pytest.approx(1, rel=0.15)


def test_blocks_that_make_their_drop_path_know_their_places_too():
    block = nn.InvertedResidual(None, nn.Lambda(abs), None, None, True, 0.5)
    plain, shared = (
        run(Caller([block] * 2, (0, 1), way), ONES, KEY)[0] for way in ("plain", "shared")
    )
    assert np.array_equal(plain, shared) and not np.array_equal(*plain)


def test_a_layer_that_hides_its_randomness_is_refused_as_a_copy():
    class Hidden(nn.Layer):
        def __call__(self, x, state, **mode):
            return nn.Dropout(0.5)(x, **mode)

    assert are_independent(*masks([Hidden()] * 2, (0, 1), "closure"))
    with pytest.raises(ValueError, match="keep it in a field, or add key=None"):
        masks([Hidden()] * 2, (0, 1), "shared")


def test_alike_layers_without_randomness_share_a_trace():
    traces = []
    masks([nn.Sequential([nn.Lambda(lambda x: traces.append(x) or x)])] * 3, (0, 1, 2), "shared")
    assert len(traces) == 1


def test_a_key_gives_the_masks_of_earlier_releases():
    model = nn.Sequential([nn.Flatten(), Twice(nn.ResidualBlock([nn.Dropout(0.5)]))])
    kept = np.asarray(run(model, ONES[:1, :16], KEY)[0]) > 1
    assert np.packbits(kept).tolist() == [200, 227, 239, 152]


def test_scans_over_alike_stacks_draw_with_the_keys_that_they_are_given():
    class Stacks(nn.Layer):
        stacks: list

        def __call__(self, x, state, *, training, key=None):
            def step(pair):
                return call(pair[0], x, pair[1])

            keys = jax.random.split(key, (2, 2))
            return [jax.lax.map(step, pair) for pair in zip(self.stacks, keys, strict=True)], state

    stack = nn.Sequential([nn.Dense(np.ones((2, 64, 64), np.float32)), nn.Dropout(0.5)])
    first, second = np.asarray(run(Stacks([stack, stack]), ONES, KEY)[0]) != 0
    assert are_independent(*first) and are_independent(first, second)


def test_a_dropout_that_is_made_in_a_call_is_not_taken_for_a_copy():
    class Late(nn.Sequential):
        def __call__(self, x, state, *, training, key=None):
            return call(nn.Dropout(0.5), x, key), state

    assert 0.45 < np.mean(run(Late([DROP, DROP]), ONES, KEY)[0] == 0) < 0.55


def test_a_subclass_and_features_draw_the_models_masks():
    class Sub(nn.Classifier):
        def __call__(self, x, state, **mode):
            return super().__call__(x, state, **mode)

    @jax.jit
    def results(x):
        model = nn.Classifier(nn.Dropout(0.5), [[DROP]], None)
        features = model.features(x, model.init_state(), training=True, key=KEY)[0]
        return call(model, x, KEY), features, call(Sub(model.stem, model.stages, None), x, KEY)

    whole, features, subclass = results(X)
    assert np.array_equal(whole, features) and np.array_equal(whole, subclass)
