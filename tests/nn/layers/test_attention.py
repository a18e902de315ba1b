"""Attention, embeddings and the RMS norm, against NumPy in float64."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import nn
from tests.support import attention_reference as reference
from tests.support.basics import assert_close, normal
from tests.support.layers import KEY, X, run

pytestmark = pytest.mark.usefixtures("quick_compiles")


def attended(layer, x, context, mask=True):
    def dense(part, y):
        return y.reshape(len(y), -1, y.shape[-1]) @ np.float64(part.weight) + np.float64(part.bias)

    q, k, v = dense(layer.queries, x), dense(layer.keys, context), dense(layer.values, context)
    heads = []
    for q_, k_, v_ in zip(*(np.split(a, layer.heads, -1) for a in (q, k, v)), strict=True):
        weights = np.exp(q_ @ k_.swapaxes(1, 2) / np.sqrt(q_.shape[-1])) * mask
        heads.append(weights / weights.sum(-1, keepdims=True) @ v_)
    return dense(layer.output, np.concatenate(heads, -1)).reshape(x.shape)


@pytest.mark.oldest_jax
@pytest.mark.parametrize("causal", [False, True])
def test_every_pixel_attends_to_the_others(causal):
    layer = nn.Attention.init(KEY, 4, 2, causal=causal)
    assert_close(run(layer)[0], attended(layer, X, X, np.tri(9) if causal else True))


def test_a_masked_context_is_attended_to_also_by_frozen_parts():
    layer = nn.Attention.init(KEY, 4, 2, context_features=3)
    context, mask = np.asarray(normal("c", (4, 5, 3))), np.tri(4, 5, dtype=bool)[:, None]
    call = jax.jit(lambda layer, state: layer(X, state, context, mask=mask[:, None])[0])
    pairs = [(layer, None), *(nn.freeze(layer, None, f) for f in (lambda m: m, lambda m: m.keys))]
    assert_close([call(*pair) for pair in pairs], [attended(layer, X, context, mask)] * 3)


@pytest.mark.parametrize("causal", [False, True])
def test_what_is_masked_reaches_neither_results_nor_gradients(causal):
    layer, context = nn.Attention.init(KEY, 4, 2, causal=causal), np.array(normal("c", (4, 5, 4)))
    layer = layer.replace(output=layer.output.replace(bias=normal("bias", (4,))))
    mask = np.arange(5) >= np.array([0, 1, 3, 5])[:, None, None]  # Padded on the left.
    visible = np.broadcast_to(mask & (np.tri(9, 5, dtype=bool) | (not causal)), (4, 9, 5))
    with np.errstate(invalid="ignore"):
        want = attended(layer, X, context, visible)
    want[~visible.any(2).reshape(X.shape[:-1])] = layer.output.bias
    context[~mask[:, 0]] = np.nan

    def loss(layer):
        y = layer(X, None, context, mask=mask[:, None])[0]
        return y.sum(), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(layer)
    assert_close(y, want)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_padding_that_is_nan_and_wholly_masked_changes_no_gradient_of_self_attention():
    layer, x = nn.Attention.init(KEY, 4, 2), np.array(normal("x", (2, 5, 4)))
    is_real = np.arange(5) < 3

    @jax.jit
    def gradients(x, mask):
        return jax.grad(lambda layer: jnp.sin(layer(x, mask=mask)[0][:, :3]).sum())(layer)

    x[:, 3:] = np.nan
    got = gradients(x, (is_real[:, None] & is_real)[None, None])
    chex.assert_trees_all_close(got, gradients(x[:, :3], None), atol=1e-6)


def test_a_context_beyond_the_last_causal_query_can_be_infinite():
    layer, context = nn.Attention.init(KEY, 4, 2, causal=True), np.array(normal("c", (4, 11, 4)))
    want = attended(layer, X, context[:, :9], np.tri(9))
    context[:, 9:] = np.inf
    y, pullback = jax.vjp(jax.jit(lambda layer: layer(X, None, context)[0]), layer)
    assert_close(y, want)
    chex.assert_tree_all_finite(pullback(y))


def test_shared_heads_a_window_and_rotary_positions():
    layer = nn.Attention.init(KEY, 8, 4, kv_heads=2, causal=True, window=3, rotary_base=50.0)
    x = np.float64(normal("x", (2, 6, 8)))
    q, k, v = (
        (x @ np.float64(part.weight)).reshape(2, 6, -1, 2)
        for part in (layer.queries, layer.keys, layer.values)
    )
    y = reference.attention(
        reference.rotary(q, base=50), reference.rotary(k, base=50), v, causal=True, window=3
    )
    assert k.shape == (2, 6, 2, 2)
    assert_close(run(layer, np.float32(x))[0], y.reshape(x.shape) @ np.float64(layer.output.weight))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_attention_keeps_half_precision(dtype):
    layer = nn.Attention.init(KEY, 4, 2)
    y = run(layer, X.astype(dtype))[0]
    assert y.dtype == dtype
    assert_close(np.float32(y), attended(layer, X, X), 0.03)


@pytest.mark.oldest_jax
def test_an_embedding_gives_rows_and_nan_for_numbers_that_it_lacks():
    layer, ids = nn.Embedding.init(KEY, 300, 2), np.array([[1, 299, 1], [300, -1, 0]])
    want = np.asarray(layer.weight)[ids.clip(0, 299)]
    want[1, :2] = np.nan
    np.testing.assert_array_equal(run(layer, ids)[0], want)
    np.testing.assert_array_equal(run(layer, np.uint8([255]))[0], layer.weight[255:256])
    counts = jax.jit(jax.grad(lambda m: m(ids[0])[0].sum()))(layer).weight
    np.testing.assert_array_equal(counts[:, 0], np.bincount(ids[0]))
    assert run(layer.replace(dtype=jnp.bfloat16), ids)[0].dtype == jnp.bfloat16


def test_an_rms_norm_divides_by_the_root_of_the_mean_square():
    layer = nn.RMSNorm(normal("scale", (4,)), eps=0.1)
    rms = np.sqrt(np.mean(np.float64(X) ** 2, -1, keepdims=True) + 0.1)
    assert_close(run(layer)[0], X / rms * np.asarray(layer.scale))
