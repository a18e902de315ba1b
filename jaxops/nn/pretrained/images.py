"""Reading a picture as a viewer shows it. Pillow is imported only when one is read."""

import os
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise ImportError('reading images needs Pillow; pip install "jaxops[pretrained]"') from None
    return Image


def read_image(source: Any, *, at_least: int | None = None) -> Any:
    """Return a path, a Pillow image or an array of pixels as an upright RGB Pillow image.

    The EXIF rotation is applied, and anything transparent gets a white background. A file that
    cannot be used raises a `ValueError` that names it. So does a 16-bit image that fills at most 12
    bits, as those from many cameras and scanners do, since it would be almost black.

    Args:
        source: An array is uint8, with shape `(H, W)`, `(H, W, 3)` or `(H, W, 4)`.
        at_least: Lets a large JPEG file be decoded at a fraction of its size, which is faster, with
            each side still at least this long.

    >>> image = jaxops.nn.read_image(jnp.zeros((2, 3), jnp.uint8))
    >>> print(image.mode, image.size)
    RGB (3, 2)
    """
    Image = pillow()
    if isinstance(source, Image.Image):
        return _as_shown(source, getattr(source, "filename", "") or "the image")
    if not isinstance(source, str | os.PathLike):
        return _as_shown(Image.fromarray(_checked_pixels(source)), "the image")
    path = Path(source).expanduser()
    with path.open("rb") as file:
        try:
            image = Image.open(file)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise _unreadable(path, error) from None
        if at_least:
            image.draft(None, (at_least, at_least))
        return _as_shown(image, path)


def _checked_pixels(source: Any) -> np.ndarray:
    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in [(), (3,), (4,)]:
        raise TypeError(
            "read_image: source must be a path, a Pillow image, or one image as uint8 of shape "
            f"(H, W), (H, W, 3) or (H, W, 4), got {type(source).__name__} of {pixels.dtype} "
            f"with shape {pixels.shape}"
        )
    return pixels


def _unreadable(name: Any, error: Exception) -> ValueError:
    cause = str(error)
    if isinstance(error, pillow().UnidentifiedImageError):
        is_heic = str(name).lower().endswith((".heic", ".heif"))
        cause = (
            "convert HEIC to JPEG first" if is_heic else "its format is not one that Pillow knows"
        )
    return ValueError(f"{name} cannot be read as an image: {cause}")


def _as_shown(image: Any, name: Any) -> Any:
    Image = pillow()
    stored_as_16_bit = re.search(";16[BLN]", str(getattr(image, "tile", "")))
    try:
        image.load()
    except (OSError, SyntaxError, ValueError) as error:
        raise _unreadable(name, error) from None
    turn = _UPRIGHT.get(_orientation(image))
    # Pillow opens a 16-bit PGM as 32-bit.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        pixels = np.asarray(image)
        is_dark, image = 0 < pixels.max() < 1 << 12, Image.fromarray((pixels >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError(f"{name} has 32-bit pixels, whose range is unknown; save it with 8 or 16")
    else:
        is_dark = stored_as_16_bit and 0 < np.asarray(image.convert("RGB")).max() < 16
    # Guessing each image's depth would brighten the dark ones of a set that uses all 16 bits.
    if is_dark:
        raise ValueError(
            f"{name} has 16-bit pixels that fill at most 12 bits, and would be almost black; scale "
            "the whole set to the full range, or save it with 8 bits"
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Or a second reading would turn it again.
    return image.transpose(Image.Transpose[turn]) if turn else image


def _orientation(image: Any) -> int:
    """`ImageOps.exif_transpose` would write all tags back, and fail on any that is mistyped."""
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
