"""Reading a folder of photos, with one subfolder for each class."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from image_data import DataError, Split

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".heic",
}


def load_image_folder(folder: Path, size: int) -> tuple[Split, list[str]]:
    """Return all images as uint8 `(N, size, size, 3)` with their labels, and the class names."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    found = {sub.name: _images_in(sub, folder) for sub in sorted(folder.iterdir()) if sub.is_dir()}
    found = {name: paths for name, paths in found.items() if paths}
    if len(found) < 2:
        raise DataError(f"{folder} needs two or more subfolders with images, but has {len(found)}")
    images = [read_image(path, size) for paths in found.values() for path in paths]
    labels = np.repeat(np.arange(len(found), dtype=np.int32), [len(p) for p in found.values()])
    return Split(np.stack(images), labels), list(found)


def _images_in(subfolder: Path, root: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)

    files = (path for path in sorted(subfolder.rglob("*")) if path.is_file())
    return [path for path in files if path.suffix.lower() in SUFFIXES and not is_hidden(path)]


def read_image(path: Path, size: int) -> np.ndarray:
    """Return the central square, upright and in RGB, with white behind anything transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read as an image: {error}") from None
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(opaque.convert("RGB"), (size, size)))
