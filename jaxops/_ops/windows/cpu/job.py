"""One pass of one convolution, as the CPU's forms see it: with the channels last."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.export import is_symbolic_dim

from jaxops._core.autodiff.trilinear import Operands, Role
from jaxops._ops.windows.geometry import Slide, Windows


@dataclasses.dataclass(frozen=True)
class Job:
    result: Role
    windows: Windows
    groups: int
    inputs: int
    """The channels of x in one group. `outputs` are those of y."""
    outputs: int
    batch: int | None
    """`None` if the batch is symbolic or may be sharded, so that it must stay whole."""
    dtype: Any
    """The one that the result will be rounded to."""
    is_bfloat16: bool
    """Whether the operands are."""
    may_round: bool
    """Whether an error is allowed that is small only in norm."""

    @classmethod
    def of(
        cls,
        result: Role,
        operands: Operands,
        windows: Windows,
        groups: int,
        dtype: Any,
        *,
        may_round: bool,
        may_be_sharded: bool,
    ) -> "Job":
        if result == "w":
            inputs, outputs = (operands[role].shape[-1] // groups for role in ("x", "y"))
        else:
            inputs, outputs = operands["w"].shape[-2], operands["w"].shape[-1] // groups
        images = operands["x" if result == "y" else "y"]
        batch = None if may_be_sharded or is_symbolic_dim(images.shape[0]) else images.shape[0]
        is_bfloat16 = bool(images.dtype == jnp.bfloat16)
        return cls(result, windows, groups, inputs, outputs, batch, dtype, is_bfloat16, may_round)

    def but(self, *, slides: Any = None, **changes: Any) -> "Job":
        if slides is not None:
            changes["windows"] = Windows(tuple(slides), len(slides) + 1)
        return dataclasses.replace(self, **changes)

    @property
    def slides(self) -> tuple[Slide, ...]:
        return self.windows.slides

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(slide.window for slide in self.slides)

    @property
    def strides(self) -> int:
        """How many pixels of x there are for each of y."""
        return math.prod(slide.stride for slide in self.slides)

    @property
    def x_pixels(self) -> int:
        return math.prod(slide.size for slide in self.slides)

    @property
    def y_pixels(self) -> int:
        return math.prod(slide.steps for slide in self.slides)

    @property
    def weights(self) -> int:
        """One example's share of the filter, for a form that copies it. An open batch is large."""
        return self.windows.cells * self.inputs * self.outputs // self.batch if self.batch else 0

    @property
    def elements(self) -> int:
        """The size of one example's x and y together."""
        return self.groups * (self.x_pixels * self.inputs + self.y_pixels * self.outputs)


Run = Callable[[Job, Operands], Array]
"""Runs a job in its best form. The result has at least float32."""


@dataclasses.dataclass(frozen=True)
class Form:
    """A way to run a job. One that only turns it into simpler jobs hands those to `run`."""

    job: Job
    run: Run

    @property
    def copies(self) -> int:
        """About how many elements the form stores for one example, beside its result."""
        return 0

    def __call__(self, operands: Operands) -> Array:
        if self.job.result == "y":
            return self.convolve(operands["x"], operands["w"])
        if self.job.result == "x":
            return self.data_gradient(operands["w"], operands["y"])
        return self.filter_gradient(operands["x"], operands["y"])

    def convolve(self, x: Array, w: Array) -> Array:
        raise NotImplementedError

    def data_gradient(self, w: Array, g: Array) -> Array:
        raise NotImplementedError

    def filter_gradient(self, x: Array, g: Array) -> Array:
        raise NotImplementedError
