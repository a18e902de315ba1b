"""Reading a picture as upright RGB. Pillow is imported only when one is read."""

import contextlib
import os
import re
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_ORIENTATION_TAG = 0x0112
_BITS_TAG, _PHOTOMETRIC_TAG, _PLANAR_TAG, _SAMPLE_FORMAT_TAG = 258, 262, 284, 339
_JPEG_START, _TIFF_STARTS = b"\xff\xd8\xff", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TEXT_LIMIT_LOCK = threading.Lock()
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

    The EXIF rotation is applied, and anything transparent gets a white background. Colour profiles
    are ignored, as timm ignores them, so an Adobe RGB photo is duller than a viewer shows it.

    A file that cannot be used, or that Pillow would misread, raises a `ValueError` with its name
    and the cause. So does a 16-bit image that fills at most 12 bits, as those from many cameras and
    scanners do, since it would be almost black; others are scaled from the full range. Pillow would
    misread signed TIFFs, 16-bit ones that are white-is-zero or uncompressed and planar, and 16-bit
    colour PNGs with a transparent colour. A JPEG file may have three times
    `PIL.Image.MAX_IMAGE_PIXELS`, or 268 megapixels, and other formats twice.

    Args:
        source: An array is uint8, with shape `(H, W)`, `(H, W, 3)` or `(H, W, 4)`.
        at_least: Lets a large JPEG file be decoded at a fraction of its size, which is faster, with
            each side still at least this long.

    >>> image = jaxops.nn.read_image(jnp.zeros((2, 3), jnp.uint8))
    >>> print(image.mode, image.size)
    RGB (3, 2)
    """
    return read_shrinking(source, at_least, only_if_huge=False)


def read_shrinking(source: Any, at_least: int | None, only_if_huge: bool) -> Any:
    """`read_image`, which can keep `at_least` for the JPEG files that Pillow alone would refuse."""
    Image = pillow()
    if isinstance(source, Image.Image):
        return _upright_rgb(source, getattr(source, "filename", "") or "the image")
    if not isinstance(source, str | os.PathLike):
        return _upright_rgb(Image.fromarray(_checked_pixels(source)), "the image")
    path = Path(source).expanduser()

    def read() -> Any:
        with path.open("rb") as file:
            image = _open(file, path)
            if at_least and (_exceeds(image, 2) or not only_if_huge):
                image.draft(None, (at_least, at_least))
            return _upright_rgb(image, path)

    try:
        return read()
    except ValueError as error:
        if "MAX_TEXT_CHUNK" not in str(error):
            raise
    with _long_text_allowed():
        return read()


def _open(file: Any, path: Path) -> Any:
    from PIL import Image, JpegImagePlugin

    start = file.peek(4)
    try:
        if not start.startswith(_JPEG_START):
            return Image.open(file)
        # Phones take 200 megapixels, which is more than `Image.open` allows.
        image = JpegImagePlugin.JpegImageFile(file)
    except Image.UnidentifiedImageError:
        cause = "its format is not one that Pillow knows"
        if start.startswith(_TIFF_STARTS):
            cause = "it is a TIFF that is damaged, or whose kind of pixel Pillow does not know"
        elif path.suffix.lower() in (".heic", ".heif"):
            cause = "convert HEIC to JPEG first"
        raise _unreadable(path, cause) from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise _unreadable(path, error) from None
    if _exceeds(image, 3):
        raise _unreadable(
            path, f"its {image.width} x {image.height} pixels exceed 3 * PIL.Image.MAX_IMAGE_PIXELS"
        )
    return image


def _exceeds(image: Any, times_the_limit: int) -> bool:
    limit = pillow().MAX_IMAGE_PIXELS
    return limit is not None and image.width * image.height > times_the_limit * limit


@contextlib.contextmanager
def _long_text_allowed() -> Iterator[None]:
    """Let one text of a PNG, such as an editor's XMP, be as long as Pillow lets all of them be."""
    from PIL import PngImagePlugin as png

    with _TEXT_LIMIT_LOCK:
        usual, png.MAX_TEXT_CHUNK = png.MAX_TEXT_CHUNK, png.MAX_TEXT_MEMORY
        try:
            yield
        finally:
            png.MAX_TEXT_CHUNK = usual


def _checked_pixels(source: Any) -> np.ndarray:
    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in [(), (3,), (4,)]:
        raise TypeError(
            "read_image: source must be a path, a Pillow image, or one image as uint8 of shape "
            f"(H, W), (H, W, 3) or (H, W, 4), got {type(source).__name__} of {pixels.dtype} "
            f"with shape {pixels.shape}"
        )
    return pixels


def _unreadable(name: Any, cause: Any) -> ValueError:
    return ValueError(f"{name} cannot be read as an image: {cause}")


def _upright_rgb(image: Any, name: Any) -> Any:
    Image = pillow()
    packing = re.search(r";(16(?=[BLN])|[24]\b)", str(getattr(image, "tile", "")))
    bits = int(packing[1]) if packing else 8
    if kind := _misread_kind(image, bits):
        raise _unreadable(name, f"Pillow misreads {kind}; save it as a plain 8-bit image")
    _load(image, name)
    turn, clear = _UPRIGHT.get(_orientation(image)), image.info.get("transparency")
    # Pillow opens a 16-bit PGM as 32-bit, and so did older versions a PNG.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        pixels = np.asarray(image)
        is_clear = pixels == clear
        is_dark = 0 < pixels.max(where=~is_clear, initial=0) < 1 << 12
        image = Image.fromarray(np.where(is_clear, 255, pixels >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError(f"{name} has 32-bit pixels, whose range is unknown; save it with 8 or 16")
    else:
        is_dark = bits == 16 and 0 < np.asarray(image.convert("RGB")).max() < 16
    # Guessing each image's depth would brighten the dark ones of a set that uses all 16 bits.
    if is_dark:
        raise ValueError(
            f"{name} has 16-bit pixels that fill at most 12 bits, and would be almost black; scale "
            "the whole set to the full range, or save it with 8 bits"
        )
    if image.mode == "L" and bits < 8 and clear and clear < 1 << bits:
        # Pillow stretches the pixels to 8 bits, but not the value that is transparent.
        image.info["transparency"] = clear * 255 // ((1 << bits) - 1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Or a second reading would turn it again.
    return image.transpose(Image.Transpose[turn]) if turn else image


def _misread_kind(image: Any, bits: int) -> str | None:
    """Name the kind of file, if it is one that Pillow decodes to wrong pixels without an error."""
    if (image.format, image.mode, bits) == ("PNG", "RGB", 16) and "transparency" in image.info:
        return "a 16-bit colour PNG with a transparent colour"
    if image.format != "TIFF":
        return None
    tags = image.tag_v2
    bits, is_negative = max(tags.get(_BITS_TAG, (1,))), tags.get(_PHOTOMETRIC_TAG) == 0
    if 2 in tags.get(_SAMPLE_FORMAT_TAG, ()):
        return f"a TIFF with signed {bits}-bit pixels"
    if is_negative and bits == 16:
        return "a 16-bit white-is-zero TIFF"
    is_raw_planes = tags.get(_PLANAR_TAG) == 2 and not image.use_load_libtiff
    if is_raw_planes and (is_negative or bits not in (1, 8)):
        return f"an uncompressed planar {bits}-bit{' white-is-zero' * is_negative} TIFF"
    return None


def _load(image: Any, name: Any) -> None:
    # Given a TIFF's name, Pillow maps the file into memory, with the sides of the turned image.
    is_named_tiff = image.format == "TIFF" and image.filename
    if is_named_tiff:
        image.filename = ""
    try:
        image.load()
    except (OSError, SyntaxError, ValueError) as error:
        raise _unreadable(name, error) from None
    finally:
        if is_named_tiff:
            image.filename = name


def _orientation(image: Any) -> int:
    """`ImageOps.exif_transpose` would write all tags back, and fail on any that is mistyped."""
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
