"""Measuring statistics anew."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from jaxops.nn.transforms import recalibration
from tests.support.basics import assert_close
from tests.support.models import (
    X,
    assert_same_bits,
    norm,
    predict,
    small_resnet,
    unit,
    with_noisy_state,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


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

    def test_a_norm_that_no_batch_reaches_is_named(self):
        class FirstOnly(nn.Sequential):
            def __call__(self, x, state, **mode):
                y, first = self[0](x, state[0], **mode)
                return y, (first, state[1])

        with pytest.warns(UserWarning, match=r"no batch reached the norms of state\[1\], so"):
            nn.recalibrate(*with_noisy_state(FirstOnly([norm("a"), norm("b")])), [X])
