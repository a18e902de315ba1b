"""The geometry of a window sliding over an image, shared by convolution and pooling."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from jax import lax

from jaxops import _checks

Pair = int | Sequence[int]
Padding = Pair | Literal["SAME", "VALID"]


@dataclasses.dataclass(frozen=True)
class Slide:
    """A window's walk along one axis."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def steps(self) -> int:
        return (self.before + self.size + self.after - self.reach) // self.stride + 1

    @property
    def span(self) -> int:
        """The distance from the first window's start to the last one's, inclusive."""
        return (self.steps - 1) * self.stride + 1

    @property
    def transposed_padding(self) -> tuple[int, int]:
        """The padding with which the same window maps a spread-out output back onto the input."""
        return self.reach - 1 - self.before, self.size + self.before - self.span


@dataclasses.dataclass(frozen=True)
class Windows:
    """A window's walk over a batch of images."""

    height: Slide
    width: Slide
    channel_axis: int

    @classmethod
    def checked(
        cls,
        op: str,
        shape: tuple[int, ...],
        channel_axis: int,
        window: Pair,
        stride: Pair,
        padding: Padding,
        dilation: Pair = 1,
    ) -> "Windows":
        sizes = shape[1:3] if channel_axis == 3 else shape[2:]
        if 0 in sizes:
            raise ValueError(f"{op}: the image must not be empty, got shape {shape}")
        window, stride = _pair(op, "window", window, 1), _pair(op, "stride", stride, 1)
        dilation = _pair(op, "dilation", dilation, 1)
        reach = tuple((w - 1) * d + 1 for w, d in zip(window, dilation, strict=True))
        if not isinstance(padding, str):
            pads: Any = [(p, p) for p in _pair(op, "padding", padding, 0)]
        elif padding in ("SAME", "VALID"):
            pads = lax.padtype_to_pads(sizes, reach, stride, padding)
        else:
            raise ValueError(
                f'{op}: padding must be an int, a pair, "SAME" or "VALID", got {padding!r}'
            )
        height, width = (
            Slide(sizes[i], window[i], stride[i], dilation[i], *pads[i]) for i in (0, 1)
        )
        if height.steps < 1 or width.steps < 1:
            padded = tuple(s.before + s.size + s.after for s in (height, width))
            raise ValueError(
                f"{op}: the window must fit in the padded image of size {padded}, got {reach}"
            )
        return cls(height, width, channel_axis)

    @property
    def slides(self) -> tuple[Slide, Slide]:
        return self.height, self.width

    @property
    def cells(self) -> int:
        return self.height.window * self.width.window

    @property
    def is_padded(self) -> bool:
        return any(slide.before or slide.after for slide in self.slides)

    def arranged(self, batch: Any, height: Any, width: Any, channel: Any) -> tuple[Any, ...]:
        """Put one value per axis in the order of the images' axes."""
        if self.channel_axis == 3:
            return batch, height, width, channel
        return batch, channel, height, width

    def output_shape(self, batch: int, channels: int) -> tuple[int, ...]:
        return self.arranged(batch, self.height.steps, self.width.steps, channels)


def image_channel_axis(op: str, name: str, shape: tuple[int, ...], channel_axis: int) -> int:
    """Check that `shape` is that of a batch of images, and return its channel axis, 1 or 3."""
    _checks.has_rank(op, name, shape, 4)
    if _checks.integer(op, "channel_axis", channel_axis) not in (-1, 3, 1, -3):
        raise ValueError(f"{op}: channel_axis must be -1 (NHWC) or 1 (NCHW), got {channel_axis}")
    return channel_axis % 4


def _pair(op: str, name: str, value: Any, minimum: int) -> tuple[int, ...]:
    values = list(value) if getattr(value, "ndim", isinstance(value, Sequence)) else [value] * 2
    if len(values) != 2:
        raise ValueError(f"{op}: {name} must be an int or a (height, width) pair, got {value!r}")
    return tuple(_checks.integer(op, name, v, minimum) for v in values)
