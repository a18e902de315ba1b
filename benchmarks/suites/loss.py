"""A head and its mean cross-entropy, with the gradients of both inputs, beside their peers.

python -m benchmarks loss cpu      time beside optax, and PyTorch if it is installed
python -m benchmarks loss count    bytes and scratch on an H100, over optax's; needs no GPU
"""

import argparse
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct

import jaxops
from benchmarks.measuring import offline, timing, traffic
from benchmarks.workloads import Function, Work

Head = tuple[int, int, int]
"""The rows, the features and the classes."""

ON_A_CPU = [(128, 64, 10), (256, 512, 1000), (2048, 256, 50_257), (6656, 64, 50_257)]
COUNTED = [
    (16_384, 2048, 128_256),
    (16_384, 1024, 151_936),
    (40_960, 768, 50_257),
    (65_536, 2048, 32_000),
    (8192, 2048, 262_144),
]


def by_optax(x: Array, w: Array, labels: Array) -> Array:
    logits = (x @ w).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


LOSSES: dict[str, Function] = {
    "optax": by_optax,
    "cross_entropy": lambda x, w, labels: jaxops.cross_entropy(x @ w, labels).mean(),
    "linear_cross_entropy": jaxops.linear_cross_entropy,
    "accelerate": jaxops.accelerate(by_optax),
}


def work(name: str, head: Head, dtype: str) -> Work:
    rows, features, classes = head
    x, w = ShapeDtypeStruct((rows, features), dtype), ShapeDtypeStruct((features, classes), dtype)
    return Work(
        jax.value_and_grad(LOSSES[name], (0, 1)), (x, w, ShapeDtypeStruct((rows,), "int32"))
    )


def title(head: Head) -> str:
    return " x ".join(f"{size:,}" for size in head)


def _timed(head: Head) -> list[str]:
    rows, features, classes = head
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (rows, features))
    w = jax.random.normal(keys[1], (features, classes)) / features**0.5
    args = x, w, jax.random.randint(keys[2], (rows,), 0, classes)
    repeats = min(max(int(1e10 / (rows * (features + 100) * classes)), 3), 900)
    calls = {name: timing.runner(work(name, head, "float32"), args) for name in LOSSES}
    seconds = timing.race(calls, repeats)
    if importlib.util.find_spec("torch"):
        from benchmarks.peers import torch_losses as peer

        # On their own, since PyTorch's threads spin for a while after each call.
        calls = {
            f.__name__: peer.runner(f, head, "float32", "cpu") for f in (peer.plain, peer.chunked)
        }
        seconds |= timing.race(calls, repeats // 3)
    return [
        title(head),
        *(f"{1e3 * s:.3g}" if s < 0.1 else f"{1e3 * s:,.0f}" for s in seconds.values()),
    ]


def cpu() -> None:
    jax.config.update("jax_platforms", "cpu")
    jaxops.keep_freed_memory()
    print(f"{timing.processor()}, JAX {jax.__version__}; median milliseconds in float32")
    timing.print_table(
        ["timed head", *LOSSES, "PyTorch", "PyTorch, chunked"], map(_timed, ON_A_CPU)
    )


def cost(name: str, head: Head, implementation: str = "xla") -> tuple[int, int]:
    """Return the bytes that an H100 moves in bfloat16, and those of its scratch."""
    function, args = work(name, head, "bfloat16")
    with jaxops.default_implementation(implementation):
        compiled: Any = offline.compile_for("h100", function, *args, **offline.ONLY_TO_COUNT)
    return traffic.traffic(compiled), compiled.memory_analysis().temp_size_in_bytes


def counted(head: Head) -> list[str]:
    moved, scratch = cost("optax", head)
    cells = [f"{moved / 1e9:.1f} GB, {scratch / 1e9:.1f} GB"]
    for name in [*LOSSES][1:]:
        costs = [cost(name, head, implementation) for implementation in ("xla", "pallas")]
        cells.append("; ".join(f"{a / moved:.2f}, {b / scratch:.2f}" for a, b in costs))
    return [title(head), *cells]


def count() -> None:
    offline.devices("h100")
    print(
        f"JAX {jax.__version__}, h100. Counts of bytes and scratch, through XLA; with the kernel."
    )
    timing.print_table(["counted head", *LOSSES], map(counted, COUNTED))


def main() -> None:
    sections = {"cpu": cpu, "count": count}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("section", choices=sections, nargs="?", default="cpu")
    sections[parser.parse_args().section]()
