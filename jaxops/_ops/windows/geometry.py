"""The geometry of a window sliding along one, two or three axes, for convolution and pooling."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from jax import Array, lax
from jax.core import max_dim
from jax.export import is_symbolic_dim

from jaxops._core import checks

Pair = int | Sequence[int]
"""One int for all spatial axes, or one for each, such as `(height, width)`."""

Padding = int | Sequence[int | Sequence[int]] | Literal["SAME", "VALID", "CAUSAL"]
"""One int for all sides, an int or `(before, after)` for each axis, or the name of a rule."""

# By the number of spatial axes.
_NOUNS = {1: "sequence", 2: "image", 3: "volume"}
_PER_AXIS = {
    1: "an int",
    2: "an int or a (height, width) pair",
    3: "an int or a (depth, height, width) triple",
}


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
    def may_miss_the_image(self) -> bool:
        """Whether a window may lie wholly in the padding. "SAME" and `ceil_mode` never add one."""
        return any(not is_symbolic_dim(n) and n >= self.window for n in (self.before, self.after))

    @property
    def transposed_padding(self) -> tuple[int, int]:
        """The padding with which the same window maps a spread-out output back onto the input."""
        return self.reach - 1 - self.before, self.size + self.before - self.span

    @property
    def is_identity(self) -> bool:
        return self.window == self.stride == 1 and self.before == self.after == 0

    def with_steps(self, steps: int) -> "Slide":
        """Return the walk whose padding at the end, which may be negative, gives it `steps`."""
        after = (steps - 1) * self.stride + self.reach - self.before - self.size
        return dataclasses.replace(self, after=after)

    def reversed(self) -> "Slide":
        """Return the flipped window's walk back, over the output spread out by the stride."""
        return Slide(self.span, self.window, 1, self.dilation, *self.transposed_padding)

    def rounded_up(self) -> "Slide":
        """Add a partial window for what is left over, unless it would start past the image."""
        # In a form from which JAX can simplify a symbolic number of steps.
        room = self.before + self.size + self.after - self.reach
        most = min(max(self.reach - self.after - 1, 0), self.stride - 1)
        overhang = (room + most) // self.stride * self.stride - room
        overhang = overhang if most == self.stride - 1 else max_dim(overhang, 0)
        return dataclasses.replace(self, after=self.after + overhang, overhang=overhang)


@dataclasses.dataclass(frozen=True)
class Windows:
    """A window's walk over a batch of sequences, images or volumes, all called images here."""

    slides: tuple[Slide, ...]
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
        sizes = spatial_sizes(op, shape, channel_axis)
        slides = _slides(op, sizes, window, stride, padding, dilation)
        if ceil_mode:
            slides = [slide.rounded_up() for slide in slides]
        if any(slide.steps < 1 for slide in slides):
            padded = tuple(s.before + s.size + s.after - s.overhang for s in slides)
            raise ValueError(
                f"{op}: the window must fit in the padded {_noun(shape)} of size {padded}, "
                f"got {tuple(s.reach for s in slides)}"
            )
        return cls(tuple(slides), 1 if channel_axis == 1 else len(shape) - 1)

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
        steps = spatial_sizes(op, shape, channel_axis)
        if len(steps) == 1 and isinstance(padding, str) and padding not in ("SAME", "VALID"):
            raise ValueError(
                f'{op}: padding must be an int, (before, after), "SAME" or "VALID", got '
                f"{padding!r}; for a causal result, cut from its end only, with padding=(0, n)"
            )
        strides = per_axis(op, "stride", stride, 1, len(steps))
        extras = per_axis(op, "output_padding", output_padding, 0, len(steps))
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
        return cls(tuple(slides), channel_axis)

    @property
    def rank(self) -> int:
        return len(self.slides) + 2

    @property
    def axes(self) -> tuple[int, ...]:
        """The images' spatial axes."""
        return spatial_axes(self.rank, self.channel_axis)

    @property
    def cells(self) -> int:
        return math.prod(slide.window for slide in self.slides)

    @property
    def is_padded(self) -> bool:
        return any(slide.before or slide.after for slide in self.slides)

    def arranged(self, batch: Any, *spatial_and_channel: Any) -> tuple[Any, ...]:
        """Put one value per axis, given with the channel's last, in the order of the images'."""
        *spatial, channel = spatial_and_channel
        return (batch, channel, *spatial) if self.channel_axis == 1 else (batch, *spatial, channel)

    def input_shape(self, batch: int, channels: int) -> tuple[int, ...]:
        return self.arranged(batch, *(slide.size for slide in self.slides), channels)

    def output_shape(self, batch: int, channels: int) -> tuple[int, ...]:
        return self.arranged(batch, *(slide.steps for slide in self.slides), channels)

    def reduce(self, x: Array, start: Any, combine: Callable[[Array, Array], Array]) -> Array:
        """Combine the cells of each window in one `reduce_window`. The padding holds `start`."""
        return lax.reduce_window(x, np.array(start, x.dtype), combine, *self.walk)

    @property
    def walk(self) -> tuple[Any, Any, Any]:
        """The sizes, strides and padding that `lax.reduce_window` takes."""
        return (
            self.arranged(1, *(slide.window for slide in self.slides), 1),
            self.arranged(1, *(slide.stride for slide in self.slides), 1),
            self.arranged((0, 0), *((slide.before, slide.after) for slide in self.slides), (0, 0)),
        )

    def after_padding(self) -> "Windows":
        """Return the same walk over images that already have their padding."""
        slides = (
            Slide(s.before + s.size + s.after, s.window, s.stride, s.dilation, 0, 0)
            for s in self.slides
        )
        return Windows(tuple(slides), self.channel_axis)


def layouts(rank: int, channel_axis: int) -> tuple[str, str]:
    """Return the names of an image's axes and of its filter's, such as "NHWC" and "HWIO"."""
    spatial = "DHW"[2 - rank :]
    return (
        (f"NC{spatial}", f"OI{spatial}") if channel_axis == 1 else (f"N{spatial}C", f"{spatial}IO")
    )


def spatial_axes(rank: int, channel_axis: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(1, rank) if axis != channel_axis)


def image_channel_axis(
    op: str, name: str, shape: tuple[int, ...], channel_axis: int, rank: int | None = 4
) -> int:
    """Return the channel axis of a batch of images of this `rank`. `None` allows 3, 4 and 5."""
    if rank is not None:
        checks.has_rank(op, name, shape, rank)
    rank = len(shape)
    if rank - 2 not in _NOUNS:
        raise ValueError(
            f"{op}: {name} must have rank 3, 4 or 5, for a batch, channels and one to three "
            f"spatial axes, got shape {shape}"
        )
    if checks.integer(op, "channel_axis", channel_axis) not in (-1, rank - 1, 1, 1 - rank):
        raise ValueError(
            f"{op}: channel_axis must be -1 ({layouts(rank, -1)[0]}) or 1 "
            f"({layouts(rank, 1)[0]}), got {channel_axis}"
        )
    return channel_axis % rank


def spatial_sizes(op: str, shape: tuple[int, ...], channel_axis: int) -> tuple[int, ...]:
    sizes = shape[2:] if channel_axis == 1 else shape[1:-1]
    if 0 in sizes:
        raise ValueError(f"{op}: the {_noun(shape)} must not be empty, got shape {shape}")
    return sizes


def _noun(shape: tuple[int, ...]) -> str:
    return _NOUNS[len(shape) - 2]


def _slides(
    op: str, sizes: Sequence[int], window: Pair, stride: Pair, padding: Padding, dilation: Pair
) -> list[Slide]:
    options = {"window": window, "stride": stride, "dilation": dilation}
    windows, strides, dilations = (
        per_axis(op, name, value, 1, len(sizes)) for name, value in options.items()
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
            return [[checks.integer(op, "padding", side, 0) for side in pad] for pad in pads]
    elif padding in ("SAME", "VALID"):
        return lax.padtype_to_pads(sizes, reaches, strides, padding)
    elif padding == "CAUSAL" and is_sequence:
        return [(reaches[0] - 1, 0)]
    if is_sequence:
        raise ValueError(
            f'{op}: padding must be an int, (before, after), "SAME", "VALID" or "CAUSAL", '
            f"got {padding!r}"
        )
    if len(sizes) == 3:
        raise ValueError(
            f'{op}: padding must be an int, a triple, "SAME" or "VALID", got {padding!r}; '
            "a triple has an int or (before, after) for each of the depth, height and width"
        )
    raise ValueError(
        f'{op}: padding must be an int, a pair, "SAME" or "VALID", got {padding!r}; '
        "a pair has an int or (before, after) for the height, and the same for the width"
    )


def _listed(value: Any, count: int) -> list[Any]:
    """Return a sequence's items, or `count` copies of anything else."""
    return list(value) if getattr(value, "ndim", isinstance(value, Sequence)) else [value] * count


def per_axis(
    op: str, name: str, value: Any, minimum: int, axes: int, *, symbolic: bool = False
) -> list[Any]:
    values = _listed(value, axes)
    if len(values) != axes:
        raise ValueError(f"{op}: {name} must be {_PER_AXIS[axes]}, got {value!r}")
    return [
        v if symbolic and is_symbolic_dim(v) else checks.integer(op, name, v, minimum)
        for v in values
    ]
