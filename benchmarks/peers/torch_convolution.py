"""The convolution table's layers, and networks of them, in PyTorch with the same memory layout."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.convolution_table import MEMBERS, Layer
from benchmarks.networks import Network
from benchmarks.workloads import Shape


def _draw(layer: Layer, dtype: str, *shape: int) -> Any:
    tensor = torch.randn(shape).to(getattr(torch, dtype))
    if layer.axes == 1 or layer.channels_first:  # PyTorch has no channels-last sequences.
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _filter_shape(layer: Layer) -> Shape:
    return layer._replace(channels_first=True, inside="").types("float32")[1].shape


def _walk(layer: Layer) -> tuple[Any, ...]:
    """Return the arguments of `torch.convolution` that follow the bias."""
    return (
        layer.each_axis(layer.stride),
        layer.padding,
        layer.each_axis(layer.dilation),
        layer.transposed,
        layer.output_padding if layer.transposed else layer.each_axis(0),
        layer.groups,
    )


def passes(layer: Layer, dtype: str) -> dict[str, Callable[[], Any]]:
    """Return calls for the value and for each gradient. A stack or a scan is a Python loop."""
    (batch, *pixels, inputs), walk = layer.x, _walk(layer)
    draw = functools.partial(_draw, layer, dtype)
    w = draw(*_filter_shape(layer))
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


@dataclasses.dataclass
class _InPyTorch:
    next_weight: Callable[[Callable[[], Any]], Any]

    def conv(self, x: Any, outputs: int, window: int, **options: Any) -> Any:
        layer = Layer((x.shape[0], *x.shape[2:], x.shape[1]), outputs, window, **options)
        shape = _filter_shape(layer)
        w = self.next_weight(lambda: _draw(layer, "float32", *shape) / math.prod(shape[1:]) ** 0.5)
        return torch.convolution(x, w, None, *_walk(layer))

    def instance_norm_relu(self, x: Any) -> Any:
        scale, bias = (self.next_weight(lambda: torch.randn(x.shape[1])) for _ in range(2))
        # Unlike `instance_norm`, this keeps the channels last, which is faster.
        return torch.relu_(torch.group_norm(x, x.shape[1], scale, bias))

    def leaky_relu(self, x: Any) -> Any:
        return torch.nn.functional.leaky_relu(x)

    def join(self, a: Any, b: Any) -> Any:
        return torch.cat([a, b], 1)


def training_step(network: Network, shape: Shape) -> Callable[[], Any]:
    weights = []

    def keep(draw: Callable[[], Any]) -> Any:
        weights.append(draw().requires_grad_())
        return weights[-1]

    x = _draw(Layer(shape, 1, 1), "float32", shape[0], shape[-1], *shape[1:-1])
    network(_InPyTorch(keep), x)
    optimizer = torch.optim.SGD(weights, 1e-4, momentum=0.9)

    def step() -> None:
        remaining = iter(weights)
        optimizer.zero_grad()
        network(_InPyTorch(lambda _: next(remaining)), x).square().mean().backward()
        optimizer.step()

    return step
