"""The barrier that exists only on a CPU and on CUDA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.barriers import barrier

pytestmark = pytest.mark.every_jax


def loss(x, w):
    held = barrier({"x": x, "w": w, "count": jnp.int32(3), "absent": None})
    return (held["count"] * held["x"] ** 2 * held["w"]).sum()


def barriers(platform):
    traced = jax.jit(jax.vmap(jax.grad(loss))).trace(np.ones((2, 3)), np.ones((2, 3)))
    return traced.lower(lowering_platforms=(platform,)).as_text().count("optimization_barrier")


def test_only_a_cpu_and_cuda_get_one_for_the_value_and_one_for_the_gradient():
    found = {platform: barriers(platform) for platform in ("cpu", "cuda", "tpu", "rocm")}
    assert found == {"cpu": 2, "cuda": 2, "tpu": 0, "rocm": 0}
    with jaxops.default_implementation("plain"):
        assert barriers("cpu") == 0


def test_it_is_the_identity_under_transformations():
    x, w = np.float32([1, 2, 3, 4]), np.float32([2])
    np.testing.assert_array_equal(jax.hessian(loss)(x, w), 12 * np.eye(4))
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    sharded = jax.shard_map(jax.grad(loss), mesh=mesh, **specs)
    np.testing.assert_array_equal(jax.jit(sharded)(x, w), 12 * x)
