"""Reading and writing safetensors files, with errors that name the file and the cause."""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

Tensors = dict[str, np.ndarray]

_CHECKSUMS = "jaxops_crc32"
_PYTORCH = (
    "is a PyTorch or other pickle file, which jaxops does not run; convert it with "
    "safetensors.torch.save_file(torch.load(path), 'model.safetensors')"
)
_FIRST_BYTES = {
    rb"(?s)PK\x03\x04.{26}[^\x00]*?\.npy": "is a NumPy archive, not a safetensors file",
    rb"PK\x03\x04|\x80[\x02-\x05]": _PYTORCH,
    rb"version https://git-lfs": "is only a Git LFS pointer; run `git lfs pull` beside it",
    rb"(?i)\s*<(!doctype|html)": "is a web page, not a safetensors file; download it again",
}


class TensorFile(NamedTuple):
    tensors: Tensors
    metadata: dict[str, str]
    unread: list[str]


def local_path(op: str, path: str | os.PathLike[str]) -> Path:
    """Expand `~` and refuse a URL, either of which would otherwise name a local folder."""
    if re.match(r"\w{2,}:/", os.fspath(path)):
        raise ValueError(f"{op}: path must be a local file, got the URL {path}")
    return Path(path).expanduser()


def read_tensors(
    op: str, path: str | os.PathLike[str], only: Container[str] | None = None
) -> TensorFile:
    """Read all of a file's arrays, or `only` those named, and hold them to its checksums."""
    path = local_path(op, path)
    start = _first_bytes(op, path)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            tensors = {n: file.get_tensor(n) for n in names if only is None or n in only}
            found = TensorFile(tensors, file.metadata() or {}, sorted(set(names) - set(tensors)))
    except safetensors.SafetensorError as error:
        # A safetensors file starts with any length, and then the brace of its header.
        kinds = {} if start[8:9] == b"{" else _FIRST_BYTES
        causes = [cause for pattern, cause in kinds.items() if re.match(pattern, start)]
        causes.append(f"is cut off or is not a safetensors file ({error})")
        raise ValueError(f"{op}: {path} {causes[0]}") from None
    except AttributeError as error:
        raise ValueError(f"{op}: {path} has a dtype that NumPy cannot read ({error})") from None
    if damaged := _damaged(found):
        raise ValueError(
            f"{op}: {path} is damaged: {listed(damaged)} changed after it was saved, as its "
            "checksums show. Copy the file again, or use an earlier one. If you edited it on "
            f"purpose, delete {_CHECKSUMS} from its metadata"
        )
    return found


def _checksums(tensors: Tensors, metadata: dict[str, str]) -> dict[str, dict[str, int]]:
    """One for each entry, so that reading a part of a file checks just that part."""

    def as_stored(array: np.ndarray) -> memoryview:
        array = array.byteswap() if array.dtype.byteorder == ">" else array
        return array.ravel().view(np.uint8).data

    return {
        "tensors": {name: zlib.crc32(as_stored(array)) for name, array in tensors.items()},
        "metadata": {name: zlib.crc32(text.encode()) for name, text in metadata.items()},
    }


def _damaged(file: TensorFile) -> list[str]:
    if _CHECKSUMS not in file.metadata:
        return []  # Another program wrote it, or a release before 0.4.
    found = _checksums(file.tensors, file.metadata)
    try:
        saved = json.loads(file.metadata[_CHECKSUMS])
        return [
            *(name for name, crc in found["tensors"].items() if saved["tensors"].get(name) != crc),
            *(
                name
                for name, crc in saved["metadata"].items()
                if found["metadata"].get(name) != crc
            ),
        ]
    except (ValueError, KeyError):
        return ["the list of checksums"]


def _first_bytes(op: str, path: Path) -> bytes:
    """safetensors reports every failure to open a file as a missing one."""
    try:
        _refuse_special(op, path)
        with path.open("rb") as file:
            return file.read(256)
    except FileNotFoundError:
        link = f", a link to {path.readlink()}" if path.is_symlink() else ""
        raise FileNotFoundError(f"{op}: there is no file at {path}{link}") from None
    except PermissionError:
        raise PermissionError(f"{op}: there is no permission to read {path}") from None


def _refuse_special(op: str, path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{op}: path must name a file, got the folder {path}")
    if path.exists() and not path.is_file():
        raise OSError(f"{op}: path must name a regular file, got the pipe, socket or device {path}")


def file_to_replace(op: str, path: str | os.PathLike[str]) -> Path:
    """Follow links to a path that a new file may be renamed onto."""
    path = local_path(op, path)
    _refuse_special(op, path)
    return path.resolve()


def write_draft(
    op: str, draft: Path, target: Path, tensors: Tensors, metadata: dict[str, str]
) -> None:
    """Stream arrays to disk as `draft`, with the permissions that `target` has or would get."""
    draft.touch()
    usual_mode = draft.stat().st_mode
    metadata = metadata | {_CHECKSUMS: json.dumps(_checksums(tensors, metadata))}
    try:
        safetensors.numpy.save_file(tensors, draft, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"{op}: {target} could not be written ({error})") from None
    draft.chmod(usual_mode)  # safetensors makes its files private.
    finish_draft(draft, target)


def finish_draft(draft: Path, target: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(target, draft)


def listed(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + more if ordered else "none"
