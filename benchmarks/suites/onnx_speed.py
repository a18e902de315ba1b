"""`nn.export_onnx` beside timm's own export, in ONNX Runtime at batch 1.

python -m benchmarks onnx_speed FOLDER [--torch-python PYTHON]
"""

import argparse
import functools
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime

from benchmarks.measuring.timing import print_table, race
from benchmarks.peers import timm_onnx
from jaxops import nn

MODELS = (
    "resnet50.a1_in1k",
    "mobilenetv2_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_tiny.fb_in1k",
)
HEADER = ("model", "MB", "logit error", "from timm's", "ms", "timm's ms", "time over timm's")


def predictor(path: Path, x: np.ndarray, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Or the idle session's threads would take cores from the one whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return functools.partial(session.run, None, {session.get_inputs()[0].name: x})


def row(name: str, args: argparse.Namespace) -> tuple[str, ...]:
    model, state, preprocess = nn.load_pretrained(f"timm/{name}")
    x = np.random.default_rng(0).standard_normal((1, *preprocess.size, 3), np.float32)
    nn.export_onnx(path := args.folder / f"{name}.jaxops.onnx", model, state, x)
    channels_first = np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    calls = {
        "ours": predictor(path, x, args.threads),
        "timm": predictor(args.folder / f"{name}.onnx", channels_first, args.threads),
    }
    want = jax.jit(lambda model, state, x: model(x, state, training=False)[0])(model, state, x)
    errors = (np.abs(calls["ours"]()[0] - y).max() for y in (want, calls["timm"]()[0]))
    ours, timms = race(calls, args.repeats).values()
    return (
        name,
        f"{path.stat().st_size / 1e6:.1f}",
        *(f"{error:.0e}" for error in errors),
        f"{1e3 * ours:.1f}",
        f"{1e3 * timms:.1f}",
        f"{ours / timms:.2f}",
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files; timm's are made only once")
    parser.add_argument("--torch-python", default=sys.executable, help="one with torch and timm")
    parser.add_argument("--model", action="append", help="one of timm's names")
    parser.add_argument("--threads", type=int, default=0, help="default: ONNX Runtime's")
    parser.add_argument("--repeats", type=int, default=40)
    args = parser.parse_args(argv)
    names = args.model or MODELS
    args.folder.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in names if not (args.folder / f"{name}.onnx").exists()]:
        script = timm_onnx.__file__
        command = [args.torch_python, script, args.folder, *missing]
        subprocess.run(command, check=True, stdout=sys.stderr)
    print_table(HEADER, (row(name, args) for name in names))
