"""What int8 does to a pretrained model's size, logits and time, beside ONNX Runtime.

python -m benchmarks inference FOLDER [PHOTO ...]

Every other photo gives the examples, and the rest measure the error.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from onnxruntime import quantization
from sklearn.datasets import load_sample_images

import jaxops
from benchmarks.measuring.timing import fastest_in_rounds, print_table
from benchmarks.suites.onnx_speed import predictor
from jaxops import nn

MODELS = (
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_atto.d2_in1k",
)
HEADER = ("model", "form", "MB", "logit error")


@jax.jit
def predict(model: nn.Layer, state: Any, x: jax.Array) -> list[jax.Array]:
    return [model(x, state, training=False)[0]]


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, name: str, x: np.ndarray) -> None:
        self.feeds = ({name: image[None]} for image in x)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def in_jax(name: str, folder: Path, examples: np.ndarray, tolerance: float) -> dict[str, Any]:
    """Return each form's file and model. One that is in `folder` already is only read."""
    pair = nn.load_pretrained(f"timm/{name}")[:2]
    makers: dict[str, Any] = {
        "floats": lambda: nn.for_inference(*pair),
        "int8 weights": lambda: nn.for_inference(*pair, True),
        "int8": lambda: nn.for_inference(*pair, True, examples=examples, tolerance=tolerance),
    }
    like, forms = makers["floats"](), {}
    for form, make in makers.items():
        if not (path := folder / f"{name} {form}.safetensors").exists():
            model, state, *report = make()
            jaxops.save(path, (model, state))
            if report:
                print(name, *report, file=sys.stderr)
        forms[form] = path, jaxops.load(path, like)
    return forms


def in_onnx(
    name: str, folder: Path, forms: dict[str, Any], examples: np.ndarray
) -> dict[str, Path]:
    paths = {form: folder / f"{name} {form}.onnx" for form in ("floats", "int8", "quantize_static")}
    for form in ("floats", "int8"):
        if not paths[form].exists():
            nn.export_onnx(paths[form], *forms[form][1], examples[:1])
    if not paths["quantize_static"].exists():
        (input_name,) = predictor(paths["floats"], examples, 0).args[1]
        quantization.quantize_static(
            paths["floats"],
            paths["quantize_static"],
            _Batches(input_name, examples),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return {f"ONNX Runtime, {form}": path for form, path in paths.items()}


def rows(name: str, args: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    preprocess = nn.load_pretrained(f"timm/{name}")[2]
    images = np.stack([preprocess(nn.read_image(photo)) for photo in args.photos])
    examples, unseen = np.concatenate([images[::2], images[::2, :, ::-1]]), images[1::2]
    models = in_jax(name, args.folder, examples, args.tolerance)
    files = in_onnx(name, args.folder, models, examples) if args.onnx else {}

    def calls(x: np.ndarray) -> dict[str, Callable[[], Any]]:
        ours = {
            f: functools.partial(predict, *m, jax.device_put(x)) for f, (_, m) in models.items()
        }
        return ours | {form: predictor(path, x, 0) for form, path in files.items()}

    # One photo at a time, which needs no further compile.
    logits = {
        form: np.concatenate([predict(*pair, image[None])[0] for image in unseen])
        for form, (_, pair) in models.items()
    } | {form: predictor(path, unseen, 0)()[0] for form, path in files.items()}
    batches = (np.resize(images, (size, *images.shape[1:])) for size in args.batch)
    rivals = list(map(calls, batches))
    jax.block_until_ready([call() for each in rivals for call in each.values()])  # To compile them.
    times = [fastest_in_rounds(each, args.rounds) for each in rivals]
    want = logits["floats"]
    for form, path in ({form: path for form, (path, _) in models.items()} | files).items():
        errors = np.linalg.norm(logits[form] - want, axis=1) / np.linalg.norm(want, axis=1)
        milliseconds = (f"{1e3 * seconds[form]:.1f}" for seconds in times)
        yield name, form, f"{path.stat().st_size / 1e6:.1f}", f"{errors.mean():.1%}", *milliseconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models, which are made only once")
    parser.add_argument("photos", nargs="*", help="default: scikit-learn's two sample photos")
    parser.add_argument("--model", action="append", help="one of timm's names")
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--tolerance", type=float, default=0.05)
    parser.add_argument("--onnx", action="store_true", help="also run ONNX Runtime")
    parser.add_argument("--rounds", type=int, default=7, help="the best one counts")
    args = parser.parse_args(argv)
    jaxops.keep_freed_memory()
    args.photos = args.photos or load_sample_images().filenames
    args.folder.mkdir(parents=True, exist_ok=True)
    header = (*HEADER, *(f"ms, batch {size}" for size in args.batch))
    print_table(header, (row for name in args.model or MODELS for row in rows(name, args)))
