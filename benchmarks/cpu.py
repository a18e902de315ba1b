"""Time jaxops on the CPU beside Flax, jax.numpy and PyTorch: forward and backward, NHWC float32.

python -m benchmarks.cpu
"""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp

import jaxops
from benchmarks import flax_peer, timing, torch_peer, workloads
from benchmarks.workloads import Function, Shape, Work

# The examples are scripts, which know this module by its bare name.
network = importlib.import_module("examples.network")

REPEATS = 41
SHAPES = [(128, 28, 28, 32), (32, 14, 14, 256), (32, 56, 56, 64)]
IMAGES = (128, 28, 28, 1)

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


def step_work(params: Any, state: Any, apply: Function, shape: Shape) -> tuple[Work, Any]:
    images = jax.random.normal(jax.random.key(0), shape)
    args = (params, state, workloads.SGD.init(params), images, jnp.arange(shape[0]) % 10)
    return Work(workloads.training_step(apply), args), args


def main_job_step(shape: Shape) -> tuple[Work, Any]:
    model = network.build(jax.random.key(0), shape[1:], 10)
    return step_work(model, model.init_state(), workloads.apply_model, shape)


def row(name: str, shape: Shape, peer: str, ours: float, theirs: float) -> list[Any]:
    return [name, shape, peer, f"{1e3 * theirs:.1f}", f"{1e3 * ours:.1f}", f"{theirs / ours:.2f}"]


def against_peers() -> Iterator[list[Any]]:
    def duel(ours: Work, theirs: Work) -> Any:
        return timing.race({"ours": timing.runner(ours), "theirs": timing.runner(theirs)}, REPEATS)

    for name in layer_works(SHAPES[0]):
        for shape in SHAPES:
            yield row(name, shape, "Flax", **duel(*layer_works(shape)[name]))

    init, apply = flax_peer.init_and_apply(
        flax_peer.SmallNetwork(network.STAGES, network.HIDDEN), IMAGES[1:]
    )
    params, state = init(jax.random.key(0))
    calls = {
        "jaxops": timing.runner(*main_job_step(IMAGES)),
        "Flax": timing.runner(*step_work(params, state, apply, IMAGES)),
        "PyTorch": torch_peer.small_network_step(network.STAGES, network.HIDDEN, IMAGES),
    }
    seconds = timing.race(calls, REPEATS)
    for peer in ("Flax", "PyTorch"):
        yield row("main job's step", IMAGES, peer, seconds["jaxops"], seconds[peer])

    for name, (function, count) in ELEMENTWISE.items():
        shapes: list[Shape] = [SHAPES[0]] * count
        shapes = shapes or [SHAPES[0], ()]
        works = (work_of(f, *shapes) for f in (getattr(jaxops, name), function))
        yield row(name, SHAPES[0], "JAX", **duel(*works))


def at_ten_times_the_batch() -> Iterator[list[Any]]:
    def grown(shape: Shape) -> list[Shape]:
        return [shape, (10 * shape[0], *shape[1:])]

    # From a size that is already past the last-level cache.
    cases = {
        name: [(layer_works(s)[name][0], None) for s in grown((64, 56, 56, 64))]
        for name in layer_works(SHAPES[0])
    }
    for name, pair in (
        cases | {"main job's step": list(map(main_job_step, grown((512, *IMAGES[1:]))))}
    ).items():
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


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}, Flax {flax.__version__}; medians of {REPEATS} interleaved runs")
    timing.print_table(
        ["work", "shape", "peer", "peer ms", "jaxops ms", "speed-up"], against_peers()
    )
    timing.print_table(["at ten times the batch", "time", "memory"], at_ten_times_the_batch())


if __name__ == "__main__":
    main()
