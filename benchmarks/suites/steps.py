"""Count what a whole network costs, compiled for a GPU, beside Flax. Needs no GPU.

python -m benchmarks steps [h100|t4]
python -m benchmarks steps compile    # the seconds to trace and compile a step for an H100
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxops
from benchmarks import workloads
from benchmarks.measuring import offline, timing, traffic
from benchmarks.measuring.flops import flops
from benchmarks.peers import flax_mobilenet, flax_peer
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
TIMM_NAMES = {"ResNet-50": "resnet50", "MobileNetV2": "mobilenetv2_100"}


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

        def init(key: jax.Array) -> Any:
            model = jaxops.nn.create_model(TIMM_NAMES[network], key)
            return model, model.init_state()

        def apply(model: jaxops.nn.Layer, state: Any, images: jax.Array) -> Any:
            return model(images, state, training=training)

    step, (params, state, moments, images, labels) = workloads.step_work(init, apply, dtype=dtype)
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


def cells(own: Cost, flax: Cost | None) -> list[str]:
    """Return the counts in the units of the table's columns."""
    digits_and_units = ((1, 1e9), (2, 1e9), (0, 1), (2, 1e12))
    return [
        f"{own[i] / unit:.{digits}f}"
        + ("" if flax is None or own is flax else f" ({own[i] / flax[i]:.2f})")
        for i, (digits, unit) in enumerate(digits_and_units)
    ]


def counts(card: str) -> Iterator[list[str]]:
    for network, job, implementations in JOBS[card]:
        names = ("flax", *implementations)
        costs = {name: cost(card, network, job, name, **offline.ONLY_TO_COUNT) for name in names}
        yield from ([f"{network}, {job}", n, *cells(c, costs["flax"])] for n, c in costs.items())


def compile_times() -> Iterator[list[str]]:
    for network in TIMM_NAMES:
        flax, own = (cost("h100", network, "training", n).compile_seconds for n in ("flax", "xla"))
        yield [network, f"{flax:.1f}", f"{own:.1f}", f"{own / flax:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", default="h100", choices=["h100", "t4", "compile"])
    what = parser.parse_args().what
    offline.devices("h100" if what == "compile" else what)
    if what == "compile":
        timing.print_table(["seconds to compile", "Flax", "jaxops", "ratio"], compile_times())
        return
    print(f"JAX {jax.__version__}, {what}. Counts, not times. In brackets: over Flax's.")
    timing.print_table(["", "", "GB moved", "GB of scratch", "launches", "TFLOP"], counts(what))
