"""The norms in PyTorch, with the arguments of those in `workloads`."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.nn import functional

from benchmarks.workloads import GROUPS, NORM_EPS, Function, Work


def _layer_norm(x: Any, scale: Any, bias: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:], scale, bias, NORM_EPS)


def _group_norm(x: Any, scale: Any, bias: Any, groups: int = GROUPS) -> Any:
    return functional.group_norm(x.movedim(-1, 1), groups, scale, bias, NORM_EPS).movedim(1, -1)


def _add_and_layer_norm(x: Any, scale: Any, bias: Any, skip: Any) -> tuple[Any, Any]:
    total = x + skip
    return total, _layer_norm(total, scale, bias)


def _batch_norm_relu(x: Any, scale: Any, bias: Any, *residual: Any) -> Any:
    y = functional.batch_norm(x.movedim(-1, 1), None, None, scale, bias, training=True)
    return functional.relu(sum(residual, y.movedim(1, -1)))


NORMS: dict[str, Function] = {
    "batch norm + ReLU": _batch_norm_relu,
    "batch norm + add + ReLU": _batch_norm_relu,
    "layer norm": _layer_norm,
    "RMS norm": lambda x, scale: functional.rms_norm(x, x.shape[-1:], scale, NORM_EPS),
    "add + layer norm": _add_and_layer_norm,
    "group norm": _group_norm,
    "group norm + SiLU": lambda *arrays: functional.silu(_group_norm(*arrays)),
    # PyTorch's `instance_norm` would first copy x into its own layout.
    "instance norm": lambda x, scale, bias: _group_norm(x, scale, bias, x.shape[-1]),
}


def runner(name: str, work: Work, device: str, *, compiled: bool = False) -> Callable[[], Any]:
    """Return a call that does `work`, forward and backward, as `timing.runner` does.

    Every array has x's dtype, since PyTorch's fused norms need that.
    """
    function: Any = torch.compile(NORMS[name], dynamic=False) if compiled else NORMS[name]
    g_types, *types = work.args
    options = {"device": device, "dtype": getattr(torch, types[0].dtype.name)}
    g = [torch.randn(like.shape, **options) for like in jax.tree.leaves(g_types)]
    args = [torch.randn(like.shape, requires_grad=True, **options) for like in types]

    def call() -> Any:
        results = function(*args)
        return results, torch.autograd.grad(results, args, g)

    return call
