"""A classifier's training and evaluation steps, with each batch split over all devices."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, P, lax

from image_data import Split
from jaxops import cross_entropy, nn

AXIS = "batch"
LABEL_SMOOTHING = 0.1


class Learner(NamedTuple):
    """Everything that a training step changes."""

    model: Any
    state: Any
    opt_state: Any

    @classmethod
    def init(cls, model: nn.Layer, optimizer: optax.GradientTransformation) -> "Learner":
        return cls(model, model.init_state(), optimizer.init(model))


def make_mesh(devices: Sequence[Any]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(devices), (AXIS,))


def place(tree: Any, mesh: jax.sharding.Mesh, spec: P) -> Any:
    """Put arrays that every process has in full onto the mesh."""

    def put(whole: Any) -> Array:
        whole = np.asarray(whole)
        return jax.make_array_from_callback(
            whole.shape, jax.NamedSharding(mesh, spec), whole.__getitem__
        )

    return jax.tree.map(put, tree)


def make_step(
    optimizer: optax.GradientTransformation, mesh: jax.sharding.Mesh, training: bool = True
) -> Any:
    """Return `step(learner, images, labels)`, which gives the new learner, loss and accuracy.

    It runs under `shard_map`, where kernels see one device's part and nothing is gathered. With
    `training=False`, batch norm keeps its running statistics and normalises with them.
    """

    def step(learner: Learner, images: Array, labels: Array) -> tuple[Learner, Array]:
        def loss_of(model: nn.Layer) -> tuple[Array, Any]:
            logits, state = model(images, learner.state, training=training, axis_name=AXIS)
            loss = cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING).mean()
            accuracy = jnp.mean(logits.argmax(axis=1) == labels)
            metrics = lax.pmean(jnp.stack([loss, accuracy]), AXIS)
            return metrics[0], (state, metrics)

        grads, (state, metrics) = jax.grad(loss_of, has_aux=True)(learner.model)
        updates, opt_state = optimizer.update(grads, learner.opt_state, learner.model)
        return Learner(optax.apply_updates(learner.model, updates), state, opt_state), metrics

    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P(AXIS), P(AXIS)), out_specs=P()))


def accuracy_on(data: Split, model: Any, state: Any, mesh: jax.sharding.Mesh, batch: int) -> float:
    parts = (data.take(slice(start, start + batch)) for start in range(0, len(data.labels), batch))
    return accuracy_over(parts, model, state, mesh, batch)


def accuracy_over(
    parts: Iterable[Split], model: Any, state: Any, mesh: jax.sharding.Mesh, batch: int
) -> float:
    """Score on parts of at most `batch` images each."""

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P(), P(AXIS)), out_specs=P())
    def count_right(model: nn.Layer, state: Any, part: Split) -> Array:
        logits, _ = model(jnp.asarray(part.images), state, training=False)
        return lax.psum(jnp.sum(logits.argmax(axis=1) == part.labels), AXIS)

    right = total = 0
    for images, labels in parts:
        # A short part is filled up with a label that no answer matches.
        missing = batch - len(labels)
        images = np.pad(images, ((0, missing), (0, 0), (0, 0), (0, 0)))
        full = Split(images, np.pad(labels, (0, missing), constant_values=-1))
        right += int(count_right(model, state, place(full, mesh, P(AXIS))))
        total += len(labels)
    return right / total
