"""`accelerate` on attention, as libraries and people write it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax

import jaxops
from jaxops._kernels.library_calls import library_calls_in
from jaxops._tools.accelerate.attention import gain
from tests.support.accelerating import check, drawn, outcome
from tests.support.basics import assert_close, needs_kernels, value_and_pullback

pytestmark = pytest.mark.usefixtures("quick_compiles", "rank_promotion")

T = 6
Q, K, V, BIAS = drawn([(2, T, 4, 8), (2, T, 2, 8), (2, T, 2, 8), (4, T, T)])
PADDING = np.arange(T) >= np.array([[2], [0]])  # On the left, so two causal rows see nothing.


@pytest.fixture
def any_size(monkeypatch):
    """Replace attention even where it is too small to gain."""
    monkeypatch.setattr(gain, "require_of_blocks", lambda *_: None)
    yield
    jax.clear_caches()


def causal(size=T):
    return jnp.tril(jnp.ones((size, size), bool))


def by_hand(on_scores, softmax=jax.nn.softmax):
    def attend(q, k, v, *more):
        k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
        weights = softmax(on_scores(jnp.einsum("bqhd,bkhd->bhqk", q, k), *more))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    return attend


def hidden(scores, mask, fill=-1e30):
    return jnp.where(mask, scores, fill)


def joined_groups(q, k, v, padding):
    """Heads are grouped for the products only, and the scores have a cap."""
    scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(2, T, 2, 2, 8) * 0.3, k).reshape(2, T, 4, T)
    mask = padding[:, None] * causal() * jnp.triu(jnp.ones((T, T), bool), -2)
    weights = jax.nn.softmax(hidden(jnp.tanh(scores / 2) * 2, mask[:, :, None]))
    return jnp.einsum("btkgs,bskh->btkgh", weights.reshape(2, T, 2, 2, T), v)


def keys_in_the_middle(q, k, v):
    scores = jnp.einsum("btkgh,bskh->btskg", q.reshape(2, T, 2, 2, 8), k) / jnp.sqrt(8)
    weights = jax.nn.softmax(hidden(scores, causal()[:, :, None, None]), axis=2)
    return jnp.einsum("btskg,bskh->btkgh", weights, v)


def one_head(q, k, v):
    q, k, v = (x[0, :, 0] for x in (q, k, v))
    scores = jnp.where(np.tri(9)[:T, :T] == 0, -jnp.inf, q @ k.T)
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def softmax_where(q, k, v, padding):
    softmax = functools.partial(jax.nn.softmax, where=padding[:, None, None] & causal())
    return by_hand(lambda s: s, softmax)(q, k, v)


def of_jax(q, k, v, bias, padding):
    options = {"is_causal": True, "local_window_size": (3, 0), "mask": padding[:, None, None]}
    return jax.nn.dot_product_attention(q, k, v, bias, **options)


FORMS = {
    "jax.nn": (of_jax, (BIAS, PADDING), "causal, 3 behind, mask, bias"),
    "joined groups": (joined_groups, (PADDING,), "causal, 2 behind, mask, soft cap"),
    "keys in the middle": (keys_in_the_middle, (), "causal"),
    "one head": (one_head, (), "causal"),
    "softmax's where": (softmax_where, (PADDING,), "causal, mask"),
    "scale after mask": (by_hand(lambda s: hidden(s, causal(), -1e9) / 3), (), "causal"),
    "traced scale": (by_hand(lambda s, t: hidden(s / t, causal())), (np.float32(3),), "causal"),
    "additive mask": (by_hand(lambda s: s - 1e9 * (1 - jnp.tri(T))), (), "causal"),
    "slopes": (by_hand(lambda s: s + hidden(np.arange(T) / 4, causal())), (), "causal, bias"),
    "strictly earlier": (by_hand(lambda s: hidden(s, jnp.tri(T, k=-1))), (), "causal, mask"),
    "one ahead": (by_hand(lambda s: hidden(s, jnp.tri(T, k=1))), (), "1 ahead"),
    "bias alone": (by_hand(lambda s, b: 2 * (b + s)), (BIAS,), "bias"),
}
MARKS = {"jax.nn": [pytest.mark.every_jax, pytest.mark.next_jax]}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("form", [pytest.param(f, marks=MARKS.get(f, ())) for f in FORMS])
def test_a_form_keeps_its_results_and_gradients(form):
    function, more, name = FORMS[form]
    check(function, Q, K, V, *more, replaced=[f"attention, {name}"])


@pytest.mark.usefixtures("any_size")
def test_a_row_that_is_all_minus_infinity_stays_nan():
    attend = by_hand(lambda s, padding: hidden(s, padding[:, None, None] & causal(), -jnp.inf))
    got, want = (jax.jit(f)(Q, K, V, PADDING) for f in (jaxops.accelerate(attend), attend))
    assert outcome(attend, Q, K, V, PADDING)[0] and np.isnan(want[0, 0]).all()
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.usefixtures("any_size")
@pytest.mark.next_jax
def test_a_mask_from_outside_a_scan_and_a_checkpoint_is_still_known():
    @jax.checkpoint
    def layer(x, mask):
        return by_hand(hidden)(x, K, V, mask)

    def stack(q, padding, make):
        mask = make(padding)[:, None]
        return lax.scan(lambda x, _: (layer(x, mask), None), q, length=2)[0]

    def run(make):
        return functools.partial(stack, make=lambda padding: make(padding[:, None], causal()))

    usual = run(jnp.logical_and)
    assert outcome(usual, Q, PADDING)[0] == {"attention, causal, mask": 1}
    assert_close(*(jax.jit(f)(Q, PADDING) for f in (jaxops.accelerate(usual), usual)))
    assert outcome(run(lambda a, b: a & b.T), Q, PADDING)[0] == {"attention, 0 behind, mask": 1}
    assert outcome(run(jnp.logical_or), Q, PADDING)[0] == {"attention, mask": 1}


@pytest.mark.usefixtures("any_size")
def test_alike_layers_keep_their_own_constant_masks():
    masks = [np.tri(T, dtype=bool), np.tri(T, k=1, dtype=bool), np.tri(T, k=-1, dtype=bool)]

    def layers(q):
        return [by_hand(hidden)(q, K, V, mask) for mask in masks]

    names = ["attention, causal", "attention, 1 ahead", "attention, causal, mask"]
    check(layers, Q, replaced=names)


@pytest.mark.usefixtures("any_size")
def test_alike_layers_keep_their_own_constant_masks_beside_padding():
    masks = [np.tri(T, k=k, dtype=bool)[None, None] for k in (0, -1)]

    def layers(q, padding):
        return [by_hand(hidden)(q, K, V, padding[:, None, None] & mask) for mask in masks]

    assert outcome(layers, Q, PADDING)[0] == {"attention, causal, mask": 2}
    assert_close(*(jax.jit(f)(Q, PADDING) for f in (jaxops.accelerate(layers), layers)))


@pytest.mark.slow
@pytest.mark.usefixtures("any_size")
def test_the_layers_of_flax_equinox_and_keras(keras):
    import equinox
    from flax import linen

    x, key = drawn((2, T, 8)), jax.random.key(0)
    flax_layer = linen.MultiHeadDotProductAttention(2)
    equinox_layer = equinox.nn.MultiheadAttention(2, 8, key=key)

    def of_flax(params, x, padding):
        masks = linen.make_causal_mask(padding), linen.make_attention_mask(padding, padding)
        return flax_layer.apply(params, x, mask=linen.combine_masks(*masks))

    check(of_flax, flax_layer.init(key, x), x, PADDING, replaced=["attention, causal, mask"])
    check(jax.vmap(lambda x: equinox_layer(x, x, x, causal())), x, replaced=["attention, causal"])
    for layer in [
        keras.layers.MultiHeadAttention(2, 4, dropout=0.1),  # It then writes out its own softmax.
        keras.layers.GroupQueryAttention(4, 4, 2),
    ]:
        layer(x, x)
        check(lambda x, f=layer: f(x, x, use_causal_mask=True), x, replaced=["attention, causal"])


def dropped(scores):
    keep = jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape)
    return jnp.where(keep, jax.nn.softmax(scores) / 0.9, 0)


def returned(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", k, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights


@jax.custom_jvp
def straight_through(scores):
    return jax.nn.softmax(scores)


straight_through.defjvps(lambda tangent, *_: tangent)


def precisely(q, k, v):
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(q, k, v)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (by_hand(lambda s: s, dropped), "dropped out"),
        (by_hand(lambda s: s, lambda s: jax.nn.softmax(s) * causal()), "masked in another way"),
        (returned, "weights are returned"),
        (by_hand(lambda s: s, functools.partial(jax.nn.softmax, axis=2)), "along the keys"),
        (by_hand(lambda s: hidden(s, causal(), -100.0)), "to -100, which may not hide"),
        (by_hand(lambda s: jnp.tanh(hidden(s, causal()))), "a step, select_n"),
        (by_hand(lambda s: s * BIAS), "a step, mul"),
        (by_hand(lambda s: hidden(s, jnp.tri(T, k=-1), -1e8) + BIAS), "unequal weights"),
        (by_hand(lambda s: hidden(s + hidden(0.0, BIAS > 0), causal())), "a second mask"),
        (by_hand(lambda s: hidden(s, causal()) + jnp.log(PADDING[:, None, None])), "a second mask"),
        (by_hand(lambda s: s, straight_through), "a gradient rule other than"),
        (precisely, "its own precision"),
    ],
)
def test_what_is_not_quite_attention_is_left_with_a_reason(function, reason):
    replaced, (why,) = outcome(function, Q, K, V)
    assert not replaced and reason in why


@pytest.mark.every_jax
def test_long_causal_attention_is_replaced_and_others_are_left():
    long = drawn([(1, 1024, 1, 8)] * 3)
    attend = by_hand(lambda s, *mask: hidden(s, *mask or [causal(s.shape[-1])]))
    check(attend, *long, replaced=["attention, causal"])
    assert "too few" in outcome(attend, Q, K, V)[1][0]
    reasons = []
    jax.eval_shape(lambda *a: reasons.extend(outcome(attend, *a)[1]), *long, causal(1024))
    assert "no fewer bytes" in reasons[0]


def test_on_a_gpu_small_blocks_are_left(monkeypatch):
    monkeypatch.setattr(gain, "default_platform", lambda: "cuda")
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    few, many = (np.zeros((1, 1024, heads, 64), jnp.bfloat16) for heads in (2, 64))
    assert "so few sequences and heads" in outcome(attend, few, few, few)[1][0]
    assert outcome(attend, many, many, many) == ({"attention, causal": 1}, [])


@needs_kernels
def test_cudnn_takes_a_mask_that_is_given_at_run_time():
    q, k, v = (x.astype(jnp.bfloat16) for x in (Q, K, V))
    attend = by_hand(lambda s, padding: hidden(s, padding[:, None, None] & causal()))
    with jaxops.default_implementation("interpret"):
        fast = jaxops.accelerate(lambda q, k, v: attend(q, k, v, PADDING))
        assert library_calls_in(jax.make_jaxpr(fast)(q, k, v))
        got = value_and_pullback(fast, q, q, k, v)
    assert_close(
        got, value_and_pullback(lambda q, k, v: attend(q, k, v, PADDING), q, q, k, v), 0.02
    )


@pytest.mark.usefixtures("any_size")
def test_explicitly_sharded_batches_and_heads():
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    want = jax.device_get(value_and_pullback(attend, Q, Q, K, V))
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), kinds, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        q, k, v = jax.device_put((Q, K, V), NamedSharding(mesh, P("batch", None, "heads")))
        assert outcome(attend, q, k, v)[0] == {"attention, causal": 1}
        assert_close(
            jax.device_get(value_and_pullback(jaxops.accelerate(attend), q, q, k, v)), want
        )
