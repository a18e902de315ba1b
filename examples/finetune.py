"""Fine-tune a pretrained model on a folder of images, with one subfolder for each class."""

import argparse
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import P
from tqdm import tqdm

import command_line
import image_folder
import jaxops
from command_line import check_writable, user_path
from data_parallel import AXIS, Learner, accuracy_over, make_mesh, make_step, place
from image_data import DataError
from image_folder import Photos, evaluation_batches, training_batches
from jaxops import nn

HELD_OUT = 0.2
RECALIBRATION_IMAGES = 256
"""`recalibrate` holds its images and their activations, so their number must not grow."""
INT8_IMAGES = 10


class Standardize(nn.Stateless):
    """Turns uint8 pixels into what the weights expect, on the device and in the dtype to use."""

    preprocess: nn.Preprocess = nn.static(nn.Preprocess())
    dtype: str = nn.static("float32")

    def apply(self, x: jax.Array) -> jax.Array:
        return self.preprocess.normalize(x).astype(self.dtype)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=user_path)
    add(
        "--weights",
        default="timm/resnet18.a1_in1k",
        help="a model on Hugging Face, a model's folder, or a safetensors file",
    )
    add("--export", type=user_path, metavar="FOLDER", help="for predict.py, jaxops and timm")
    add("--onnx", type=user_path, metavar="FILE", help="for ONNX Runtime, without JAX")
    add("--int8", action="store_true", help="export in int8: a quarter of the size, and faster")
    add("--tolerance", type=float, default=0.2, help="the error that --int8 may give the logits")
    add("--epochs", type=int, default=5)
    add("--batch-size", type=int, default=32, help="over all devices together")
    add("--learning-rate", type=float, default=3e-4, help="the new head gets ten times this")
    add("--size", type=int, help="the side that images are resized to (default: the model's)")
    for name in ("--mean", "--std"):
        add(name, type=float, nargs="+", help="for pixels of 0 to 1 (default: the model's)")
    add(
        "--freeze-stages",
        type=int,
        metavar="N",
        help="keep the stem and the first N stages as they are",
    )
    add("--freeze-norm", action="store_true", help="keep batch norm's statistics, scale and bias")
    add(
        "--recalibrate",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="recompute batch norm's statistics after training (default: yes)",
    )
    add("--no-flip", action="store_true", help="for classes that a mirror changes, such as letters")
    add("--top-level-classes", action="store_true", help="even if the subfolders look like splits")
    add("--bfloat16", action="store_true", help="compute in bfloat16; parameters stay float32")
    command_line.add_implementation_option(parser)
    add(
        "--save",
        type=user_path,
        metavar="FILE",
        help="a checkpoint of (model, state); class names go beside it",
    )
    args = parser.parse_args(argv)
    if min(args.epochs, args.batch_size, 1 if args.size is None else args.size) < 1:
        parser.error("--epochs, --batch-size and --size must be at least 1")
    if not 0 <= args.learning_rate < math.inf:
        parser.error(f"--learning-rate must be finite and at least 0, got {args.learning_rate}")
    if not args.tolerance >= 0:
        parser.error(f"--tolerance must be at least 0, got {args.tolerance}")
    if args.int8 and not (args.export or args.onnx):
        parser.error("--int8 needs --export or --onnx")
    if args.onnx:
        check_writable(parser, "--onnx", args.onnx)
    if args.save:
        check_writable(parser, "--save", args.save)
        check_writable(parser, "--save", Path(f"{args.save}.classes.json"))
    refuse_clashes(parser, args)
    return args


def refuse_clashes(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """No output may take the place of another, or of the weights that the run starts from."""
    files = {
        "--export": args.export
        and [args.export / "model.safetensors", args.export / "config.json"],
        "--save": args.save and [args.save, Path(f"{args.save}.classes.json")],
        "--onnx": args.onnx and [args.onnx],
    }
    written = [(option, path.resolve()) for option, paths in files.items() for path in paths or ()]
    for (first, a), (second, b) in itertools.combinations(written, 2):
        if a.is_relative_to(b) or b.is_relative_to(a):
            parser.error(f"{second} must be a file that {first} does not need, got {b}")
    source = user_path(args.weights).resolve()
    for option, path in written:
        if path in (source, source / "model.safetensors", (source / "model.safetensors").resolve()):
            parser.error(f"{option} must not replace the weights in {args.weights}")


def bare_weights(name: str) -> str | None:
    """Find the file of a model that has no timm config, here or on Hugging Face."""
    if (path := user_path(name)).exists() or path.suffix == ".safetensors":
        return name if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(name, "model.safetensors")
    except (OSError, ValueError, errors.EntryNotFoundError):
        return None


def is_for_inference(part: Any) -> bool:
    return isinstance(part, nn.FoldedNorm | jaxops.Quantized | jaxops.Calibrated)


def load_weights(args: argparse.Namespace) -> tuple[Any, Any, nn.Preprocess]:
    try:
        model, state, preprocess = nn.load_pretrained(args.weights, drop_path=0)
    except FileNotFoundError:
        if not (file := bare_weights(args.weights)):
            raise
        (model, state), preprocess = nn.load_timm_resnet(file), nn.Preprocess()
        if not (args.mean and args.std):
            print(f"{args.weights} has no config.json, so --mean and --std default to ImageNet's")
    if any(map(is_for_inference, jax.tree.leaves(model, is_leaf=is_for_inference))):
        raise ValueError(
            f"{args.weights} was exported for inference; start from one without --int8"
        )
    if isinstance(model, nn.EfficientNet):
        model = model.replace(dropout=0.0)  # Like drop_path, it would need a key in each step.
    asked = {name: getattr(args, name) for name in ("size", "mean", "std") if getattr(args, name)}
    return model, state, preprocess.replace(**asked)


def adapted(
    args: argparse.Namespace, model: Any, state: Any, classes: int, channels: int
) -> tuple[Any, Any]:
    """Put on a new head, and freeze what was asked for."""
    image = jax.ShapeDtypeStruct((1, 32, 32, channels), np.float32)
    features = jax.eval_shape(lambda x: model.features(x, state, training=False)[0], image)
    model = model.replace(head=nn.Dense.init(jax.random.key(0), features.shape[1], classes))
    if args.freeze_stages is None:
        return model, state
    if not 0 <= args.freeze_stages <= len(model.stages):
        raise ValueError(
            f"--freeze-stages must be from 0 to this model's {len(model.stages)}, "
            f"got {args.freeze_stages}"
        )
    return nn.freeze(model, state, lambda m: [m.stem, *m.stages[: args.freeze_stages]])


def make_optimizer(rate: float, steps: int, freeze_norm: bool) -> optax.GradientTransformation:
    def role(layer: Any) -> str:
        return "frozen" if isinstance(layer, nn.BatchNorm) and freeze_norm else "body"

    def roles(model: Any) -> Any:
        head = model.layers[1].head
        return jax.tree.map(
            lambda part: "head" if part is head else role(part),
            model,
            is_leaf=lambda part: part is head or isinstance(part, nn.BatchNorm),
        )

    body, head = (optax.adamw(optax.cosine_decay_schedule(r, steps)) for r in (rate, 10 * rate))
    return optax.partition({"body": body, "head": head, "frozen": optax.set_to_zero()}, roles)


def fit(
    args: argparse.Namespace, learner: Learner, step: Any, photos: Photos, mesh: jax.sharding.Mesh
) -> Learner:
    preprocess, rng = learner.model.layers[0].preprocess, np.random.default_rng(0)
    loss = None
    with tqdm(total=len(photos.paths) // args.batch_size * args.epochs, unit="step") as bar:
        for _ in range(args.epochs):
            for batch in training_batches(
                photos, args.batch_size, preprocess, not args.no_flip, rng
            ):
                # Waiting only now lets this batch be read while the last step ran.
                if loss is not None:
                    bar.set_postfix_str(f"loss {finite(loss):.4f}", refresh=False)
                learner, metrics = step(learner, *place(batch, mesh, P(AXIS)))
                loss = metrics
                bar.update()
    finite(loss)
    return learner


def finite(metrics: Any) -> float:
    if not math.isfinite(loss := float(np.asarray(metrics)[0])):
        raise FloatingPointError(f"the loss became {loss}; try a lower --learning-rate")
    return loss


def recalibrated(learner: Learner, photos: Photos, batch: int, mesh: jax.sharding.Mesh) -> Any:
    """Return the statistics of the training photos, as predictions will see them."""
    count = min(len(photos.paths), max(RECALIBRATION_IMAGES, batch)) // batch * batch
    preprocess = learner.model.layers[0].preprocess
    batches = evaluation_batches(photos.take(np.arange(count)), batch, preprocess)
    images = (place(part.images, mesh, P(AXIS)) for part in batches)
    return nn.recalibrate(learner.model, learner.state, images)


def in_int8(
    model: Any, state: Any, photos: Photos, preprocess: nn.Preprocess, tolerance: float
) -> tuple[Any, Any]:
    """With examples to measure their ranges on, convolutions multiply in int8 too."""
    examples = preprocess.normalize(
        next(evaluation_batches(photos, INT8_IMAGES, preprocess)).images
    )
    print(f"choosing each layer's form on {len(examples)} training images")
    model, state, report = nn.for_inference(
        model, state, int8=True, examples=examples, tolerance=tolerance
    )
    print(report)
    return model, state


def export(
    args: argparse.Namespace,
    model: Any,
    state: Any,
    preprocess: nn.Preprocess,
    classes: list[str],
    dry_run: bool = False,
) -> None:
    if args.export:
        nn.save_pretrained(args.export, model, state, preprocess, classes, dry_run=dry_run)
    if args.onnx:
        x = jax.ShapeDtypeStruct((1, *preprocess.size, preprocess.channels), np.float32)
        nn.export_onnx(
            args.onnx, model, state, x, preprocess=preprocess, class_names=classes, dry_run=dry_run
        )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    command_line.print_any_name()
    photos, classes = image_folder.find_photos(args.folder, args.top_level_classes)
    train, held_out = image_folder.hold_out(photos, HELD_OUT)
    mesh = make_mesh(jax.local_devices())
    batch = args.batch_size = min(args.batch_size, len(train.paths)) // mesh.size * mesh.size
    if batch < 2:
        raise DataError(f"a batch needs 2 or more images, and one for each of {mesh.size} devices")
    print(f"{len(train.paths)} training images in {len(classes)} classes: {', '.join(classes)}")

    network, state, preprocess = load_weights(args)
    network, state = adapted(args, network, state, len(classes), preprocess.channels)
    export(args, network, state, preprocess, classes, dry_run=True)
    image_folder.check_photos(photos)

    standardize = Standardize(preprocess, "bfloat16" if args.bfloat16 else "float32")
    model, steps = nn.Sequential([standardize, network]), len(train.paths) // batch * args.epochs
    optimizer = make_optimizer(args.learning_rate, steps, args.freeze_norm)
    learner = place(Learner(model, (None, state), jax.jit(optimizer.init)(model)), mesh, P())
    step = make_step(optimizer, mesh, training=not args.freeze_norm)
    first_batch = place(next(evaluation_batches(train, batch, preprocess)), mesh, P(AXIS))

    def score(network: Any, state: Any) -> float:
        parts = evaluation_batches(held_out, batch, preprocess)
        return accuracy_over(
            parts, nn.Sequential([standardize, network]), (None, state), mesh, batch
        )

    def save(learner: Learner) -> tuple[Any, Any]:
        trained = nn.unfreeze(learner.model.layers[1], learner.state[1])
        if args.save:
            jaxops.save(args.save, trained)
            Path(f"{args.save}.classes.json").write_text(json.dumps(classes))
        return trained

    with command_line.implementation(args.implementation, step, learner, *first_batch) as step:
        learner = fit(args, learner, step, train, mesh)
        recalibrates = args.recalibrate and not args.freeze_norm
        if recalibrates or args.int8:  # So that a failure or an interrupt does not lose the run.
            export(args, *save(learner), preprocess, classes)
        if recalibrates:
            learner = learner._replace(state=recalibrated(learner, train, batch, mesh))
        trained = save(learner)
        shipped = in_int8(*trained, train, preprocess, args.tolerance) if args.int8 else trained
        export(args, *shipped, preprocess, classes)
        if args.int8:
            print(f"accuracy in int8: {score(*shipped):.4f}")
        print(f"held-out accuracy: {score(*trained):.4f}")


if __name__ == "__main__":
    command_line.run(main)
