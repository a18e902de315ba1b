"""Attention, forward and backward, beside `jax.nn.dot_product_attention`.

python -m benchmarks attention          times on the CPU, also of PyTorch if it is installed
python -m benchmarks attention count    bytes and scratch on an H100; needs no GPU
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax

import jaxops
from benchmarks import workloads
from benchmarks.measuring import offline, timing, traffic
from benchmarks.peers.plain_decoder import (
    DecoderShape,
    attention_work,
    decoder_step,
    plain_attention,
)
from benchmarks.workloads import Shape, Work

REPEATS = 7
ON_A_CPU = [
    ((2, 2048, 8, 64), True),
    ((2, 2048, 8, 64), False),
    ((2, 1024, 12, 64), True),  # GPT-2
    ((8, 197, 12, 64), False),  # ViT-B
    ((32, 64, 4, 32), True),
]
COUNTED = [((4, 4096, 16, 128), True), ((4, 4096, 16, 128), False), ((64, 197, 12, 64), False)]


def rivals(shape: Shape, dtype: str, causal: bool) -> list[Work]:
    return [attention_work(f, shape, dtype, causal) for f in (plain_attention, jaxops.attention)]


def decoders(shape: DecoderShape) -> list[Work]:
    return [decoder_step(shape, "bfloat16"), decoder_step(shape, "bfloat16", jaxops.accelerate)]


def _scratch(compiled: Any) -> int:
    return int(compiled.memory_analysis().temp_size_in_bytes)


def _timed(shape: Shape, causal: bool) -> list[Any]:
    works = rivals(shape, "float32", causal)
    args = workloads.random_arguments(works[0].args)
    programs = [jax.jit(work.function).lower(*args).compile() for work in works]
    calls: dict[str, Callable[[], Any]] = {
        name: functools.partial(program, *args)
        for name, program in zip(("plain", "op"), programs, strict=True)
    }
    plain, ours = timing.race(calls, REPEATS if shape[1] > 512 else 5 * REPEATS).values()
    in_torch = ""
    if importlib.util.find_spec("torch"):
        from benchmarks.peers import torch_decoder

        # On its own, since its threads spin for a while after each call.
        call = torch_decoder.attention_runner(shape, causal, "float32", "cpu")
        in_torch = f"{1e3 * timing.race({'torch': call}, REPEATS)['torch']:.1f}"
    times = [f"{1e3 * plain:.1f}", f"{1e3 * ours:.1f} ({plain / ours:.2f}x)", in_torch]
    return [shape, causal, *times, ", ".join(f"{_scratch(p) / 1e6:.0f}" for p in programs)]


def cpu() -> None:
    jax.config.update("jax_platforms", "cpu")
    jaxops.keep_freed_memory()
    print(f"{timing.processor()}, JAX {jax.__version__}, float32; medians of runs that take turns")
    times = ["jax.nn ms", "op ms (speed over jax.nn)", "PyTorch ms"]
    header = ["shape", "causal", *times, "MB of scratch: jax.nn, op"]
    timing.print_table(header, (_timed(*case) for case in ON_A_CPU))


def counted(work: Work) -> tuple[int, int]:
    """Return the bytes that an H100 moves, and those of its scratch."""
    compiled = offline.compile_for("h100", work.function, *work.args, **offline.ONLY_TO_COUNT)
    return traffic.traffic(compiled), _scratch(compiled)


def _count_row(name: str, works: list[Work]) -> list[str]:
    pairs = zip(*map(counted, works), strict=True)
    return [name, *(f"{a / 1e9:.2f}, {b / 1e9:.2f} ({b / a:.2f})" for a, b in pairs)]


def count() -> None:
    offline.devices("h100")
    print(f"JAX {jax.__version__}, h100, bfloat16. These are counts, not times.")
    cases = {
        f"{'causal' if c else 'full'} {shape}": rivals(shape, "bfloat16", c) for shape, c in COUNTED
    }
    cases["a decoder's step under accelerate"] = decoders(DecoderShape())
    header = ["", "GB moved: plain, jaxops", "GB of scratch: plain, jaxops"]
    timing.print_table(header, (_count_row(*case) for case in cases.items()))


def main() -> None:
    sections = {"cpu": cpu, "count": count}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("section", choices=sections, nargs="?", default="cpu")
    sections[parser.parse_args().section]()
