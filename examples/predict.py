"""Print the likeliest classes of some images, with a model that finetune.py exported."""

import argparse
import sys
from collections.abc import Sequence

import jax
import numpy as np

import command_line
from jaxops import nn

BATCH = 16


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="FOLDER", help="or the name of a model on Hugging Face")
    parser.add_argument("images", metavar="IMAGE", nargs="+")
    parser.add_argument("--top", type=int, default=3, help="how many classes to print for each")
    args = parser.parse_args(argv)
    if args.top < 1:
        parser.error("--top must be at least 1")
    return args


@jax.jit
def probabilities(model: nn.Layer, state: object, images: np.ndarray) -> jax.Array:
    return jax.nn.softmax(model(jax.numpy.asarray(images), state, training=False)[0])


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if an image could not be read. The others are still classified."""
    args = parse_arguments(argv)
    command_line.print_any_name()
    names, status = nn.load_class_names(args.model), 0
    model, state, preprocess = nn.load_pretrained(args.model)
    if nn.load_class_names(args.model) != names:
        raise ValueError(f"{args.model} was replaced while it was being read; try again")
    if model.head is None:
        raise ValueError(f"{args.model} is a backbone without a head, so it has no classes")
    # Always the same shape, so that the model is compiled once.
    shape = (min(BATCH, len(args.images)), *preprocess.size, preprocess.channels)
    batch = np.zeros(shape, np.float32)
    for start in range(0, len(args.images), BATCH):
        paths: list[str] = []
        for path in args.images[start : start + BATCH]:
            try:
                batch[len(paths)] = preprocess(path)
                paths.append(path)
            except (ValueError, OSError) as error:
                print(f"error: {error}", file=sys.stderr)
                status = 1
        for path, row in zip(paths, np.asarray(probabilities(model, state, batch)), strict=False):
            best = np.argsort(-row)[: args.top]
            answers = (f"{names[i] if names else f'class {i}'} {row[i]:.3f}" for i in best)
            print(f"{path}: {', '.join(answers)}")
    return status


if __name__ == "__main__":
    command_line.run(main)
