"""Reading safetensors files, with errors that name the file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors


def local_path(op: str, path: str | os.PathLike[str]) -> Path:
    """Expand `~` and refuse a URL, either of which would otherwise name a local folder."""
    if re.match(r"\w{2,}:/", os.fspath(path)):
        raise ValueError(f"{op}: path must be a local file, got the URL {path}")
    return Path(path).expanduser()


def read_tensors(
    op: str, path: str | os.PathLike[str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return a file's arrays and its metadata."""
    path = local_path(op, path)
    if not path.is_file():
        raise FileNotFoundError(f"{op}: there is no file at {path}")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{op}: {path} is cut off or is not a safetensors file ({error})"
        ) from None
    except AttributeError as error:
        raise ValueError(f"{op}: {path} has a dtype that NumPy cannot read ({error})") from None


def listed(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + more if ordered else "none"
