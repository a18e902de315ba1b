"""A ResNet gives the same with its shortcuts and its stem's pool folded as layer by layer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import nn
from jaxops._ops.normalization.folding.conv_bn import ConvBN
from jaxops._ops.normalization.folding.running import max_pooled
from tests.support.basics import assert_close, normal
from tests.support.forced_fold import forced_fold
from tests.support.sharded_steps import MODES, mesh_for, sharded_step, step


def bottleneck_network(channels, width, classes, blocks):
    rng = np.random.default_rng(0)

    def layer(inputs, outputs, window, stride=1, activation="relu"):
        weight = rng.normal(size=(window, window, inputs, outputs)) * (2 / inputs) ** 0.5 / window
        conv = nn.Conv2d(np.float32(weight), stride=stride, padding=window // 2)
        scale = rng.uniform(0.5, 1, outputs) * np.resize([1, 1, -1], outputs)
        bias = rng.normal(size=outputs) / 10
        return nn.ConvNorm(conv, nn.BatchNorm(np.float32(scale), np.float32(bias), activation))

    def block(inputs, stride):
        path = [layer(inputs, width, 3, stride), layer(width, 4 * width, 1)]
        return nn.ResidualBlock(path, layer(inputs, 4 * width, 1, 2, None) if stride > 1 else None)

    stage = [block(2 * width, 2), *(block(4 * width, 1) for _ in range(blocks - 1))]
    head = nn.Dense(np.float32(rng.normal(size=(4 * width, classes)) / 8), np.zeros(classes, "f"))
    return nn.ResNet(layer(channels, 2 * width, 3), [stage], head)


@pytest.fixture(scope="module")
def unfolded_step(quick_compiles):
    model = bottleneck_network(3, 2, 3, blocks=1)
    args = jax.device_get((model, model.init_state(), 5 + normal("x", (8, 8, 8, 3))))
    args = (*args, np.arange(8) % 3)
    with jaxops.default_implementation("xla-unfolded"), jax.default_device(jax.devices("cpu")[0]):
        return args, jax.device_get(jax.jit(step)(*args))


@pytest.mark.every_jax
@pytest.mark.parametrize("mode", MODES)
def test_a_folded_step_on_four_devices(unfolded_step, mode):
    args, want = unfolded_step
    mesh = mesh_for(mode, jax.devices("cpu"))
    function, shardings = sharded_step(mode, mesh)
    with jax.set_mesh(mesh), forced_fold():
        got = jax.device_get(function(*map(jax.device_put, args, shardings)))
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-5)


def test_gradients_with_frozen_statistics(unfolded_step):
    (model, _, x, _), ((_, state), _) = unfolded_step

    @jax.jit
    @jax.value_and_grad
    def loss(model):
        return jnp.sin(model(x, state, training=False)[0]).sum()

    results = []
    for setting in (forced_fold(), jaxops.default_implementation("xla-unfolded")):
        with setting:
            results.append(loss(model))
    assert_close(*results, 1e-4)


def test_a_stem_that_pools_first_with_an_unsigned_filter_and_scales_that_differ_by_part():
    weight, scales = np.uint8([[[[1, 2], [3, 1]]]]), np.float32([[1, -2], [-1, -3]])
    x = np.asarray(normal("x", (2, 2, 4, 4, 2))) + np.float32([1, 3]).reshape(2, 1, 1, 1, 1)

    def loss(x, scale):
        layer = ConvBN.checked(
            x, weight, scale, scale, (scale, scale), training=True, axis_name="i"
        )
        y, stats = max_pooled(layer, nn.MaxPool(2).apply)
        return jnp.sin(y).sum(), stats

    parts, results = jax.vmap(jax.value_and_grad(loss, (0, 1), has_aux=True), axis_name="i"), []
    for setting in ("xla", "xla-unfolded"):
        with jaxops.default_implementation(setting):
            results.append(jax.jit(parts)(x, scales))
    assert_close(*results, 2e-5)


@pytest.mark.slow
def test_training_in_bfloat16_ends_as_well_folded_as_unfolded():
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = (digits.images[..., None] / 16).astype(jnp.bfloat16), digits.target
    order = np.random.default_rng(0).permutation(len(labels))
    held_out, batches = order[:400], np.resize(order[400:], (250, 64))
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, len(batches)))

    @jax.jit
    def train(model, state, moments, images, labels):
        def loss(model):
            logits, new_state = model(images, state, training=True)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("f"), labels)
            return losses.mean(), new_state

        grads, state = jax.grad(loss, has_aux=True)(model)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(model, updates), state, moments

    score = jax.jit(lambda m, s: m(images[held_out], s, training=False)[0].argmax(-1))
    accuracies = []
    for setting in ("xla-folded", "xla-unfolded"):
        model = bottleneck_network(1, 16, 10, blocks=2)
        carried = model, model.init_state(), jax.jit(optimizer.init)(model)
        with jaxops.default_implementation(setting):
            for batch in batches:
                carried = train(*carried, images[batch], labels[batch])
            accuracies.append(np.mean(score(*carried[:2]) == labels[held_out]))
    print("accuracy, folded and unfolded:", *accuracies)
    assert accuracies[0] > 0.97 and accuracies[0] >= accuracies[1] - 0.01
