"""`ConvNorm`, and where a residual block's sum goes."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from jaxops._core.settings import current_fast_math
from tests.support.basics import assert_close
from tests.support.layers import KEY, X, norm, normalized, pointwise, product, run

pytestmark = pytest.mark.usefixtures("quick_compiles")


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


class Wrapper(nn.Layer):
    inner: nn.Layer
    gain: float | None = nn.static(None)

    def __call__(self, x, state, **mode):
        y, inner = self.inner(x, state["inner"], **mode)
        return y if self.gain is None else y * self.gain, {"inner": inner}


class Named(Wrapper):
    def __call__(self, x, state, *, residual=None, **mode):
        return super().__call__(x, state, residual=residual, **mode)


class TestWhereTheSumGoes:
    @pytest.fixture
    def unit(self):
        return nn.ConvNorm(pointwise("w"), norm(activation="relu"))

    @pytest.mark.oldest_jax
    def test_each_meaning_can_be_said(self, unit):
        linear, drop = unit.replace(norm=norm()), nn.DropPath(0.0)
        inside = [
            nn.ResidualBlock([unit]),
            nn.ResidualBlock([Named(unit)]),
            nn.ResidualBlock([Wrapper(unit)], add="inside"),
            nn.ResidualBlock([Wrapper(unit, 1)], add="inside"),
            nn.ResidualBlock([linear, drop], activation="relu"),
        ]
        after = [
            nn.ResidualBlock([unit], add="after"),
            nn.ResidualBlock([Wrapper(unit)], add="after"),
            nn.ResidualBlock([unit, drop], add="after"),
            nn.ResidualBlock([linear, nn.Activation("relu")]),
            nn.ResidualBlock([unit, nn.Dense(np.eye(4, dtype=np.float32))]),
        ]
        got = jax.jit(lambda x: [run(block, x)[0] for block in inside + after])(X)
        z = normalized(norm(), product(unit.conv))
        assert_close(got, [np.maximum(z + X, 0)] * 5 + [np.maximum(z, 0) + X] * 5)

    def test_what_could_mean_either_is_refused_with_both(self, unit):
        keywords = r'takes any keyword.*add="inside".*add="after"'
        sides = r'activation\(z\) \+ x, pass add="after". For activation\(z \+ x\), take'
        cases = [
            ([Wrapper(unit)], None, keywords),
            ([Wrapper(unit, 1)], None, keywords),
            ([unit, nn.DropPath(0.0)], None, sides),
            ([nn.Sequential([unit])], None, sides),
            ([unit, nn.DropPath(0.0)], "inside", "takes residual="),
        ]
        for path, add, message in cases:
            with pytest.raises(ValueError, match=message):
                nn.ResidualBlock(path, add=add)
        with pytest.raises(ValueError, match=sides):
            nn.InvertedResidual(None, pointwise("d"), None, unit, True, 0.1)


def test_a_sequential_is_indexed_sliced_and_counted():
    model = nn.Sequential([pointwise("a"), norm(), nn.Flatten()])
    assert len(model) == 3 and model[-1] is model.layers[2] and list(model) == model.layers
    assert_close(run(model[:2])[0], normalized(norm(), product(model[0])))
    assert_close(run(nn.ResidualBlock([nn.Sequential([])], nn.Sequential([])))[0], 2 * X)


def test_only_a_convolution_that_a_group_norm_reads_may_use_fast_math(monkeypatch):
    def apply(self, x):
        seen.append(current_fast_math.value)
        return x

    seen, conv, group = [], pointwise("w"), nn.GroupNorm.init(4, 2)
    monkeypatch.setattr(nn.Conv2d, "apply", apply)
    body = nn.Sequential([conv, group, conv, nn.LayerNorm.init(4), nn.ConvNorm(conv, group)])
    model = nn.Classifier([body, conv], [[group]], None)
    jax.eval_shape(lambda: model.feature_maps(X, model.init_state(), training=False))
    assert seen == [True, False, True, False]
