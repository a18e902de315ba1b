"""Whole training steps: unchanged Flax models with and without `accelerate`, and jaxops' own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jaxops
from benchmarks import workloads
from benchmarks.card.row import Decision, JaxProgram, Row, Setup, Target, TorchProgram
from benchmarks.peers import flax_convnext, flax_peer, flax_vit
from benchmarks.workloads import Function, Work
from jaxops._kernels import recorded
from jaxops._ops.normalization.folding.conditions import fold_name

Network = Callable[[], tuple[Function, Function]]
"""Returns `init` and `apply`."""


def _step(network: Network, setup: Setup, side: int, wrap: Function | None = None) -> Work:
    init, apply = network()
    batch = 2 if setup.toy else setup.batch
    return workloads.step_work(init, wrap(apply) if wrap else apply, batch, side, setup.dtype)


def _torch_resnet(depths: tuple[int, ...], setup: Setup, side: int) -> Any:
    from benchmarks.peers import torch_resnet

    batch = 2 if setup.toy else setup.batch
    return torch_resnet.compiled_step(depths, batch, side, setup.torch_device, setup.dtype)


def _accelerated(
    name: str, network: Network, setup: Setup, side: int, speed: float, *defaults: str
) -> Row:
    """The target is for the best default, which `autotune` would pick."""
    usual = "auto" if recorded.is_recorded(recorded.default_device().device_kind) else "xla"
    ours = tuple(dict.fromkeys([usual, *defaults]))
    step = functools.partial(_step, network, setup, side)
    rivals = {"Flax": JaxProgram(step)}
    rivals |= {n: JaxProgram(functools.partial(step, jaxops.accelerate), n) for n in ours}
    targets = (Target(ours, ("Flax",), speed), Target((usual,), ("Flax",), 1.0))
    return Row(name, rivals, targets, heavy=True)


def unchanged_models(setup: Setup) -> Iterator[Row]:
    """A training step of an unchanged Flax model, and under `accelerate` with each default."""
    depths, side = ((1,), 32) if setup.toy else ((3, 4, 6, 3), 224)
    resnet = functools.partial(flax_peer.resnet50, depths)
    row = _accelerated("ResNet-50", resnet, setup, side, 1.4, "xla", "xla-unfolded", "pallas")
    torch = TorchProgram(functools.partial(_torch_resnet, depths, setup, side))
    (best, *_), (usual, *_) = row.targets
    more = (Target(best, ("torch.compile",), 1.0), Target(usual, ("xla-unfolded",), 1.0))
    # A whole step that is slower folded turns the fold off, up to the size of its largest layer.
    decides = Decision(fold_name(True), 2 * setup.batch * 56 * 56 * 256, "xla", "xla-unfolded")
    rivals = {**row.rivals, "torch.compile": torch}
    yield row._replace(rivals=rivals, targets=row.targets + more, decides=decides)

    convnext = functools.partial(flax_convnext.convnext_tiny, (1,) if setup.toy else (3, 3, 9, 3))
    yield _accelerated("ConvNeXt-tiny", convnext, setup, side, 1.25, "xla", "pallas-large")
    vit = functools.partial(flax_vit.vit_b, 1 if setup.toy else 12)
    yield _accelerated("ViT-B", vit, setup, 224, 1.1, "xla", "pallas-large")


def built_in_models(setup: Setup) -> Iterator[Row]:
    """A training step of jaxops' own model, under each default."""
    depths, side = ((1,), 32) if setup.toy else ((3, 4, 6, 3), 224)
    step = functools.partial(_step, lambda: workloads.resnet50(None, depths), setup, side)
    yield Row("ResNet-50", {name: JaxProgram(step, name) for name in ("xla", "pallas")}, heavy=True)
