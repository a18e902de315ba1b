"""ConvNeXt's training step beside its peers.

python -m benchmarks convnext count    ConvNeXt-tiny's bytes on an H100 beside Flax's; needs no GPU
python -m benchmarks convnext cpu      ConvNeXt-atto's time beside PyTorch's; needs torch and timm
"""

import argparse
import functools
from typing import Any

import jax

from benchmarks import workloads
from benchmarks.measuring import offline, timing, traffic
from benchmarks.peers import flax_convnext
from benchmarks.suites import cpu_models
from jaxops import nn
from jaxops._core.settings import DEFAULTS, Default, using


def cost(name: str) -> tuple[int, int, int]:
    """Return the bytes moved, the scratch and the launches of a step on 256 images in bfloat16."""
    tiny = functools.partial(nn.create_model, "convnext_tiny")
    ours = functools.partial(cpu_models.built, tiny), workloads.apply_model
    step, args = workloads.step_work(*(flax_convnext.convnext_tiny() if name == "Flax" else ours))
    with using(DEFAULTS.get(name, Default())):
        compiled = offline.compile_for("h100", step, *args, **offline.ONLY_TO_COUNT)
    memory: Any = compiled.memory_analysis()
    return traffic.traffic(compiled), memory.temp_size_in_bytes, len(traffic.launches(compiled))


def count() -> None:
    offline.devices("h100")
    print(f"JAX {jax.__version__}, h100. These are counts, not times.")
    costs = {name: cost(name) for name in ("Flax", "xla", "pallas-large")}

    def cells(moved: int, scratch: int, launches: int) -> list[Any]:
        pairs = zip((moved, scratch), costs["Flax"], strict=False)
        return [*(f"{ours / 1e9:.2f} ({ours / flax:.2f})" for ours, flax in pairs), launches]

    timing.print_table(
        ["ConvNeXt-tiny", "GB moved (over Flax)", "GB of scratch (over Flax)", "launches"],
        ([name, *cells(*found)] for name, found in costs.items()),
    )


def cpu() -> None:
    from benchmarks.peers import torch_peer

    jax.config.update("jax_platforms", "cpu")
    name, shape = "convnext_atto", (16, 224, 224, 3)
    ours = timing.runner(*cpu_models.our_step(functools.partial(nn.create_model, name), shape))
    calls = {"jaxops": ours, "PyTorch": torch_peer.timm_step(name, shape)}
    print(f"{timing.processor()}, JAX {jax.__version__}; medians of runs that take turns")
    timing.print_table(cpu_models.RACE, cpu_models.race(f"{name}, training", shape, calls, 5))


def main() -> None:
    sections = {"count": count, "cpu": cpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    sections[parser.parse_args().section]()
