"""A layer of the convolution table in PyTorch, with the same layout in memory."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.convolution_table import MEMBERS, Layer


def passes(layer: Layer, dtype: str) -> dict[str, Callable[[], Any]]:
    """Return calls for the value and for each gradient. A stack or a scan is a Python loop."""
    (batch, *pixels, inputs), window = layer.x, layer.each_axis(layer.window)
    wide, narrow = (inputs, layer.outputs) if layer.transposed else (layer.outputs, inputs)
    # PyTorch has channels last only for images and volumes.
    is_last = layer.axes > 1 and not layer.channels_first

    def draw(*shape: int) -> Any:
        tensor = torch.randn(shape).to(getattr(torch, dtype))
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else tensor

    walk = (
        layer.each_axis(layer.stride),
        layer.padding,
        layer.each_axis(layer.dilation),
        layer.transposed,
        layer.output_padding if layer.transposed else layer.each_axis(0),
        layer.groups,
    )
    w = draw(wide, narrow // layer.groups, *window)
    count = MEMBERS if layer.inside in ("ensemble", "scan") else 1
    xs = [draw(batch, inputs, *pixels) for _ in range(count)]
    gs = [draw(*torch.convolution(xs[0], w, None, *walk).shape) for _ in xs]

    def gradient(index: int) -> Callable[[], Any]:
        backward, wanted = torch.ops.aten.convolution_backward, [i == index for i in range(3)]
        return lambda: [
            backward(g, x, w, None, *walk, wanted)[index] for g, x in zip(gs, xs, strict=True)
        ]

    return {
        "value": lambda: [torch.convolution(x, w, None, *walk) for x in xs],
        "input": gradient(0),
        "filter": gradient(1),
    }
