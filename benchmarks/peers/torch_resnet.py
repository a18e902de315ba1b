"""A ResNet-50 training step under `torch.compile`, set up as PyTorch's tuning guide suggests."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _unit(inputs: int, outputs: int, window: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *_unit(inputs, width, 1),
            nn.ReLU(),
            *_unit(width, width, 3, stride),
            nn.ReLU(),
            *_unit(width, 4 * width, 1),
        )
        projection = [] if inputs == 4 * width else _unit(inputs, 4 * width, 1, stride)
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Any) -> Any:
        return functional.relu(self.path(x) + self.shortcut(x))


def resnet50(depths: Sequence[int]) -> Any:
    layers, inputs = [*_unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(inputs, 64 << stage, 2 if stage and not block else 1))
            inputs = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def compiled_step(
    depths: Sequence[int], batch: int, side: int, device: str, dtype: str = "bfloat16"
) -> Callable[[], Any]:
    """Return a call that trains float32 weights in `dtype`, channels last, as the JAX steps do."""
    half = getattr(torch, dtype)
    torch.backends.cudnn.benchmark = True
    model = resnet50(depths).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)
    images = torch.randn(batch, side, side, 3, device=device).to(half).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (batch,), device=device)

    @torch.compile(dynamic=False)
    def loss_of(images: Any, labels: Any) -> Any:
        with torch.autocast(device, half):
            return functional.cross_entropy(model(images), labels)

    def step() -> Any:
        optimizer.zero_grad()
        loss = loss_of(images, labels)
        loss.backward()
        optimizer.step()
        return loss

    return step
