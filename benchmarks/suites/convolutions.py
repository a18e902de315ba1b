"""Time convolutions from real networks on a CPU, beside PyTorch and plain JAX. Needs PyTorch.

python -m benchmarks convolutions [PATTERN] [--dtype bfloat16] [--page-faults]

A cell is the peer's time over jaxops', for the value, the input's gradient and the filter's.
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
from benchmarks.convolution_table import HELD_OUT, TUNED, Convolve, Layer
from benchmarks.measuring import timing
from benchmarks.peers import torch_convolution
from benchmarks.workloads import Function, Work

PASSES = ("value", "input", "filter")
COLUMNS = [
    *(f"{name}, over PyTorch" for name in (*PASSES, "all three", "all through accelerate")),
    *(f"{name}, over plain JAX" for name in (*PASSES, "penalty", "all three")),
]


def programs(convolve: Convolve) -> dict[str, Function]:
    """Each takes an incoming gradient, x and the filter."""

    def gradient(index: int) -> Function:
        return lambda g, x, w: jax.vjp(convolve, x, w)[1](g)[index]

    def penalty(w: Array, x: Array) -> Array:
        return jnp.sum(jax.grad(lambda x: jnp.tanh(convolve(x, w)).sum())(x) ** 2)

    return {
        "value": lambda g, x, w: convolve(x, w),
        "input": gradient(0),
        "filter": gradient(1),
        "together": workloads.forward_and_backward(convolve),
        "penalty": lambda g, x, w: jax.grad(penalty)(w, x),
    }


def speeds(layer: Layer, dtype: str) -> tuple[float, list[float]]:
    """Return jaxops' seconds for the three passes, and its speeds in the order of `COLUMNS`."""
    types, rng = layer.types(dtype), np.random.default_rng(0)
    likes = (jax.eval_shape(layer.op(), *types), *types)
    args = jax.device_put([rng.standard_normal(t.shape, np.float32).astype(dtype) for t in likes])

    def call(convolve: Convolve, name: str) -> Callable[[], Any]:
        return timing.runner(Work(programs(convolve)[name], args), args)

    in_pytorch = torch_convolution.passes(layer, dtype)
    calls = {("accelerate", ""): call(jaxops.accelerate(layer.plain()), "together")}
    for name in (*PASSES, "penalty"):
        calls["jaxops", name] = call(layer.op(), name)
        calls["plain", name] = call(layer.plain(), name)
        calls |= {("PyTorch", name): in_pytorch[name]} if name in PASSES else {}
    seconds = timing.fastest_in_rounds(calls)
    rivals = ("jaxops", "PyTorch", "plain")
    ours, theirs, plain = (sum(seconds[who, name] for name in PASSES) for who in rivals)
    return ours, [
        *(seconds["PyTorch", name] / seconds["jaxops", name] for name in PASSES),
        theirs / ours,
        theirs / seconds["accelerate", ""],
        *(seconds["plain", name] / seconds["jaxops", name] for name in (*PASSES, "penalty")),
        plain / ours,
    ]


def rows(layers: dict[str, Layer], dtype: str) -> Iterator[list[str]]:
    table = []
    for name, layer in layers.items():
        seconds, row = speeds(layer, dtype)
        table.append(row)
        yield [name, f"{1e3 * seconds:.1f}", *(f"{speed:.2f}" for speed in row)]
    summaries: dict[str, Any] = {"worst": min, "geometric mean": statistics.geometric_mean}
    for name, summary in summaries.items():
        yield [name, "", *(f"{summary(column):.2f}" for column in zip(*table, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--page-faults", action="store_true", help="leave the allocator as it is")
    args = parser.parse_args()
    if not args.page_faults:
        jaxops.keep_freed_memory()
    print(f"{timing.processor()}, JAX {jax.__version__}, {args.dtype}")
    for title, table in {"tuned": TUNED, "held out": HELD_OUT}.items():
        layers = {name: layer for name, layer in table.items() if re.search(args.pattern, name)}
        if layers:
            timing.print_table([title, "jaxops, ms", *COLUMNS], rows(layers, args.dtype))
