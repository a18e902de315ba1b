"""Count what a whole network costs, compiled for a GPU, beside Flax. Needs no GPU.

python -m benchmarks.steps [h100|t4]
"""

import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxops
from benchmarks import flax_mobilenet, flax_peer, offline, timing, traffic, workloads
from benchmarks.flops import flops
from benchmarks.workloads import Work

# A network, what is run, and the implementations to put beside Flax.
JOBS: dict[str, list[tuple[str, str, tuple[str, ...]]]] = {
    "h100": [
        ("ResNet-50", "training", ("xla", "pallas", "xla-unfolded")),
        ("ResNet-50", "frozen statistics", ("xla",)),
        ("ResNet-50", "inference", ("xla",)),
        ("MobileNetV2", "training", ("xla", "pallas")),
    ],
    "t4": [("ResNet-50", "training", ("xla", "pallas", "xla-unfolded"))],
}


class Cost(NamedTuple):
    moved: int
    scratch: int
    launches: int
    flops: int
    compile_seconds: float


def work_of(network: str, job: str, peer: bool, dtype: Any) -> Work:
    training = job == "training"
    if peer:
        init, apply = (
            flax_peer.resnet50(training=training)
            if network == "ResNet-50"
            else flax_mobilenet.mobilenet_v2()
        )
    else:
        make = jaxops.nn.resnet50 if network == "ResNet-50" else jaxops.nn.mobilenet_v2

        def init(key: jax.Array) -> Any:
            model = make(key)
            return model, model.init_state()

        def apply(model: jaxops.nn.Layer, state: Any, images: jax.Array) -> Any:
            return model(images, state, training=training)

    step, (params, state, moments, images, labels) = workloads.step_work(init, apply)
    images = images.update(dtype=dtype)
    if job == "inference":
        return Work(lambda *args: apply(*args)[0], (params, state, images))
    return Work(step, (params, state, moments, images, labels))


def cost(card: str, network: str, job: str, implementation: str, **options: Any) -> Cost:
    """Compile for a batch of 256, in bfloat16 or, for a T4, which lacks that, in float16."""
    peer = implementation == "flax"
    work = work_of(network, job, peer, jnp.float16 if card == "t4" else jnp.bfloat16)
    jax.clear_caches()
    start = time.perf_counter()
    with jaxops.default_implementation("xla" if peer else implementation):
        compiled = offline.compile_for(card, work.function, *work.args, **options)
    seconds = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    launches = len(traffic.launches(compiled))
    moved = traffic.traffic(compiled)
    return Cost(moved, memory.temp_size_in_bytes, launches, flops(compiled), seconds)


def _cells(own: Cost, flax: Cost) -> list[str]:
    units = (1e9, 1e9, 1, 1e12, 1)
    return [
        f"{value / unit:.{2 if unit > 1 else 0}f}"
        + ("" if own is flax else f" ({value / peer:.2f})")
        for value, peer, unit in zip(own, flax, units, strict=True)
    ]


def main(card: str = "h100") -> None:
    offline.devices(card)
    print(
        f"JAX {jax.__version__}, {card}. Only the last column is a time. In brackets: over Flax's."
    )
    rows = []
    for network, job, implementations in JOBS[card]:
        costs = {name: cost(card, network, job, name) for name in ("flax", *implementations)}
        rows += [[f"{network}, {job}", n, *_cells(c, costs["flax"])] for n, c in costs.items()]
    columns = ["GB moved", "GB of scratch", "launches", "TFLOP", "seconds to compile"]
    timing.print_table(["", "", *columns], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
