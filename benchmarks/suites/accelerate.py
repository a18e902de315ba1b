"""Measure unchanged Flax, Keras and Equinox models with and without `jaxops.accelerate`.

python -m benchmarks accelerate [PATTERN]                 # training steps on the CPU, in float32
python -m benchmarks accelerate [PATTERN] --layers        # single layers on the CPU
python -m benchmarks accelerate [PATTERN] --counts        # training steps, compiled for an H100
python -m benchmarks accelerate [PATTERN] --layers --counts
python -m benchmarks accelerate [PATTERN] --norms         # stacks of norms, compiled for an H100
python -m benchmarks accelerate --compile                 # tracing and compiling 100 layers

Counting needs JAX's CUDA plugin, but no GPU. A pattern picks rows by their names.
"""

import argparse
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxops
from benchmarks import workloads
from benchmarks.measuring import offline, timing, traffic
from benchmarks.peers import (
    flax_convnext,
    flax_layers,
    flax_mobilenet,
    flax_peer,
    flax_unet,
    flax_vit,
    norm_stacks,
)
from benchmarks.suites import cpu
from benchmarks.workloads import Function, Shape, Work
from jaxops import accelerate

REPEATS, PHOTOS = 5, (16, 128, 128, 3)
CPU_LAYER, GPU_LAYER = (8, 32, 32, 128), (128, 32, 32, 256)
DEFAULTS = ("auto", "pallas-large")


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
    "flax-convnext": (flax_convnext.convnext_tiny, PHOTOS),
    "keras-mobilenet": (keras_mobilenet_v2, PHOTOS),
    "equinox-block": (equinox_block, (16, 96, 32, 32)),
}


def unchanged(apply: Function) -> Function:
    return apply


WRAPS: tuple[Function, ...] = (unchanged, accelerate)


def timed(name: str) -> list[Any]:
    make, shape = MODELS[name]
    init, apply = make()
    versions = {wrap.__name__: wrap(apply) for wrap in WRAPS}
    calls = {key: timing.runner(*cpu.step_work(init, f, shape)) for key, f in versions.items()}
    before, after = timing.race(calls, REPEATS, untimed=timing.STEPS_TO_SETTLE).values()
    return [name, shape, f"{1e3 * before:.0f}", f"{1e3 * after:.0f}", f"{before / after:.1f}"]


def timed_layer(name: str, dtype: str) -> list[str]:
    def speed(job: str) -> float:
        plain, fast = (flax_layers.work(name, job, CPU_LAYER, dtype, wrap) for wrap in WRAPS)
        args = workloads.random_arguments(plain.args)
        calls = {"plain": timing.runner(plain, args), "fast": timing.runner(fast, args)}
        before, after = timing.race(calls, 4 * REPEATS + 1).values()
        return before / after

    return [name, *(f"{speed(job):.2f}" for job in flax_layers.JOBS)]


def classifier_step(init: Function, apply: Function, wrap: Function) -> Work:
    return workloads.step_work(init, wrap(apply))


STEPS: dict[str, Callable[[Function], Work]] = {
    "ResNet-50": functools.partial(classifier_step, *flax_peer.resnet50()),
    "ConvNeXt-tiny": functools.partial(classifier_step, *flax_convnext.convnext_tiny()),
    "ViT-B": functools.partial(classifier_step, *flax_vit.vit_b()),
    "diffusion U-Net": functools.partial(flax_unet.step_work, flax_unet.UNet()),
    "diffusion U-Net, float32 norms": functools.partial(
        flax_unet.step_work, flax_unet.UNet(norm_dtype=None)
    ),
}


class Count(NamedTuple):
    moved: float
    scratch: float
    launches: float

    @classmethod
    def of(cls, work: Work) -> "Count":
        compiled = offline.compile_for("h100", work.function, *work.args, **offline.ONLY_TO_COUNT)
        memory: Any = compiled.memory_analysis()
        launches = len(traffic.launches(compiled))
        return cls(traffic.traffic(compiled), memory.temp_size_in_bytes, launches)

    def over(self, other: "Count") -> "Count":
        return Count(*(a / max(b, 1) for a, b in zip(self, other, strict=True)))


def counts(make: Callable[[Function], Work], *defaults: str) -> list[Count]:
    """Return the unchanged work's count, and then the accelerated one's under each default."""
    found = [Count.of(make(unchanged))]
    for default in defaults:
        with jaxops.default_implementation(default):
            found.append(Count.of(make(accelerate)))
    return found


def counted_step(name: str) -> list[str]:
    flax, *ours = counts(STEPS[name], *DEFAULTS)
    ratios = (f"{c.moved:.3f}, {c.scratch:.3f}" for c in (own.over(flax) for own in ours))
    return [name, f"{flax.moved / 1e9:.1f}, {flax.scratch / 1e9:.1f}", *ratios]


def counted_layer(name: str, dtype: str) -> Iterator[str]:
    yield name
    for job in flax_layers.JOBS:
        flax, own = counts(functools.partial(flax_layers.work, name, job, GPU_LAYER, dtype), "auto")
        yield f"{own.over(flax).moved:.2f}, {own.over(flax).launches:.2f}"


def counted_norms(name: str, form: str) -> list[str]:
    plain, *ours = counts(functools.partial(norm_stacks.work, name, form), *DEFAULTS)
    ratios = (own.over(plain) for own in ours)
    return [name, form, *(f"{ratio.moved:.3f}, {ratio.scratch:.3f}" for ratio in ratios)]


class Transformer(nn.Module):
    """It is narrow, since only the length of its program matters."""

    depth: int

    @nn.compact
    def __call__(self, x: Any) -> Any:
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
        return x


def compile_seconds(wrap: Function, depth: int) -> float:
    """Time the tracing and compiling of a transformer's gradient, for the default device."""
    model, x = Transformer(depth), jax.ShapeDtypeStruct((4, 64, 128), "float32")
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    gradient = jax.jit(jax.grad(lambda *args: jnp.square(wrap(model.apply)(*args)).sum()))
    jax.clear_caches()
    start = time.perf_counter()
    gradient.lower(variables, x).compile()
    return time.perf_counter() - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--layers", action="store_true")
    parser.add_argument("--counts", action="store_true")
    parser.add_argument("--norms", action="store_true")
    parser.add_argument("--compile", nargs="?", type=int, const=100, metavar="LAYERS")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of single layers")
    parser.add_argument("--page-faults", action="store_true", help="leave the allocator as it is")
    args = parser.parse_args(arguments)
    table = flax_layers.LAYERS if args.layers else STEPS if args.counts else MODELS
    table = norm_stacks.BLOCKS if args.norms else table
    if not (names := [name for name in table if re.search(args.pattern, name)]):
        parser.error(f"the pattern matches none of {', '.join(table)}")
    dtype = args.dtype or ("bfloat16" if args.counts else "float32")
    print(f"JAX {jax.__version__}")
    if args.counts or args.norms:
        offline.devices("h100")
    elif not args.page_faults:
        jaxops.keep_freed_memory()

    if args.compile:
        before, after = (compile_seconds(wrap, args.compile) for wrap in WRAPS)
        row = [args.compile, f"{before:.1f}", f"{after:.1f}", f"{after / before:.2f}"]
        timing.print_table(["layers", "unchanged, s", "accelerated, s", "ratio"], [row])
    elif args.norms:
        header = ["bytes moved, scratch, over the unchanged stack's", "form", *DEFAULTS]
        rows = (counted_norms(name, form) for name in names for form in norm_stacks.FORMS)
        timing.print_table(header, rows)
    elif args.layers and args.counts:
        header = [f"bytes, launches over Flax's; {GPU_LAYER} in {dtype}", *flax_layers.JOBS]
        timing.print_table(header, ([*counted_layer(name, dtype)] for name in names))
    elif args.layers:
        header = [f"speed over Flax's; {CPU_LAYER} in {dtype}", *flax_layers.JOBS]
        timing.print_table(header, (timed_layer(name, dtype) for name in names))
    elif args.counts:
        header = ["bytes moved, scratch", "Flax, GB", *(f"{name}, over Flax" for name in DEFAULTS)]
        timing.print_table(header, map(counted_step, names))
    else:
        header = ["training step", "input", "unchanged, ms", "accelerated, ms", "times as fast"]
        timing.print_table(header, map(timed, names))
