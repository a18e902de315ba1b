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


def count() -> None:
    """Compile for a batch of 256 in bfloat16."""
    offline.devices("h100")
    tiny = functools.partial(nn.create_model, "convnext_tiny")
    rows = []
    models: dict[str, Any] = {
        "Flax": flax_convnext.convnext_tiny(),
        "jaxops": (functools.partial(cpu_models.built, tiny), workloads.apply_model),
    }
    for name, (init, apply) in models.items():
        step, args = workloads.step_work(init, apply)
        compiled = offline.compile_for("h100", step, *args)
        memory: Any = compiled.memory_analysis()
        sizes = (f"{n / 1e9:.2f}" for n in (traffic.traffic(compiled), memory.temp_size_in_bytes))
        rows.append([name, *sizes, len(traffic.launches(compiled))])
    print(f"JAX {jax.__version__}, h100. These are counts, not times.")
    timing.print_table(["", "GB moved", "GB of scratch", "launches"], rows)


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
