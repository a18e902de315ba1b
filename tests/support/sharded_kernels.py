"""A step with each kind of kernel, and ways to shard it over a mesh of "data" and "model"."""

import jax
from jax import P

import jaxops

SHARDINGS = {
    "batch": (P(("data", "model")), P()),
    "batch and positions": (P("data", "model"), P()),
    "channels": (P("data", None, "model"), P("model")),
}
"""Those of x, and of the values for each channel."""


def _loss(gain, x):
    stats = jaxops.RunningStats(0 * gain, 1 + 0 * gain)
    y, _ = jaxops.batch_norm(x, gain, gain, stats, training=True, activation="relu", residual=x)
    y = jax.vmap(jaxops.layer_norm, (0, None, None))(y, gain, gain)
    return (
        (jaxops.glu(jaxops.bias_activation(y, gain, "leaky_relu"), x) ** 2).astype("float32").sum()
    )


def sharded_step(name, mesh, shape, dtype="bfloat16"):
    """Return the step, and the types of its gain and its x."""
    of_x, of_gain = (jax.NamedSharding(mesh, spec) for spec in SHARDINGS[name])
    gain = jax.ShapeDtypeStruct(shape[-1:], "float32", sharding=of_gain)
    step = jax.jit(jax.value_and_grad(_loss, (0, 1)))
    return step, (gain, jax.ShapeDtypeStruct(shape, dtype, sharding=of_x))
