"""Count the bytes that each op and a ResNet-50 step move, compiled for an H100. Needs no GPU.

python -m benchmarks.bytes_moved
"""

import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import flax_peer, offline, timing, traffic, workloads
from benchmarks.workloads import Shape, Work

SHAPES = [(256, 56, 56, 64), (256, 7, 7, 2048), (250, 55, 55, 96), (25_001, 1000)]


class StepCost(NamedTuple):
    moved: int
    scratch: int
    compile_seconds: float


def passes(work: Work) -> float:
    """Return the bytes read and written over the size of x in bfloat16."""
    compiled = offline.compile_for("h100", work.function, *work.args)
    return traffic.traffic(compiled) / (2 * math.prod(work.args[0].shape))


def op_works(shape: Shape) -> dict[str, dict[str, Work]]:
    """Return each kind of work for the peer and for both implementations."""

    def row(peer: Work, make: Any, *options: Any) -> dict[str, Work]:
        return {"peer": peer} | {
            i: make(shape, jnp.bfloat16, i, *options) for i in ("xla", "pallas")
        }

    works = {
        name: row(
            flax_peer.batch_norm(shape, jnp.bfloat16, residual), workloads.batch_norm, residual
        )
        for name, residual in [("batch norm + ReLU", False), ("batch norm + add + ReLU", True)]
    }
    for name in ("relu", "hard_tanh", "tanh"):
        peer = workloads.jax_bias_activation(shape, jnp.bfloat16, name)
        works[f"bias + {name}"] = row(peer, workloads.bias_activation, name)
    peer = workloads.jax_scale_factor(shape, jnp.bfloat16)
    return works | {"scale factor, forward": row(peer, workloads.scale_factor)}


def resnet50_step(name: str) -> StepCost:
    work = workloads.step_work(
        *(flax_peer.resnet50() if name == "flax" else workloads.resnet50(name))
    )
    jax.clear_caches()
    start = time.perf_counter()
    compiled = offline.compile_for("h100", work.function, *work.args)
    seconds = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    return StepCost(traffic.traffic(compiled), memory.temp_size_in_bytes, seconds)


def main() -> None:
    offline.devices("h100")
    print(f"JAX {jax.__version__}. Counts from compiled programs, not timings.")
    timing.print_table(
        ["passes", "shape", "peer", "xla", "pallas"],
        (
            [name, shape, *(f"{passes(work):.2f}" for work in works.values())]
            for shape in SHAPES
            for name, works in op_works(shape).items()
        ),
    )
    costs = {name: resnet50_step(name) for name in ("flax", "xla", "pallas")}
    timing.print_table(
        ["ResNet-50 step", "GB moved", "GB of scratch", "seconds to compile"],
        (
            [n, f"{c.moved / 1e9:.1f}", f"{c.scratch / 1e9:.2f}", f"{c.compile_seconds:.0f}"]
            for n, c in costs.items()
        ),
    )


if __name__ == "__main__":
    main()
