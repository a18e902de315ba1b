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
from benchmarks.measuring import offline, timing, traffic
from benchmarks.pool_table import POOLS

Function = Callable[..., Any]


class Case(NamedTuple):
    plain: Function
    op: Function
    shapes: tuple[tuple[int, ...], ...]
    """The first is split over the cards along its first axis, and the others are replicated."""


class Count(NamedTuple):
    moved: int
    launches: int
    scratch: int


def cases() -> dict[str, Case]:
    return {name: Case(pool.plain(), pool.op(), (pool.x,)) for name, pool in POOLS.items()}


def counts(case: Case, cards: int, dtype: str, backward: bool) -> dict[str, Count]:
    """Count what each card does, with the case's batch on each. A loop raises `ValueError`."""
    mesh = jax.sharding.Mesh(np.array(offline.devices("h100", cards)), ("data",))
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))
    (batch, *image), *others = case.shapes
    args = [jax.ShapeDtypeStruct((cards * batch, *image), dtype, sharding=split)]
    args += [jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for shape in others]
    if backward:
        args.insert(0, offline.placed(jax.eval_shape(case.plain, *args), split))
    functions = {"plain": case.plain, "op": case.op, "accelerate": jaxops.accelerate(case.plain)}
    found = {}
    for name, function in functions.items():
        function = workloads.forward_and_backward(function) if backward else function
        compiled = jax.jit(function).lower(*args).compile(offline.OPTIONS | offline.ONLY_TO_COUNT)
        memory: Any = compiled.memory_analysis()
        launches = len(traffic.launches(compiled))
        found[name] = Count(traffic.traffic(compiled), launches, memory.temp_size_in_bytes)
    return found


def rows(pattern: str, cards: int, dtype: str) -> Iterator[list[str]]:
    for name, case in cases().items():
        if re.search(pattern, name):
            cells = [name]
            for backward in (False, True):
                plain, *ours = counts(case, cards, dtype, backward).values()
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
    ways = ["op", "accelerate"]
    header = [args.dtype, *ways, *(f"{way}, with gradients" for way in ways)]
    timing.print_table(header, rows(args.pattern, args.cards, args.dtype))
