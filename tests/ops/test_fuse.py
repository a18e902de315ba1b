"""`fuse`: which functions become kernels, what they compute, and what they keep."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct

import jaxops
from jaxops._kernels.kernel import Kernel
from jaxops._kernels.kernel import kernels_in as kernels_of
from tests.support import formula_checks
from tests.support.basics import KERNELS, assert_close, needs_kernels, normal, x64

pytestmark = pytest.mark.usefixtures("quick_compiles")

N, T, C = FULL = (3, 5, 6)
CHANNEL, ROW, EXAMPLE = (1, 1, C), (N, T, 1), (N, 1, C)

straight_through = jaxops.differentiable(jnp.round, lambda _, g: (g,))
clipping = jaxops.differentiable(lambda x: x, lambda _, g: (jnp.clip(g, -0.1, 0.1),))
sorting = jaxops.differentiable(lambda x: 2 * x, lambda _, g: (jnp.cumsum(g, -1),))


@jaxops.fuse
def centred(x):
    return x - x.mean(-1, keepdims=True)


modulate = formula_checks.modulated.__wrapped__


def cross_entropy(logits, target):
    return jax.nn.logsumexp(logits, -1) - (logits * target).sum(-1)


def ours(x, bias):
    y = jaxops.glu(jaxops.bias_activation(x, bias, "relu"), jaxops.rms_norm(x, bias), "gelu")
    return y * jaxops.sum(x, -1)[..., None] + jaxops.max(x, -1)[..., None]


FORMULAS = {
    "each kind of operand": (
        lambda x, c, r, e, s: jnp.tanh(x * c + r) * e * s,
        (FULL, CHANNEL, ROW, EXAMPLE, ()),
    ),
    "a scalar for each example": (lambda x, e: centred(x) * e, (FULL, (N, 1, 1))),
    "shared by the examples": (lambda x, p: centred(x + p), (FULL, (1, T, C))),
    "only small operands": (lambda r, c: centred(r * c), (ROW, CHANNEL)),
    "a residual that is used again": (modulate, (FULL, FULL, EXAMPLE, EXAMPLE)),
    "a result for each row": (cross_entropy, (FULL, FULL)),
    "a dictionary": (lambda x: {"low": x.min(-1), "spread": x.std(-1), "x": x}, (FULL,)),
    "jaxops' ops": (ours, (FULL, (C,))),
    "rules are kept": (lambda x, c: straight_through(3 * x) * clipping(c * x), (FULL, CHANNEL)),
    "one row": (lambda x, c: jax.nn.softmax(x) * c, ((C,), (C,))),
    "one channel": (lambda x, r: x.sum(-1, keepdims=True) * r, (ROW, ROW)),
    "square": (lambda x, r, c: centred(x) * r[:, None] * c[None], ((C, C), (C,), (C,))),
    "four axes": (lambda x, e: centred(x) * e, ((2, *FULL), (2, 1, 1, C))),
}


def both_passes(function):
    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(jax.tree.map(jnp.cos, y))

    return jax.jit(run)


def kernels_in(function, *args):
    return [kernel.name for kernel in kernels_of(jax.jit(function).trace(*args).jaxpr)]


@pytest.fixture
def without_the_interpreter(monkeypatch):
    """Run each kernel's formula through XLA, which tests all the planning in far less time."""
    monkeypatch.setattr("jaxops._kernels.mosaic.arranging.run_on_gpu", Kernel.through_xla)
    yield
    jax.clear_caches()


@needs_kernels
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_one_kernel_in_each_pass_and_matches_float64(name, request):
    function, shapes = FORMULAS[name]
    args = [np.asarray(normal(str(i), shape)) for i, shape in enumerate(shapes)]
    with x64():
        want = jax.device_get(both_passes(function)(*map(np.float64, args)))
    assert_close(both_passes(jaxops.fuse(function))(*args), want)
    request.getfixturevalue("without_the_interpreter")
    assert_close(both_passes(jaxops.fuse(function, implementation="interpret"))(*args), want)


@needs_kernels
def test_there_is_one_launch_in_each_pass():
    args = [ShapeDtypeStruct(shape, "bfloat16") for shape in (FULL, FULL, EXAMPLE, EXAMPLE)]
    traced = both_passes(jaxops.fuse(modulate, implementation="pallas")).trace(*args)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("call @mosaic_gpu") == 2


CHECKS = [
    functools.partial(formula_checks.norm, "layer_norm", (5, 24), "float32"),
    functools.partial(formula_checks.norm, "rms_norm", (1, 8192), "bfloat16"),
    functools.partial(formula_checks.modulate, (2, 3, 16), "float16"),
    functools.partial(formula_checks.softmax, (7, 19), "float32"),
]


@pytest.mark.parametrize(
    "default",
    ["xla", *(pytest.param(p.values[0], marks=[*p.marks, pytest.mark.slow]) for p in KERNELS)],
)
@pytest.mark.parametrize("make", CHECKS, ids=lambda make: f"{make.func.__name__}{make.args}")
def test_every_element_matches_float64(make, default):
    check = make()
    with jaxops.default_implementation(default):
        function = jax.jit(check.function, compiler_options={"xla_allow_excess_precision": False})
        check.verify(jax.device_get(function(*check.args)))


REFUSED = {
    "uses dot_general": lambda x: x @ jnp.ones((C, C)),
    "uses cumsum": lambda x: x.cumsum(-1),
    "uses split": lambda x: jnp.multiply(*jnp.split(x, 2, -1)),
    r"uses reduce_sum over axes \(1,\)": lambda x: x - x.mean(1, keepdims=True),
    "uses reduce_sum": lambda x: x.sum(),
    "uses atan, which kernels lack": jnp.arctan,
    "has a side effect": lambda x: (jax.debug.callback(lambda: None), 2 * x)[1],
}


@needs_kernels
@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_kernel_cannot_take_is_refused_by_name_or_left_to_xla(reason):
    function, x = REFUSED[reason], normal("x", FULL)
    with pytest.raises(ValueError, match=f"'pallas' cannot run this function, since it {reason}"):
        jax.eval_shape(jaxops.fuse(function, implementation="pallas"), x)
    with jaxops.default_implementation("interpret"):
        assert not kernels_in(jaxops.fuse(function), x)
        assert_close(both_passes(jaxops.fuse(function))(x), both_passes(function)(x))


@needs_kernels
def test_a_gradient_that_a_kernel_cannot_take(request):
    x = normal("x", FULL)
    with pytest.raises(ValueError, match="function's gradient, since it uses cumsum"):
        jax.eval_shape(both_passes(jaxops.fuse(sorting, implementation="pallas")), x)
    request.getfixturevalue("without_the_interpreter")
    want = both_passes(sorting)(x)
    with jaxops.default_implementation("interpret"):
        assert_close(both_passes(jaxops.fuse(sorting))(x), want)


@needs_kernels
def test_transform_and_the_norms_follow_the_default():
    x = ShapeDtypeStruct((2048, 1024), "bfloat16")
    calls = {
        "transform": lambda x: jaxops.transform(lambda a, b: a * jnp.exp(b), x, x),
        "glu": lambda x: jaxops.glu(x, x),
        "layer_norm": lambda x: jaxops.layer_norm(x, None, None),
        "rms_norm": lambda x: jaxops.rms_norm(x, None),
    }
    for name, call in calls.items():
        assert not kernels_in(both_passes(call), x)
        with jaxops.default_implementation("interpret"):
            assert kernels_in(both_passes(call), x) == [f"{name}_forward", f"{name}_backward"]


@pytest.mark.oldest_jax
@pytest.mark.parametrize("implementation", ["xla", *KERNELS[:1]])
def test_only_the_returned_sum_is_kept_between_the_passes(implementation):
    fused = jaxops.fuse(modulate, implementation=implementation)
    x, small = (ShapeDtypeStruct(shape, "bfloat16") for shape in [(2, 64, 512), (2, 1, 512)])
    kept = jax.eval_shape(lambda *args: jax.vjp(fused, *args)[1], x, x, small, small)
    assert 1 <= sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(kept)) / (2 * x.size) < 1.1


@pytest.mark.oldest_jax
def test_settings_closures_and_missing_arrays():
    def loss(gain):
        @jaxops.fuse
        def scaled(x, bias, *, power):
            return gain * x**power if bias is None else x + bias

        return scaled(np.float32([1, 2]), None, power=3).sum()

    assert jax.value_and_grad(loss)(2.0) == (18, 9)


@pytest.mark.oldest_jax
def test_half_precision_is_rounded_once():
    x = jnp.full(4, 300, jnp.float16)
    y = jaxops.fuse(lambda x: x * x / (x * x).sum(-1, keepdims=True))(x)
    np.testing.assert_array_equal(y, np.full(4, 0.25, np.float16), strict=True)


@pytest.mark.parametrize("implementation", ["xla", *KERNELS])
def test_no_rows(implementation):
    fused = jaxops.fuse(lambda x, c: centred(x) * c, implementation=implementation)
    y, (dx, dc) = both_passes(fused)(np.ones((0, C), "f"), np.ones((1, C), "f"))
    assert y.shape == dx.shape == (0, C) and not dc.any()


@pytest.mark.oldest_jax
@pytest.mark.parametrize("extreme", [jnp.max, jnp.min])
def test_an_extreme_keeps_its_gradient_where_xla_skips_a_rounding(extreme):
    fused = jaxops.fuse(lambda x, bias: extreme(x + bias, -1))
    u, v = (normal(name, (64, 100)).astype("bfloat16") for name in "uv")
    gradient = jax.jit(jax.grad(lambda bias, u, v: fused(u * v, bias).sum()))
    assert gradient(normal("bias", (1, 100)), u, v).sum() == pytest.approx(64)


@pytest.mark.oldest_jax
def test_a_norms_parameters_sum_over_rows_that_no_short_run_divides():
    x, g = (np.float64(normal(name, (3, 19, C))) for name in "xg")
    x_hat = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    ones = np.ones(C, "f")
    _, pullback = jax.vjp(functools.partial(jaxops.layer_norm, np.float32(x)), ones, ones)
    assert_close(pullback(np.float32(g)), ((g * x_hat).sum((0, 1)), g.sum((0, 1))))


def _masked_softmax(x, mask):
    return jax.nn.softmax(jnp.where(mask, x, jnp.finfo(x.dtype).min))


_THIRDS = np.full((2, 8), 1 / 3, np.float32)
AS_WRITTEN = {
    "a limit": (_masked_softmax, _THIRDS.astype(jnp.bfloat16), _THIRDS > 1),
    "nan_to_num": (jnp.nan_to_num, np.full((2, 8), np.inf, np.float16)),
    "a guard against overflow": (lambda x: jnp.nan_to_num(x * x), np.full((2, 8), 300, np.float16)),
    "a cast": (lambda a, b: a.astype(b.dtype).astype(a.dtype), _THIRDS, np.float16(_THIRDS)),
    "a cast in a norm": (
        lambda x: (x.astype("float32") / 3).astype(x.dtype).astype("float32").sum(-1),
        np.ones((2, 8), jnp.bfloat16),
    ),
    "a view": (lambda x: x.view(jnp.uint16), np.float16(_THIRDS)),
    "a typed constant": (
        lambda x: jax.lax.select(x > 1, x, jnp.full(x.shape, 0.1, jnp.bfloat16)),
        _THIRDS.astype(jnp.bfloat16),
    ),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("default", ["xla", *KERNELS])
@pytest.mark.parametrize("name", AS_WRITTEN)
def test_a_fused_function_means_what_it_means_without_fuse(name, default):
    function, *args = AS_WRITTEN[name]
    exactly = {"xla_allow_excess_precision": False}
    with jaxops.default_implementation(default):
        got = jax.jit(jaxops.fuse(function), compiler_options=exactly)(*args)
    want = jax.jit(function, compiler_options=exactly)(*args)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("default", ["xla", *KERNELS[:1]])
def test_a_function_is_traced_once_in_the_dtypes_that_it_is_given(default):
    seen = []

    def function(x):
        seen.append(x.dtype)
        return x / x.sum(-1, keepdims=True)

    with jaxops.default_implementation(default):
        jax.eval_shape(both_passes(jaxops.fuse(function)), ShapeDtypeStruct(FULL, "bfloat16"))
    assert seen == [jnp.bfloat16]


@pytest.mark.every_jax
def test_a_function_with_its_own_derivative_is_widened_with_it():
    x = np.zeros((2, 70_000), np.float16)  # The sum of its exponentials is beyond float16.
    total, gradient = jax.value_and_grad(lambda x: jaxops.fuse(jax.nn.logsumexp)(x, axis=-1)[0])(x)
    assert total == np.float16(np.log(70_000)) and gradient[0, 0] == np.float16(1 / 70_000)


@needs_kernels
@pytest.mark.every_jax
@pytest.mark.next_jax
@pytest.mark.usefixtures("without_the_interpreter")
@pytest.mark.parametrize(
    "make",
    [
        formula_checks.with_an_unused_result,
        functools.partial(formula_checks.exact_geglu, "float32"),
        functools.partial(formula_checks.modulate, (2, 3, 256), "bfloat16"),
        *(functools.partial(formula_checks.loss, n, (3, 260)) for n in formula_checks.LOSSES),
    ],
)
def test_losses_and_other_formulas_are_a_kernel_in_each_pass(make):
    check = make()
    with jaxops.default_implementation("interpret"):
        assert len(kernels_in(check.function, *check.args)) == 2
        function = jax.jit(check.function, compiler_options={"xla_allow_excess_precision": False})
        check.verify(jax.device_get(function(*check.args)))


@needs_kernels
@pytest.mark.usefixtures("without_the_interpreter")
@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_a_label_beyond_the_row_picks_what_it_does_without_fuse(mode):
    def picked(x, labels):
        return jnp.take_along_axis(x, labels[:, None], -1, mode=mode)

    args = normal("x", (5, C)), np.int32([0, -1, C, -C - 1, 2])
    fused = jaxops.fuse(picked, implementation="interpret")
    np.testing.assert_array_equal(fused(*args), picked(*args))


@needs_kernels
def test_a_gradient_starts_from_the_rows_statistics_and_vmap_sums_inside_it():
    def loss(gain, x):
        return jax.vmap(jaxops.layer_norm, (0, None, None))(x, gain, None).sum()

    with jaxops.default_implementation("pallas"):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(normal("gain", 256), normal("x", (9, 256)))
    forward, backward = kernels_of(traced.jaxpr)
    reductions = [sum(s.is_reduction for s in k.program.steps) for k in (forward, backward)]
    assert reductions == [4, 2]
    assert sorted(like.shape for like in backward.output_types) == [(1, 256), (9, 256)]


@needs_kernels
def test_a_formula_that_would_take_minutes_to_compile_is_refused_or_left_to_xla():
    def long(x):
        return functools.reduce(lambda x, _: jnp.sin(x), range(60), x)

    x = ShapeDtypeStruct(FULL, "float32")
    with pytest.raises(ValueError, match="instructions for each element"):
        jax.eval_shape(jaxops.fuse(long, implementation="pallas"), x)
    with jaxops.default_implementation("pallas"):
        assert not kernels_in(jaxops.fuse(long), x)


@needs_kernels
@pytest.mark.every_jax
def test_the_interpreter_runs_inside_a_checkpoint():
    x, op = normal("x", (4, 8)), functools.partial(jaxops.rms_norm, scale=None)
    interpreted = jax.checkpoint(functools.partial(op, implementation="interpret"))
    assert_close(both_passes(interpreted)(x), both_passes(op)(x), 1e-4)


@needs_kernels
def test_glu_of_small_operands_that_make_a_huge_result():
    gate, x = ShapeDtypeStruct((160_000, 1), "bfloat16"), ShapeDtypeStruct((14_336,), "bfloat16")
    with jaxops.default_implementation("pallas"):
        assert jax.eval_shape(jaxops.glu, gate, x).shape == (160_000, 14_336)


@needs_kernels
def test_an_empty_batch_and_a_long_integer_are_left_to_xla():
    scaled = jaxops.fuse(lambda x, factor: centred(x) * factor)
    with jaxops.default_implementation("pallas"):
        assert jax.vmap(scaled)(np.zeros((0, 3, 2), "f"), np.zeros(0, "f")).shape == (0, 3, 2)
        with x64():
            assert scaled(np.float32([[1, 3]]), 2**33).tolist() == [[-(2**33), 2**33]]


@needs_kernels
@pytest.mark.parametrize("default", ["xla", "pallas"])
def test_side_effects_happen_in_both_passes(default):
    calls, logged = jax.new_ref(jnp.zeros(())), []
    log = jax.custom_vjp(lambda x: x)
    log.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(logged.append, 1), (g,))[1])

    def counting(x):
        calls[...] += 1
        return centred(x)

    with jaxops.default_implementation(default):
        jaxops.fuse(counting)(np.ones(FULL, "float16"))
        jax.grad(lambda x: jaxops.fuse(lambda x: jnp.exp(log(x)))(x).sum())(np.ones(FULL, "f"))
    jax.effects_barrier()
    assert (calls[...], logged) == (1, [1])
