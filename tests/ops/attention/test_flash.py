"""cuDNN's route, with no card: when it is chosen, what it is given, and what stands in for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.compat import has_kernels
from jaxops._kernels.library_calls import library_calls_in
from jaxops._ops.attention import flash
from tests.support.attention_checks import assert_matches_float64, operands
from tests.support.basics import assert_close, normal
from tests.support.recorded_runs import deciding, runs_in, write_run

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(not has_kernels(), reason="this JAX is too old for the kernels"),
]

ARGS = operands(6, 6, "float16")
PADDED_LEFT = (np.arange(6) >= np.array([[2], [6]]))[:, None, None]


@pytest.fixture
def card(monkeypatch):
    """Pretend to have a card, as far as jaxops and JAX look while they trace."""

    def pretend(*capability):
        monkeypatch.setattr(flash, "compute_capability", lambda: capability)
        # JAX asks the installed cuDNN for its version, and has no public way to answer for it.
        monkeypatch.setattr(
            "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000
        )

    yield pretend
    jax.clear_caches()


def gradient(**options):
    return jax.grad(lambda *args: jaxops.attention(*args, **options).sum(), (0, 1, 2))


def cudnn_calls(function, *args, platform="cuda"):
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))
    return lowered.as_text().count("__cudnn$fmha")


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (6, {"causal": True, "window": 3}),
        (4, {"window": 2}),
        pytest.param(6, {"causal": True, "mask": PADDED_LEFT}, marks=pytest.mark.every_jax),
    ],
)
def test_it_hides_what_the_blocks_hide(keys, options):
    assert_matches_float64(operands(6, keys, "float16"), 1e-3, "interpret", **options)


@pytest.mark.next_jax
def test_a_bias_has_a_gradient_and_may_hide_whole_rows():
    bias = normal("bias", (4, 6, 6), "float16").at[:, 1].set(-np.inf).at[:, :, 2].set(-np.inf)
    assert_matches_float64([*ARGS, bias], 1e-3, "interpret")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_lowest_bias_does_not_outweigh_the_mask(dtype):
    bias = jnp.where(PADDED_LEFT, 0, jnp.finfo(dtype).min).astype(dtype)
    attend = functools.partial(jaxops.attention, bias=bias, mask=np.tri(6, dtype=bool))
    routes = (jax.jit(functools.partial(attend, implementation=i)) for i in ("interpret", "xla"))
    assert_close(*(route(*operands(6, 6, dtype)) for route in routes), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_the_blocks_stand_in_for_other_derivatives_also_under_vmap(masked):
    def derivatives(implementation, q, mask):
        def loss(q):
            options = {"mask": mask if masked else None, "implementation": implementation}
            return jnp.sin(jaxops.attention(q, *ARGS[1:], causal=True, **options)).sum()

        second = jax.grad(lambda q: (jax.grad(loss)(q) ** 2).sum())
        return jax.grad(jax.checkpoint(loss))(q), jax.jvp(loss, (q,), (q,))[1], second(q)

    args = jnp.stack([ARGS[0], -ARGS[0]]), np.stack([PADDED_LEFT, ~PADDED_LEFT])
    got, want = (
        jax.jit(jax.vmap(functools.partial(derivatives, i)))(*args) for i in ("interpret", "xla")
    )
    assert_close(got, want, 1e-2)


@pytest.mark.every_jax
def test_a_default_uses_cudnn_only_in_a_program_for_cuda(card):
    card(9, 0)
    step, large = gradient(causal=True), [jax.ShapeDtypeStruct((4, 1024, 8, 64), jnp.float16)] * 3
    one_device = jax.make_mesh((1,), ("one",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(one_device):
        assert cudnn_calls(step, *ARGS) == 0
        with jaxops.default_implementation("pallas"):
            assert cudnn_calls(step, *ARGS) == 2
            assert cudnn_calls(step, *ARGS, platform="cpu") == 0
            assert cudnn_calls(gradient(soft_cap=1.0), *ARGS) == 0
        with jaxops.default_implementation("pallas-large"):
            assert (cudnn_calls(step, *ARGS), cudnn_calls(step, *large)) == (0, 2)


@pytest.mark.every_jax
@pytest.mark.parametrize("mask", [None, PADDED_LEFT])
def test_jax_accepts_the_real_call_under_vmap_and_in_forward_mode(card, mask):
    card(8, 0)
    options = {"causal": True, "window": 4, "implementation": "pallas"}

    def step(q, mask):
        return gradient(mask=mask, **options)(q, *ARGS[1:])

    def tangent(q):
        return jax.jvp(lambda q: jaxops.attention(q, *ARGS[1:], mask=mask, **options), (q,), (q,))[
            1
        ]

    mapped = jax.tree.map(lambda x: np.stack([x] * 3, 1), (ARGS[0], mask))
    assert cudnn_calls(jax.vmap(step, 1), *mapped) == 2
    assert jax.eval_shape(tangent, ARGS[0]).shape == ARGS[0].shape


@pytest.mark.parametrize(
    ("capability", "args", "options", "message"),
    [
        ((7, 5), ARGS, {}, "needs compute capability 8.0, got 7.5"),
        ((8, 0), operands(6, 6), {}, "takes bfloat16 or float16, got float32"),
        ((8, 0), operands(2, 2, "float16", features=256), {}, "multiple of 8 up to 128, got 256"),
        ((9, 0), operands(2, 2, "float16", features=12), {}, "multiple of 8 up to 256, got 12"),
        ((9, 0), ARGS, {"soft_cap": 30.0}, "has no soft cap"),
        ((9, 0), ARGS, {"bias": np.zeros(6, np.float32)}, "takes a bias in float16, got float32"),
        ((9, 0), operands(5, 5, "float16"), {"window": 2}, "needs even numbers of positions"),
    ],
)
def test_what_cudnn_cannot_run_is_refused_by_name_and_left_to_xla_by_default(
    card, capability, args, options, message
):
    card(*capability)
    with pytest.raises(ValueError, match=f"attention: implementation='pallas' .*{message}"):
        jaxops.attention(*args, implementation="pallas", **options)
    with jaxops.default_implementation("pallas"):
        assert not library_calls_in(jax.make_jaxpr(gradient(**options))(*args))


def test_without_a_card_it_is_refused():
    if jax.default_backend() != "cpu":
        pytest.skip("there is a card")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        jaxops.attention(*ARGS, implementation="pallas")


def test_with_no_setting_it_runs_only_where_a_recorded_run_says_that_it_won(card, tmp_path):
    card(9, 0)
    small, large = operands(6, 6, "bfloat16"), operands(64, 64, "bfloat16")
    speeds = {small[0].nbytes: 1.02, large[0].nbytes: 2.0}
    write_run(tmp_path / "run.jsonl", deciding("attention", speeds))
    assert cudnn_calls(gradient(), *large) == 0
    with runs_in(tmp_path):
        assert [cudnn_calls(gradient(), *args) for args in (small, large)] == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_autotune_checks_it(is_wrong, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path))
    if is_wrong:  # A library that ignores the mask.
        own = jax.nn.dot_product_attention
        monkeypatch.setattr(
            jax.nn, "dot_product_attention", lambda *a, **kw: own(*a, **kw | {"is_causal": False})
        )
    jax.clear_caches()
    step = jaxops.autotune(gradient(causal=True), *ARGS, candidates=["xla", "interpret"])
    jax.clear_caches()
    assert ("cuDNN's attention" in step.rejected.get("interpret", "")) == is_wrong, step
    assert ("interpret" in step.seconds) != is_wrong
