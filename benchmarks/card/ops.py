"""Single ops, forward and backward: their errors, their kernels, and their speed by size."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from benchmarks import workloads
from benchmarks.card.row import Decision, JaxProgram, Row, Setup, Target, TorchProgram
from benchmarks.measuring import sweeps
from benchmarks.peers import flax_norms, flax_peer
from benchmarks.workloads import Shape, Work
from jaxops import _kernels
from jaxops._ops.normalization.folding.conditions import fold_name
from jaxops._ops.normalization.folding.site import sites_in
from jaxops._tools.autotune.fold_checking import differences, fault_among
from tests.support import reference

_MIB = 2**20
_LARGEST_ERROR = 5e-3  # A little over one rounding of bfloat16, in norm.
_TOY_SHAPE = (2, 4, 4, 64)


class Op(NamedTuple):
    make: Callable[..., Work]
    """Takes the shape, the dtype and the implementation."""
    truth: Callable[..., Any]
    kernels: tuple[str, ...] = ("forward", "backward")


def _row_norm(name: str, truth: Callable[..., Any]) -> Op:
    return Op(partial(workloads.per_example_norm, name), partial(truth, eps=workloads.NORM_EPS))


def _batch_norm(residual: bool) -> Op:
    return Op(
        partial(workloads.batch_norm, residual=residual),
        partial(reference.batch_norm, activation="relu"),
        ("statistics", "normalise", "gradient sums", "input gradient"),
    )


OPS = {
    "layer norm": _row_norm("layer norm", reference.layer_norm),
    "RMS norm": _row_norm("RMS norm", partial(reference.row_norm, centred=False)),
    "batch norm + add + ReLU": _batch_norm(residual=True),
    "batch norm + ReLU": _batch_norm(residual=False),
    "add + layer norm": _row_norm("add + layer norm", reference.add_and_layer_norm),
    "glu": Op(workloads.glu, reference.glu),
    "scale factor": Op(workloads.scale_factor, reference.scale_factor, ("forward",)),
} | {
    f"bias + {name}": Op(
        partial(workloads.bias_activation, activation=name),
        partial(reference.bias_activation, activation=name),
    )
    for name in reference.ACTIVATIONS
    if name
}

# From below the size at which a kernel should start to win, with narrow and wide rows.
_ROWS: list[Shape] = [
    (4, 1024, 1024),
    (8, 1024, 768),
    (256, 197, 768),
    (4, 1024, 4096),
    (256, 56, 56, 96),
]
_ROWS += [(32, 1024, 4096), (2, 1024, 1024)]
_IMAGES: list[Shape] = [(64, 16, 16, 256), (256, 14, 14, 256), (256, 7, 7, 2048), (256, 56, 56, 64)]
_IMAGES += [(256, 28, 28, 512), (32, 16, 16, 256)]
_BLOCK_ENDS = [(56, 256), (28, 512), (14, 1024), (7, 2048)]


def _shapes(setup: Setup, shapes: list[Shape]) -> list[Shape]:
    return [_TOY_SHAPE] if setup.toy else shapes


def _size(shape: Shape, setup: Setup) -> int:
    return math.prod(shape) * jnp.dtype(setup.dtype).itemsize


def _named(name: str, shape: Shape, setup: Setup) -> str:
    return f"{name}, {shape}, {_size(shape, setup) / _MIB:.0f} MiB"


def _both_ways(name: str, shape: Shape, setup: Setup) -> dict[str, Any]:
    make = partial(OPS[name].make, shape, setup.dtype)
    ways = {"xla": "xla", "pallas": setup.kernels}
    return {rival: JaxProgram(partial(make, way)) for rival, way in ways.items()}


def _error(truth: Callable[..., Any], args: Any, results: Any) -> float:
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(truth(*args)), strict=True)
    worst = float(np.max([reference.relative_error(*pair) for pair in pairs]))
    if not worst < _LARGEST_ERROR:
        raise ValueError(f"a result is off by {worst:.1e}")
    return worst


def errors(setup: Setup) -> Iterator[Row]:
    """The worst relative error of a result or gradient: against float64, or a fold's two ops."""
    # It fills no whole number of tiles.
    shape: Shape = (3, 5, 7, 12) if setup.toy else (7, 55, 55, 96)
    for name, op in OPS.items():
        yield Row(name, _both_ways(name, shape, setup), check=partial(_error, op.truth))
    for training, shape in _folds(setup, setup.batch // 4):
        yield _checked_fold(shape, setup, training)


def _folds(setup: Setup, batch: int) -> Iterator[tuple[bool, Shape]]:
    """List the ends of ResNet-50's blocks. With fixed statistics, only bfloat16 is folded."""
    shapes = [(batch, side, side, channels) for side, channels in _BLOCK_ENDS]
    modes = (True, False) if setup.dtype == "bfloat16" else (True,)
    return itertools.product(modes, [(2, 4, 4, 256)] if setup.toy else shapes)


def _checked_fold(shape: Shape, setup: Setup, training: bool) -> Row:
    @functools.cache
    def site() -> Any:
        function, args = workloads.block_end(shape, setup.dtype, training)
        return sites_in(jax.jit(function).trace(*args).jaxpr)[0]

    def make() -> Work:
        return Work(partial(differences, site()), (ShapeDtypeStruct((), "uint32"),))

    def check(_: Any, found: Any) -> float:
        if fault := fault_among(jax.device_get(found), site()):
            raise ValueError(fault)
        return max(map(float, found.values()))

    rivals = {"xla": JaxProgram(make, "xla-folded")}
    return Row(_named(fold_name(training), shape, setup), rivals, check=check)


def _torch_norm(name: str, shape: Shape, setup: Setup) -> Any:
    from benchmarks.peers import torch_norms

    work = OPS[name].make(shape, setup.dtype, "xla")
    return torch_norms.runner(name, work, setup.torch_device, compiled=True)


def _norm_row(name: str, shape: Shape, setup: Setup, op: str | None) -> Row:
    """`op` is the one whose default the row decides, and has a target."""
    if name in workloads.NORMS:
        flax = partial(OPS[name].make, shape, setup.dtype, function=flax_norms.NORMS[name])
    else:
        flax = partial(flax_peer.batch_norm, shape, setup.dtype, "add" in name)
    rivals = _both_ways(name, shape, setup) | {"Flax": JaxProgram(flax)}
    rivals["torch.compile"] = TorchProgram(partial(_torch_norm, name, shape, setup))
    size, peers = _size(shape, setup), ("xla", "Flax", "torch.compile")
    has_target = op and (size >= 8 * _MIB or setup.toy)
    return Row(
        _named(name, shape, setup),
        rivals,
        targets=(Target(("pallas",), peers, 1.2),) if has_target else (),
        decides=Decision(op, size) if op else None,
        agree=("xla", "pallas"),
    )


def norms(setup: Setup) -> Iterator[Row]:
    """The norms, forward and backward."""
    for rows, images in itertools.zip_longest(_shapes(setup, _ROWS), _shapes(setup, _IMAGES)):
        yield _norm_row("layer norm", rows, setup, "layer_norm")
        yield _norm_row("RMS norm", rows, setup, "rms_norm")
        if images:
            yield _norm_row("batch norm + add + ReLU", images, setup, "batch_norm")
    for name, shapes in ("add + layer norm", _ROWS[1:3]), ("batch norm + ReLU", _IMAGES[1:4]):
        yield from (_norm_row(name, shape, setup, None) for shape in _shapes(setup, shapes))


def defaults(setup: Setup) -> Iterator[Row]:
    """What else a recorded run decides: the fold beside its two ops, and bias + ReLU."""
    for training, shape in _folds(setup, setup.batch):
        make = partial(workloads.block_end, shape, setup.dtype, training)
        rivals = {name: JaxProgram(make, f"xla-{name}") for name in ("unfolded", "folded")}
        op, target = fold_name(training), Target(("folded",), ("unfolded",), 1.0)
        decides = Decision(op, _size(shape, setup), "folded", "unfolded")
        yield Row(_named(op, shape, setup), rivals, (target,), decides)
    for shape in _shapes(setup, [(2**power, 256) for power in (13, 15, 17, 19)]):
        yield Row(
            _named("bias + relu", shape, setup),
            _both_ways("bias + relu", shape, setup),
            decides=Decision("bias_activation", _size(shape, setup)),
            agree=("xla", "pallas"),
        )


@functools.cache
def _kernels_of(name: str, shape: Shape, setup: Setup) -> dict[str, Work]:
    work = OPS[name].make(shape, setup.dtype, setup.kernels)
    return dict(zip(OPS[name].kernels, sweeps.kernels_alone(work), strict=True))


def _kernel_row(name: str, kernel: str, shape: Shape, setup: Setup) -> Row:
    def alone() -> Work:
        return _kernels_of(name, shape, setup)[kernel]

    def copy() -> Work:
        # A plain copy would not be a kernel. Negating moves the same bytes.
        return Work(jnp.negative, (ShapeDtypeStruct((sweeps.bytes_of(alone()) // 8,), "float32"),))

    rivals = {"copy": JaxProgram(copy), "pallas": JaxProgram(alone)}
    return Row(
        _named(f"{name}: {kernel}", shape, setup), rivals, (Target(("pallas",), ("copy",), 0.9),)
    )


def kernels(setup: Setup) -> Iterator[Row]:
    """Each kernel by itself, beside a copy that reads and writes as many bytes in all."""
    cases = [(name, shape) for shape in _shapes(setup, [(32, 32, 32, 1024)]) for name in OPS]
    if not setup.toy:
        cases[3:3] = [(name, (256, 56, 56, 256)) for name in list(OPS)[:3]]
    for name, shape in cases:
        yield from (_kernel_row(name, kernel, shape, setup) for kernel in OPS[name].kernels)


def _tuning_rows(setup: Setup, names: list[str], changes: list[tuple[str, Any]]) -> Iterator[Row]:
    for shape, name in itertools.product(_shapes(setup, [_IMAGES[1], _IMAGES[4]]), names):
        make = partial(OPS[name].make, shape, setup.dtype, setup.kernels)
        rivals = {"as it is": JaxProgram(make)}
        rivals |= {f"{field}={v}": JaxProgram(make, tuning={field: v}) for field, v in changes}
        yield Row(_named(name, shape, setup), rivals, agree=tuple(rivals))


def switches(setup: Setup) -> Iterator[Row]:
    """Each switch of the kernels' `Tuning` turned. One that never loses could go."""
    fields = dataclasses.asdict(_kernels.Tuning()).items()
    changes = [(field, not value) for field, value in fields if isinstance(value, bool)]
    names = ["batch norm + add + ReLU", "batch norm + ReLU", "bias + relu", "bias + gelu"]
    targets = tuple(Target((f"{field}={v}",), ("as it is",), 1.0) for field, v in changes)
    for row in _tuning_rows(setup, [*names, "scale factor"], changes):
        yield row._replace(targets=targets)


def tune(setup: Setup) -> Iterator[Row]:
    """Each number of the kernels' `Tuning`, halved and doubled."""
    fields = dataclasses.asdict(_kernels.Tuning()).items()
    changes = [(f, new) for f, old in fields if type(old) is int for new in (old // 2, 2 * old)]
    names = ["layer norm", "batch norm + add + ReLU"]
    return _tuning_rows(setup, names, [change for change in changes if change[1]])
