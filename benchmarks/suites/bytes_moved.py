"""Count the bytes that each op moves, compiled for an H100. Needs no GPU.

python -m benchmarks bytes_moved
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import workloads
from benchmarks.measuring import offline, timing, traffic
from benchmarks.measuring.narrow import narrow_bytes
from benchmarks.peers import flax_peer
from benchmarks.workloads import Shape, Work

SHAPES = [
    (256, 56, 56, 64),
    (256, 14, 14, 256),
    (256, 7, 7, 2048),
    (250, 55, 55, 96),
    (25_001, 1000),
]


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


def narrow_launches(name: str) -> dict[Shape, float]:
    """Return `narrow_bytes` of batch norm + ReLU at each of ResNet-50's shapes, for 128 images."""
    shapes = [(128, side, side, channels) for side, channels in workloads.RESNET50_NORMS]
    return {
        shape: narrow_bytes(
            flax_peer.batch_norm(shape, jnp.bfloat16)
            if name == "flax"
            else workloads.batch_norm(shape, jnp.bfloat16, name)
        )
        for shape in shapes
    }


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
    narrow = [narrow_launches(name) for name in ("flax", "xla", "pallas")]
    timing.print_table(
        ["KB that one block reads in narrow launches", "flax", "xla", "pallas"],
        ([shape, *(f"{column[shape] / 1e3:.0f}" for column in narrow)] for shape in narrow[0]),
    )
