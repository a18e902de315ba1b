"""Kernels on several devices. On a CPU, each device runs its share of the kernel through XLA."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from jaxops._kernels.kernel import kernels_in
from tests.support.basics import assert_close, needs_kernels, normal
from tests.support.sharded_kernels import SHARDINGS, sharded_step

pytestmark = pytest.mark.usefixtures("quick_compiles")


def make_mesh(*kinds):
    return jax.make_mesh((2, 2), ("data", "model"), kinds, devices=jax.devices("cpu"))


@functools.cache
def on_one_device(shape):
    step, _ = sharded_step("batch", make_mesh(AxisType.Auto, AxisType.Auto), shape)
    args = np.asarray(normal("gain", shape[-1])), np.asarray(normal("x", shape))
    return args, jax.device_get(step(*args))


@needs_kernels
@pytest.mark.every_jax
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", SHARDINGS)
def test_a_sharded_step_has_kernels_and_equals_the_one_device_step(name, kind):
    # Half of 24 channels is no whole number of packed bytes.
    shape, mesh = (4, 6, 24), make_mesh(kind, kind)
    args, want = on_one_device(shape)
    step, types = sharded_step(name, mesh, shape, "float32")
    args = [jax.device_put(a, like.sharding) for a, like in zip(args, types, strict=True)]
    with jax.set_mesh(mesh), jaxops.default_implementation("pallas"):
        assert len(kernels_in(step.trace(*args).jaxpr)) >= 8
        assert_close(step(*args), want, 1e-4)


@needs_kernels
def test_jits_own_shardings_are_followed():
    mesh, x = make_mesh(AxisType.Auto, AxisType.Auto), np.asarray(normal("x", (8, 16)))
    gradient = jax.grad(lambda gain, x: (jaxops.rms_norm(x, gain) ** 3).sum())
    shardings = [jax.NamedSharding(mesh, spec) for spec in (P("data"), P("data"))]
    with jaxops.default_implementation("pallas"):
        got = jax.jit(gradient, in_shardings=shardings)(x[0], x)
    assert_close(got, jax.jit(gradient)(x[0], x))


@needs_kernels
@pytest.mark.every_jax
def test_the_interpreter_runs_on_each_device():
    x = np.asarray(normal("x", (4, 8)))
    with jax.set_mesh(make_mesh(AxisType.Explicit, AxisType.Explicit)):
        y = jaxops.rms_norm(
            jax.device_put(x, P(("data", "model"))), None, implementation="interpret"
        )
    assert_close(y, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))


@needs_kernels
@pytest.mark.parametrize(
    ("kinds", "op", "message"),
    [
        ((AxisType.Explicit,) * 2, jaxops.rms_norm, "sums along the last axis, which is sharded"),
        (
            (AxisType.Explicit,) * 2,
            lambda x, _, **options: jaxops.fuse(jax.nn.softmax, **options)(x),
            "sums along the last axis, which is sharded",
        ),
        ((AxisType.Explicit, AxisType.Auto), jaxops.rms_norm, "all automatic, all explicit"),
    ],
)
def test_where_no_kernel_can_run_it_is_refused_or_left_to_xla(kinds, op, message):
    with jax.set_mesh(make_mesh(*kinds)):
        x = jax.device_put(np.ones((4, 8), np.float32), P(None, "data"))
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(functools.partial(op, implementation="pallas"), x, None)
        with jaxops.default_implementation("pallas"):
            assert not kernels_in(jax.make_jaxpr(op)(x, None))


@needs_kernels
def test_an_export_leaves_out_the_kernels_that_a_default_chose():
    mesh, x = make_mesh(AxisType.Auto, AxisType.Auto), np.asarray(normal("x", (8, 16)))
    gradient = jax.grad(lambda x: (jaxops.rms_norm(x, None) ** 3).sum())
    sharded = jax.device_put(x, jax.NamedSharding(mesh, P("data")))
    with jaxops.default_implementation("pallas"):
        exported = jax.export.export(jax.jit(gradient), platforms=["cpu", "cuda"])(sharded)
    assert_close(exported.call(sharded), gradient(x))
