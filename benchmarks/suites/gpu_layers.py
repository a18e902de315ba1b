"""Count the bytes and launches of single layers on H100s, beside plain `lax`. Needs no GPU.

python -m benchmarks gpu_layers [--cards 8] [--dtype float32] [PATTERN]
"""

import argparse
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxops
from benchmarks import workloads
from benchmarks.convolution_table import HELD_OUT, TUNED, Layer
from benchmarks.measuring import offline, timing, traffic
from benchmarks.pool_table import POOLS, Pool

# A scan would only repeat a layer's count.
LAYERS: dict[str, Layer | Pool] = {
    name: layer._replace(inside="") if layer.inside == "scan" else layer
    for name, layer in (TUNED | HELD_OUT).items()
}
LAYERS |= POOLS

WAYS: dict[str, Callable[[Layer | Pool], Callable[..., Any]]] = {
    "plain": lambda layer: layer.plain(),
    "op": lambda layer: layer.op(),
    "accelerate": lambda layer: jaxops.accelerate(layer.plain()),
}


class Count(NamedTuple):
    moved: int
    launches: int
    cudnn_calls: int


def count(layer: Layer | Pool, way: str, cards: int, dtype: str, backward: bool) -> Count:
    """Count what each card does, with the layer's batch on each."""
    mesh = jax.sharding.Mesh(np.array(offline.devices("h100", cards)), ("data",))
    batch, *image = layer.x
    layer = layer._replace(x=(cards * batch, *image))
    x, *filters = layer.types(dtype)
    split = jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - len(layer.x)), "data"))
    args = [offline.placed(x, split), *offline.placed(filters, jax.NamedSharding(mesh, jax.P()))]
    function = WAYS[way](layer)
    if backward:
        args.insert(0, offline.placed(jax.eval_shape(layer.plain(), x, *filters), split))
        function = workloads.forward_and_backward(function)
    compiled = jax.jit(function).lower(*args).compile(offline.OPTIONS | offline.ONLY_TO_COUNT)
    launches = traffic.launches(compiled)
    moved = sum(launch.read + launch.written for launch in launches)
    return Count(moved, len(launches), sum("cudnn" in launch.kind for launch in launches))


def rows(pattern: str, cards: int, dtype: str) -> Iterator[list[str]]:
    for name, layer in LAYERS.items():
        if re.search(pattern, name):
            cells = [name]
            for backward in (False, True):
                plain, *ours = (count(layer, way, cards, dtype, backward) for way in WAYS)
                cells += [
                    f"{own.moved / plain.moved:.2f}, {own.launches} for {plain.launches}"
                    for own in ours
                ]
            yield cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()
    offline.devices("h100")
    print(f"JAX {jax.__version__}. Counts, not times: bytes over plain lax's, and launches.")
    ways = list(WAYS)[1:]
    header = [args.dtype, *ways, *(f"{way}, with gradients" for way in ways)]
    timing.print_table(header, rows(args.pattern, args.cards, args.dtype))
