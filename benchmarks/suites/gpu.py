"""Check and time the kernels on this machine's GPU, beside XLA, Flax and PyTorch.

python -m benchmarks gpu                # errors, sweeps and defaults
python -m benchmarks gpu resnet peers   # beside Flax and PyTorch, which compile for minutes
python -m benchmarks gpu norms          # layer and RMS norm beside Flax and torch.compile
python -m benchmarks gpu tune           # try other kernel settings
python -m benchmarks gpu --toy          # a dry run under the interpreter, whose times mean nothing
"""

import argparse
import dataclasses
import functools
import importlib.util
import inspect
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.measuring import timing
from benchmarks.measuring.sweeps import alone, folded_norm, sweeps_of, useful_bytes
from benchmarks.workloads import Shape, Work
from jaxops import _kernels
from jaxops._core.settings import DEFAULTS, using
from jaxops._kernels.choice import LARGE_BYTES, version_obstacle
from jaxops._ops.normalization.folding.site import Site, sites_in
from jaxops._tools.autotune.fold_checking import differences, fault_among
from tests.support import reference

Rows = Iterator[list[Any]]

TARGET_SHARE_OF_COPY = 0.9
TARGET_NORM_OVER_FLAX = 1.3
TARGET_STEP_OVER_FLAX = 1.25
# An unfolded ResNet-50 step has 47 MB of scratch for each. The rest is for workspaces and PyTorch.
BYTES_FOR_AN_IMAGE = 110e6


class Setup(NamedTuple):
    kernel: str
    dtype: str
    device: str
    """As PyTorch names it."""
    timer: Callable[..., dict[str, float]]
    ragged: Shape
    large: Shape
    norms: dict[Shape, int]
    """Batch-norm shapes, and how many layers have each."""
    rows: tuple[Shape, ...]
    """The shapes for layer and RMS norm."""
    row_counts: tuple[int, ...]
    depths: tuple[int, ...]
    images: tuple[int, int]
    """The ResNet's batch and side."""
    steps: tuple[str, ...]
    """The defaults under which its step is timed."""
    alternatives: dict[str, list[Any]]
    """Values to try for the fields of `Tuning`."""

    def race(self, works: dict[str, Work], **others: Callable[[], Any]) -> dict[str, float]:
        calls = {name: timing.runner(work, cold=True) for name, work in works.items()}
        return self.timer(calls | others)

    def both(self, make: Callable[[str], Work]) -> dict[str, Work]:
        return {"pallas": make(self.kernel), "xla": make("xla")}


def for_card(compute_capability: float, memory: float) -> Setup:
    """Return the dtype that a card's tensor cores take, and a batch that fits in `memory` bytes."""
    batch = min(2 ** int(math.log2(memory / BYTES_FOR_AN_IMAGE)), 256)
    return Setup(
        kernel="pallas",
        dtype="bfloat16" if compute_capability >= 8 else "float16",
        device="cuda",
        timer=functools.partial(timing.device_race, repeats=5, burst=10),
        ragged=(25, 55, 55, 96),
        large=(batch, 56, 56, 256),
        norms={(batch, side, side, c): n for (side, c), n in workloads.RESNET50_NORMS.items()},
        rows=((batch, 56, 56, 96), (batch, 197, 768), (batch // 8, 1024, 4096)),
        row_counts=tuple(2**n for n in range(11, 21, 2)),
        depths=(3, 4, 6, 3),
        images=(batch, 224),
        steps=("xla", "xla-unfolded", "pallas", "pallas-unfolded"),
        alternatives={
            "loads_in_flight": [2, 4, 8, 16],
            "tiles_per_block": [16, 32, 64, 128],
            "tiles_per_summing_block": [32, 64, 128, 256, 512],
            "min_blocks": [132, 264, 528, 1056],
            "reverse_second_sweeps": [False, True],
        },
    )


TOY = Setup(
    kernel="interpret",
    dtype="bfloat16",
    device="cpu",
    timer=functools.partial(timing.race, repeats=1),
    ragged=(3, 5, 7, 12),
    large=(1, 2, 2, 256),
    norms={(1, 2, 2, 256): 1},
    rows=((8, 32),),
    row_counts=(4,),
    depths=(1,),
    images=(2, 16),
    steps=("xla-folded", "xla-unfolded"),  # The interpreter would take minutes.
    alternatives={"reverse_second_sweeps": [False]},
)


class Op(NamedTuple):
    make: Callable[..., Work]
    """Takes the shape, the dtype and the implementation."""
    truth: Callable[..., Any]


_NORM_TRUTHS: dict[str, Callable[..., Any]] = {
    "layer norm": reference.layer_norm,
    "RMS norm": functools.partial(reference.row_norm, centred=False),
    "add + layer norm": reference.add_and_layer_norm,
}
OPS = {
    name: Op(
        functools.partial(workloads.per_example_norm, name),
        functools.partial(truth, eps=workloads.NORM_EPS),
    )
    for name, truth in _NORM_TRUTHS.items()
}
OPS |= {
    "glu": Op(workloads.glu, reference.glu),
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
SAVE_PASSES = ("layer norm", "batch_norm with residual", "bias_activation relu")


def milliseconds(seconds: dict[str, float]) -> list[str]:
    return [f"{1e3 * s:.3f}" for s in seconds.values()]


def beside_target(ratio: float, target: float, form: str = "{:.2f}x") -> str:
    outcome = "met" if ratio >= target else "missed"
    return f"{form.format(ratio)} (target {form.format(target)}: {outcome})"


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def errors(setup: Setup) -> Rows:
    """The worst relative error of a result or gradient, against float64.

    Each of ResNet-50's folds, at its real size, is compared with its two ops instead.
    """
    yield ["op", "pallas", "xla"]
    for name, op in OPS.items():
        works = setup.both(functools.partial(op.make, setup.ragged, setup.dtype))
        args = workloads.random_arguments(works["xla"].args)
        want = jax.tree.leaves(op.truth(*args))
        results = (jax.tree.leaves(jax.jit(w.function)(*args)) for w in works.values())
        worst = [jnp.array(list(map(reference.relative_error, got, want))).max() for got in results]
        yield [name, *(f"{error:.1e}" for error in worst)]
        if not worst[0] < 5e-3:
            raise SystemExit(f"The kernel for {name} is wrong, so its time is of no interest.")
    for site in _resnet_folds(setup):
        found = differences(site, jax.devices()[0])
        worst_text = f"{np.max(list(found.values())):.1e}"
        variance = f"; variances {found['the variance']:.1e}" * site.training
        yield [
            f"fold {site}" + ", fixed statistics" * (not site.training),
            "",
            worst_text + variance,
        ]
        if fault := fault_among(found, site):
            raise SystemExit(f"The fold {site} is wrong: {fault}.")


def _resnet_folds(setup: Setup) -> list[Site]:
    init, _ = workloads.resnet50(None, setup.depths)
    batch, side = setup.images
    images = jax.ShapeDtypeStruct((batch, side, side, 3), setup.dtype)

    @jax.jit
    def both_modes(model: Any, state: Any, images: jax.Array) -> Any:
        return [model(images, state, training=training) for training in (True, False)]

    with using(DEFAULTS[setup.steps[0]]):
        return sites_in(both_modes.trace(*jax.eval_shape(init, jax.random.key(0)), images).jaxpr)


def sweeps(setup: Setup) -> Rows:
    """Each sweep's time, and its useful bytes per second as a share of a copy's."""
    yield ["op", "sweep", "pallas ms", "xla ms", "pallas share", "xla share", "copy GB/s"]
    # A plain copy is not a kernel, so the timer would not see it. Negating moves the same bytes.
    x = jax.ShapeDtypeStruct(setup.large, jnp.float32)
    copy = timing.runner(Work(jnp.negative, (x,)), cold=True)
    makers = {name: op.make for name, op in OPS.items()} | {"conv_batch_norm": folded_norm}
    for name, make in makers.items():
        for kernel in sweeps_of(make(setup.large, setup.dtype, setup.kernel)):
            seconds = setup.race(setup.both(functools.partial(alone, kernel)), copy=copy)
            bandwidth = 2 * x.size * x.dtype.itemsize / seconds.pop("copy")
            ours, xla = (useful_bytes(kernel) / s / bandwidth for s in seconds.values())
            shares = [beside_target(ours, TARGET_SHARE_OF_COPY, "{:.0%}"), f"{xla:.0%}"]
            copied = f"{bandwidth / 1e9:.0f}"
            yield [name, kernel.formula.name, *milliseconds(seconds), *shares, copied]


def peers(setup: Setup) -> Rows:
    """Batch norm + ReLU, forward and backward, on ResNet-50's shapes, in milliseconds."""
    from benchmarks.peers import flax_peer

    torch_modes = {"PyTorch cuDNN": False, "torch.compile": True} if has_torch() else {}
    yield ["shape", "pallas", "xla", "Flax", *torch_modes]
    totals: dict[str, float] = {}
    for shape, layers in setup.norms.items():
        works = setup.both(functools.partial(workloads.batch_norm, shape, setup.dtype))
        seconds = setup.race(works | {"Flax": flax_peer.batch_norm(shape, setup.dtype)})
        for name, compiled in torch_modes.items():
            from benchmarks.peers import torch_peer

            call = torch_peer.batch_norm(shape, setup.device, compiled)
            seconds |= setup.timer({name: call}, wait=torch_peer.wait)
        totals = {name: totals.get(name, 0) + layers * s for name, s in seconds.items()}
        yield [shape, *milliseconds(seconds)]
    yield ["all layers", *milliseconds(totals)]
    targets = {"Flax": TARGET_NORM_OVER_FLAX} | dict.fromkeys(torch_modes, 1.0)
    leads = [beside_target(totals[n] / totals["pallas"], target) for n, target in targets.items()]
    yield ["pallas's speed over it", "", f"{totals['xla'] / totals['pallas']:.2f}x", *leads]


def norms(setup: Setup) -> Rows:
    """The norms along rows, forward and backward, in milliseconds."""
    from benchmarks.peers import flax_norms

    rivals = ["xla", "Flax", *["torch.compile"] * has_torch()]
    yield ["norm", "shape", "pallas", *rivals, "pallas's speed over the fastest"]
    for name, shape in itertools.product(workloads.ROW_NORMS, setup.rows):
        make = functools.partial(workloads.per_example_norm, name, shape, setup.dtype)
        works = setup.both(make) | {"Flax": make(function=flax_norms.NORMS[name])}
        seconds = setup.race(works)
        if has_torch():
            from benchmarks.peers import torch_norms, torch_peer

            call = torch_norms.runner(name, works["xla"], setup.device, compiled=True, cold=True)
            seconds |= setup.timer({"torch.compile": call}, wait=torch_peer.wait)
        lead = min(seconds[rival] for rival in rivals) / seconds["pallas"]
        yield [name, shape, *milliseconds(seconds), beside_target(lead, 1.0)]


def resnet(setup: Setup) -> Rows:
    """A ResNet-50 training step. Its speed counts the gaps between its kernels too."""
    from benchmarks.peers import flax_peer

    yield ["step", "ms in kernels", "ms in all", "speed over Flax"]
    calls = _resnet_steps(setup, *flax_peer.resnet50(setup.depths), {"Flax": "xla"})
    ours = {name: name for name in setup.steps}
    calls |= _resnet_steps(setup, *workloads.resnet50(None, setup.depths), ours)
    # A step takes far longer than its dispatch, so the host's clock is the device's.
    whole, busy = timing.race(calls, repeats=9, burst=3), setup.timer(calls)
    if has_torch():
        from benchmarks.peers import torch_peer, torch_resnet

        step = torch_resnet.compiled_step(setup.depths, *setup.images, setup.device, setup.dtype)
        whole |= timing.race({"torch.compile": step}, repeats=9, burst=3, wait=torch_peer.wait)
        busy |= setup.timer({"torch.compile": step}, wait=torch_peer.wait)
    for name in whole:
        speed = whole["Flax"] / whole[name]
        folds = name in ours and DEFAULTS[name].folding != "never"
        text = beside_target(speed, TARGET_STEP_OVER_FLAX) if folds else f"{speed:.2f}x"
        yield [name, *milliseconds({"busy": busy[name], "whole": whole[name]}), text]


def _resnet_steps(
    setup: Setup, init: Callable[..., Any], apply: Callable[..., Any], defaults: dict[str, str]
) -> dict[str, Callable[[], Any]]:
    """Compile one model's step under each of `defaults`."""
    work = workloads.step_work(init, apply, *setup.images)
    params, state = jax.jit(init)(jax.random.key(0))
    images, labels = workloads.random_arguments(work.args[3:])
    args = (
        params,
        state,
        jax.jit(workloads.SGD.init)(params),
        images.astype(setup.dtype),
        labels % 1000,
    )
    calls = {}
    for label, name in defaults.items():
        with using(dataclasses.replace(DEFAULTS[name], one_device=True)):
            calls[label] = timing.runner(work, args)
    return calls


def defaults(setup: Setup) -> Rows:
    """The kernel's speed over XLA's by size. "pallas-large" takes the sizes that have a star."""
    shapes = [(rows, 256) for rows in setup.row_counts]
    sizes = [math.prod(shape) * jnp.dtype(setup.dtype).itemsize for shape in shapes]
    yield ["op", *(f"{size / 2**20:.3g} MiB" + "*" * (size >= LARGE_BYTES) for size in sizes)]
    for name in filter(SAVE_PASSES.__contains__, OPS):
        works = [
            setup.both(functools.partial(OPS[name].make, shape, setup.dtype)) for shape in shapes
        ]
        yield [name, *(f"{s['xla'] / s['pallas']:.2f}x" for s in map(setup.race, works))]


def tune(setup: Setup) -> Rows:
    """Batch norm + ReLU in milliseconds. Each setting is varied in turn, and the best is kept."""
    shapes = list(setup.norms)[::3]
    yield ["setting", "value", *shapes, "sum"]
    best = _kernels.Tuning()
    for setting, values in setup.alternatives.items():
        totals = {}
        for value in dict.fromkeys([getattr(best, setting), *values]):
            tuning = dataclasses.replace(best, **{setting: value})
            with _kernels.tuned(tuning):
                seconds = setup.race(
                    {str(s): workloads.batch_norm(s, setup.dtype, setup.kernel) for s in shapes}
                )
            totals[tuning] = sum(seconds.values())
            yield [setting, value, *milliseconds(seconds | {"sum": totals[tuning]})]
        best = min(totals, key=totals.__getitem__)
    yield ["best", best]


SECTIONS = {f.__name__: f for f in (errors, sweeps, defaults, resnet, peers, norms, tune)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args(argv)
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"sections are {', '.join(SECTIONS)}; got {', '.join(unknown)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
    if too_old := version_obstacle():
        parser.error(f"the benchmark {too_old}")
    if not args.toy and jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU; --toy makes a dry run without one")

    card, setup = jax.devices()[0], TOY
    if not args.toy:
        setup = for_card(float(card.compute_capability), card.memory_stats()["bytes_limit"])
    print(f"{card.device_kind}, JAX {jax.__version__}, {setup.dtype}, batch {setup.images[0]}")
    if args.toy:
        print("A dry run under the interpreter: the times mean nothing.")
    if not has_torch():
        print("PyTorch is not installed, so it is left out.")
    for name in args.sections or ["errors", "sweeps", "defaults"]:
        start = time.perf_counter()
        print(f"\n## {name}\n\n{inspect.getdoc(SECTIONS[name])}")
        rows = SECTIONS[name](setup)
        timing.print_table(next(rows), rows)
        print(f"\nThis section took {time.perf_counter() - start:.0f} s.")
