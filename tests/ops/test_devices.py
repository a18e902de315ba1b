"""A batch split over four devices gives what one device gives."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import jaxops
from tests.support import reference
from tests.support.basics import KERNELS, assert_close, normal
from tests.support.derivatives import ROWS, loss_of
from tests.support.op_table import TABLE
from tests.support.sharded_steps import MODES, mesh_for, sharded_step, small_model, step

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


@pytest.mark.oldest_jax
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


def value_and_grads(loss):
    return lambda *args: jax.value_and_grad(loss, tuple(range(len(args))))(*args)


@functools.cache
def on_one_device(name):
    return jax.jit(value_and_grads(loss_of(TABLE[name].function)))


def in_parts(name, count):
    """Return arguments in which each batch is a stack of parts, and each part's own results.

    A part of a batch of images is one image. Others have four rows, as the explicit test's batch
    does, which saves compiling the reference again.
    """
    row = TABLE[name]
    size = 1 if max(map(len, row.shapes)) > 2 else 4
    args, is_batch = row.arguments(batch=count * size), ["b" in shape for shape in row.shapes]
    args = [np.stack(np.split(a, count)) if on else a for a, on in zip(args, is_batch, strict=True)]
    results = [
        on_one_device(name)(*(a[i] if on else a for a, on in zip(args, is_batch, strict=True)))
        for i in range(count)
    ]
    return args, is_batch, jax.tree.map(lambda *a: np.stack(a), *results)


def sharded_call(mode, function, args, is_batch):
    mesh = mesh_for(mode, CPUS)
    shardings = [NamedSharding(mesh, P("batch") if on else P()) for on in is_batch]
    with jax.set_mesh(mesh):
        return jax.device_get(jax.jit(function)(*map(jax.device_put, args, shardings)))


def assert_both_modes_give(want, mode, loss, args, is_batch):
    def both_modes(*args):
        return value_and_grads(loss)(*args), jax.jvp(loss, args, args)[1]

    slope = sum(map(np.vdot, want[1], args))
    assert_same(sharded_call(mode, both_modes, args, is_batch), (want, slope), atol=1e-4)


@pytest.mark.parametrize("name", ROWS)
def test_every_op_under_explicit_sharding(name):
    row = TABLE[name]
    args, is_batch = row.arguments(batch=4), ["b" in shape for shape in row.shapes]
    want = jax.device_get(on_one_device(name)(*args))
    assert_both_modes_give(want, "explicit", loss_of(row.function), args, is_batch)


@pytest.mark.parametrize("name", ROWS)
def test_every_op_under_shard_map(name):
    function = TABLE[name].function
    parts, is_batch, (values, grads) = in_parts(name, 4)
    args = [np.concatenate(a) if on else a for a, on in zip(parts, is_batch, strict=True)]
    grads = (np.concatenate(g) if on else g.sum(0) for g, on in zip(grads, is_batch, strict=True))
    want = values.sum(), tuple(grads)
    if name == "batch_norm_backward":
        # Its parameter gradients are sums over the shards.
        want = jax.device_get(on_one_device(name)(*args))
        function = functools.partial(function, axis_name="batch")
    specs = tuple(P("batch") if on else P() for on in is_batch)
    loss = split(lambda *a: jax.lax.psum(loss_of(function)(*a), "batch"), specs, P())
    assert_both_modes_give(want, "shard_map", loss, args, is_batch)


@pytest.mark.every_jax
@pytest.mark.parametrize("name", ROWS)
def test_per_example_gradients_under_auto_sharding(name):
    args, is_batch, want = in_parts(name, 8)
    axes = [0 if on else None for on in is_batch]
    mapped = jax.vmap(value_and_grads(loss_of(TABLE[name].function)), axes)
    assert_same(sharded_call("auto", mapped, args, is_batch), want, atol=1e-4)


@pytest.mark.every_jax
@pytest.mark.parametrize("groups", [1, 2])
def test_per_example_filter_gradients_of_both_orders_under_auto_sharding(groups):
    """Before JAX 0.12.2, XLA splits what vmap makes of an HWIO filter's gradient wrongly."""
    x, w = normal("x", (8, 1, 5, 5, 2)), normal("w", (3, 3, 2 // groups, 4)) / 4
    loss = loss_of(functools.partial(jaxops.conv2d, padding=1, groups=groups))

    def gradients(x, w):
        # JAX 0.7 refuses to map the transpose of any convolution under a mesh.
        losses = [loss, loss_of(jax.grad(loss))][: 1 + (jax.__version_info__ >= (0, 8))]
        return [jax.grad(f, 1)(x, w) for f in losses]

    want = jax.tree.map(lambda *a: np.stack(a), *map(jax.jit(gradients), x, [w] * 8))
    got = sharded_call("auto", jax.vmap(gradients, (0, None)), [x, w], [True, False])
    assert_same(got, want, atol=1e-4)


@pytest.mark.every_jax
@pytest.mark.parametrize(("mesh_shape", "seen"), [((4, 1), True), ((2, 2), True), ((2, 2), False)])
@pytest.mark.parametrize(
    ("w_shape", "mapped"),
    [((1, 1, 4, 6), True), ((3, 4, 4, 6), True), ((2, 2, 2, 6), True), ((2, 2, 2, 6), False)],
    ids=["an ensemble of 1 x 1", "of windows as large as the image", "of groups", "groups"],
)
def test_convolutions_that_xla_splits_wrongly(mesh_shape, seen, w_shape, mapped):
    both = value_and_grads(loss_of(functools.partial(jaxops.conv2d, groups=4 // w_shape[2])))
    both, lead = jax.jit(jax.vmap(both) if mapped else both), (8,) * mapped
    args = jax.device_get([normal("x", (*lead, 4, 3, 4, 4)), normal("w", (*lead, *w_shape)) / 4])
    mesh = jax.sharding.Mesh(np.reshape(CPUS, mesh_shape), ("batch", "model"))
    shardings = [NamedSharding(mesh, spec) for spec in (P("batch"), P("batch") if mapped else P())]
    got = (
        both(*jax.device_put(args, shardings))
        if seen
        else jax.jit(both, in_shardings=shardings)(*args)
    )
    assert_same(jax.device_get(got), jax.device_get(both(*args)), atol=1e-4)


@pytest.mark.every_jax
@pytest.mark.parametrize("split", ["members", "examples"])
@pytest.mark.parametrize(("groups", "channel_axis"), [(1, -1), (2, 1)])
def test_an_ensemble_under_auto_sharding(split, groups, channel_axis):
    op = functools.partial(jaxops.conv2d, padding=1, groups=groups, channel_axis=channel_axis)
    both = jax.jit(jax.vmap(value_and_grads(loss_of(op))))
    w_shape = (6, 4 // groups, 3, 3) if channel_axis == 1 else (3, 3, 4 // groups, 6)
    args = jax.device_get([normal("x", (8, 4, 4, 4, 4)), normal("w", (8, *w_shape)) / 4])
    specs = [P("batch")] * 2 if split == "members" else [P(None, "batch"), P()]
    mesh = jax.sharding.Mesh(np.array(CPUS), ("batch",))
    placed = jax.device_put(args, [NamedSharding(mesh, spec) for spec in specs])
    assert_same(jax.device_get(both(*placed)), jax.device_get(both(*args)), atol=1e-4)


@pytest.mark.every_jax
@pytest.mark.parametrize(("outputs_on", "groups"), [("model", 1), ("model", 2), ("batch", 1)])
def test_a_filter_may_be_explicitly_sharded(outputs_on, groups):
    args = jax.device_get([normal("x", (2, 4, 4, 2)), normal("w", (3, 3, 2 // groups, 4))])
    both = jax.jit(value_and_grads(loss_of(functools.partial(jaxops.conv2d, groups=groups))))
    want = jax.device_get(both(*args))
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "model"), kinds, devices=CPUS)):
        specs = (P("batch"), P(None, None, None, outputs_on))
        assert_same(jax.device_get(both(*map(jax.device_put, args, specs))), want)


def test_a_replicated_bias_gets_the_gradient_of_all_shards():
    add = split(jaxops.bias_add, (P("batch"), P()), P("batch"))
    assert (
        jax.grad(lambda bias: add(jnp.ones((8, 3)), bias).sum())(jnp.zeros(3)).tolist() == [8] * 3
    )


@pytest.mark.oldest_jax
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


@pytest.mark.oldest_jax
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


@pytest.mark.oldest_jax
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
