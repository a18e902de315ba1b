"""One training step in each of JAX's three ways to split a batch."""

import functools

import jax
import optax
from jax import NamedSharding, P
from jax.sharding import AxisType

from jaxops import nn

MODES = ["auto", "explicit", "shard_map"]
SPECS = (P(), P(), P("batch"), P("batch"))


def small_model(implementation):
    keys, options = iter(jax.random.split(jax.random.key(0), 5)), {"implementation": implementation}

    def unit(inputs, **conv):
        layer = nn.Conv2d.init(next(keys), inputs, 8, 3, padding=1, **conv)
        return nn.ConvNorm(layer, nn.BatchNorm.init(8, activation="relu", **options))

    blocks = [nn.ResidualBlock([unit(8)]), nn.ResidualBlock([unit(8)])]
    body = nn.ResNet(
        unit(3), [blocks], nn.Dense.init(next(keys), 8, 8, activation="tanh", **options)
    )
    return nn.Sequential([body, nn.BatchNorm.init(8, **options), nn.Dense.init(next(keys), 8, 3)])


def step(model, state, images, labels, axis_name=None):
    def loss(model):
        logits, new_state = model(images, state, training=True, axis_name=axis_name)
        value = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 3)).mean()
        return value if axis_name is None else jax.lax.pmean(value, axis_name), new_state

    return jax.value_and_grad(loss, has_aux=True)(model)


def mesh_for(mode, devices):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.sharding.Mesh(devices, ("batch",), axis_types=(kind,))


def sharded_step(mode, mesh):
    """Return the jitted step and the shardings of its four arguments."""
    function = step
    if mode == "shard_map":
        pooled = functools.partial(step, axis_name="batch")
        function = jax.shard_map(pooled, mesh=mesh, in_specs=SPECS, out_specs=P())
    return jax.jit(function), [NamedSharding(mesh, spec) for spec in SPECS]
