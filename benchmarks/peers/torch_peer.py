"""The same work in PyTorch, with channels-last tensors."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers import timm_onnx
from benchmarks.workloads import Shape


def _images(shape: Shape, **options: Any) -> Any:
    return torch.randn(shape, **options).permute(0, 3, 1, 2)


def wait(_: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def warmed_up(call: Callable[[], Any]) -> Callable[[], Any]:
    """Run `call` once, which is when PyTorch compiles, and give its scratch memory back."""
    wait(call())
    torch.cuda.empty_cache()
    return call


def as_one_graph(calls: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    """Return a call that starts all of `calls` with no Python between their launches."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        wait([call() for call in calls])
    with torch.cuda.graph(graph, stream=stream):
        results = [call() for call in calls]
    # The graph reads and writes the memory of these, so the call keeps them alive.
    return lambda kept=(calls, results): graph.replay()  # type: ignore[misc]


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


def timm_step(name: str, shape: Shape, dtype: str = "float32") -> Callable[[], Any]:
    import timm

    return _training_step(timm.create_model(name), shape, autocast=dtype == "bfloat16")


def timm_in_onnx_runtime(name: str, images: np.ndarray) -> Callable[[], Any]:
    """Return a call that predicts with timm's model, exported with its own layout."""
    import onnxruntime

    x = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("batch", len(x))  # JAX, too, knows the size.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # During a rival's turn.
    with tempfile.TemporaryDirectory() as folder:
        path = timm_onnx.export(name, folder, x.shape[1:], pretrained=False)
        session = onnxruntime.InferenceSession(path, options)
    feeds = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feeds)


def _training_step(model: Any, shape: Shape, autocast: bool = False) -> Callable[[], Any]:
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images, labels = _images(shape), torch.randint(10, shape[:1])

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step
