"""The layers that are one op each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import nn
from tests.support.basics import assert_close, normal
from tests.support.layers import KEY, X, norm, normalized, run

pytestmark = pytest.mark.usefixtures("quick_compiles")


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


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("Embedding", marks=[pytest.mark.every_jax, pytest.mark.next_jax]),
        "LayerScale",
        "SqueezeExcite",
    ],
)
def test_a_half_precision_gradient_sums_a_thousand_uses(name):
    """In bfloat16, 256 + 1 is 256."""
    one = np.ones((1, 1, 1, 1), jnp.bfloat16)
    many = np.ones((1, 25, 40, 1), jnp.bfloat16)
    function = {
        "Embedding": lambda a: nn.Embedding(a[0, 0]).apply(np.zeros(1000, np.int32)),
        "LayerScale": lambda a: nn.LayerScale(a.ravel()).apply(many),
        "SqueezeExcite": lambda a: nn.SqueezeExcite(
            nn.Conv2d(one), nn.Conv2d(a), gate="relu"
        ).apply(many),
    }[name]
    assert jax.jit(jax.grad(lambda a: function(a).astype(jnp.float32).sum()))(one) == 1000


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_hands_its_implementation_to_its_op(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__}: implementation"):
        kind.init(4, implementation="palas")
    kind.init(128)(x := np.ones((8, 128), np.float32))
    with pytest.raises(Exception, match=r"_norm: .*GPU"):
        kind.init(128, implementation="pallas")(x)
