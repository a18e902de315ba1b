"""Time single ops on the CPU beside their peers: forward and backward, NHWC float32.

python -m benchmarks cpu [SECTION ...]
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import workloads
from benchmarks.measuring import timing
from benchmarks.peers import flax_peer
from benchmarks.workloads import Function, Shape, Work

REPEATS, STEP_REPEATS = 41, 7
SHAPES = [(128, 28, 28, 32), (32, 14, 14, 256), (32, 56, 56, 64)]

Rows = Iterator[list[Any]]

ELEMENTWISE: dict[str, Any] = {
    "scalar_mul": (lambda x, s: x * s, 0),
    "add": (jnp.add, 2),
    "subtract": (jnp.subtract, 2),
    "hadamard": (jnp.multiply, 2),
    "divide": (jnp.divide, 2),
    "log": (jnp.log, 1),
    "abs": (jnp.abs, 1),
} | {
    name: (getattr(jax.nn, name), 1)
    for name in ("relu", "hard_tanh", "softplus", "sigmoid", "tanh")
}
"""Each op's peer and its number of large arguments; 0 stands for one and a scalar."""


def work_of(function: Function, *shapes: Shape) -> Work:
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return Work(workloads.forward_and_backward(function), (jax.eval_shape(function, *args), *args))


def pool_works(shape: Shape, window: int, padding: int) -> tuple[Work, Work]:
    ours = functools.partial(jaxops.max_pool, window=window, stride=2, padding=padding)
    pads = ((padding, padding),) * 2
    theirs = functools.partial(
        flax.linen.max_pool, window_shape=(window,) * 2, strides=(2, 2), padding=pads
    )
    return work_of(ours, shape), work_of(theirs, shape)


def layer_works(shape: Shape) -> dict[str, tuple[Work, Work]]:
    return {
        "max pool 3x3, stride 2": pool_works(shape, 3, 1),
        "max pool 2x2": pool_works(shape, 2, 0),
        "batch norm + ReLU": (
            workloads.batch_norm(shape, jnp.float32, None),
            flax_peer.batch_norm(shape, jnp.float32),
        ),
    }


def depthwise_works(shape: Shape, window: int, stride: int) -> tuple[Work, Work]:
    channels = shape[-1]
    ours = functools.partial(jaxops.conv2d, stride=stride, padding=window // 2, groups=channels)
    layer = flax.linen.Conv(
        channels,
        (window, window),
        stride,
        window // 2,
        feature_group_count=channels,
        use_bias=False,
    )
    shapes = (shape, (window, window, 1, channels))
    theirs = work_of(lambda x, w: layer.apply({"params": {"kernel": w}}, x), *shapes)
    return work_of(ours, *shapes), theirs


def step_work(init: Function, apply: Function, shape: Shape) -> tuple[Work, Any]:
    """Weights are drawn by NumPy, since compiling `init` would take longer than the timing."""
    rng = np.random.default_rng(0)

    def draw(like: Any) -> Any:
        noise = rng.standard_normal(like.shape, np.float32)
        return noise / np.sqrt(like.size / like.shape[-1]) if like.ndim > 1 else 1 + noise / 8

    params, state = jax.tree.map(draw, jax.eval_shape(init, jax.random.key(0)))
    momentum = jax.eval_shape(workloads.SGD.init, params)
    momentum = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), momentum)
    images, labels = rng.standard_normal(shape, np.float32), np.arange(shape[0]) % 10
    args = jax.device_put((params, state, momentum, images, labels))
    return Work(workloads.training_step(apply), args), args


def row(name: str, shape: Shape, peer: str, ours: float, theirs: float) -> list[Any]:
    return [name, shape, peer, f"{1e3 * theirs:.1f}", f"{1e3 * ours:.1f}", f"{theirs / ours:.2f}"]


def duel(ours: Work, theirs: Work, repeats: int = REPEATS) -> dict[str, float]:
    return timing.race({"ours": timing.runner(ours), "theirs": timing.runner(theirs)}, repeats)


def layers() -> Rows:
    for name in layer_works(SHAPES[0]):
        for shape in SHAPES:
            yield row(name, shape, "Flax", **duel(*layer_works(shape)[name]))


def depthwise() -> Rows:
    shape = (16, 32, 32, 144)
    for window, stride in [(3, 1), (3, 2), (5, 1)]:
        seconds = duel(*depthwise_works(shape, window, stride), STEP_REPEATS)
        yield row(f"depthwise {window}x{window}, stride {stride}", shape, "Flax", **seconds)


def elementwise() -> Rows:
    for name, (function, count) in ELEMENTWISE.items():
        shapes: list[Shape] = [SHAPES[0]] * count
        shapes = shapes or [SHAPES[0], ()]
        ours, theirs = (work_of(f, *shapes) for f in (getattr(jaxops, name), function))
        yield row(name, SHAPES[0], "JAX", **duel(ours, theirs))


def growth() -> Rows:
    def grown(shape: Shape) -> list[Shape]:
        return [shape, (10 * shape[0], *shape[1:])]

    # From a size that is already past the last-level cache.
    cases: dict[str, list[tuple[Work, Any]]] = {
        name: [(layer_works(s)[name][0], None) for s in grown((64, 56, 56, 64))]
        for name in layer_works(SHAPES[0])
    }
    for name, pair in cases.items():
        small, large = timing.race(
            {str(i): timing.runner(*p) for i, p in enumerate(pair)}, 7
        ).values()
        memory: list[Any] = [
            jax.jit(w.function).lower(*w.args).compile().memory_analysis() for w, _ in pair
        ]
        less, more = (
            m.temp_size_in_bytes + m.argument_size_in_bytes + m.output_size_in_bytes for m in memory
        )
        yield [name, f"{large / small:.1f}", f"{more / less:.1f}"]


SECTIONS = {f.__name__: f for f in (layers, depthwise, elementwise, growth)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    sections = parser.parse_args().sections or list(SECTIONS)
    if unknown := [name for name in sections if name not in SECTIONS]:
        parser.error(f"sections must be among {', '.join(SECTIONS)}, got {', '.join(unknown)}")
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}, Flax {flax.__version__}; medians of interleaved runs")
    for name in sections:
        header = ["work", "shape", "peer", "peer ms", "jaxops ms", "speed-up"]
        if name == "growth":
            header = ["at ten times the batch", "time", "memory"]
        timing.print_table(header, SECTIONS[name]())
