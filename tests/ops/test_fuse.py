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
