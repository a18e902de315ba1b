"""A model's preprocessing, which is timm's evaluation transform."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np

from jaxops._core import checks
from jaxops.nn.pretrained.images import pillow, read_shrinking

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
_CROP_MODES = ("center", "squash")
_MOST_RESIZED_PIXELS = 1 << 24


@dataclasses.dataclass(frozen=True)
class Preprocess:
    """Turns one image into a model's input: float32, of shape `(*size, channels)`.

    Call it on anything that `read_image` takes. The image is resized to cover `size / crop_pct`,
    its centre is cut out, and each channel becomes `(pixel / 255 - mean) / std`. The defaults are
    the usual ones for ImageNet. Colour profiles are ignored, as timm ignores them.

    Args:
        size: `(height, width)`, or one number for both.
        crop_pct: The share of each resized side that is kept.
        interpolation: One of Pillow's filters, such as `"bilinear"`.
        crop_mode: `"center"` keeps the image's proportions, and `"squash"` does not.
        channels: With 1, images are made grey. Other numbers than 1 and 3 can only `normalize`.
        test_size: A size at which the model scores better than at the one that it was trained at,
            as many of timm's do. It has no effect until `at_test_size` is called.
        test_crop_pct: The `crop_pct` that goes with it.

    >>> preprocess = jaxops.nn.Preprocess(size=32, mean=0.5, std=0.5)
    >>> x = preprocess(jnp.full((40, 60, 3), 255, jnp.uint8))
    >>> print(x.shape, x.max())
    (32, 32, 3) 1.0
    """

    size: Any = (224, 224)
    mean: Any = (0.485, 0.456, 0.406)
    std: Any = (0.229, 0.224, 0.225)
    crop_pct: float = 0.875
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    channels: int = 3
    test_size: Any = dataclasses.field(default=None, compare=False)
    test_crop_pct: float | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        count = checks.integer("Preprocess", "channels", self.channels, 1)
        size, mean, std = _each(self.size, 2), _each(self.mean, count), _each(self.std, count)
        test_size = None if self.test_size is None else _each(self.test_size, 2)
        rules = {
            "size": (_is_size(size), "one or two positive integers"),
            "test_size": (test_size is None or _is_size(test_size), "None or a size"),
            "mean": (
                mean and max(map(abs, mean)) <= 1,
                f"one number, or one for each of {count} channels, for pixels of 0 to 1",
            ),
            "std": (
                std and min(std) > 0,
                f"one positive number, or one for each of {count} channels",
            ),
            "crop_pct": (_is_crop(self.crop_pct), "above 0 and at most 2"),
            "test_crop_pct": (
                self.test_crop_pct is None or _is_crop(self.test_crop_pct),
                "None, or above 0 and at most 2",
            ),
            "interpolation": (self.interpolation in _INTERPOLATIONS, f"one of {_INTERPOLATIONS}"),
            "crop_mode": (self.crop_mode in _CROP_MODES, f"one of {_CROP_MODES}"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"Preprocess: {name} must be {rule}, got {getattr(self, name)!r}")
        plain = {"size": size, "mean": mean, "std": std, "crop_pct": float(self.crop_pct)}
        plain |= {
            "test_size": test_size,
            "test_crop_pct": self.test_crop_pct and float(self.test_crop_pct),
        }
        for name, value in (plain | {"channels": count}).items():
            object.__setattr__(self, name, value)

    def __call__(self, image: Any) -> np.ndarray:
        return self.normalize(self.pixels(image))

    def replace(self, **changes: Any) -> "Preprocess":
        """Return a copy with other settings, such as the `size` that a model was tuned at.

        A new `size` or `crop_pct` drops the test-time ones, which were found for the old.
        """
        new = dataclasses.replace(self, **changes)
        if (new.size, new.crop_pct) == (self.size, self.crop_pct):
            return new
        return dataclasses.replace(
            new, test_size=changes.get("test_size"), test_crop_pct=changes.get("test_crop_pct")
        )

    def at_test_size(self) -> "Preprocess":
        """Return a copy that uses `test_size` and `test_crop_pct`, as timm's validation does.

        >>> print(jaxops.nn.Preprocess(224, test_size=288).at_test_size().size)
        (288, 288)
        """
        size, crop_pct = self.test_size or self.size, self.test_crop_pct or self.crop_pct
        return self.replace(size=size, crop_pct=crop_pct)

    def pixels(self, image: Any) -> np.ndarray:
        """The first half: resize and crop, to uint8 of shape `(*size, channels)`.

        The pixels are timm's, except for rounding in two cases that save memory. A JPEG above 179
        megapixels is decoded at a fraction of its size, and of a strip that would grow beyond 16
        megapixels only the part that is kept is resized.
        """
        if self.channels not in (1, 3):
            raise ValueError(
                f"Preprocess: an image has 1 or 3 channels, got channels={self.channels}; "
                "resize such arrays yourself and call normalize"
            )
        image = read_shrinking(image, int(4 * max(self.size) / self.crop_pct), only_if_huge=True)
        image = image.convert("L") if self.channels == 1 else image
        height, width = self._resized(image.height, image.width)
        top, left = _margin(height, self.size[0]), _margin(width, self.size[1])
        box = None
        if height * width > _MOST_RESIZED_PIXELS:
            # A thin strip would grow to gigabytes, so only the part that is kept is resized.
            corner = np.maximum([left, top], 0)
            kept = np.minimum([width, height], self.size[::-1])
            steps = np.divide(image.size, [width, height])
            box = (*corner * steps, *np.minimum((corner + kept) * steps, image.size))
            (width, height), left, top = kept.tolist(), min(left, 0), min(top, 0)
        image = image.resize((width, height), pillow().Resampling[self.interpolation.upper()], box)
        image = image.crop((left, top, left + self.size[1], top + self.size[0]))
        return np.asarray(image).reshape(*self.size, self.channels)

    def normalize(self, pixels: Any) -> Any:
        """The second half: scale `(..., channels)` values of 0 to 255, in NumPy or under `jit`."""
        shape = (1,) * (pixels.ndim - 1) + (self.channels,)
        mean, std = (np.array(a, np.float32).reshape(shape) for a in (self.mean, self.std))
        return (pixels.astype(np.float32) / 255 - mean) / std

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """Each case rounds as timm does: one pixel more or less would move the logits."""
        tall, wide = (math.floor(side / self.crop_pct) for side in self.size)
        if self.crop_mode == "squash":
            return tall, wide
        if tall == wide:
            longer = int(tall * max(height, width) / min(height, width))
            return (longer, wide) if width <= height else (tall, longer)
        ratio = min(height / tall, width / wide)
        return round(height / ratio), round(width / ratio)


def _each(value: Any, count: int) -> tuple[Any, ...]:
    """Return `count` finite Python numbers, or none if `value` is not one or that many."""
    array = np.ravel(value)
    if (
        array.dtype.kind not in "iuf"
        or array.size not in (1, count)
        or not np.isfinite(array).all()
    ):
        return ()
    return tuple(np.broadcast_to(array, count).tolist())


def _is_size(sides: tuple[Any, ...]) -> bool:
    return bool(sides) and all(isinstance(n, int) and n > 0 for n in sides)


def _is_crop(share: Any) -> bool:
    return isinstance(share, numbers.Real) and 0 < float(share) <= 2


def _margin(side: int, kept: int) -> int:
    """Negative where `crop_pct` is above 1, and Pillow then fills in black as torchvision does."""
    return round((side - kept) / 2) if side >= kept else -((kept - side) // 2)
