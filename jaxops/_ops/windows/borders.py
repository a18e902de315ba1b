"""Padding that repeats the image's own pixels, for a convolution's `padding_mode`."""

import functools
from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxops._core.autodiff.rule import differentiable
from jaxops._core.dtypes import widen
from jaxops._ops.windows.convolving import Convolution
from jaxops._ops.windows.geometry import Windows

PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
"""What a convolution's padding holds: zeros, a mirror image, the edge pixel, or the far side."""


def checked_mode(op: str, mode: PaddingMode) -> PaddingMode:
    if not isinstance(mode, str) or mode not in get_args(PaddingMode):
        raise ValueError(
            f'{op}: padding_mode must be "zeros", "reflect", "replicate" or "circular", '
            f"got {mode!r}"
        )
    return mode


def padded(op: str, x: Array, conv: Convolution, mode: PaddingMode) -> tuple[Array, Convolution]:
    """Return x with any padding that is not zeros, and the convolution that is then left to do."""
    pads = [(slide.before, slide.after, 0) for slide in conv.windows.slides]
    if checked_mode(op, mode) == "zeros" and any(is_symbolic_dim(after) for _, after, _ in pads):
        # "SAME" on a symbolic size, which lax's convolution does not take.
        sides = conv.windows.arranged((0, 0, 0), *pads, (0, 0, 0))
        return lax.pad(x, jnp.zeros((), x.dtype), sides), conv.after_padding()
    if mode == "zeros" or not conv.windows.is_padded:
        return x, conv
    for slide in conv.windows.slides:
        most = slide.size - (mode == "reflect")
        if (
            mode != "replicate"
            and not is_symbolic_dim(most)
            and max(slide.before, slide.after) > most
        ):
            raise ValueError(
                f"{op}: padding must be at most {most} with padding_mode={mode!r} on an axis of "
                f"size {slide.size}, got {(slide.before, slide.after)}"
            )
    return _PADS[mode](x, windows=conv.windows, mode=mode), conv.after_padding()


def _source(mode: PaddingMode, size: int, width: int, *, in_front: bool) -> tuple[int, int]:
    """Return where the pixels that fill a border of `width` start and stop."""
    count, skipped = 1 if mode == "replicate" else width, int(mode == "reflect")
    start = skipped if in_front != (mode == "circular") else size - skipped - count
    return start, start + count


def _pad(x: Array, *, windows: Windows, mode: PaddingMode) -> Array:
    def border(x: Array, axis: int, width: int, in_front: bool) -> list[Array]:
        if not width:
            return []
        start, stop = _source(mode, x.shape[axis], width, in_front=in_front)
        pixels = lax.slice_in_dim(x, start, stop, axis=axis)
        if mode == "replicate":
            return [jnp.broadcast_to(pixels, (*x.shape[:axis], width, *x.shape[axis + 1 :]))]
        return [lax.rev(pixels, [axis]) if mode == "reflect" else pixels]

    for axis, slide in zip(windows.axes, windows.slides, strict=True):
        front, back = border(x, axis, slide.before, True), border(x, axis, slide.after, False)
        x = lax.concatenate([*front, x, *back], axis)
    return x


def _pad_backward(_: Any, g: Array, *, windows: Windows, mode: PaddingMode) -> tuple[Array]:
    """Add each border's gradient to the pixels that it was copied from."""
    g = widen(g)
    for axis, slide in zip(windows.axes, windows.slides, strict=True):
        part, end = functools.partial(lax.slice_in_dim, g, axis=axis), slide.before + slide.size
        g = part(slide.before, end)
        for at, width, in_front in ((0, slide.before, True), (end, slide.after, False)):
            if not width:
                continue
            border = part(at, at + width)
            if mode == "replicate":
                border = border.sum(axis, keepdims=True)
            elif mode == "reflect":
                border = lax.rev(border, [axis])
            start, stop = _source(mode, slide.size, width, in_front=in_front)
            pads = [(0, 0, 0)] * g.ndim
            pads[axis] = (start, slide.size - stop, 0)
            g += lax.pad(border, jnp.zeros((), g.dtype), pads)
    return (g,)


_PADS = {
    mode: differentiable(_pad, _pad_backward, name=f"{mode}_pad")
    for mode in ("reflect", "replicate", "circular")
}
