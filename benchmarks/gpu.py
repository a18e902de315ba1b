"""Check and time the kernels on this machine's GPU, beside XLA, Flax and PyTorch.

python -m benchmarks.gpu                # errors, sweeps and defaults
python -m benchmarks.gpu resnet peers   # beside Flax and PyTorch, which compile for minutes
python -m benchmarks.gpu tune           # try other kernel settings
python -m benchmarks.gpu --toy          # a dry run under the interpreter, whose times mean nothing
"""

import argparse
import dataclasses
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import custom_kernels
from benchmarks import reference, timing, workloads
from benchmarks.sweeps import sweeps_of
from benchmarks.workloads import Shape, Work

DTYPE = jnp.bfloat16
Rows = Iterator[list[Any]]


class Setup(NamedTuple):
    kernel: str
    ragged: Shape
    large: Shape
    norms: dict[Shape, int]
    """Batch-norm shapes, and how many layers have each."""
    row_counts: tuple[int, ...]
    images: tuple[int, int]
    """The ResNet's batch and side."""
    repeats: int
    burst: int

    def race(self, works: dict[str, Work], **others: Callable[[], Any]) -> dict[str, float]:
        calls = {name: timing.runner(work, cold=True) for name, work in works.items()}
        return timing.race(calls | others, self.repeats, self.burst)

    def both(self, make: Callable[[str], Work]) -> dict[str, Work]:
        return {"pallas": make(self.kernel), "xla": make("xla")}


REAL = Setup(
    "pallas",
    ragged=(25, 55, 55, 96),
    large=(256, 56, 56, 256),
    norms={(256, side, side, c): n for (side, c), n in workloads.RESNET50_NORMS.items()},
    row_counts=tuple(2**n for n in range(11, 21, 2)),
    images=(256, 224),
    repeats=9,
    burst=10,
)
TOY = Setup("interpret", (3, 5, 7, 12), (2, 4, 4, 64), {(2, 4, 4, 64): 1}, (4,), (2, 32), 1, 1)


class Op(NamedTuple):
    make: Callable[..., Work]
    """Takes the shape, the dtype and the implementation."""
    truth: Callable[..., Any]


OPS = {
    "multiply_scale_factor": Op(workloads.scale_factor, reference.scale_factor),
    "batch_norm": Op(
        workloads.batch_norm, functools.partial(reference.batch_norm, activation="relu")
    ),
    "batch_norm with residual": Op(
        functools.partial(workloads.batch_norm, residual=True),
        functools.partial(reference.batch_norm, activation="relu"),
    ),
} | {
    f"bias_activation {name}": Op(
        functools.partial(workloads.bias_activation, activation=name),
        functools.partial(reference.bias_activation, activation=name),
    )
    for name in reference.ACTIVATIONS
    if name
}


def milliseconds(seconds: dict[str, float]) -> list[str]:
    return [f"{1e3 * s:.3f}" for s in seconds.values()]


def errors(setup: Setup) -> Rows:
    """The worst relative error of a result or gradient, against float64."""
    yield ["op", "pallas", "xla"]
    for name, op in OPS.items():
        works = setup.both(functools.partial(op.make, setup.ragged, DTYPE))
        args = workloads.random_arguments(works["xla"].args)
        want = jax.tree.leaves(op.truth(*args))
        results = (jax.tree.leaves(jax.jit(w.function)(*args)) for w in works.values())
        worst = [jnp.array(list(map(reference.relative_error, got, want))).max() for got in results]
        yield [name, *(f"{error:.1e}" for error in worst)]
        if not worst[0] < 5e-3:
            raise SystemExit(f"The kernel for {name} is wrong, so its time is of no interest.")


def sweeps(setup: Setup) -> Rows:
    """Each sweep's time, and its useful bytes per second as a share of a copy's."""
    yield ["op", "sweep", "pallas ms", "xla ms", "pallas share", "xla share", "copy GB/s"]
    x = jax.ShapeDtypeStruct(setup.large, DTYPE)
    copy = timing.runner(Work(jnp.copy, (x,)), cold=True)
    for name, op in OPS.items():
        for sweep in sweeps_of(op.make(setup.large, DTYPE, "xla")):
            seconds = setup.race(setup.both(sweep.work), copy=copy)
            bandwidth = 2 * x.size * x.dtype.itemsize / seconds.pop("copy")
            shares = [f"{sweep.useful_bytes() / s / bandwidth:.0%}" for s in seconds.values()]
            yield [name, sweep.name, *milliseconds(seconds), *shares, f"{bandwidth / 1e9:.0f}"]


def peers(setup: Setup) -> Rows:
    """Batch norm + ReLU, forward and backward, on ResNet-50's shapes, in milliseconds."""
    from benchmarks import flax_peer, torch_peer

    yield ["shape", "pallas", "xla", "Flax", "PyTorch cuDNN", "torch.compile"]
    totals: dict[str, float] = {}
    device = "cuda" if setup is REAL else "cpu"
    for shape, layers in setup.norms.items():
        works = setup.both(functools.partial(workloads.batch_norm, shape, DTYPE))
        seconds = setup.race(works | {"flax": flax_peer.batch_norm(shape, DTYPE)})
        calls = {f"torch {c}": torch_peer.batch_norm(shape, device, c) for c in (False, True)}
        seconds |= timing.race(calls, setup.repeats, setup.burst, torch_peer.wait)
        totals = {name: totals.get(name, 0) + layers * s for name, s in seconds.items()}
        yield [shape, *milliseconds(seconds)]
    yield ["all layers", *milliseconds(totals)]


def resnet(setup: Setup) -> Rows:
    """A ResNet-50 training step in bfloat16, in milliseconds."""
    from benchmarks import flax_peer

    # The interpreter would take many minutes over a whole ResNet.
    names = ["pallas", "xla"] if setup is REAL else ["xla"]
    yield [*names, "Flax"]
    calls = {}
    for name in [*names, "flax"]:
        init, apply = flax_peer.resnet50() if name == "flax" else workloads.resnet50(name)
        work = workloads.step_work(init, apply, *setup.images)
        params, state = jax.jit(init)(jax.random.key(0))
        images, labels = workloads.random_arguments(work.args[3:])
        args = (params, state, workloads.SGD.init(params), images, labels % 1000)
        calls[name] = timing.runner(work, args)
    yield milliseconds(timing.race(calls, setup.repeats, min(setup.burst, 3)))


def defaults(setup: Setup) -> Rows:
    """The kernel's speed over XLA's by size, and the rows that it earns in KERNEL_WINS_FROM."""
    generation = getattr(jax.devices()[0], "compute_capability", "none")
    shapes = [(rows, 256) for rows in setup.row_counts]
    yield ["op", *shapes, "row"]
    for name in (
        "multiply_scale_factor",
        "bias_activation relu",
        "bias_activation hard_tanh",
        "batch_norm",
    ):
        works = [setup.both(functools.partial(OPS[name].make, shape, DTYPE)) for shape in shapes]
        gains = [seconds["xla"] / seconds["pallas"] for seconds in map(setup.race, works)]
        # A kernel also stops fusion with its neighbours, so a tie is not a win.
        wins = [w for i, w in enumerate(works) if min(gains[i:]) > 1.05]
        sizes = [math.prod(x.shape) * x.dtype.itemsize for x in (w["xla"].args[0] for w in wins)]
        work = name.replace("batch_norm", "batch_norm training")
        row = f'("{generation}", "{work}"): {sizes[0]},' if sizes else "none"
        yield [name, *(f"{gain:.2f}" for gain in gains), row]


ALTERNATIVES: dict[str, list[Any]] = {
    "loads_in_flight": [2, 4, 16, 32],
    "tiles_per_block": [32, 64, 128],
    "tiles_per_summing_block": [32, 64, 256, 512],
    "min_blocks": [132, 264, 528, 1056],
    "reverse_second_sweeps": [False],
}


def tune(setup: Setup) -> Rows:
    """Batch norm + ReLU in milliseconds. Each setting is varied in turn, and the best is kept."""
    shapes = list(setup.norms)[::3]
    yield ["setting", "value", *shapes, "sum"]
    best = custom_kernels.Tuning()
    for setting, values in ALTERNATIVES.items():
        totals = {}
        for value in [
            getattr(best, setting),
            *itertools.islice(values, None if setup is REAL else 1),
        ]:
            tuning = dataclasses.replace(best, **{setting: value})
            with custom_kernels.tuned(tuning):
                seconds = setup.race(
                    {str(s): workloads.batch_norm(s, DTYPE, setup.kernel) for s in shapes}
                )
            totals[tuning] = sum(seconds.values())
            yield [setting, value, *milliseconds(seconds | {"sum": totals[tuning]})]
        best = min(totals, key=totals.__getitem__)
    yield ["best", best]


SECTIONS = {f.__name__: f for f in (errors, sweeps, defaults, resnet, peers, tune)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"sections are {', '.join(SECTIONS)}; got {', '.join(unknown)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
    if not args.toy and jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU; --toy makes a dry run without one")

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, bfloat16")
    if args.toy:
        print("A dry run under the interpreter: the times mean nothing.")
    for name in args.sections or ["errors", "sweeps", "defaults"]:
        start = time.perf_counter()
        print(f"\n## {name}\n\n{SECTIONS[name].__doc__}")
        rows = SECTIONS[name](TOY if args.toy else REAL)
        timing.print_table(next(rows), rows)
        print(f"\nThis section took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
