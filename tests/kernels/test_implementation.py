"""Which implementation runs, and what is said when a kernel cannot."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, export
from jax.extend.core import jaxpr_as_fun

import jaxops
from jaxops._core import compat
from jaxops._core.settings import current_default
from jaxops._kernels.kernel import kernels_in as kernels_of
from tests.support.basics import needs_kernels, run_python, x64

relu_kernel = functools.partial(jaxops.relu, implementation="pallas")
X = np.linspace(-1, 1, 1024, dtype=np.float32)


def normalize(x, scale, **options):
    stats = jaxops.RunningStats.init(len(scale))
    return jaxops.batch_norm(x, scale, scale, stats, training=True, **options)[0]


def convolve_and_normalize(x):
    w, stats = X[:64].reshape(1, 1, 8, 8), jaxops.RunningStats.init(8)
    return jaxops.conv_batch_norm(x, w, X[:8], X[:8], stats, training=True, activation="relu")[0]


OPS = {
    "conv_batch_norm": convolve_and_normalize,
    "tanh": lambda x: jaxops.tanh(x),
    "batch_norm": lambda x: normalize(x, X[:8]),
    "hybrid_dense": lambda x: jaxops.hybrid_dense(x, X[:64].reshape(8, 8)),
}


def kernels_in(function, *args):
    return list(map(str, kernels_of(jax.jit(function).trace(*args).jaxpr)))


def has_kernel(function, *args):
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))
    return "mosaic_gpu" in lowered.as_text()


def test_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(compat, "OLDEST_WITH_KERNELS", (99, 0, 0))
    with pytest.raises(ValueError, match=r'relu: .* needs JAX 99.0.0 or newer.*upgrade.*"xla"'):
        relu_kernel(jnp.ones(3))


@needs_kernels
@pytest.mark.every_jax
@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.vmap, jax.jacrev, jax.jacfwd, jax.hessian]
)
def test_a_cpu_is_refused(transform):
    x = jax.device_put(np.ones(3, np.float32), jax.devices("cpu")[0])
    with pytest.raises(
        ValueError, match=r"relu: .* needs an NVIDIA GPU.*compiled for cpu.*interpret"
    ):
        transform(relu_kernel)(x)


@needs_kernels
@pytest.mark.every_jax
def test_other_obstacles_are_named():
    def refused(message, x):
        with pytest.raises(ValueError, match=f'relu: .*{message}.*implementation="xla"'):
            jax.eval_shape(relu_kernel, x)

    with x64():
        refused("takes float32, bfloat16 or float16, got float64", np.ones(3))
    refused("axis of more than 2,146,435,072", ShapeDtypeStruct((2**31,), jnp.bfloat16))
    refused("needs a fixed shape", ShapeDtypeStruct(export.symbolic_shape("b"), jnp.float32))


@pytest.mark.oldest_jax
@pytest.mark.parametrize("name", ["cuda", "pallas-folded-unfolded", None, ["xla"]])
def test_an_unknown_default_is_refused_at_once(name):
    with pytest.raises(ValueError, match=r"default_implementation: name must be one of 'auto', "):
        jaxops.default_implementation(name)


@pytest.mark.oldest_jax
def test_blocks_nest_and_end_and_belong_to_one_thread():
    def folding():
        return current_default.value.folding

    with pytest.raises(KeyError), jaxops.default_implementation("xla-folded"):
        with jaxops.default_implementation("pallas-large-unfolded"), ThreadPoolExecutor(1) as pool:
            assert (folding(), pool.submit(folding).result()) == ("never", "where it pays")
        assert folding() == "always"
        raise KeyError
    assert folding() == "where it pays"


@pytest.mark.oldest_jax
def test_the_default_gives_way_on_a_cpu_and_on_an_old_jax():
    x = jax.device_put(X, jax.devices("cpu")[0])
    with jaxops.default_implementation("pallas"):
        np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: jaxops.relu(x).sum()))(x), X > 0)
        assert bool(kernels_in(jaxops.relu, X)) == compat.has_kernels()


@needs_kernels
@pytest.mark.every_jax
class TestDefault:
    def test_it_is_part_of_the_cache_key(self):
        relu = jax.jit(lambda x: jaxops.relu(x))
        assert not has_kernel(relu, X)
        with jaxops.default_implementation("pallas"):
            assert has_kernel(relu, X)
        assert not has_kernel(relu, X)

    def test_an_argument_takes_the_same_names(self):
        def kernels(rows, name):
            norm = functools.partial(jaxops.rms_norm, scale=None, implementation=name)
            return kernels_in(norm, ShapeDtypeStruct((rows, 1024), jnp.bfloat16))

        assert kernels(2048, "pallas-large") and kernels(1, "pallas-unfolded")
        assert not kernels(2047, "pallas-large") and not kernels(2048, "auto")
        with pytest.raises(ValueError, match="'plain' is for a whole program"):
            kernels(1, "plain")

    def test_an_argument_comes_first(self):
        with jaxops.default_implementation("pallas"):
            assert not kernels_in(functools.partial(jaxops.relu, implementation="xla"), X)
        with jaxops.default_implementation("xla"):
            assert kernels_in(relu_kernel, X)

    @pytest.mark.parametrize("op", OPS)
    def test_a_gradient_that_is_traced_later_takes_the_same_path(self, op):
        def loss(x):
            return OPS[op](x).sum()

        x = X.reshape(2, 8, 8, 8)
        for inside, later in [("pallas-folded", "xla-unfolded"), ("xla", "pallas")]:
            with jaxops.default_implementation(inside):
                program = jaxpr_as_fun(jax.jit(loss).trace(x).jaxpr)
            with jaxops.default_implementation(later):
                got = kernels_in(jax.value_and_grad(lambda x, run=program: run(x)[0]), x)
            with jaxops.default_implementation(inside):
                assert got == kernels_in(jax.value_and_grad(loss), x)
            assert bool(got) == (inside != "xla")

    def test_large_means_large_and_with_passes_to_save(self):
        def kernels(shape, **options):
            fused = functools.partial(jaxops.bias_activation, activation="relu", **options)
            return kernels_in(fused, ShapeDtypeStruct(shape, jnp.bfloat16), X)

        with jaxops.default_implementation("pallas-large"):
            assert kernels((2048, 1024)) and not kernels((2047, 1024))
            assert not kernels((1024, 2048), channel_axis=0)
            assert not kernels_in(jaxops.tanh, ShapeDtypeStruct((1 << 24,), jnp.float32))

    def test_of_the_norms_only_one_with_a_residual_and_a_gate_has_passes_to_save(self):
        def kernels(activation, adds):
            def norm(x):
                options = {"activation": activation, "residual": x if adds else None}
                return jaxops.batch_norm(x, X, X, (X, X), training=True, **options)

            return kernels_in(norm, ShapeDtypeStruct((2048, 1024), jnp.bfloat16))

        with jaxops.default_implementation("pallas-large"):
            assert kernels("relu", True)
            assert not (kernels("relu", False) or kernels("silu", True) or kernels(None, True))

    @pytest.mark.slow
    @pytest.mark.parametrize("name", ["resnet18d", "seresnet18", "mobilenetv3_small_050"])
    def test_large_leaves_a_built_in_model_to_xla_which_merges_as_much(self, name):
        model = jax.eval_shape(lambda key: jaxops.nn.create_model(name, key), jax.random.key(0))
        x = ShapeDtypeStruct((256, 224, 224, 3), jnp.bfloat16)
        with jaxops.default_implementation("pallas-large"):
            assert not kernels_in(lambda m, x: m(x, m.init_state(), training=True), model, x)

    @pytest.mark.parametrize("name", ["pallas", "interpret"])
    def test_it_gives_way_wherever_a_kernel_cannot_run(self, name):
        with jaxops.default_implementation(name):
            assert kernels_in(jaxops.relu, X) and kernels_in(jax.vmap(jaxops.relu), X)
            for shape in [export.symbolic_shape("b"), (2**31,), (0, 4)]:
                assert not kernels_in(jaxops.relu, ShapeDtypeStruct(shape, jnp.float32))
            assert not kernels_in(jaxops.relu, np.arange(3))
            with x64():
                assert not kernels_in(jaxops.relu, np.ones(3))

    @pytest.mark.parametrize("op", [jaxops.bias_activation, normalize])
    def test_an_activation_that_cannot_be_a_kernel(self, op):
        call = functools.partial(op, activation=jax.lax.lgamma)
        with jaxops.default_implementation("pallas"):
            assert not kernels_in(call, X.reshape(-1, 8), X[:8])
        with pytest.raises(ValueError, match=r"implementation='pallas' .*lgamma"):
            kernels_in(functools.partial(call, implementation="pallas"), X.reshape(-1, 8), X[:8])


def test_importing_starts_no_backend_and_loads_no_kernel_or_peer():
    script = """
import sys, jaxops, jax
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
jaxops.relu(1.0)
unwanted = ("jax.experimental.pallas", "flax", "torch", "equinox")
print([name for name in sys.modules if name.startswith(unwanted)])
"""
    assert run_python("-c", script).strip() == "[]"
