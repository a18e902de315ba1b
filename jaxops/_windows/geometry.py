"""The geometry of a window sliding over an image, shared by convolution and pooling."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from jax import lax

from jaxops import _checks

Pair = int | Sequence[int]
"""One int for both axes of an image, or `(height, width)`."""

Padding = int | Sequence[int | Sequence[int]] | Literal["SAME", "VALID", "CAUSAL"]
"""One int for all sides, an int or `(before, after)` for each axis, or the name of a rule."""


@dataclasses.dataclass(frozen=True)
class Slide:
    """A window's walk along one axis."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int = 0
    """The part of `after` that was added only so that a last, partial window fits."""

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

    def rounded_up(self) -> "Slide":
        """Add a partial window for what is left over, unless it would start past the image."""
        overhang = (self.reach - self.before - self.size - self.after) % self.stride
        if self.steps * self.stride >= self.before + self.size:
            return self
        return dataclasses.replace(self, after=self.after + overhang, overhang=overhang)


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
        ceil_mode: bool = False,
    ) -> "Windows":
        """`shape` may be that of a batch of sequences, which become images of one row."""
        sizes = _spatial_sizes(op, shape, channel_axis)
        slides = _slides(op, sizes, window, stride, padding, dilation)
        if ceil_mode:
            slides = [slide.rounded_up() for slide in slides]
        if any(slide.steps < 1 for slide in slides):
            padded = tuple(s.before + s.size + s.after - s.overhang for s in slides)
            raise ValueError(
                f"{op}: the window must fit in the padded {_noun(shape)} of size {padded}, "
                f"got {tuple(s.reach for s in slides)}"
            )
        height, width = [Slide(1, 1, 1, 1, 0, 0), *slides][-2:]
        return cls(height, width, 1 if channel_axis == 1 else 3)

    @classmethod
    def leading_to(
        cls,
        op: str,
        shape: tuple[int, ...],
        channel_axis: int,
        window: Pair,
        stride: Pair,
        padding: Padding,
        dilation: Pair,
        output_padding: Pair,
    ) -> "Windows":
        """Return the walk whose output has `shape`, as a transposed convolution needs."""
        steps = _spatial_sizes(op, shape, channel_axis)
        strides = _per_axis(op, "stride", stride, 1, 2)
        extras = _per_axis(op, "output_padding", output_padding, 0, 2)
        same_sizes = [n * s for n, s in zip(steps, strides, strict=True)]
        slides = []
        for n, extra, slide in zip(
            steps, extras, _slides(op, same_sizes, window, stride, padding, dilation), strict=True
        ):
            if extra >= max(slide.stride, slide.dilation):
                raise ValueError(
                    f"{op}: output_padding must be less than the stride or the dilation, "
                    f"got {output_padding} with stride={stride} and dilation={dilation}"
                )
            size = (n - 1) * slide.stride + slide.reach - slide.before - slide.after
            after = slide.after - extra
            if isinstance(padding, str) and padding == "SAME":
                size = slide.size
            if size + extra < 1:
                raise ValueError(
                    f"{op}: padding is cut from the result and must leave some of it, "
                    f"got {padding} for x of shape {shape} and a window of {window}"
                )
            slides.append(dataclasses.replace(slide, size=size + extra, after=after))
        return cls(slides[0], slides[1], channel_axis)

    @property
    def slides(self) -> tuple[Slide, Slide]:
        return self.height, self.width

    @property
    def axes(self) -> tuple[int, int]:
        """The images' height and width axes."""
        return (1, 2) if self.channel_axis == 3 else (2, 3)

    @property
    def cells(self) -> int:
        return self.height.window * self.width.window

    @property
    def is_padded(self) -> bool:
        return any(slide.before or slide.after for slide in self.slides)

    @property
    def is_pointwise(self) -> bool:
        return all(slide.window == slide.stride == 1 for slide in self.slides)

    def arranged(self, batch: Any, height: Any, width: Any, channel: Any) -> tuple[Any, ...]:
        """Put one value per axis in the order of the images' axes."""
        if self.channel_axis == 3:
            return batch, height, width, channel
        return batch, channel, height, width

    def output_shape(self, batch: int, channels: int) -> tuple[int, ...]:
        return self.arranged(batch, self.height.steps, self.width.steps, channels)


def image_channel_axis(
    op: str, name: str, shape: tuple[int, ...], channel_axis: int, rank: int = 4
) -> int:
    """Return the channel axis of a batch of images, or at rank 3 of sequences."""
    _checks.has_rank(op, name, shape, rank)
    if _checks.integer(op, "channel_axis", channel_axis) not in (-1, rank - 1, 1, 1 - rank):
        spatial = "HW" if rank == 4 else "W"
        raise ValueError(
            f"{op}: channel_axis must be -1 (N{spatial}C) or 1 (NC{spatial}), got {channel_axis}"
        )
    return channel_axis % rank


def _noun(shape: tuple[int, ...]) -> str:
    return "image" if len(shape) == 4 else "sequence"


def _spatial_sizes(op: str, shape: tuple[int, ...], channel_axis: int) -> tuple[int, ...]:
    sizes = shape[2:] if channel_axis == 1 else shape[1:-1]
    if 0 in sizes:
        raise ValueError(f"{op}: the {_noun(shape)} must not be empty, got shape {shape}")
    return sizes


def _slides(
    op: str, sizes: Sequence[int], window: Pair, stride: Pair, padding: Padding, dilation: Pair
) -> list[Slide]:
    options = {"window": window, "stride": stride, "dilation": dilation}
    windows, strides, dilations = (
        _per_axis(op, name, value, 1, len(sizes)) for name, value in options.items()
    )
    reaches = [(w - 1) * d + 1 for w, d in zip(windows, dilations, strict=True)]
    pads = _pads(op, padding, sizes, reaches, strides)
    return [
        Slide(sizes[i], windows[i], strides[i], dilations[i], *pads[i]) for i in range(len(sizes))
    ]


def _pads(
    op: str, padding: Any, sizes: Sequence[int], reaches: Sequence[int], strides: Sequence[int]
) -> Sequence[Sequence[int]]:
    """Return `(before, after)` for each axis."""
    is_sequence = len(sizes) == 1
    if not isinstance(padding, str):
        axes = _listed(padding, len(sizes))
        pads = [_listed(pad, 2) for pad in ([axes] if is_sequence and len(axes) == 2 else axes)]
        if [len(pad) for pad in pads] == [2] * len(sizes):
            return [[_checks.integer(op, "padding", side, 0) for side in pad] for pad in pads]
    elif padding in ("SAME", "VALID"):
        return lax.padtype_to_pads(sizes, reaches, strides, padding)
    elif padding == "CAUSAL" and is_sequence:
        return [(reaches[0] - 1, 0)]
    if is_sequence:
        raise ValueError(
            f'{op}: padding must be an int, (before, after), "SAME", "VALID" or "CAUSAL", '
            f"got {padding!r}"
        )
    raise ValueError(
        f'{op}: padding must be an int, a pair, "SAME" or "VALID", got {padding!r}; '
        "a pair has an int or (before, after) for the height, and the same for the width"
    )


def _listed(value: Any, count: int) -> list[Any]:
    """Return a sequence's items, or `count` copies of anything else."""
    return list(value) if getattr(value, "ndim", isinstance(value, Sequence)) else [value] * count


def _per_axis(op: str, name: str, value: Any, minimum: int, axes: int) -> list[int]:
    values = _listed(value, axes)
    if len(values) != axes:
        wanted = "an int or a (height, width) pair" if axes == 2 else "an int"
        raise ValueError(f"{op}: {name} must be {wanted}, got {value!r}")
    return [_checks.integer(op, name, v, minimum) for v in values]
