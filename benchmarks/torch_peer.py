"""The same work in PyTorch, with channels-last tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.timing import copies_to_defeat_cache, rotating
from benchmarks.workloads import Shape


def _images(shape: Shape, **options: Any) -> Any:
    return torch.randn(shape, **options).permute(0, 3, 1, 2)


def wait(_: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _batch_norm_relu(x: Any, mean: Any, var: Any, scale: Any, bias: Any) -> Any:
    return functional.relu(functional.batch_norm(x, mean, var, scale, bias, training=True))


def batch_norm(shape: Shape, device: str, compiled: bool) -> Callable[[], Any]:
    """Return a call that runs batch norm and ReLU, forward and backward, in half precision."""
    # PyTorch gives cuDNN float16 but not bfloat16. The bytes are the same.
    dtype = torch.bfloat16 if compiled else torch.float16
    function: Any = _batch_norm_relu
    if compiled:
        torch.compiler.reset()  # Past eight shapes, PyTorch would quietly stop compiling.
        function = torch.compile(function, dynamic=False)
    mean, var = torch.rand(2, shape[-1], device=device).unbind()
    scale, bias = (torch.randn(shape[-1], device=device, requires_grad=True) for _ in range(2))

    def call(x: Any, g: Any) -> Any:
        return torch.autograd.grad(function(x, mean, var, scale, bias), (x, scale, bias), g)

    def draw() -> tuple[Any, Any]:
        x, g = (_images(shape, device=device, dtype=dtype) for _ in range(2))
        return x.requires_grad_(), g

    first = draw()
    more = copies_to_defeat_cache(2 * first[0].nbytes) - 1
    return rotating(call, [first, *(draw() for _ in range(more))])


def small_network_step(
    stages: Sequence[tuple[int, bool]], hidden: int, shape: Shape
) -> Callable[[], Any]:
    _, side, _, inputs = shape
    layers: list[nn.Module] = []
    for channels, pooled in stages:
        conv = nn.Conv2d(inputs, channels, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(channels), nn.ReLU(), *[nn.MaxPool2d(2)] * pooled]
        inputs, side = channels, side // 2 if pooled else side
    head = [nn.Flatten(), nn.Linear(side * side * inputs, hidden), nn.ReLU(), nn.Linear(hidden, 10)]
    return _training_step(nn.Sequential(*layers, *head), shape)


class _Residual(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return x + super().forward(x)


def mobilenet_v2_step(stages: Sequence[Sequence[int]], shape: Shape) -> Callable[[], Any]:
    def unit(inputs: int, outputs: int, window: int, stride: int = 1, groups: int = 1) -> Any:
        conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)]

    layers, inputs = unit(3, 32, 3, 2), 32
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            width = expansion * inputs
            body = unit(inputs, width, 1) if expansion > 1 else []
            body += unit(width, width, 3, 1 if block else stride, groups=width)
            body += unit(width, outputs, 1)[:-1]
            layers.append((_Residual if block else nn.Sequential)(*body))
            inputs = outputs
    head = [*unit(inputs, 1280, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return _training_step(nn.Sequential(*layers, *head), shape)


def _training_step(model: Any, shape: Shape) -> Callable[[], Any]:
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images, labels = _images(shape), torch.randint(10, shape[:1])

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
