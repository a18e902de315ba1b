"""`autotune` accepts a fold only after it has compared it with the two ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import nn
from jaxops._ops.normalization.folding import conditions, training
from jaxops._ops.normalization.folding.site import sites_in
from jaxops._tools.autotune import timing
from jaxops._tools.autotune import tuning as entry
from jaxops._tools.autotune.fold_checking import fault_in_fold
from tests.support.basics import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(autouse=True)
def _as_on_a_card_where_folding_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(conditions, "_compute_capability", lambda: 9.0)
    monkeypatch.setattr(entry, "is_cuda", lambda device: True)
    monkeypatch.setattr(timing, "seconds_for", lambda call: 1.0)
    jax.clear_caches()
    yield
    jax.clear_caches()


def tuned(candidates):
    def loss(w, x):
        one = jnp.ones(32)
        return jaxops.conv_batch_norm(x, w, one, one, (one, one), training=True)[0][0].sum()

    args = normal("w", (1, 1, 16, 32)), normal("x", (4, 16, 16, 16), "bfloat16")
    return jaxops.autotune(jax.grad(loss), *args, candidates=candidates)


def test_a_right_fold_is_timed_beside_the_two_ops():
    step = tuned(["xla", "xla-unfolded"])
    assert step.implementation == "xla" and len(step.seconds) == 2 and not step.rejected


def test_a_card_whose_long_sums_come_out_low_does_not_fold(monkeypatch, caplog):
    right = training.pixel_product
    monkeypatch.setattr(
        training, "pixel_product", lambda a, b, *rest: right(a, b, *rest) * (0.99 if a is b else 1)
    )
    step = tuned(["xla"])
    assert step.implementation == "xla-unfolded" and "not using the fold" in caplog.text
    assert step.rejected["xla"].startswith(
        "the fold from (4, 16, 16, 16) to (4, 16, 16, 32) bfloat16 failed its check: "
    )
    assert "the variance differs" in step.rejected["xla"]


@pytest.mark.slow
def test_a_wrong_gradient_is_seen(monkeypatch):
    right = training.gradient_of_z
    monkeypatch.setattr(training, "gradient_of_z", lambda *a, **k: (1.1 * right(*a, **k)[0], None))
    step = tuned(["xla", "xla-unfolded"])
    assert step.implementation == "xla-unfolded" and "dx differs" in step.rejected["xla"]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "is_training"), [("float16", True), ("bfloat16", False)])
def test_no_right_fold_is_rejected(dtype, is_training):
    def unit(activation):
        conv = nn.Conv2d(np.ones((1, 1, 64, 128), np.float32))
        return nn.ConvNorm(conv, nn.BatchNorm.init(128, activation=activation))

    block = nn.ResidualBlock([unit("relu")], unit(None))
    run = jax.jit(lambda x: block(x, block.init_state(), training=is_training))
    sites = sites_in(run.trace(jax.ShapeDtypeStruct((8, 16, 16, 64), dtype)).jaxpr)
    assert sum(len(site.convolutions) for site in sites) == 2
    assert not any(fault_in_fold(site, jax.devices()[0]) for site in sites)
