"""The per-example norms, forward and backward, beside their peers.

python -m benchmarks norms cpu      time and scratch beside Flax, and PyTorch if it is installed
python -m benchmarks norms count    passes over memory on an H100; needs no GPU
"""

import argparse
import functools
import importlib.util
import math
from typing import Any

import jax

import jaxops
from benchmarks import workloads
from benchmarks.measuring import offline, timing, traffic
from benchmarks.peers import flax_norms
from benchmarks.workloads import Shape, Work, per_example_norm

REPEATS = 21
ON_A_CPU = [
    ("layer norm", (16, 197, 768)),  # ViT-B
    ("layer norm", (8, 56, 56, 96)),  # ConvNeXt-tiny
    ("RMS norm", (4, 512, 1024)),
    ("group norm + SiLU", (4, 64, 64, 128)),  # A diffusion U-Net, at its top and at its bottom
    ("group norm + SiLU", (16, 16, 16, 512)),
    ("instance norm", (2, 128, 128, 64)),
]
COUNTED = (256, 56, 56, 64)
SMALL = [(5461, 768), (1024, 4096)]  # 8 MiB in bfloat16.
OTHER_WIDTHS = [(2**20, 16), (256, 197, 768), (25_001, 1000), (8, 4096, 8192)]


def rivals(name: str, shape: Shape, dtype: str) -> dict[str, Work]:
    flax = flax_norms.NORMS[name]
    functions = {"Flax": flax, "op": None, "accelerate": jaxops.accelerate(flax)}
    return {who: per_example_norm(name, shape, dtype, function=f) for who, f in functions.items()}


def _timed(name: str, shape: Shape, dtype: str) -> list[Any]:
    works = rivals(name, shape, dtype)
    args = workloads.random_arguments(works["op"].args)
    programs = {who: jax.jit(w.function).lower(*args).compile() for who, w in works.items()}
    seconds = timing.race({w: functools.partial(p, *args) for w, p in programs.items()}, REPEATS)
    in_torch = ""
    if importlib.util.find_spec("torch"):
        from benchmarks.peers import torch_norms

        # On its own, since its threads spin for a while after each call.
        call = torch_norms.runner(name, works["op"], "cpu")
        in_torch = f"{1e3 * timing.race({name: call}, REPEATS)[name]:.1f}"
    flax = seconds.pop("Flax")
    ours = [f"{1e3 * s:.1f} ({flax / s:.2f}x)" for s in seconds.values()]
    memory: list[Any] = [program.memory_analysis() for program in programs.values()]
    scratch = ", ".join(f"{m.temp_size_in_bytes / 1e6:.1f}" for m in memory)
    return [name, shape, dtype, f"{1e3 * flax:.1f}", *ours, in_torch, scratch]


def cpu() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(f"{timing.processor()}, JAX {jax.__version__}; medians of runs that take turns")
    times = ["Flax ms", "op ms (speed over Flax)", "accelerate ms", "PyTorch ms"]
    timing.print_table(
        ["norm", "shape", "dtype", *times, "MB of scratch: Flax, op, accelerate"],
        (_timed(*case, dtype) for case in ON_A_CPU for dtype in ("float32", "bfloat16")),
    )


def passes(work: Work) -> float:
    """Return the bytes that an H100 reads and writes, over the size of x in bfloat16."""
    compiled = offline.compile_for("h100", work.function, *work.args, **offline.ONLY_TO_COUNT)
    return traffic.traffic(compiled) / (2 * math.prod(work.args[1].shape))


def _counted(name: str) -> list[str]:
    def ours(implementation: str, shape: Shape = COUNTED) -> float:
        return passes(per_example_norm(name, shape, "bfloat16", implementation))

    flax = per_example_norm(name, COUNTED, "bfloat16", function=flax_norms.NORMS[name])
    counts = [passes(flax), ours("xla")]
    if name in workloads.ROW_NORMS:
        counts += [ours("pallas"), max(ours("pallas", shape) for shape in OTHER_WIDTHS)]
    return [name, *(f"{n:.2f}" for n in counts), *["-"] * (4 - len(counts))]


def _counted_small(name: str, shape: Shape) -> list[str]:
    works = [per_example_norm(name, shape, "bfloat16", function=flax_norms.NORMS[name])]
    works += [per_example_norm(name, shape, "bfloat16", way) for way in ("xla", "pallas")]
    return [f"{name}, {shape}", *(f"{passes(work):.2f}" for work in works)]


def count() -> None:
    offline.devices("h100")
    print(f"JAX {jax.__version__}, h100. These are counts, not times.")
    header = ["passes of a norm", "Flax", "xla", "pallas", "pallas, worst width"]
    timing.print_table(header, map(_counted, workloads.NORMS))
    small = (_counted_small(name, shape) for name in workloads.ROW_NORMS[:2] for shape in SMALL)
    timing.print_table(["passes at 8 MiB", *header[1:4]], small)


def main() -> None:
    sections = {"cpu": cpu, "count": count}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("section", choices=sections)
    parser.add_argument("--page-faults", action="store_true", help="leave the allocator as it is")
    args = parser.parse_args()
    if not args.page_faults:
        jaxops.keep_freed_memory()
    sections[args.section]()
