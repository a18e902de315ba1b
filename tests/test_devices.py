"""A batch split over four devices gives what one device gives."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from op_table import TABLE
from sharded_steps import MODES, mesh_for, sharded_step, small_model, step
from support import KERNELS, assert_close, normal

import jaxops
from benchmarks import reference

pytestmark = pytest.mark.usefixtures("quick_compiles")
CPUS = jax.devices("cpu")
assert_same = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(CPUS[0]):
        yield


def step_arguments(implementation=None):
    model = small_model(implementation)
    return jax.device_get(
        (model, model.init_state(), 5 + normal("x", (8, 12, 12, 3)), np.arange(8) % 3)
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_training_step_equals_the_one_device_step(mode):
    args, mesh = step_arguments(), mesh_for(mode, CPUS)
    want = jax.device_get(jax.jit(step)(*args))
    function, shardings = sharded_step(mode, mesh)
    with jax.set_mesh(mesh):
        assert_same(jax.device_get(function(*map(jax.device_put, args, shardings))), want)


def split(function, in_specs, out_specs, **options):
    mesh = mesh_for("shard_map", CPUS)
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    )


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
@pytest.mark.parametrize("name", TABLE)
def test_every_op_takes_a_sharded_batch(name, mode):
    row = TABLE[name]
    args, mesh = row.arguments(batch=8), mesh_for(mode, CPUS)
    specs = tuple(P("batch") if "b" in shape else P() for shape in row.shapes)

    def loss(*args):
        return jnp.sin(row.function(*args)).sum()

    def one_by_one(*args):
        parts = [jnp.split(a, 4) if spec else [a] * 4 for a, spec in zip(args, specs, strict=True)]
        return jax.vmap(loss)(*map(jnp.stack, parts)).sum()

    def both_modes(function):
        grad = jax.grad(function, tuple(range(len(args))))
        return jax.jit(lambda *a: (jax.jvp(function, a, a), grad(*a)))

    if mode == "explicit":
        whole, sharded = loss, loss
    else:
        whole, sharded = one_by_one, split(lambda *a: jax.lax.psum(loss(*a), "batch"), specs, P())
    if (name, mode) == ("batch_norm_backward", "shard_map"):
        # Its parameter gradients are sums over the shards, as the next test checks.
        whole = loss
        pooled = functools.partial(row.function, axis_name="batch")
        sharded = split(lambda *a: jax.lax.psum(jnp.sin(pooled(*a)).sum(), "batch"), specs, P())
    want = jax.device_get(both_modes(whole)(*args))
    with jax.set_mesh(mesh):
        placed = [
            jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(args, specs, strict=True)
        ]
        assert_same(jax.device_get(both_modes(sharded)(*placed)), want, atol=1e-4)


def test_a_replicated_bias_gets_the_gradient_of_all_shards():
    add = split(jaxops.bias_add, (P("batch"), P()), P("batch"))
    assert (
        jax.grad(lambda bias: add(jnp.ones((8, 3)), bias).sum())(jnp.zeros(3)).tolist() == [8] * 3
    )


@pytest.mark.parametrize("kernel", ["xla", *KERNELS[:1]])
def test_masked_shards_are_weighted_by_their_counts(kernel):
    x = np.float32([1, 2, 3, 10, *[np.nan] * 8])[:, None]
    g, scale, stats = normal("g", x.shape), jnp.full(1, 2.0), jaxops.RunningStats.init(1)
    options = {"training": True, "decay": 0.0, "axis_name": "batch", "implementation": kernel}

    def run(x, g, scale):
        def forward(x, scale, bias):
            y, *rest = jaxops.batch_norm_forward(x, scale, bias, stats, mask=x == x, **options)
            return y, rest

        y, pullback, (new, saved) = jax.vjp(forward, x, scale, scale, has_aux=True)
        return y, pullback(g), jaxops.batch_norm_backward(x, g, scale, saved), new

    grads = (P("batch"), P(), P())
    got = split(run, (P("batch"), P("batch"), P()), (P("batch"), grads, grads, P()))(x, g, scale)
    y, want = reference.batch_norm(g, x, 2, 2, mask=x == x)
    assert_close(got, (y, want, want, np.array([4]), np.array([12.5])))


@pytest.mark.parametrize("mapping", ["vmap", "jitted vmap", "shard_map"])
def test_pooled_statistics_in_both_modes_and_with_a_scale_for_each_part(mapping):
    x, scales, stats = normal("x", (4, 1, 3)), normal("scale", (4, 3)), jaxops.RunningStats.init(3)

    def part(x, scale):
        return jaxops.batch_norm(x, scale, scale, stats, training=True, axis_name="batch")[0]

    def whole(x, scales):
        centred = x - x.mean((0, 1), keepdims=True)
        x_hat = centred / jnp.sqrt(jnp.mean(centred**2, (0, 1), keepdims=True) + 1e-5)
        return (x_hat + 1) * scales[:, None]

    if mapping == "vmap":
        mapped = jax.vmap(part, axis_name="batch")
    elif mapping == "jitted vmap":
        # Here the gradient rules are traced after the vmap has ended.
        mapped = jax.jit(jax.vmap(part, axis_name="batch"))
    else:
        mapped = split(lambda x, s: part(x[0], s[0])[None], P("batch"), P("batch"))
    for derivative in (jax.jacrev, jax.jacfwd, jax.hessian):
        got, want = (
            jax.jit(derivative(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1)))(x, scales)
            for f in (mapped, whole)
        )
        assert_close(got, want, 1e-4)


@pytest.mark.parametrize("mapping", ["pmap", "vmap in shard_map"])
def test_pooled_statistics_over_other_axes(mapping):
    x, g, one = normal("x", (4, 2, 3)), normal("g", (4, 2, 3)), np.ones(3, np.float32)

    def part(x, axis_name):
        stats = jaxops.RunningStats.init(3)
        return jaxops.batch_norm(x, one, one, stats, training=True, axis_name=axis_name)[0]

    if mapping == "pmap":
        mapped = jax.pmap(lambda x: part(x, "batch"), "batch", devices=CPUS)
    else:
        rows = jax.vmap(lambda x: part(x, ("batch", "row")), 1, 1, axis_name="row")
        mapped = split(rows, P("batch"), P("batch"))
    y, pullback = jax.vjp(mapped, np.asarray(x))
    want_y, (want_dx, *_) = reference.batch_norm(g, x, 1, 1)
    assert_close((y, pullback(np.asarray(g))), (want_y, want_dx))
