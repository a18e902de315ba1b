"""Time whole models on the CPU beside the fastest peers, without page faults unless asked.

python -m benchmarks cpu_models [SECTION ...] [--batch N] [--models ...] [--page-faults]

The peers need `pip install torch timm onnxscript`.
"""

import argparse
import functools
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxops
from benchmarks import networks, workloads
from benchmarks.convolution_table import Layer
from benchmarks.measuring import timing
from benchmarks.peers import flax_mobilenet, flax_peer
from benchmarks.suites.cpu import step_work
from benchmarks.workloads import Function, Shape
from jaxops import nn

# The examples are scripts, which know this module by its bare name.
network = importlib.import_module("examples.network")

MODELS: dict[str, Function] = {
    name: functools.partial(nn.create_model, name)
    for name in ("resnet18", "resnet50", "mobilenetv2_100", "resnext50_32x4d", "convnext_atto")
}
FLAX = {"resnet50": flax_peer.resnet50, "mobilenetv2_100": flax_mobilenet.mobilenet_v2}
DIGITS = (128, 28, 28, 1)
RACE = ["work", "shape", "peer", "peer ms", "jaxops ms", "speed over the peer"]

Rows = Iterator[list[Any]]


def built(build: Function, key: jax.Array) -> tuple[nn.Layer, Any]:
    model = build(key)
    return model, model.init_state()


def our_step(build: Function, shape: Shape) -> tuple[workloads.Work, Any]:
    return step_work(functools.partial(built, build), workloads.apply_model, shape)


def race(name: str, shape: Shape, calls: dict[str, Callable[[], Any]], repeats: int) -> Rows:
    seconds = timing.race(calls, repeats, untimed=timing.STEPS_TO_SETTLE)
    ours = seconds.pop("jaxops")
    for peer, theirs in seconds.items():
        yield [
            name,
            shape,
            peer,
            f"{1e3 * theirs:.1f}",
            f"{1e3 * ours:.1f}",
            f"{theirs / ours:.2f}",
        ]


def training(names: list[str], shape: Shape, dtype: str = "float32") -> Rows:
    from benchmarks.peers import torch_peer

    for name in names:
        step, (*carried, images, labels) = our_step(MODELS[name], shape)[0]
        args = (*carried, images.astype(dtype), labels)
        ours = timing.runner(workloads.Work(step, args), args)
        calls = {"jaxops": ours, "PyTorch": torch_peer.timm_step(name, shape, dtype)}
        yield from race(f"{name}, training, {dtype}", shape, calls, 3 if shape[0] > 1 else 11)


def bfloat16(names: list[str], shape: Shape) -> Rows:
    """The weights stay in float32, as under PyTorch's autocast."""
    return training(names, shape, "bfloat16")


def others(*_: Any) -> Rows:
    from benchmarks.peers import torch_convolution

    for name, (function, shape) in networks.NETWORKS.items():
        work = networks.step_work(function, shape)
        theirs = torch_convolution.training_step(function, shape)
        calls = {"jaxops": timing.runner(work, work.args), "PyTorch": theirs}
        yield from race(f"{name}, training", shape, calls, 5)


def scan(*_: Any) -> Rows:
    """Four steps of an Atari network in one `scan`, as in reinforcement learning."""
    shape = (64, 84, 84, 4)

    def epoch(form: Any, unroll: bool) -> Callable[[], Any]:
        step, (carried, x) = networks.step_work(networks.atari, shape, form)
        args = (carried, jax.numpy.stack([x] * 4))
        scanned = functools.partial(jax.lax.scan, step, unroll=unroll)
        return timing.runner(workloads.Work(scanned, args), args)

    calls = {
        "jaxops": epoch(Layer.op, False),
        "jaxops, unrolled": epoch(Layer.op, True),
        "plain JAX": epoch(Layer.plain, False),
    }
    return race("Atari, four steps in a scan", shape, calls, 5)


def inference(names: list[str], shape: Shape) -> Rows:
    from benchmarks.peers import torch_peer

    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    for name in names:
        args = (*nn.for_inference(*built(MODELS[name], jax.random.key(0))), jax.device_put(images))
        work = workloads.Work(lambda model, state, x: model(x, state, training=False)[0], args)
        theirs = torch_peer.timm_in_onnx_runtime(name, images)
        calls = {"jaxops": timing.runner(work, args), "ONNX Runtime": theirs}
        yield from race(f"{name}, inference", shape, calls, 7 if shape[0] > 1 else 41)


def digits(*_: Any) -> Rows:
    """The step of `examples/train.py`, as `autotune` leaves it."""
    from benchmarks.peers import torch_peer

    work, args = our_step(lambda key: network.build(key, DIGITS[1:], 10), DIGITS)
    module = flax_peer.SmallNetwork(network.STAGES, network.HIDDEN)
    calls: dict[str, Callable[[], Any]] = {
        "jaxops": functools.partial(jaxops.autotune(work.function, *args), *args),
        "PyTorch": torch_peer.small_network_step(network.STAGES, network.HIDDEN, DIGITS),
        "Flax": timing.runner(*step_work(*flax_peer.init_and_apply(module, DIGITS[1:]), DIGITS)),
    }
    yield from race("small network, training", DIGITS, calls, 41)


def timed(function: Function, *args: Any) -> tuple[Any, str]:
    """Return the result and the seconds that it takes with nothing compiled yet."""
    jax.clear_caches()
    begin = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, f"{time.perf_counter() - begin:.1f}"


def start(names: list[str], shape: Shape) -> Rows:
    for name in names:
        model, building = timed(built, MODELS[name], jax.random.key(0))
        steps = [our_step(MODELS[name], shape)]
        steps += [step_work(*FLAX[name](), shape)] if name in FLAX else []
        ours, flax = [*(timed(timing.runner, *step)[1] for step in steps), ""][:2]
        yield [name, building, timed(nn.for_inference, *model)[1], ours, flax]


SECTIONS = {
    section.__name__: section
    for section in (training, bfloat16, others, scan, inference, digits, start)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--page-faults", action="store_true", help="leave the allocator as it is")
    args = parser.parse_args()
    if not args.page_faults:
        jaxops.keep_freed_memory()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"sections must be among {', '.join(SECTIONS)}, got {', '.join(unknown)}")
    jax.config.update("jax_platforms", "cpu")
    print(f"{timing.processor()}, JAX {jax.__version__}; medians of runs that take turns")
    for name in args.sections or SECTIONS:
        seconds = ["seconds", "to build", "for_inference", "to compile a step", "the same in Flax"]
        rows = SECTIONS[name](args.models, (args.batch, 224, 224, 3))
        timing.print_table(seconds if name == "start" else RACE, rows)
