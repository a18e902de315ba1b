"""Feature maps, freezing, recalibration, the summary, inference and export."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export
from support import assert_close, normal, run_python

import jaxops
from jaxops import nn
from jaxops.nn.transforms import recalibration

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY = jax.random.key(0)
X = np.asarray(normal("x", (6, 4, 4, 4)))


def norm(name, **options):
    return nn.BatchNorm(normal(name + "scale", (4,)), normal(name + "bias", (4,)), **options)


def unit(name, window=1, **options):
    conv = nn.Conv2d(normal(name, (window, window, 4, 4)), padding=window // 2)
    return nn.ConvNorm(conv, norm(name, **options))


def with_noisy_state(model):
    def noise(path, leaf):
        return np.asarray(normal(jax.tree_util.keystr(path), leaf.shape)) ** 2 + np.float32(0.1)

    return model, jax.tree.map_with_path(noise, model.init_state())


def small_resnet():
    first = nn.ResidualBlock([unit("a", activation="relu")], unit("shortcut"))
    second = nn.ResidualBlock([unit("b", activation="relu")])
    head = nn.Dense(normal("head", (4, 2)), normal("head bias", (2,)))
    return with_noisy_state(
        nn.ResNet(unit("stem", 3, activation="relu"), ([first], [second]), head)
    )


@jax.jit
def predict(model, state, x):
    return model(x, state, training=False)[0]


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    jax.tree.map(np.testing.assert_array_equal, got, want)


def layers_in(model, kind):
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


class OwnLayout(nn.Layer):
    """Lays out its state by hand, with a counter of its own, and passes `residual` down."""

    first: nn.Layer
    second: nn.Layer

    def init_state(self):
        return [jnp.zeros(()), {"2": self.second.init_state()}, self.first.init_state()]

    def __call__(self, x, state, *, training, axis_name=None):
        y, first = self.first(x, state[2], training=training)
        y, second = self.second(y, state[1]["2"], training=training, residual=x)
        return y, [state[0] + 1, {"2": second}, first]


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


class TestRecalibrate:
    @pytest.mark.oldest_jax
    @pytest.mark.parametrize("kept_bytes", [1 << 30, 300])
    def test_every_layer_is_exact_on_sorted_uneven_batches(self, kept_bytes, monkeypatch):
        monkeypatch.setattr(recalibration, "_KEPT_BYTES", kept_bytes)
        first, second = unit("a", activation="relu"), unit("b", unbiased=True)
        inner = nn.Sequential([first, nn.Dropout(0.5), second])
        model = nn.Sequential([norm("in"), nn.ResidualBlock([inner]), norm("out")])
        x = X[:, 0, 0].reshape(6, 1, 1, 4) + np.arange(6, dtype=np.float32).reshape(6, 1, 1, 1)
        want = []

        def through(layer, x):
            want.extend([x.mean((0, 1, 2)), x.var((0, 1, 2), ddof=layer.unbiased)])
            x_hat = (x - want[-2]) / np.sqrt(x.var((0, 1, 2)) + layer.eps)
            return x_hat * np.asarray(layer.scale) + np.asarray(layer.bias)

        y = through(norm("in"), x.astype(float))
        z = np.maximum(through(first.norm, y @ np.asarray(first.conv.weight)[0, 0]), 0)
        through(norm("out"), y + through(second.norm, z @ np.asarray(second.conv.weight)[0, 0]))
        got = nn.recalibrate(*with_noisy_state(model), iter([x[:1], x[1:5], x[5:]]))
        assert jax.tree.structure(got) == jax.tree.structure(model.init_state())
        for a, b in zip(jax.tree.leaves(got), want, strict=True):
            np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6)

    @pytest.mark.slow
    def test_a_model_then_evaluates_as_it_trains_on_one_batch(self):
        model, state = small_resnet()
        model = model.replace(head=norm("h"))
        model, state = nn.freeze(model, state | {"head": norm("h").init_state()}, lambda m: m.stem)
        new_state = nn.recalibrate(model, state, np.split(X, 3))
        assert_same_bits(new_state["stem"], state["stem"])
        want = jax.jit(lambda: model(X, state, training=True)[0])()
        assert_close(predict(model, new_state, X), want, 1e-4)

    def test_a_large_mean_a_mask_and_a_reused_buffer(self):
        class Masked(nn.BatchNorm):
            def __call__(self, x, state, **mode):
                return super().__call__(x, state, mask=x > 0, **mode)

        def batches():
            buffer = np.empty_like(x[:3])
            for buffer[:] in (x[:3], x[3:]):
                yield buffer

        x = np.where(X > -1, X + np.float32(1e4), 0)
        stats = nn.recalibrate(*with_noisy_state(Masked.init(4)), batches())
        assert_close(stats.var, x.astype(float).var((0, 1, 2), where=x > 0), 1e-4)

    def test_what_it_cannot_measure_is_refused(self):
        class Direct(nn.BatchNorm):
            def __call__(self, x, state, *, training, axis_name=None):
                return jaxops.batch_norm(x, self.scale, self.bias, state, training=training)

        class Forgetful(nn.BatchNorm):
            def __call__(self, x, state, *, training, axis_name=None):
                y, new_state = super().__call__(x, state, training=training)
                return y, new_state if training else state

        with pytest.raises(ValueError, match="also when training=False"):
            nn.recalibrate(*with_noisy_state(Forgetful.init(4)), [X])
        with pytest.raises(TypeError, match=r"build that layer on nn\.BatchNorm"):
            nn.recalibrate(*with_noisy_state(Direct.init(4)), [X])
        with pytest.raises(ValueError, match=r"NaN or inf in state\[0\]"):
            nn.recalibrate(*with_noisy_state(nn.Sequential([norm("a")])), [X * np.nan])


def test_summary_needs_only_shapes_and_counts_frozen_parameters():
    model, _ = jax.eval_shape(lambda *pair: nn.freeze(*pair, lambda m: m.stem), *small_resnet())
    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    rows = [" ".join(line.split()) for line in nn.summary(model, x).splitlines()]
    assert "stem ConvNorm, frozen (6, 4, 4, 4) 152" in rows
    assert "stages[0][0] ResidualBlock (6, 2, 2, 4) 48" in rows
    assert "stages[1][0].path[0] ConvNorm (6, 2, 2, 4) 24" in rows
    assert rows[-1] == "234 parameters, of which 82 are trainable"
    assert "path" not in nn.summary(model, x, depth=1)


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

    def test_int8_is_close_and_leaves_no_float_matrix(self):
        model, state = mixed_model()
        small = nn.for_inference(model, state, int8=True)
        assert len(layers_in(small, jaxops.Quantized)) == 6
        assert_close(predict(*small, X), predict(model, state, X), 0.03)
        assert_same_bits(nn.for_inference(*small, int8=True), small)

    def test_int8_errors_cancel_and_equal_weights_do_not_overshoot(self):
        weight = np.array(normal("w", (1, 1, 200, 4)))
        weight[..., 2], weight[..., 3], weight[0, 0, 0, 3] = 0, 10.2, 127
        q = nn.for_inference(nn.Conv2d(weight), None, int8=True)[0].weight
        errors = (q.values - weight / np.where(q.scale == 0, 1, q.scale))[0, 0]
        assert np.abs(errors).max() < 0.6
        assert np.abs(errors[:, :3].sum(0)).max() <= 0.5

    def test_a_norm_stays_where_folding_would_be_wrong(self):
        class Squared(nn.Conv2d):
            def apply(self, x):
                return super().apply(x) ** 2

        class Parallel(nn.Sequential):
            pass

        class Stacked(nn.Sequential):
            def init_state(self):
                return jax.tree.map(lambda a: a[None], super().init_state())

        conv = Squared(normal("w", (1, 1, 4, 4)))
        layers = [conv, norm("a"), nn.ConvNorm(conv, norm("b"))]
        layers += [nn.Dense(normal("d", (4, 4)), activation="relu"), norm("c")]
        layers += [Stacked([unit("f")])]
        pair = with_noisy_state(nn.Sequential([*layers, Parallel([unit("e").conv, norm("e")])]))
        assert_same_bits(nn.for_inference(*pair), pair)


class TestExport:
    @pytest.mark.oldest_jax
    def test_weights_and_states_are_arguments_and_results(self):
        dense = nn.Dense(normal("d", (4, 4))).quantized()
        layers = [unit("a", activation=jax.nn.mish), nn.MaxPool((2, 1)), nn.Lambda(lambda x: -x)]
        pair = with_noisy_state(nn.Sequential([*layers, norm("b", eps=np.float32(1e-3)), dense]))
        model, state = nn.freeze(*pair, lambda m: m.layers[0])
        step = jax.jit(lambda model, state, x: (model, *model(x, state, training=True)))
        restored = export.deserialize(export.export(step)(model, state, X).serialize())
        other = jax.tree.map(lambda a: a * 2 if a.dtype == jnp.float32 else a, model)
        got = restored.call(other, state, X)
        assert jax.tree.structure(got[0]) == jax.tree.structure(model)
        assert_close(got[1:], step(other, state, X)[1:])
        changed = model.replace(layers=[*model.layers[:3], norm("b", eps=0.1), dense])
        with pytest.raises(ValueError, match="same pytree structure"):
            restored.call(changed, state, X)

    def test_another_activation_is_refused(self):
        relu, relu6 = nn.Lambda(jax.nn.relu), nn.Lambda(jax.nn.relu6)
        restored = export.deserialize(export.export(predict)(relu, None, X).serialize())
        assert jax.eval_shape(restored.call, relu, None, X).shape == X.shape
        with pytest.raises(ValueError, match="same pytree structure"):
            restored.call(relu6, None, X)

    @pytest.mark.slow
    def test_another_process_runs_it_at_any_batch_size(self, tmp_path):
        model = nn.Sequential([nn.Dense(jnp.eye(2), activation=jax.nn.mish), nn.BatchNorm.init(2)])
        x = jax.ShapeDtypeStruct(export.symbolic_shape("n, 2"), jnp.float32)
        exported = export.export(predict)(model, model.init_state(), x)
        (tmp_path / "program").write_bytes(exported.serialize())
        script = """
import jax, jax.numpy as jnp, pathlib
from jaxops import nn
model = nn.Sequential([nn.Dense(9 * jnp.eye(2), activation=jax.nn.mish), nn.BatchNorm.init(2)])
program = jax.export.deserialize(bytearray(pathlib.Path("program").read_bytes()))
print(program.call(model, model.init_state(), jnp.ones((3, 2))).sum())
"""
        assert float(run_python("-c", script, cwd=tmp_path)) == pytest.approx(54, abs=1e-3)
