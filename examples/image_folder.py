"""A folder of photos, with one subfolder for each class, read a batch at a time."""

import itertools
import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from image_data import DataError, Split
from jaxops import nn

IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|jp2|mpo|png|bmp|gif|tiff?|tga|webp|avif|hei[cf]|p[bgpn]m)", re.IGNORECASE
)
SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|eval(uation)?|dev)(set|data)?(?![a-z])",
    re.IGNORECASE,
)
HIDDEN_PREFIXES = (".", "__MACOSX")
SMALLEST_CROP = 0.5
"""The least share of the largest possible crop's area that a random crop covers."""
READERS = 8


class Photos(NamedTuple):
    paths: list[str]
    labels: np.ndarray

    def take(self, indices: np.ndarray) -> "Photos":
        return Photos([self.paths[i] for i in indices], self.labels[indices])


def find_photos(folder: Path, nested: bool = False) -> tuple[Photos, list[str]]:
    """Return the photos and the class names, and print whatever is not used.

    `nested` vouches that the subfolders are classes, even if they look like splits.
    """
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    found: dict[str, list[Path]] = {}
    loose, others = [], []
    for path in _files_below(folder, ()):
        if not IMAGE_SUFFIX.fullmatch(path.suffix):
            others.append(path)
        elif path.parent == folder:
            loose.append(path.name)
        else:
            found.setdefault(path.relative_to(folder).parts[0], []).append(path)
    if others:
        kinds = ", ".join(sorted({path.suffix or path.name for path in others}))
        print(f"passed over {len(others)} files that are not images: {kinds}")
    if loose:
        print(f"passed over {len(loose)} images that are in no class's folder, such as {loose[0]}")
    if empty := [p.name for p in _visible_in(folder) if p.is_dir() and p.name not in found]:
        print(f"passed over folders without images: {', '.join(empty)}")
    if not nested:
        _refuse_splits(folder, found)
    if len(found) < 2:
        raise DataError(f"{folder} needs two or more subfolders with images, but has {len(found)}")
    labels = np.repeat(np.arange(len(found), dtype=np.int32), [len(p) for p in found.values()])
    return Photos([str(p) for paths in found.values() for p in paths], labels), list(found)


def _visible_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(HIDDEN_PREFIXES))


def _is_hidden_photos(path: Path) -> bool:
    """Whether this is a hidden image, or a hidden folder with images, such as a class `.NET`."""
    if not path.name.startswith("."):
        return False
    return any(
        IMAGE_SUFFIX.fullmatch(file.suffix) and not file.name.startswith("._")  # macOS's litter.
        for file in itertools.chain([path], path.rglob("*"))
    )


def _files_below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Unlike `rglob`, this follows links, and raises at a folder that cannot be listed."""
    above = (*above, folder.resolve())
    if hidden := [p.name for p in sorted(folder.iterdir()) if _is_hidden_photos(p)]:
        print(f"passed over hidden images in {folder}: {', '.join(hidden)}")
    for path in _visible_in(folder):
        if not path.exists():
            raise DataError(f"{path} is a link to {path.readlink()}, which is missing")
        if not path.is_dir():
            yield path
        elif any(walked.is_relative_to(path.resolve()) for walked in above):
            print(f"passed over {path}, a link to a folder that holds it")
        else:
            yield from _files_below(path, above)


def _refuse_splits(folder: Path, found: dict[str, list[Path]]) -> None:
    """Splits show by their names, or by having the same subfolders."""
    inner = {name: _inner_names(folder / name, paths) for name, paths in found.items()}
    named = [name for name in found if SPLIT_WORD.search(name)]
    suspects = [name for name in named if len(inner[name]) > 1 or named == list(found)]
    seen_in: dict[str, list[str]] = {}
    for name, subfolders in inner.items():
        for subfolder in sorted(subfolders):
            seen_in.setdefault(subfolder, []).append(name)
    sharing = itertools.chain(*(names for names in seen_in.values() if len(names) > 1))
    suspects += [name for name in sharing if len(inner[name]) > 1]
    if suspects:
        largest = max(suspects, key=lambda name: ("train" in name.lower(), len(found[name])))
        raise DataError(
            f"{folder} holds splits and not classes, it seems: {', '.join(found)}. Pass "
            f"{folder / largest}, or add --top-level-classes if these are the classes"
        )


def _inner_names(top: Path, paths: list[Path]) -> set[str]:
    """Name the folders that hold the photos, and those where the paths to them first part."""
    folders = {path.parent.relative_to(top).parts for path in paths} - {()}
    forks = (set(level) for level in zip(*folders, strict=False) if len(set(level)) > 1)
    return {name.casefold() for name in {parts[-1] for parts in folders} | next(forks, set())}


def check_photos(photos: Photos) -> None:
    """Read every photo once, so that none can end the run later."""

    def fault(path: str) -> str | None:
        try:
            nn.read_image(path, at_least=1)
        except (ValueError, OSError) as error:
            return str(error)
        return None

    faults: list[str] = []
    with ThreadPoolExecutor(READERS) as pool:
        for start in range(0, len(photos.paths), 256):
            faults += filter(None, pool.map(fault, photos.paths[start : start + 256]))
    if faults:
        raise DataError("\n".join([f"repair or remove {len(faults)} of the images:", *faults]))


def hold_out(photos: Photos, share: float) -> tuple[Photos, Photos]:
    """Split off a share of each class, the same in every run. No class loses its last photo."""
    rng, is_held = np.random.default_rng(0), np.zeros(len(photos.labels), bool)
    for label in np.unique(photos.labels):
        members = rng.permutation(np.flatnonzero(photos.labels == label))
        is_held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    if not is_held.any():
        raise DataError("every class has only one image, which leaves none to score on")
    # Shuffled, so that any first few are a fair sample.
    training = rng.permutation(np.flatnonzero(~is_held))
    return photos.take(training), photos.take(np.flatnonzero(is_held))


def evaluation_batches(photos: Photos, size: int, preprocess: nn.Preprocess) -> Iterator[Split]:
    """Yield all photos in order, as uint8, cropped as they will be for predictions."""
    with ThreadPoolExecutor(READERS) as pool:
        for start in range(0, len(photos.paths), size):
            images = pool.map(preprocess.pixels, photos.paths[start : start + size])
            yield Split(np.stack(list(images)), photos.labels[start : start + size])


def training_batches(
    photos: Photos, size: int, preprocess: nn.Preprocess, flip: bool, rng: np.random.Generator
) -> Iterator[Split]:
    """Yield one epoch of full batches, as uint8: shuffled, cropped and flipped at random."""

    def read(path: str, rng: np.random.Generator) -> np.ndarray:
        image = nn.read_image(path, at_least=2 * max(preprocess.size))
        image = image.convert("L") if preprocess.channels == 1 else image
        image = _random_crop(image, preprocess, rng)
        image = ImageOps.mirror(image) if flip and rng.random() < 0.5 else image
        return np.atleast_3d(np.asarray(image))

    order = rng.permutation(len(photos.paths))
    with ThreadPoolExecutor(READERS) as pool:
        for start in range(0, len(order) - size + 1, size):
            paths, labels = photos.take(order[start : start + size])
            yield Split(np.stack(list(pool.map(read, paths, rng.spawn(size)))), labels)


def _random_crop(
    image: Image.Image, preprocess: nn.Preprocess, rng: np.random.Generator
) -> Image.Image:
    target, whole = np.array(preprocess.size[::-1]), np.array(image.size)
    largest = whole if preprocess.crop_mode == "squash" else target * min(whole / target)
    extent = largest * math.sqrt(rng.uniform(SMALLEST_CROP, 1))
    corner = rng.random(2) * (whole - extent)
    box = (*np.maximum(corner, 0), *np.minimum(corner + extent, whole))
    return image.resize(tuple(target), Image.Resampling[preprocess.interpolation.upper()], box)
