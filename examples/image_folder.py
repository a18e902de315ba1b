"""Reading a folder of photos, with one subfolder for each class."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from image_data import DataError, Split

IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|jp2|mpo|png|bmp|gif|tiff?|tga|webp|avif|hei[cf]|p[bgpn]m)", re.IGNORECASE
)
SPLIT_NAMES = {"train", "val", "valid", "validation", "test"}


def load_image_folder(folder: Path, size: int) -> tuple[Split, list[str]]:
    """Return all images as uint8 `(N, size, size, 3)` with their labels, and the class names."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    files = {sub.name: _files_in(sub, folder) for sub in sorted(folder.iterdir()) if sub.is_dir()}
    found = {name: list(filter(_is_image, paths)) for name, paths in files.items()}
    found = {name: paths for name, paths in found.items() if paths}
    if others := [path for paths in files.values() for path in paths if not _is_image(path)]:
        kinds = ", ".join(sorted({path.suffix or path.name for path in others}))
        print(f"passed over {len(others)} files that are not images: {kinds}")
    if "train" in found and found.keys() <= SPLIT_NAMES:
        raise DataError(f"{folder} holds splits and not classes; pass {folder / 'train'}")
    if len(found) < 2:
        raise DataError(f"{folder} needs two or more subfolders with images, but has {len(found)}")
    images = [read_image(path, size) for paths in found.values() for path in paths]
    labels = np.repeat(np.arange(len(found), dtype=np.int32), [len(p) for p in found.values()])
    return Split(np.stack(images), labels), list(found)


def _is_image(path: Path) -> bool:
    return bool(IMAGE_SUFFIX.fullmatch(path.suffix))


def _files_in(subfolder: Path, root: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)

    files = (path for path in sorted(subfolder.rglob("*")) if path.is_file())
    return [path for path in files if not is_hidden(path)]


def read_image(path: Path, size: int) -> np.ndarray:
    """Return the central square, upright and in RGB, with white behind anything transparent."""
    try:
        with Image.open(path) as file:
            # Pillow opens a 16-bit PGM as 32-bit.
            is_16_bit = file.mode.startswith("I;16") or (file.mode, file.format) == ("I", "PPM")
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "convert HEIC to JPEG first" if ".hei" in path.suffix.lower() else error
        raise DataError(f"{path} cannot be read as an image: {cause}") from None
    if image.mode in ("I", "F") and not is_16_bit:
        raise DataError(f"{path} has 32-bit pixels, whose range is unknown; save it with 8 or 16")
    if is_16_bit:  # Pillow would clip these instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(opaque.convert("RGB"), (size, size)))
