"""Fine-tune a pretrained ResNet on a folder of images, with one subfolder for each class."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from tqdm import tqdm

import jaxops
from data_parallel import AXIS, Learner, accuracy_on, make_mesh, make_step, place
from image_data import DataError, hold_out, user_path
from image_folder import load_image_folder
from jaxops import nn

WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Standardize(nn.Stateless):
    """Turns uint8 pixels into what ImageNet weights expect, in the dtype to compute in."""

    dtype: str = nn.static("float32")

    def apply(self, x: jax.Array) -> jax.Array:
        mean, std = (a.reshape(1, 1, 1, 3) for a in (IMAGENET_MEAN, IMAGENET_STD))
        return ((x.astype(jnp.float32) / 255 - mean) / std).astype(self.dtype)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add(
        "--weights",
        default="timm/resnet18.a1_in1k",
        help="a safetensors file, or a Hugging Face model",
    )
    add("--freeze-norm", action="store_true", help="keep batch norm's statistics, scale and bias")
    add("--bfloat16", action="store_true", help="compute in bfloat16; parameters stay float32")
    add("--implementation", choices=["xla", "pallas", "interpret"])
    add("--epochs", type=int, default=5)
    add("--batch-size", type=int, default=32, help="over all devices together")
    add("--learning-rate", type=float, default=3e-4, help="the new head gets ten times this")
    add("--size", type=int, default=224, help="the side that images are resized to")
    add(
        "--save",
        type=user_path,
        metavar="FILE",
        help="for (model, state); class names go beside it",
    )
    args = parser.parse_args(argv)
    if min(args.epochs, args.batch_size, args.size) < 1:
        parser.error("--epochs, --batch-size and --size must be at least 1")
    if args.save and (args.save.is_dir() or not os.access(f"{args.save.parent}/", os.W_OK)):
        parser.error(f"--save must be a file in an existing, writable folder, got {args.save}")
    return args


def weights_file(name: str) -> str:
    if name.count("/") != 1 or name.endswith(WEIGHTS_SUFFIXES) or Path(name).exists():
        return name
    import huggingface_hub

    return huggingface_hub.hf_hub_download(name, "model.safetensors")


def make_optimizer(rate: float, steps: int, freeze_norm: bool) -> optax.GradientTransformation:
    def role(layer: Any) -> str:
        if isinstance(layer, nn.BatchNorm) and freeze_norm:
            return "frozen"
        return "head" if isinstance(layer, nn.Dense) else "body"

    def roles(model: nn.Layer) -> Any:
        return jax.tree.map(role, model, is_leaf=lambda x: isinstance(x, nn.BatchNorm | nn.Dense))

    body, head = (optax.adamw(optax.cosine_decay_schedule(r, steps)) for r in (rate, 10 * rate))
    return optax.partition({"body": body, "head": head, "frozen": optax.set_to_zero()}, roles)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    data, classes = load_image_folder(args.folder, args.size)
    train, held_out = hold_out(data, 0.2)
    mesh = make_mesh(jax.local_devices())
    batch = min(args.batch_size, len(train.labels)) // mesh.size * mesh.size
    if batch < 2:
        raise DataError(f"a batch needs 2 or more images, and one for each of {mesh.size} devices")
    print(f"{len(train.labels)} training images in {len(classes)} classes: {', '.join(classes)}")

    resnet, resnet_state = nn.load_timm_resnet(weights_file(args.weights), args.implementation)
    features = resnet.head.weight.shape[0]  # type: ignore[union-attr]
    resnet = resnet.replace(head=nn.Dense.init(jax.random.key(0), features, len(classes)))
    model = nn.Sequential([Standardize("bfloat16" if args.bfloat16 else "float32"), resnet])
    steps = len(train.labels) // batch
    optimizer = make_optimizer(args.learning_rate, steps * args.epochs, args.freeze_norm)
    learner = place(Learner.init(model, optimizer)._replace(state=(None, resnet_state)), mesh, P())

    step, rng = make_step(optimizer, mesh, training=not args.freeze_norm), np.random.default_rng(0)
    with tqdm(total=steps * args.epochs, unit="step") as bar:
        for _ in range(args.epochs):
            for indices in rng.permutation(len(train.labels))[: steps * batch].reshape(steps, -1):
                learner, (loss, _) = step(learner, *place(train.take(indices), mesh, P(AXIS)))
                bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
                bar.update()
    if args.save:
        jaxops.save(args.save, (learner.model.layers[1], learner.state[1]))
        Path(f"{args.save}.classes.json").write_text(json.dumps(classes))
    print(
        f"held-out accuracy: {accuracy_on(held_out, learner.model, learner.state, mesh, batch):.4f}"
    )


if __name__ == "__main__":
    try:
        main()
    except (DataError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
