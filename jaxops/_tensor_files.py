"""Reading safetensors files, with errors that name the file."""

import os
from collections.abc import Iterable

import numpy as np
import safetensors


def read_tensors(
    op: str, path: str | os.PathLike[str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return a file's arrays and its metadata."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{op}: there is no file at {path}")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{op}: {path} is cut off or is not a safetensors file ({error})"
        ) from None


def listed(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + more if ordered else "none"
