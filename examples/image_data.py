"""Small labelled image sets: scikit-learn's digits, or a folder of MNIST-format IDX files."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

_UNSIGNED_BYTES = 0x08
# Some unpackers turn the hyphen before "idx" into a dot.
_IDX_NAME = re.compile(
    r"(?:(?P<set>[^.].*)[-_])?(?P<split>train|t10k|test)[-_](?P<part>images|labels)"
    r"[-._]idx[13][-._]ubyte(?:\.gz)?",
    re.IGNORECASE,
)


class DataError(Exception):
    """A data file is missing or unusable. The message names it."""


class Split(NamedTuple):
    images: np.ndarray
    """`(N, H, W, C)`: float32 from 0 to 1 for the sets in this file."""
    labels: np.ndarray

    def take(self, indices: np.ndarray | slice) -> "Split":
        return Split(self.images[indices], self.labels[indices])


def hold_out(data: Split, share: float) -> tuple[Split, Split]:
    """Split off a random part, the same one in every run."""
    order = np.random.default_rng(0).permutation(len(data.labels))
    held = math.ceil(share * len(order))
    return data.take(order[held:]), data.take(order[:held])


def load_digits() -> tuple[Split, Split]:
    """Return training and test images from the 8 x 8 digits that scikit-learn ships."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    return hold_out(Split(images, digits.target.astype(np.int32)), 0.2)


def load_idx_folder(folder: Path) -> tuple[Split, Split]:
    """Return the training and test images of a folder laid out like MNIST or EMNIST.

    Where a folder holds several sets, `folder / "emnist-letters"` picks one of them.
    """
    files = _find_idx_files(folder)
    train, test = (_load_split(files[s, "images"], files[s, "labels"]) for s in ("train", "test"))
    if train.images.shape[1:] != test.images.shape[1:]:
        raise DataError(
            f"{folder}: the training images are {train.images.shape[1:3]} pixels, "
            f"but the test images are {test.images.shape[1:3]}"
        )
    return train, test


def _find_idx_files(path: Path) -> dict[tuple[str, str], Path]:
    folder = path if path.is_dir() else path.parent
    sets: dict[str, dict[tuple[str, str], Path]] = {}
    for file in sorted(folder.glob("*")):
        if (match := _IDX_NAME.fullmatch(file.name)) and not file.is_dir():
            split = "train" if match["split"].lower() == "train" else "test"
            sets.setdefault(match["set"] or "", {}).setdefault((split, match["part"].lower()), file)
    if not path.is_dir():
        if path.name not in sets:
            raise DataError(f"{path} is not a folder")
        name = path.name
    elif len(sets) > 1 and "" not in sets:
        raise DataError(
            f"{folder} holds several sets: {', '.join(sets)}; pick one, as in {folder / min(sets)}"
        )
    else:
        name = min(sets, default="")
    files = sets.get(name, {})
    for split in ("train", "test"):
        for part, rank in (("images", 3), ("labels", 1)):
            if (split, part) not in files:
                start = f"{name}-{split}" if name else split.replace("test", "t10k")
                usual = folder / f"{start}-{part}-idx{rank}-ubyte"
                raise DataError(f"{usual} is missing, and so is {usual.name}.gz")
    return files


def _load_split(image_path: Path, label_path: Path) -> Split:
    images, labels = read_idx(image_path, 3), read_idx(label_path, 1)
    if len(images) != len(labels) or not len(labels):
        raise DataError(
            f"{image_path} has {len(images)} images and {label_path} has {len(labels)} labels; "
            "they must have the same number, and at least one"
        )
    return Split(images[..., None] / np.float32(255), labels.astype(np.int32))


def read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        contents = path.read_bytes()
        # Told by content, because browsers unzip a download and keep its name.
        if contents.startswith(b"\x1f\x8b"):
            contents = gzip.decompress(contents)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is cut off or damaged: {error}") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    header = 4 + 4 * rank
    if len(contents) < header:
        raise DataError(f"{path} is cut off: it has only {len(contents)} bytes")
    if contents[:4] != bytes([0, 0, _UNSIGNED_BYTES, rank]):
        raise DataError(f"{path} is not an IDX file of bytes with {rank} axes")
    shape = struct.unpack(f">{rank}I", contents[4:header])
    found, wanted = len(contents) - header, math.prod(shape)
    if found != wanted:
        fault = "is cut off" if found < wanted else "is too long"
        raise DataError(f"{path} {fault}: shape {shape} needs {wanted} bytes, but it has {found}")
    return np.frombuffer(contents, np.uint8, offset=header).reshape(shape)


def shuffled_batches(data: Split, size: int, rng: np.random.Generator) -> Iterator[Split]:
    """Yield one epoch of full batches, each image moved by up to a twentieth of its size."""
    height, width = data.images.shape[1:3]
    reach = min(height, width) // 20
    order = rng.permutation(len(data.labels))
    for start in range(0, len(order) - size + 1, size):
        images, labels = data.take(order[start : start + size])
        padded = np.pad(images, ((0, 0), (reach, reach), (reach, reach), (0, 0)))
        corners = rng.integers(2 * reach + 1, size=(size, 2))
        moved = [
            a[y : y + height, x : x + width] for a, (y, x) in zip(padded, corners, strict=True)
        ]
        yield Split(np.stack(moved), labels)
