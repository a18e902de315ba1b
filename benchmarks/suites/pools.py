"""Time pools on a CPU, beside plain JAX and PyTorch. Needs PyTorch.

python -m benchmarks pools [--dtype bfloat16] [PATTERN]
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

import jaxops
from benchmarks import workloads
from benchmarks.measuring import timing
from benchmarks.pool_table import POOLS, Pool


def in_pytorch(pool: Pool, x: np.ndarray, dtype: str, backward: bool) -> Callable[[], Any]:
    axes = x.ndim - 2
    if (pool.kind, axes, dtype) == ("avg", 3, "bfloat16"):
        dtype = "float32"  # PyTorch has no such pool on a CPU.
    op = getattr(torch.nn.functional, f"{pool.kind}_pool{axes}d")
    tensor = torch.from_numpy(x).to(getattr(torch, dtype)).movedim(pool.channel_axis, 1)

    def forward() -> Any:
        return op(tensor, pool.window, pool.stride, pool.padding)

    if not backward:
        return forward
    g = torch.randn_like(forward())
    tensor.requires_grad_()
    return lambda: torch.autograd.grad(forward(), tensor, g)


def seconds(pool: Pool, dtype: str, backward: bool, repeats: int) -> dict[str, float]:
    x = np.random.default_rng(0).standard_normal(pool.x, np.float32)
    like = jax.ShapeDtypeStruct(pool.x, dtype)
    calls = {}
    for name, function in {"jaxops": pool.op(), "plain": pool.plain()}.items():
        work = workloads.Work(function, (like,))
        if backward:
            both = workloads.forward_and_backward(function)
            work = workloads.Work(both, (jax.eval_shape(function, like), like))
        calls[name] = timing.runner(work)
    calls["PyTorch"] = in_pytorch(pool, x, dtype, backward)
    return {name: once_warm(call, repeats) for name, call in calls.items()}


def once_warm(call: Callable[[], Any], repeats: int) -> float:
    """Time one rival alone, once the threads of the one before have stopped spinning."""
    start = time.perf_counter()
    while time.perf_counter() - start < 0.05:
        jax.block_until_ready(call())
    return timing.race({"": call}, repeats)[""]


def rows(pattern: str, dtype: str, repeats: int) -> Iterator[list[str]]:
    for name, pool in POOLS.items():
        if re.search(pattern, name):
            cells = [name]
            for backward in (False, True):
                own, *peers = seconds(pool, dtype, backward, repeats).values()
                cells += [f"{own * 1e3:.2f}", *(f"{peer / own:.2f}" for peer in peers)]
            yield cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    jaxops.keep_freed_memory()
    speeds = ["speed over plain JAX", "over PyTorch"]
    header = [args.dtype, "forward, ms", *speeds, "with the gradient, ms", *speeds]
    timing.print_table(header, rows(args.pattern, args.dtype, args.repeats))
