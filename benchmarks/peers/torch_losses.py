"""A head and its loss in PyTorch, forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def plain(x: Any, w: Any, labels: Any) -> Any:
    return functional.cross_entropy(functional.linear(x, w).float(), labels)


def chunked(x: Any, w: Any, labels: Any) -> Any:
    options = torch.nn.LinearCrossEntropyOptions()
    return functional.linear_cross_entropy(x, w, labels, options=options)


def runner(loss: Any, shape: tuple[int, int, int], dtype: str, device: str) -> Callable[[], Any]:
    """`shape` is the rows, the features and the classes."""
    rows, features, classes = shape
    options = {"device": device, "dtype": getattr(torch, dtype)}
    x = torch.randn(rows, features, **options).requires_grad_()
    w = (torch.randn(classes, features, **options) / features**0.5).requires_grad_()
    labels = torch.randint(classes, (rows,), device=device)
    return lambda: (value := loss(x, w, labels), torch.autograd.grad(value, (x, w)))
