"""A MobileNet fine-tuned on Fashion-MNIST: in floats, in int8, and trained through the rounding.

python -m benchmarks int8_training FOLDER

After a shared start, one copy trains on in floats and one through the rounding, for as many steps
on the same batches, so that the second gains nothing from training longer.
"""

import argparse
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxops
from benchmarks.measuring.timing import print_table
from jaxops import nn

image_data = importlib.import_module("examples.image_data")

HEADER = ("trained", "run in", "accuracy", "logit error", "same class as in floats")
BATCH, TEST_BATCH = 64, 200
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())


class Rounding(nn.Stateless):
    """The recipe of docs/int8.md."""

    conv: nn.Conv2d

    def apply(self, x: jax.Array) -> jax.Array:
        if self.conv.groups == 1:
            x = jaxops.fake_quantize(x, axis=(1, 2, 3))
        return rounded(self.conv).apply(x)


def rounded(conv: Any) -> nn.Conv2d:
    return conv.replace(weight=jaxops.fake_quantize(conv.weight, axis=(0, 1, 2)))


def map_convs(change: Callable[[nn.Conv2d], Any], model: Any) -> Any:
    def is_conv(node: Any) -> bool:
        return isinstance(node, nn.Conv2d)

    return jax.tree.map(lambda n: change(n) if is_conv(n) else n, model, is_leaf=is_conv)


@functools.partial(jax.jit, static_argnums=0)
def step(rounds: bool, run: Any, x: Any, labels: Any, rate: Any) -> Any:
    model, state, moments = run

    def loss(model: Any) -> Any:
        logits, new = (map_convs(Rounding, model) if rounds else model)(x, state, training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

    grads, state = jax.grad(loss, has_aux=True)(model)
    updates, moments = optimizer.update(grads, moments)
    return jax.tree.map(lambda w, u: w - rate * u, model, updates), state, moments


@jax.jit
def predict(model: Any, state: Any, x: Any) -> jax.Array:
    return model(x, state, training=False)[0]


@functools.partial(jax.jit, static_argnums=1)
def prepared(images: Any, size: int) -> jax.Array:
    return jaxops.resize(3 * images - 1, size, method="bilinear")


def rows(args: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    train, test = image_data.load_idx_folder(args.folder)
    order = np.resize(np.random.default_rng(0).permutation(len(train.labels)), (args.steps, BATCH))
    progress = (np.arange(args.steps) + 0.5) / args.steps
    rates = np.float32(2e-3 * np.minimum(10 * progress, 1) * np.cos(progress * np.pi / 2) ** 2)

    def fit(rounds: bool, run: Any, steps: range) -> Any:
        for i in steps:
            images, labels = train.take(order[i])
            run = step(rounds, run, prepared(images, args.size), labels, rates[i])
        return run

    def logits(model: Any, state: Any) -> np.ndarray:
        batches = np.split(test.images, range(TEST_BATCH, len(test.images), TEST_BATCH))
        return np.concatenate([predict(model, state, prepared(x, args.size)) for x in batches])

    model, state, _ = nn.load_pretrained(
        args.model, num_classes=10, in_channels=1, key=jax.random.key(0)
    )
    examples, shared = prepared(train.images[:TEST_BATCH], args.size), args.steps * 2 // 3
    start = fit(False, (model, state, jax.jit(optimizer.init)(model)), range(shared))
    for rounds, name in (False, "in floats"), (True, "through the rounding"):
        model, state, _ = fit(rounds, start, range(shared, args.steps))
        if rounds:
            model = jax.jit(functools.partial(map_convs, rounded))(model)
        # With no limit on the error, every layer takes its fastest form.
        small = nn.for_inference(model, state, True, examples=examples, tolerance=np.inf)[:2]
        want = logits(*nn.for_inference(model, state))
        for form, got in ("floats", want), ("int8", logits(*small)):
            right, same = (np.mean(got.argmax(1) == y) for y in (test.labels, want.argmax(1)))
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            yield name, form, f"{right:.2%}", f"{error:.1%}", f"{same:.1%}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with Fashion-MNIST's four IDX files")
    parser.add_argument("--model", default="timm/mobilenetv3_small_100.lamb_in1k")
    parser.add_argument("--size", type=int, default=64, help="to which the images are enlarged")
    parser.add_argument("--steps", type=int, default=360, help=f"of {BATCH} images each")
    print_table(HEADER, rows(parser.parse_args(argv)))
