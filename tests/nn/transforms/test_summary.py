"""The table of a model's layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import nn
from tests.support.models import X, small_resnet

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_summary_needs_only_shapes_and_counts_frozen_parameters():
    model, _ = jax.eval_shape(lambda *pair: nn.freeze(*pair, lambda m: m.stem), *small_resnet())
    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    rows = [" ".join(line.split()) for line in nn.summary(model, x).splitlines()]
    assert "stem ConvNorm, frozen (6, 4, 4, 4) 152" in rows
    assert "stages[0][0] ResidualBlock (6, 2, 2, 4) 48" in rows
    assert "stages[1][0].path[0] ConvNorm (6, 2, 2, 4) 24" in rows
    assert rows[-1] == "234 parameters, of which 82 are trainable"
    assert "path" not in nn.summary(model, x, depth=1)


def test_summary_takes_further_inputs():
    class Timed(nn.Layer):
        embed: nn.Layer

        def __call__(self, x, state, t, *, training, labels=None, mode="none"):
            assert mode == "add"
            return x + self.embed(t)[0][:, None, None] + labels, state

    model, t = Timed(nn.Dense(np.ones((3, 4)))), jax.ShapeDtypeStruct((6, 3), jnp.float32)
    positional = nn.summary(model, X, t, labels=X, mode="add")
    assert positional == nn.summary(model, X, t=t, labels=X, mode="add")
    assert "embed Dense (6, 4) 12" in " ".join(positional.split())
