"""Time pools from real networks on a CPU, beside plain JAX or PyTorch.

python -m benchmarks pools [PATTERN] [--dtype bfloat16] [--peer PyTorch]

A cell is the peer's time over jaxops'.
"""

import argparse
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks import workloads
from benchmarks.measuring import timing
from benchmarks.pool_table import POOLS, Pool
from benchmarks.workloads import Function, Work

COLUMNS = {
    "plain": ("value", "with the gradient", "penalty"),
    "PyTorch": ("value", "with the gradient"),
}


def programs(pool: Function) -> dict[str, Function]:
    """Each takes an incoming gradient and x."""

    def penalty(x: Array) -> Array:
        return jnp.sum(jax.grad(lambda x: jnp.tanh(pool(x)).sum())(x) ** 2)

    return {
        "value": lambda g, x: pool(x),
        "with the gradient": workloads.forward_and_backward(pool),
        "penalty": lambda g, x: jax.grad(penalty)(x),
    }


def in_pytorch(pool: Pool, dtype: str, program: str) -> Callable[[], Any]:
    import torch

    axes = len(pool.x) - 2
    if (pool.kind, axes, dtype) == ("avg", 3, "bfloat16"):
        dtype = "float32"  # PyTorch has no such pool on a CPU.
    op = getattr(torch.nn.functional, f"{pool.kind}_pool{axes}d")
    x = np.random.default_rng(0).standard_normal(pool.x, np.float32)
    tensor = torch.from_numpy(x).to(getattr(torch, dtype)).movedim(pool.channel_axis, 1)

    def forward() -> Any:
        return op(tensor, pool.window, pool.stride, pool.padding)

    if program == "value":
        return forward
    g = torch.randn_like(forward())
    tensor.requires_grad_()
    return lambda: torch.autograd.grad(forward(), tensor, g)


def speeds(pool: Pool, dtype: str, peer: str) -> list[float]:
    """Return the op's speed in each column, and then the speeds through `accelerate`."""
    (x,) = pool.types(dtype)
    args = workloads.random_arguments((jax.eval_shape(pool.op(), x), x))

    ours: dict[str, Function] = {"op": pool.op(), "accelerate": jaxops.accelerate(pool.plain())}

    def call(way: str, program: str) -> Callable[[], Any]:
        if way == "PyTorch":
            return in_pytorch(pool, dtype, program)
        return timing.runner(Work(programs(ours.get(way, pool.plain()))[program], args), args)

    names = COLUMNS[peer]
    seconds = timing.fastest_in_rounds({(w, n): call(w, n) for n in names for w in (peer, *ours)})
    return [seconds[peer, name] / seconds[way, name] for way in ours for name in names]


def rows(pattern: str, dtype: str, peer: str) -> Iterator[list[str]]:
    table = []
    for name, pool in POOLS.items():
        if re.search(pattern, name):
            table.append(speeds(pool, dtype, peer))
            yield [name, *(f"{speed:.2f}" for speed in table[-1])]
    summaries: dict[str, Any] = {"worst": min, "geometric mean": statistics.geometric_mean}
    for name, summary in summaries.items():
        yield [name, *(f"{summary(column):.2f}" for column in zip(*table, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--peer", default="plain", choices=list(COLUMNS))
    args = parser.parse_args()
    jaxops.keep_freed_memory()
    print(f"{timing.processor()}, JAX {jax.__version__}, {args.dtype}, over {args.peer}")
    columns = COLUMNS[args.peer]
    header = ["pool", *columns, *(f"accelerate: {column}" for column in columns)]
    timing.print_table(header, rows(args.pattern, args.dtype, args.peer))
