"""Time convolutions from real networks on a CPU, beside PyTorch and plain JAX. Needs PyTorch.

python -m benchmarks convolutions [PATTERN] [--dtype bfloat16] [--peer plain] [--page-faults]

A cell is the peer's time over jaxops', for the value, the input's gradient and the filter's.
"""

import argparse
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks import workloads
from benchmarks.convolution_table import HELD_OUT, TUNED, Convolve, Layer
from benchmarks.measuring import timing
from benchmarks.peers import torch_convolution
from benchmarks.workloads import Function, Work

PASSES = ("value", "input", "filter")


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


def speeds(layer: Layer, dtype: str, peer: str) -> tuple[float, dict[str, float]]:
    """Return jaxops' seconds for the three passes, and its speeds over the peer."""
    types = layer.types(dtype)
    args = workloads.random_arguments((jax.eval_shape(layer.op(), *types), *types))

    def call(convolve: Convolve, name: str) -> Callable[[], Any]:
        return timing.runner(Work(programs(convolve)[name], args), args)

    names = PASSES if peer == "PyTorch" else (*PASSES, "penalty")
    if peer == "PyTorch":
        rivals = torch_convolution.passes(layer, dtype)
    else:
        rivals = {name: call(layer.plain(), name) for name in names}
    ours, theirs = {}, {}
    for name in names:
        ours[name], theirs[name] = map(timing.alone, (call(layer.op(), name), rivals[name]))
    own, other = (sum(seconds[name] for name in PASSES) for seconds in (ours, theirs))
    accelerated = timing.alone(call(jaxops.accelerate(layer.plain()), "together"))
    each = {name: theirs[name] / ours[name] for name in names}
    return own, each | {"all three": other / own, "through accelerate": other / accelerated}


def rows(layers: dict[str, Layer], dtype: str, peer: str) -> Iterator[list[str]]:
    table = []
    for name, layer in layers.items():
        seconds, row = speeds(layer, dtype, peer)
        table.append(list(row.values()))
        yield [name, f"{1e3 * seconds:.1f}", *(f"{speed:.2f}" for speed in table[-1])]
    summaries: dict[str, Any] = {"worst": min, "geometric mean": statistics.geometric_mean}
    for name, summary in summaries.items():
        yield [name, "", *(f"{summary(column):.2f}" for column in zip(*table, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--peer", default="PyTorch", choices=["PyTorch", "plain"])
    parser.add_argument("--page-faults", action="store_true", help="leave the allocator as it is")
    args = parser.parse_args()
    if not args.page_faults:
        jaxops.keep_freed_memory()
    print(f"{timing.processor()}, JAX {jax.__version__}, {args.dtype}, over {args.peer}")
    columns = [*PASSES, *["penalty"] * (args.peer == "plain"), "all three", "through accelerate"]
    for title, table in {"tuned": TUNED, "held out": HELD_OUT}.items():
        layers = {name: layer for name, layer in table.items() if re.search(args.pattern, name)}
        if layers:
            timing.print_table([title, "jaxops, ms", *columns], rows(layers, args.dtype, args.peer))
