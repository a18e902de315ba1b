"""What a section of the GPU benchmark is made of.

A section is a function `rows(setup)` that yields `Row`s, the most important first. Every process
lists its section again, so listing should be quick: the work is made only when `make` is called.
"""

import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from benchmarks.workloads import Work

# An unfolded ResNet-50 step has 47 MB of scratch for each. The rest is for workspaces.
_BYTES_FOR_AN_IMAGE = 110e6


class Setup(NamedTuple):
    mode: Literal["card", "offline", "toy"]
    """Offline, programs are compiled for an H100 and not run. A toy run is tiny, on the CPU."""
    dtype: str
    memory: float
    """The bytes that JAX may take on the card."""

    @property
    def toy(self) -> bool:
        return self.mode == "toy"

    @property
    def kernels(self) -> str:
        """The default that runs a kernel wherever one can."""
        return "interpret" if self.toy else "pallas"

    @property
    def batch(self) -> int:
        """A ResNet-50's batch: 256 on an H100, and 64 on a T4. Other steps scale with it."""
        return min(2 ** int(math.log2(self.memory / _BYTES_FOR_AN_IMAGE)), 256)

    @property
    def torch_device(self) -> str:
        return "cpu" if self.toy else "cuda"


class JaxProgram(NamedTuple):
    """Its arguments are drawn at random: integers lie in [0, 1000), and floats are normal.

    float32 arrays of rank 2 or more count as weights, and are divided by the root of their fan-in.
    """

    make: Callable[[], Work]
    default: str = "xla"
    """The name for `default_implementation` under which it is made and traced."""
    tuning: Mapping[str, Any] = {}
    """The fields of the kernels' `Tuning` to change."""


class TorchProgram(NamedTuple):
    """It runs in a process of its own, and is left out where PyTorch is not installed."""

    make: Callable[[], Callable[[], Any]]
    """Imports PyTorch, makes new arguments, and returns a call that does the work once."""


class Target(NamedTuple):
    """The fastest of `ours` should be `speed` times as fast as the fastest of `peers`."""

    ours: tuple[str, ...]
    peers: tuple[str, ...]
    speed: float


class Decision(NamedTuple):
    """With a recorded run, `ours` against `baseline` decides what `op` does with no setting."""

    op: str
    size: int
    """The bytes that the op gives to `recorded.won`."""
    ours: str = "pallas"
    baseline: str = "xla"


class Row(NamedTuple):
    name: str
    rivals: Mapping[str, JaxProgram | TorchProgram]
    targets: tuple[Target, ...] = ()
    decides: Decision | None = None
    agree: tuple[str, ...] = ()
    """Rivals whose results must be those of the first of them, within 2% in norm."""
    heavy: bool = False
    """A program of many milliseconds or gigabytes. Others are repeated within one program."""
    check: Callable[[Any, Any], float] | None = None
    """In place of timing: takes the arguments and the results, and returns the error or raises."""


def rows_of(section: str, setup: Setup) -> list[Row]:
    """`section` names a function, as "module:function"."""
    module, function = section.split(":")
    return list(getattr(importlib.import_module(module), function)(setup))
