"""Which implementation runs, and what is said when a kernel cannot."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, export
from support import needs_kernels, run_python, x64

import jaxops
from jaxops import _compat

relu_kernel = functools.partial(jaxops.relu, implementation="pallas")


def has_kernel(function, *args):
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))
    return "mosaic_gpu" in lowered.as_text()


def test_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(_compat, "OLDEST_WITH_KERNELS", (99, 0, 0))
    with pytest.raises(ValueError, match=r'relu: .* needs JAX 99.0.0 or newer.*upgrade.*"xla"'):
        relu_kernel(jnp.ones(3))


@needs_kernels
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
def test_other_obstacles_are_named():
    def refused(message, x):
        with pytest.raises(ValueError, match=f'relu: .*{message}.*implementation="xla"'):
            jax.eval_shape(relu_kernel, x)

    with x64():
        refused("takes float32, bfloat16 or float16, got float64", np.ones(3))
    refused("at most 2,146,435,072 elements", ShapeDtypeStruct((2**23 + 16, 256), jnp.bfloat16))
    refused("needs a fixed shape", ShapeDtypeStruct(export.symbolic_shape("b"), jnp.float32))
    mesh = jax.make_mesh(
        (4,), ("batch",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        refused(
            "call it inside jax.shard_map", jax.device_put(np.ones(4, np.float32), jax.P("batch"))
        )


@needs_kernels
def test_the_default_is_part_of_the_cache_key(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    x, relu = np.linspace(-1, 1, 4096, dtype=np.float32), jax.jit(lambda x: jaxops.relu(x))
    assert not has_kernel(relu, x)
    with jaxops.default_implementation("pallas"):
        assert has_kernel(relu, x)


def test_importing_starts_no_backend_and_loads_no_kernel_or_peer():
    script = """
import sys, jaxops, jax
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
jaxops.relu(1.0)
unwanted = ("jax.experimental.pallas", "flax", "torch", "equinox")
print([name for name in sys.modules if name.startswith(unwanted)])
"""
    assert run_python("-c", script).strip() == "[]"
