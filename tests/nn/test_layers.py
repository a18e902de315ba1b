"""The layers, and what a user's own layer gets from their base."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import ROOT, assert_close, normal

import jaxops
from jaxops import nn

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY = jax.random.key(0)
X = np.asarray(normal("x", (4, 3, 3, 4)))


def pointwise(name, bias=False, cls=nn.Conv2d):
    return cls(normal(name, (1, 1, 4, 4)), normal(name + "b", (4,)) if bias else None)


def norm(**options):
    return nn.BatchNorm(normal("scale", (4,)), normal("bias", (4,)), **options)


def run(model, x=X, key=None, training=True, **extras):
    call = jax.jit(lambda m, x, key: m(x, m.init_state(), training=training, key=key, **extras))
    return call(model, x, key)


def product(conv, x=X):
    bias = 0 if conv.bias is None else np.asarray(conv.bias)
    return x.astype(float) @ np.asarray(conv.weight)[0, 0] + bias


def normalized(layer, x, axes=(0, 1, 2)):
    x_hat = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + layer.eps)
    return x_hat * np.asarray(layer.scale) + np.asarray(layer.bias)


class Twice(nn.Layer):
    """Written before there were keys, so it neither takes one nor passes one on."""

    inner: nn.Layer

    def __call__(self, x, state, *, training, axis_name=None):
        first, _ = self.inner(x, state["inner"], training=training, axis_name=axis_name)
        second, _ = self.inner(x, state["inner"], training=training, axis_name=axis_name)
        return jnp.stack([first, second]), state


class TestBase:
    def test_a_model_prints_as_its_structure(self):
        text = repr(jax.eval_shape(nn.resnet18, KEY))
        assert len(text.splitlines()) < 300
        assert "Conv2d(weight=f32[7,7,3,64], stride=2, padding=3)" in text
        assert repr(nn.Dense(np.ones((2, 3), np.float16))) == "Dense(weight=f16[2,3])"

    def test_init_state_follows_the_fields(self):
        class Block(nn.Layer):
            gain: jax.Array
            first: nn.Layer
            rest: list
            named: dict
            absent: nn.Layer | None = None

            def __call__(self, x, state, *, training, axis_name=None):
                return x, state

        block = Block(X, nn.Flatten(), [norm(), nn.Flatten()], {"a": norm()})
        stats = jaxops.RunningStats(0, 0)
        want = {"first": None, "rest": [stats, None], "named": {"a": stats}}
        assert jax.tree.structure(block.init_state()) == jax.tree.structure(want)
        assert Block(X, None, [], {}).init_state() is None

    def test_rebuilding_a_layer_runs_post_init_but_no_checks(self):
        seen = []

        class Probe(nn.Flatten):
            def __post_init__(self):
                seen.append("post_init")

            def __check_init__(self):
                seen.append("check")

        jax.tree.map(str, Probe())
        assert seen == ["post_init", "check", "post_init"]

    def test_a_layer_of_stateless_layers_may_return_none(self):
        class Gate(nn.Layer):
            conv: nn.Layer

            def __call__(self, x, state, *, training, axis_name=None):
                return x * self.conv(x)[0], None

        model = nn.Sequential([Gate(pointwise("w"))])
        _, state = jax.eval_shape(lambda s: model(X, s, training=True), model.init_state())
        assert state == model.init_state()

    def test_a_layer_has_only_its_own_fields_and_survives_copying(self):
        layer = jax.tree.map(np.asarray, pointwise("w").replace(stride=2))
        assert vars(layer).keys() == {field.name for field in dataclasses.fields(layer)}
        for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert jax.tree.structure(twin) == jax.tree.structure(layer)
        with pytest.raises(ValueError, match="stride must be at least 1"):
            dataclasses.replace(layer, stride=0)

    def test_a_tree_of_labels_can_be_edited(self):
        labels = jax.tree.map(lambda _: "body", nn.ResNet(norm(), (), nn.Dense(X, X)))
        assert jax.tree.leaves(labels.replace(head="head")) == ["body", "body", "head"]

    def test_a_traced_setting_works(self):
        layer = norm()
        decayed = jax.jit(lambda d: layer.replace(decay=d)(X, layer.init_state(), training=True))
        assert_close(decayed(0.25)[1].mean, 0.75 * X.mean((0, 1, 2), float))

    def test_an_error_names_the_path(self):
        narrowing = nn.Dense(np.ones((4, 2), np.float32))
        # The same object twice, and it is the second use that fails.
        model = nn.Sequential([nn.Flatten(), Twice(nn.Sequential([narrowing, narrowing]))])
        with pytest.raises(
            ValueError, match=r"^matmul.*\(in layer layers\[1\].inner.layers\[1\]\)"
        ):
            run(model, X[:, 0, 0])

    def test_an_error_in_a_frozen_block_has_the_same_path(self):
        block = nn.ResidualBlock([nn.ConvNorm(pointwise("w"), nn.BatchNorm.init(5))])
        model = nn.ResNet(nn.MaxPool(1), [[block]], None)
        for model_, state in (
            (pair := (model, model.init_state())),
            nn.freeze(*pair, lambda m: m.stages),
        ):
            with pytest.raises(ValueError, match=r"in layer stages\[0\]\[0\].path\[0\]\)"):
                jax.eval_shape(lambda m, s: m(X, s, training=False), model_, state)

    @pytest.mark.slow
    def test_the_types_catch_misspelt_options(self, tmp_path):
        pytest.importorskip("mypy")
        lines = {
            "import jax, jaxops; from jaxops import nn; key = x = jax.random.key(0)": None,
            "nn.Conv2d.init(key, 3, 8, 3, stride=2)(x, training=True, key=key)": None,
            "nn.Conv2d.init(key, 3, 8, 3, strides=2)": '"strides"',
            "nn.BatchNorm.init(8, momentum=0.1)": '"momentum"',
            "nn.Dense.init(key, 3, 8, implementation='palas')": '"implementation"',
            "nn.MaxPool(2, ceil=True)": '"ceil"',
            "stats = jaxops.RunningStats.init(1)": None,
            "text: str = jaxops.batch_norm(x, x, x, stats, training=True)[0]": '"Array"',
        }
        (program := tmp_path / "program.py").write_text("\n".join(lines))
        command = [sys.executable, "-m", "mypy", program]
        report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
        for number, culprit in enumerate(lines.values(), 1):
            errors = [line for line in report.splitlines() if f"program.py:{number}: error" in line]
            assert any(culprit in line for line in errors) if culprit else not errors, report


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

    def test_handing_on_the_same_key_does_not_repeat_a_mask(self):
        class Both(nn.Layer):
            inner: nn.Layer

            def __call__(self, x, state, *, training, axis_name=None, key=None):
                def drop(key):
                    return self.inner(x, state["inner"], training=training, key=key)[0]

                shared = jax.random.fold_in(key, 0)
                return [drop(key), drop(key), drop(shared), drop(shared)], state

        first, second, third, fourth = run(Both(nn.Dropout(0.5)), self.ONES, KEY)[0]
        assert 0.45 < np.mean(np.asarray(first) == np.asarray(second)) < 0.55
        assert np.array_equal(third, fourth)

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


class Doubled(nn.Conv2d):
    def apply(self, x):
        return 2 * super().apply(x) + 1


class TestBlocks:
    @pytest.mark.parametrize("kind", ["plain", "bias", "int8", "subclass"])
    def test_conv_norm_is_the_two_layers(self, kind):
        conv = pointwise("w", bias=kind == "bias", cls=Doubled if kind == "subclass" else nn.Conv2d)
        z = 2 * product(conv) + 1 if kind == "subclass" else product(conv)
        if kind == "int8":
            values = np.arange(-8, 8, dtype=np.int8).reshape(1, 1, 4, 4)
            conv = nn.Conv2d(jaxops.Quantized(values, np.full((1, 1, 1, 4), 0.5, np.float32)))
            z = product(nn.Conv2d(0.5 * values))
        y, stats = run(nn.ConvNorm(conv, norm(decay=0.0)))
        assert_close((y, stats), (normalized(norm(), z), z.mean((0, 1, 2)), z.var((0, 1, 2))))

    def test_a_block_may_end_in_a_squeeze_and_excite(self):
        excite = nn.SqueezeExcite(pointwise("a", bias=True), pointwise("b", bias=True))
        block = nn.ResidualBlock([norm(), excite], shortcut=pointwise("s"), activation="relu")
        z = normalized(norm(), X.astype(float))
        hidden = np.maximum(product(excite.reduce, z.mean((1, 2), keepdims=True)), 0)
        want = z / (1 + np.exp(-product(excite.expand, hidden))) + product(block.shortcut)
        assert_close(run(block, fork=True)[0], (np.maximum(want, 0),) * 2)

    def test_a_group_norm_adds_the_residual_before_its_activation(self):
        group = nn.GroupNorm(norm().scale, norm().bias, groups=1, activation="relu")
        block = nn.ResidualBlock([nn.ConvNorm(pointwise("w"), group)])
        want = normalized(group, product(pointwise("w")), (1, 2, 3)) + X
        assert_close(run(block)[0], np.maximum(want, 0))

    def test_a_layer_that_ignores_keywords_does_not_lose_the_residual(self):
        class Careless(nn.Layer):
            def __call__(self, x, state, **keywords):
                return 2 * x, state

        assert_close(run(nn.ResidualBlock([Careless()]))[0], 3 * X)

    @pytest.mark.oldest_jax
    def test_extras_carry_the_residual_to_one_norm_only(self):
        class Extras(nn.Sequential):
            def __call__(self, x, state, *, training, axis_name=None, **extras):
                for layer in self.layers:
                    x, _ = layer(x, None, training=training, **extras)
                return 2 * x, state

        class Mode(nn.Sequential):
            def __call__(self, x, state, **mode):
                y, _ = self.layers[0](x, None, **mode)
                return self.layers[1].apply(y) if self.layers[1:] else y, state

        relu, positive = nn.FoldedNorm("relu"), np.maximum(X, 0)
        cases = [
            (Extras([relu]), 4 * positive),
            (Extras([relu, relu]), 2 * positive + X),
            (Extras([nn.Activation("relu")]), 2 * positive + X),
            (Mode([relu]), 2 * positive),
            (Mode([relu, nn.Lambda(jnp.negative)]), X - positive),
        ]
        blocks = [nn.ResidualBlock([last]) for last, _ in cases]
        got = jax.jit(lambda x: [run(block, x)[0] for block in blocks])(X)
        assert_close(got, [want for _, want in cases])

    def test_a_block_with_its_own_call_and_field_fits_in_a_resnet(self):
        class Gated(nn.ResidualBlock):
            gate: nn.Layer = None

            def __call__(self, x, state, *, training, axis_name=None):
                return super().__call__(self.gate.apply(x), state, training=training)

        plain, gated = nn.ResidualBlock([norm()]), Gated([norm()], None, pointwise("g"))
        model = nn.ResNet(nn.MaxPool(1), [[plain, gated, plain]], None)
        assert jax.eval_shape(run, model)[0].shape == (4, 4)

    def test_drop_path_leaves_the_input_of_an_inverted_block(self):
        block = nn.InvertedResidual(None, pointwise("d"), None, pointwise("p"), True, 0.5)
        x = np.tile(X, (4, 1, 1, 1))
        y, branch = run(block, x, KEY)[0], product(block.project, product(block.depthwise, x))
        kept = np.any(np.asarray(y) != x, axis=(1, 2, 3), keepdims=True)
        assert 0 < kept.sum() < 16
        assert_close(y, x + 2 * kept * branch)


class TestSmallLayers:
    def test_half_precision_and_a_symbolic_batch_pass_through(self):
        def gradient(x):
            layers = [nn.Upsample(2), nn.Upsample(2, "bilinear"), nn.GroupNorm.init(4, 2)]
            layers += [nn.ConvTranspose2d.init(KEY, 4, 4, 2), nn.SqueezeExcite.init(KEY, 4, 2)]
            layers += [nn.Dropout(0.1), nn.DropPath(0.1), nn.LayerNorm.init(4)]
            model = nn.Sequential([*layers, nn.Dense.init(KEY, 4, 2, use_bias=False)])
            y, pullback = jax.vjp(lambda m: run(m, x, KEY)[0], model)
            return y, pullback(y)

        shape = jax.export.symbolic_shape("n, 3, 3, 4")
        y, grads = jax.eval_shape(gradient, jax.ShapeDtypeStruct(shape, jnp.bfloat16))
        assert (y.shape[1:], y.dtype) == ((13, 13, 2), jnp.bfloat16)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(grads)} == {"float32"}

    @pytest.mark.parametrize("method", ["nearest", "bilinear"])
    def test_upsample_agrees_with_resize(self, method):
        want = jax.jit(lambda x: jax.image.resize(x, (4, 6, 9, 4), method))(X)
        assert_close(run(nn.Upsample((2, 3), method))[0], want)

    def test_sequence_layers(self):
        conv = nn.Conv1d(normal("w", (2, 4, 4)), padding="CAUSAL")
        dense = nn.Dense(normal("d", (4, 2)), activation=jnp.sin)
        layer_norm = nn.LayerNorm(norm().scale, norm().bias, eps=0.5)
        x, w = X[0].astype(float), np.asarray(conv.weight)
        z = x @ w[1] + np.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1] @ w[0]
        want = -np.sin(normalized(layer_norm, z, -1) @ np.asarray(dense.weight))
        assert_close(
            run(nn.Sequential([conv, layer_norm, dense, nn.Lambda(jnp.negative)]), X[0])[0], want
        )

    def test_pools_round_up_on_request(self):
        x = np.arange(7.0, dtype=np.float32).reshape(1, 1, 7, 1)
        assert run(nn.MaxPool((1, 3), ceil_mode=True), x)[0].ravel().tolist() == [2, 5, 6]

    def test_a_transposed_convolution_starts_at_hes_gain(self):
        def gain(x):
            layer = nn.ConvTranspose2d.init(KEY, 32, 16, 4, stride=2, padding=1, groups=2)
            return layer(x)[0][:, 1:-1, 1:-1].var()

        assert 1.7 < jax.jit(gain)(normal("wide", (2, 6, 6, 32))) < 2.3
