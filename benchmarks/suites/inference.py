"""What `for_inference` does to a pretrained model's size, logits and time.

python -m benchmarks inference [PHOTO ...]
"""

import argparse
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_sample_images

import jaxops
from benchmarks.measuring.timing import print_table, race
from jaxops import nn

MODELS = (
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/convnext_atto.d2_in1k",
)
HEADER = ("model", "form", "MB", "logit error", "worst photo", "same top class", "ms a photo")


@jax.jit
def predict(model: nn.Layer, state: Any, x: jax.Array) -> jax.Array:
    return model(x, state, training=False)[0]


def megabytes(tree: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        jaxops.save(path := Path(folder, "model.safetensors"), tree)
        return path.stat().st_size / 1e6


def rows(name: str, photos: Sequence[str], repeats: int) -> Iterator[tuple[str, ...]]:
    model, state, preprocess = nn.load_pretrained(name)
    images = [jax.device_put(preprocess(nn.read_image(photo))[None]) for photo in photos]
    forms = {
        "as loaded": (model, state),
        "folded": nn.for_inference(model, state),
        "int8": nn.for_inference(model, state, int8=True),
    }
    calls = {form: functools.partial(predict, *pair) for form, pair in forms.items()}
    logits = {form: np.concatenate(list(map(call, images))) for form, call in calls.items()}
    seconds = race({form: functools.partial(c, images[0]) for form, c in calls.items()}, repeats)
    want = logits["as loaded"]
    for form, got in logits.items():
        errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
        yield (
            name,
            form,
            f"{megabytes(forms[form]):.1f}",
            f"{errors.mean():.2g}",
            f"{errors.max():.2g}",
            f"{(got.argmax(1) == want.argmax(1)).sum()} of {len(photos)}",
            f"{1e3 * seconds[form]:.1f}",
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", help="default: scikit-learn's two sample photos")
    parser.add_argument("--model", action="append", help="a Hugging Face name or a folder")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args(argv)
    photos = args.photos or load_sample_images().filenames
    names = args.model or MODELS
    print_table(HEADER, (row for name in names for row in rows(name, photos, args.repeats)))
