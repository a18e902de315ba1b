"""Train a small convolutional network on scikit-learn's digits or on MNIST-format files."""

import argparse
import importlib.util
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import P
from jax.experimental import multihost_utils
from tqdm import tqdm

import command_line
import image_data
import jaxops
import network
from command_line import check_writable, user_path
from data_parallel import AXIS, Learner, accuracy_on, make_mesh, make_step, place
from image_data import DataError, Split


class Progress(NamedTuple):
    """What a checkpoint holds."""

    learner: Learner
    epochs_done: int
    curves: np.ndarray
    """Each epoch's mean training loss and accuracy."""
    settings: dict[str, int]
    """What a resumed run must share with the first, to end as that would have."""


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=user_path, metavar="DIR", help="folder of IDX files (default: the digits)")
    command_line.add_implementation_option(parser)
    add("--epochs", type=int, help="default: 30 for the digits, 20 with --data")
    add("--batch-size", type=int, default=128, help="over all devices together")
    add("--seed", type=int, default=0)
    add("--validate", action="store_true", help="for tuning: score on a tenth of the training set")
    add("--plot", type=user_path, metavar="FILE", help="save the training curves as an image")
    add(
        "--checkpoint",
        type=user_path,
        metavar="FILE",
        help="save every epoch, and resume if it exists",
    )
    add("--coordinator", metavar="HOST:PORT", help="address of process 0, for several processes")
    add("--processes", type=int, help="how many processes there are")
    add("--process-id", type=int, help="this process's number, from 0")
    args = parser.parse_args(argv)
    if args.epochs is None:
        args.epochs = 20 if args.data else 30
    if args.epochs < 1 or args.batch_size < 1 or args.seed < 0:
        parser.error("--epochs and --batch-size must be at least 1, and --seed at least 0")
    if not args.coordinator and (args.processes or args.process_id is not None):
        parser.error("--processes and --process-id need --coordinator")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must be a .png, .svg or .pdf file, got {args.plot}")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib; pip install it")
    for option, path in (("--plot", args.plot), ("--checkpoint", args.checkpoint)):
        if path and not args.process_id:  # Only process 0 writes.
            check_writable(parser, option, path)
    return args


def resumed(path: Path, fresh: Progress) -> Progress:
    try:
        progress = jaxops.load(path, fresh)
    except ValueError as error:
        raise DataError(f"cannot resume; are --data and --epochs as before? {error}") from None
    if changed := [
        name for name, value in fresh.settings.items() if progress.settings[name] != value
    ]:
        raise DataError(
            f"cannot resume from {path}: it was saved with another {' and '.join(changed)}"
        )
    return progress


def start(
    args: argparse.Namespace, data: Split, classes: int, mesh: jax.sharding.Mesh
) -> tuple[Progress, Any]:
    """Return where the run stands, new or resumed, and its training step."""
    steps = len(data.labels) // args.batch_size
    if not steps or args.batch_size % mesh.size:
        raise DataError(
            f"--batch-size must be a multiple of the {mesh.size} devices and at most the "
            f"{len(data.labels)} training images, got {args.batch_size}"
        )
    optimizer = network.make_optimizer(steps * args.epochs)

    @jax.jit
    def init(key: jax.Array) -> Learner:
        return Learner.init(network.build(key, data.images.shape[1:], classes), optimizer)

    checksum = zlib.crc32(data.images.data, zlib.crc32(data.labels.data))
    settings = {"seed": args.seed, "batch size": args.batch_size, "data set": checksum}
    progress = Progress(init(jax.random.key(args.seed)), 0, np.zeros((args.epochs, 2)), settings)
    if args.checkpoint and args.checkpoint.exists():
        progress = resumed(args.checkpoint, progress)
    if jax.process_count() > 1:
        multihost_utils.assert_equal(
            np.uint32([args.epochs, progress.epochs_done, args.seed, args.batch_size, checksum]),
            "Every process needs the same arguments, data and checkpoint.",
        )
    placed = progress._replace(learner=place(progress.learner, mesh, P()))
    return placed, make_step(optimizer, mesh)


def fit(
    args: argparse.Namespace, progress: Progress, step: Any, data: Split, mesh: jax.sharding.Mesh
) -> Progress:
    learner, steps = progress.learner, len(data.labels) // args.batch_size
    leads = jax.process_index() == 0
    total, done = steps * args.epochs, steps * progress.epochs_done
    with tqdm(total=total, initial=done, unit="step", disable=not leads) as bar:
        for epoch in range(progress.epochs_done, args.epochs):
            # Seeded by epoch, so that a resumed run sees the same batches.
            rng, metrics = np.random.default_rng([args.seed, epoch]), []
            for batch in image_data.shuffled_batches(data, args.batch_size, rng):
                learner, batch_metrics = step(learner, *place(batch, mesh, P(AXIS)))
                metrics.append(batch_metrics)
                # Keep one step queued, so that the bar shows work done and not work sent.
                jax.block_until_ready(metrics[-2:][0])
                bar.update()
            loss, accuracy = progress.curves[epoch] = np.mean(jax.device_get(metrics), axis=0)
            if not np.isfinite(loss):
                raise FloatingPointError(
                    f"the loss is {loss} in epoch {epoch + 1}; stopped unsaved"
                )
            bar.set_postfix_str(f"epoch {epoch + 1}, loss {loss:.4f}, accuracy {accuracy:.4f}")
            if args.checkpoint and leads:
                jaxops.save(
                    args.checkpoint, progress._replace(learner=learner, epochs_done=epoch + 1)
                )
    return progress._replace(learner=learner, epochs_done=args.epochs)


def obstacle_to_int8(learner: Learner, images: Any) -> str | None:
    def predict(model: Any, state: Any) -> Any:
        return network.with_int8_dense_layers(model)(images, state, training=False)

    try:
        jax.eval_shape(predict, learner.model, learner.state)
    except ValueError as error:
        return f"images of {images.shape[1]} x {images.shape[2]} pixels are too large ({error})"
    return None


def plot(curves: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for axes, values, name in zip(
        figure.subplots(1, 2), curves.T, ("loss", "accuracy"), strict=True
    ):
        axes.plot(range(1, len(values) + 1), values, marker=".")
        axes.set(xlabel="epoch", ylabel=f"training {name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    train, test = image_data.load_idx_folder(args.data) if args.data else image_data.load_digits()
    classes = int(max(train.labels.max(), test.labels.max())) + 1
    if args.validate:
        train, test = image_data.hold_out(train, 0.1)

    mesh = make_mesh(jax.devices())
    progress, step = start(args, train, classes, mesh)
    no_int8 = obstacle_to_int8(progress.learner, test.images[:1])
    first_batch = place(train.take(slice(args.batch_size)), mesh, P(AXIS))
    with command_line.implementation(
        args.implementation, step, progress.learner, *first_batch
    ) as step:
        progress = fit(args, progress, step, train, mesh)
        model, state, _ = progress.learner
        exact = accuracy_on(test, model, state, mesh, args.batch_size)
        if not no_int8:
            int8_model = jax.jit(network.with_int8_dense_layers)(model)
            int8 = accuracy_on(test, int8_model, state, mesh, args.batch_size)
    if jax.process_index() == 0:
        print(f"devices: {mesh.size} x {jax.devices()[0].device_kind}")
        print(f"final training loss: {progress.curves[-1, 0]:.6f}")
        if no_int8:
            print(f"no score with int8 dense layers: {no_int8}")
        else:
            print(f"accuracy with int8 dense layers: {int8:.4f}")
        print(f"{'validation' if args.validate else 'test'} accuracy: {exact:.4f}")
        if args.plot:
            plot(progress.curves, args.plot)


if __name__ == "__main__":
    jaxops.keep_freed_memory()
    command_line.run(main)
