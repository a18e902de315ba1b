"""Compiling for an NVIDIA GPU on a machine that has none. Nothing is executed.

Needs the CUDA plugin of the installed JAX version, and `ptxas` (`nvidia-cuda-nvcc`). Mosaic keeps
the first target that it sees, so one process can compile for one card only.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies


class Card(NamedTuple):
    major: int
    minor: int
    multiprocessors: int
    shared_kib: int
    l2_mib: int
    gb_per_s: int


CARDS = {
    "t4": Card(7, 5, 40, 64, 4, 320),
    "a100": Card(8, 0, 108, 164, 40, 1555),
    "l4": Card(8, 9, 58, 100, 48, 300),
    "h100": Card(9, 0, 132, 228, 50, 3352),
    "b200": Card(10, 0, 148, 228, 126, 7672),
    "rtx-pro-6000": Card(12, 0, 188, 100, 128, 1597),
}

# Autotuning would need a card to time on.
OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0}
# These leave the launches as they are, and only make the code inside them slower.
ONLY_TO_COUNT: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}


def devices(name: str, count: int = 1) -> list[Any]:
    """Return devices that can be compiled for but not run on."""
    jax.config.update("jax_platforms", "cpu")
    # Registering the plugin logs a traceback about the missing driver.
    logging.disable(logging.ERROR)
    jax.devices()
    logging.disable(logging.NOTSET)

    card = CARDS[name]
    features = "feature_extension: ACCELERATED_FEATURES" if card.major >= 9 else ""
    description = f"""
      platform_name: "CUDA"  device_description_str: "{name}"
      dnn_version_info {{ major: 9 minor: 10 }}
      gpu_device_info {{
        name: "{name}"
        cuda_compute_capability {{ major: {card.major} minor: {card.minor} {features} }}
        core_count: {card.multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
        memory_bandwidth: {card.gb_per_s * 10**9}  device_memory_size: {80 * 10**9}
        l2_cache_size: {card.l2_mib << 20}  shared_memory_per_core: {card.shared_kib << 10}
        shared_memory_per_block: 49152  shared_memory_per_block_optin: {card.shared_kib - 1 << 10}
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_core_limit: 65536  registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
        driver_version: "13.0.0"  runtime_version: "13.0.0"
        compile_time_toolkit_version: "13.0.0"  dnn_version: "9.10.0"
      }}"""
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


def placed(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def compile_for(
    name: str, function: Callable[..., Any], *args: Any, **options: Any
) -> jax.stages.Compiled:
    """Compile `function` for one card. Only the shapes and dtypes of `args` matter.

    `options` are XLA's flags.
    """
    (device,) = devices(name)
    mesh = jax.sharding.Mesh(np.array([device]), ("gpu",))
    with jax.default_device(device):
        lowered = jax.jit(function).lower(*placed(args, jax.NamedSharding(mesh, jax.P())))
        return lowered.compile(OPTIONS | options)
