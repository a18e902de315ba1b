"""Measure unchanged Flax, Keras and Equinox models with and without `jaxops.accelerate`.

python -m benchmarks accelerate [SECTION ...]

"counts" compiles for an H100 and needs JAX's CUDA plugin, but no GPU. The others time a training
step on the CPU, in float32.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks import workloads
from benchmarks.measuring import offline, timing, traffic
from benchmarks.peers import flax_mobilenet, flax_peer
from benchmarks.suites import cpu
from benchmarks.workloads import Function, Shape
from jaxops import accelerate

REPEATS, PHOTOS = 5, (16, 128, 128, 3)


def keras_mobilenet_v2() -> tuple[Function, Function]:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    # Only the weights' shapes are needed, and drawing them would take longer than the timing.
    with keras.StatelessScope(initialize_variables=False):
        model = keras.applications.MobileNetV2(PHOTOS[1:], weights=None, classifier_activation=None)

    def init(key: Any) -> Any:
        parts = model.trainable_variables, model.non_trainable_variables
        return [[jnp.zeros(variable.shape) for variable in part] for part in parts]

    return init, lambda *args: model.stateless_call(*args, training=True)


def equinox_block(channels: int = 96) -> tuple[Function, Function]:
    """A depthwise and a pointwise convolution, on one example with its channels first."""

    def init(key: Any) -> Any:
        depthwise = eqx.nn.Conv2d(channels, channels, 3, padding=1, groups=channels, key=key)
        return (depthwise, eqx.nn.Conv2d(channels, channels, 1, key=key)), ()

    def apply(layers: Any, state: Any, images: Any) -> Any:
        def logits(x: Any) -> Any:
            return jax.nn.relu6(layers[1](jax.nn.relu6(layers[0](x)))).mean((1, 2))

        return jax.vmap(logits)(images), state

    return init, apply


MODELS: dict[str, tuple[Callable[[], tuple[Function, Function]], Shape]] = {
    "flax-mobilenet": (flax_mobilenet.mobilenet_v2, PHOTOS),
    "flax-resnet": (flax_peer.resnet50, PHOTOS),
    "keras-mobilenet": (keras_mobilenet_v2, PHOTOS),
    "equinox-block": (equinox_block, (16, 96, 32, 32)),
}


def both(apply: Function) -> dict[str, Function]:
    return {"unchanged": apply, "accelerated": accelerate(apply)}


def timed(name: str) -> list[Any]:
    make, shape = MODELS[name]
    init, apply = make()
    versions = both(apply)
    calls = {key: timing.runner(*cpu.step_work(init, f, shape)) for key, f in versions.items()}
    before, after = timing.race(calls, REPEATS).values()
    return [name, shape, f"{1e3 * before:.0f}", f"{1e3 * after:.0f}", f"{before / after:.1f}"]


def counted() -> Iterator[list[Any]]:
    """Flax's ResNet-50, on 256 images of 224 pixels in bfloat16."""
    init, apply = flax_peer.resnet50()
    unchanged: list[int] = []
    for name, function in both(apply).items():
        work = workloads.step_work(init, function)
        compiled = offline.compile_for("h100", work.function, *work.args)
        memory: Any = compiled.memory_analysis()
        sizes = [traffic.traffic(compiled), memory.temp_size_in_bytes]
        unchanged = unchanged or sizes
        cells = [f"{a / 1e9:.1f} ({a / b:.2f})" for a, b in zip(sizes, unchanged, strict=True)]
        yield [name, *cells, len(traffic.launches(compiled))]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ["counts", *MODELS]
    parser.add_argument(
        "sections", nargs="*", help=f"of {', '.join(known)}; by default the timings"
    )
    sections = parser.parse_args(arguments).sections or [*MODELS]
    if unknown := set(sections) - set(known):
        parser.error(f"there is no section {', '.join(sorted(unknown))}")
    print(f"JAX {jax.__version__}")
    if "counts" in sections:
        offline.devices("h100")
        timing.print_table(
            ["ResNet-50, counted", "GB moved", "GB of scratch", "launches"], counted()
        )
    if names := [name for name in sections if name in MODELS]:
        header = ["training step", "input", "unchanged, ms", "accelerated, ms", "times as fast"]
        timing.print_table(header, map(timed, names))
