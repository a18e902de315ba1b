"""What every layer gets from its base."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support.basics import ROOT, assert_close
from tests.support.layers import KEY, Twice, X, norm, pointwise, run

pytestmark = pytest.mark.usefixtures("quick_compiles")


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

    def test_a_layer_has_only_its_own_fields_and_survives_copying(self):
        layer = jax.tree.map(np.asarray, pointwise("w").replace(stride=2))
        assert vars(layer).keys() == {field.name for field in dataclasses.fields(layer)}
        for copied in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert jax.tree.structure(copied) == jax.tree.structure(layer)
        with pytest.raises(ValueError, match="stride must be at least 1"):
            dataclasses.replace(layer, stride=0)

    def test_a_tree_of_labels_can_be_edited(self):
        labels = jax.tree.map(lambda _: "body", nn.ResNet(norm(), (), nn.Dense(X, X)))
        assert jax.tree.leaves(labels.replace(head="head")) == ["body", "body", "head"]

    def test_a_number_that_would_be_trained_is_refused(self):
        class Norm(nn.Flatten):
            eps: float = 1e-6
            gains: tuple = ()

        with pytest.raises(TypeError, match=r"Norm: eps is trained, .* 1e-06; .* nn\.static"):
            Norm()
        with pytest.raises(TypeError, match="Norm: gains is trained"):
            Norm(X, (X, np.float32(2)))
        rates = jax.tree.map(lambda _: 1.0, Norm(X, (X,)))
        assert jax.tree.leaves(rates.replace(eps=0.1)) == [0.1, 1.0]

    def test_a_call_that_returns_no_state_is_refused(self):
        class Forgetful(nn.Layer):
            def __call__(self, x, state, **mode):
                return x

        with pytest.raises(TypeError, match=r"Forgetful: .* \(y, state\).*in layer layers\[0\]"):
            run(nn.Sequential([Forgetful()]), X[:2])

    def test_a_call_without_its_state_names_the_model(self):
        with pytest.raises(TypeError, match=r"^Sequential: .*'state'.*init_state"):
            nn.Sequential([norm()])(X, training=False)

    def test_replace_names_an_unknown_field(self):
        with pytest.raises(TypeError, match=r"Conv2d.replace: .*'strides'; .* stride,"):
            pointwise("w").replace(strides=2)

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
            "nn.BatchNorm.init(8, activation='rleu')": '"activation"',
            "nn.BatchNorm.init(8, activation='gelu_exact')": None,
            "model, state, preprocess = nn.load_pretrained('pets')": None,
            "model(preprocess('photo.jpg')[None], state, training=False)": None,
            "model.feature_maps(preprocess('photo.jpg')[None], state, training=False)": None,
            "stats = jaxops.RunningStats.init(1)": None,
            "text: str = jaxops.batch_norm(x, x, x, stats, training=True)[0]": '"Array"',
        }
        (program := tmp_path / "program.py").write_text("\n".join(lines))
        command = [sys.executable, "-m", "mypy", program]
        report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
        for number, culprit in enumerate(lines.values(), 1):
            errors = [line for line in report.splitlines() if f"program.py:{number}: error" in line]
            assert any(culprit in line for line in errors) if culprit else not errors, report


def test_each_equation_has_its_layers_path():
    model = nn.Sequential([nn.Flatten(), Twice(nn.Sequential([nn.Lambda(jax.lax.sin)]))])
    program = jax.make_jaxpr(lambda x: model(x, model.init_state(), training=False))(X)
    sines = [eqn for eqn in program.eqns if eqn.primitive.name == "sin"]
    assert [str(eqn.source_info.name_stack) for eqn in sines] == ["layers[1]/inner/layers[0]"] * 2


class TestInit:
    @staticmethod
    def layers(key):
        """The convolution is cut from three blocks of random numbers."""
        return nn.Conv2d.init(key, 64, 128, 3), nn.Dense.init(key, 100, 50)

    @pytest.mark.every_jax
    def test_a_key_gives_the_same_weights_under_jit_and_vmap(self):
        want = self.layers(KEY)
        mapped = jax.jit(jax.vmap(self.layers))(jnp.stack([jax.random.key(1), KEY]))
        for got in jax.jit(self.layers)(KEY), jax.tree.map(lambda a: np.asarray(a)[1], mapped):
            jax.tree.map(np.testing.assert_array_equal, got, want)
        assert not np.any(np.asarray(mapped[0].weight)[0] == want[0].weight)

    def test_weights_have_their_spread_and_do_not_repeat(self):
        conv, dense = (np.asarray(layer.weight) for layer in self.layers(jax.random.PRNGKey(0)))
        assert conv.std() == pytest.approx((2 / 576) ** 0.5, rel=0.01) and abs(conv.mean()) < 1e-3
        assert len(np.unique(conv)) > 0.98 * conv.size
        assert -0.1 <= dense.min() < -0.099 and 0.099 < dense.max() <= 0.1

    def test_weight_init_sets_every_layers_weight(self):
        seven = {"weight_init": jax.nn.initializers.constant(7)}
        layers = [cls.init(KEY, 2, 4, 3, **seven) for cls in (nn.Conv1d, nn.ConvTranspose3d)]
        layers += [nn.Dense.init(KEY, 2, 4, **seven), nn.SqueezeExcite.init(KEY, 4, 2, **seven)]
        layers += [cls.init(4, **seven) for cls in (nn.BatchNorm, nn.LayerNorm, nn.LayerScale)]
        layers += [nn.RMSNorm.init(4, **seven), nn.Embedding.init(KEY, 2, 4, **seven)]
        layers += [nn.Attention.init(KEY, 4, 2, **seven)]
        for path, leaf in jax.tree.leaves_with_path([*layers, nn.GroupNorm.init(4, 2, **seven)]):
            assert leaf.dtype == np.float32
            assert np.all(np.asarray(leaf) == (0 if path[-1].name == "bias" else 7))

    def test_weight_init_sees_a_transposed_convolutions_inputs_and_outputs(self):
        def numbered(key, shape, dtype):
            return np.arange(np.prod(shape), dtype=dtype).reshape(shape)

        plain, transposed = (
            cls.init(KEY, 4, 6, 1, groups=2, weight_init=numbered)
            for cls in (nn.Conv2d, nn.ConvTranspose2d)
        )
        assert_close(run(transposed)[0], run(plain)[0])

    def test_new_shapes_are_built_and_folded_without_compiling(self, caplog):
        def build(width):
            conv = nn.Conv2d.init(KEY, 3, width, 3, use_bias=True)
            model = nn.Sequential([conv, nn.BatchNorm.init(width), nn.Dense.init(KEY, width, 2)])
            nn.for_inference(model, model.init_state())

        build(5)
        with jax.log_compiles():
            build(7)
            assert not caplog.records
            jax.jit(lambda: 1)()
        assert caplog.records
