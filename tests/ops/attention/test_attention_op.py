"""Attention through XLA and rotary positions, against NumPy in float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import jaxops
from jaxops._ops.attention import blocks
from jaxops._ops.attention.band import Band
from jaxops._ops.attention.blocks import score_blocks
from tests.support import attention_reference as reference
from tests.support.attention_checks import assert_matches_float64, operands
from tests.support.basics import assert_close, normal, value_and_pullback

pytestmark = pytest.mark.usefixtures("quick_compiles")

LONG = 530  # Two blocks, of different sizes.


@pytest.mark.parametrize(
    ("queries", "keys", "bias", "options"),
    [
        pytest.param(LONG, LONG, (LONG,), {"causal": True}, marks=pytest.mark.every_jax),
        pytest.param(LONG, 40, (4, LONG, 40), {"window": 9}, marks=pytest.mark.next_jax),
        (LONG, 600, (2, 1, 1, 600), {"causal": True, "window": 70, "soft_cap": 1.5}),
        (LONG, 7, (LONG, 7), {"mask": np.asarray(normal("m", (2, 4, LONG, 7))) > 0, "scale": 0.7}),
    ],
)
def test_blocks_have_the_values_and_gradients_of_float64(queries, keys, bias, options):
    assert len(score_blocks(queries, keys, 8, Band())) == 2
    assert_matches_float64([*operands(queries, keys), normal("bias", bias)], 1e-5, **options)


def test_many_blocks_add_up_their_gradients_on_the_way():
    assert len(score_blocks(1800, 5, 2, Band())) == 7
    assert_matches_float64(operands(1800, 5, features=2), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-3), ("float16", 7e-4)])
def test_half_precision_has_float32_scores(dtype, tolerance):
    """Scores near 500, which half precision could not tell apart."""
    q, k, v = operands(40, 40, dtype)
    q, k = q.at[..., 0].set(40), k.at[..., 0].set(40)
    y = jax.jit(jaxops.attention)(q, k, v)
    assert_close(y, reference.attention(q, k, v), tolerance)
    assert_matches_float64(operands(40, 40, dtype), tolerance, causal=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-3)])
def test_the_form_for_a_gpu_is_right_too(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(blocks, "by_platform", lambda *args, default, cuda: cuda(*args))
    jax.clear_caches()
    assert_matches_float64(operands(12, 12, dtype), tolerance, mask=np.tri(12, k=-1, dtype=bool))
    jax.clear_caches()


def test_a_query_that_sees_one_key_has_no_gradient_in_half_precision():
    args = operands(6, 6, "bfloat16")
    _, (dq, dk, _) = value_and_pullback(
        functools.partial(jaxops.attention, window=1), args[0], *args
    )
    assert not dq.any() and not dk.any()


@pytest.mark.parametrize("how", ["mask", "causal"])
def test_what_is_not_used_can_hold_anything(how):
    q, k, v = map(np.array, operands(4, 6))
    options = {"causal": True} if how == "causal" else {"mask": np.tri(4, 6, -1, dtype=bool)}
    attend, g = functools.partial(jaxops.attention, **options), normal("g", q.shape)
    want = value_and_pullback(attend, g, q, k, v)
    assert_close(want[0], reference.attention(q, k, v, **options))
    k[:, 4:], v[:, 4:] = np.inf, np.nan
    if how == "mask":
        q[:, 0] = np.nan
    chex.assert_trees_all_equal(value_and_pullback(attend, g, q, k, v), want)


def test_a_bias_of_minus_infinity_hides():
    bias = np.where(np.tri(4, 6, -1), 0, -np.inf).astype(np.float32)
    assert_matches_float64(operands(4, 6), 1e-5, bias=bias)


def test_a_traced_scale_has_a_gradient_and_the_batch_can_be_left_out():
    q, k, v = operands(4, 6)
    total = jax.jit(jax.grad(lambda s: jaxops.attention(q[0], k[0], v[0], scale=s).sum()))
    want = reference.attention(q[:1], k[:1], v[:1], scale=0.5 + 1e-20j).imag.sum() * 1e20
    assert total(0.5) == pytest.approx(want, 1e-4)


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_no_positions(queries, keys):
    args = operands(queries, keys)
    y, grads = value_and_pullback(functools.partial(jaxops.attention, causal=True), args[0], *args)
    assert y.shape == args[0].shape and not any(x.any() for x in (y, *grads))


def test_only_the_arguments_are_kept_and_a_band_skips_work():
    args = [jax.ShapeDtypeStruct((1, 2048, 1, 8), jnp.float32)] * 3

    def vjp(*args, **options):
        return jax.vjp(functools.partial(jaxops.attention, **options), *args)

    def flops(**options):
        step = jax.jit(lambda *a: vjp(*a, **options)[1](a[0]))
        return step.lower(*args).cost_analysis()["flops"]

    assert sum(x.size for x in jax.tree.leaves(jax.eval_shape(vjp, *args)[1])) == 3 * 2048 * 8
    everything = flops()
    assert flops(causal=True) < 0.65 * everything
    assert flops(causal=True, window=64) < 0.2 * everything


@pytest.mark.slow
def test_blocks_have_forward_mode_and_second_derivatives():
    def derivatives(attention, q):
        def loss(q):
            return jnp.sin(attention(q, q[:, ::-1], q)).sum()

        return jax.jvp(loss, (q,), (q,)), jax.grad(lambda q: (jax.grad(loss)(q) ** 2).sum())(q)

    run, q = jax.jit(derivatives, static_argnums=0), normal("q", (1, LONG, 1, 4))
    want = run(functools.partial(jax.nn.dot_product_attention, is_causal=True), q)
    assert_close(run(functools.partial(jaxops.attention, causal=True), q), want, 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batches_and_heads_are_never_gathered(kind):
    args = [*operands(6, 6), np.asarray(normal("m", (2, 1, 1, 6))) > -1]

    @jax.jit
    def both(q, k, v, mask):
        def attend(q, k, v):
            return jaxops.attention(jaxops.rotary(q), k, v, mask=mask, causal=True)

        y, pullback = jax.vjp(attend, q, k, v)
        return y, pullback(y)

    want = jax.device_get(both(*args))
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), (kind, kind), devices=jax.devices("cpu"))
    specs = [P("batch", None, "heads")] * 3 + [P("batch")]
    with jax.set_mesh(mesh):
        args = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
        compiled = both.lower(*args).compile()
        assert_close(jax.device_get(compiled(*args)), want)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rotary_turns_pairs_also_far_along_and_its_gradient_turns_them_back(interleaved, dtype):
    x, g = (normal(name, (2, 3, 2, 8), dtype) for name in "xg")
    positions, options = np.array([[0, 1, 2], [257, 258, 259]]), {"interleaved": interleaved}
    y, (dx,) = value_and_pullback(lambda x: jaxops.rotary(x, positions, **options), g, x)
    assert_close(y, reference.rotary(x, positions, **options))
    assert_close(dx, reference.rotary(g, -positions, **options))
