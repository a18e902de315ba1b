"""Running a convolution's pass the way that suits the platform and the devices of its program."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxops._core.autodiff.target import Target
from jaxops._core.autodiff.trilinear import ROLES, Operands, Role, Stack, over_stack
from jaxops._core.dtypes import cast, widen
from jaxops._ops.windows import patches
from jaxops._ops.windows.cpu import forms
from jaxops._ops.windows.cpu.job import Job
from jaxops._ops.windows.geometry import Windows, layouts
from jaxops._ops.windows.native import Native, Plain, rearranged

TINY = 512  # On arrays of no more elements, compiling a form costs more than it ever saves.
_FASTEST_PRECISIONS = (None, "default", lax.Precision.DEFAULT)


@dataclasses.dataclass(frozen=True)
class ConvolutionPasses:
    windows: Windows
    groups: int
    dtype: Any
    """That of the values. They may come widened, to get a result that is not rounded to it."""
    precision: Any
    fast_math: bool

    def plainly(self, result: Role, operands: Operands) -> Array:
        return Plain(self.windows, self.groups, self.precision).run(result, operands)

    def for_target(
        self, result: Role, operands: Operands, stacks: Sequence[Stack], target: Target
    ) -> Array:
        if stacks and (shared := [i for i, stack in enumerate(stacks) if "w" not in stack]):
            return self._in_one_batch(result, operands, stacks, target, shared[-1])
        dtype = jnp.result_type(*operands.values())
        if target.is_cpu and self._suits_the_cpu_forms(operands, stacks, target):
            return cast(self._on_cpu(result, operands, stacks, target), dtype)
        is_unsound = patches.are_needed(self.windows, self.groups, bool(stacks), target.split_axes)
        # Within a loop, a CPU is fast only on the usual layouts.
        whole = Plain if target.is_cpu and not target.split_axes else Native
        form = patches.Patches if is_unsound else whole
        run: Any = functools.partial(form(self.windows, self.groups, self.precision).run, result)
        if result == "w" and whole is Native and self._may_join_members(operands, stacks, target):
            run, stacks = self._filter_gradients_as_groups, stacks[:-1]
        for stack in reversed(stacks):
            run = functools.partial(over_stack, run, result, stack)
        # Accelerators accumulate half precision in float32 by themselves; XLA's CPU code may not.
        return cast(run(jax.tree.map(widen, operands) if target.is_cpu else operands), dtype)

    def _may_join_members(
        self, operands: Operands, stacks: Sequence[Stack], target: Target
    ) -> bool:
        """Tell whether this is an ensemble, which XLA can take as one grouped convolution."""
        if list(stacks) != [frozenset(ROLES)]:
            return False
        members, batch = operands["x"].shape[:2]
        if is_symbolic_dim(members) or batch == 1 or members == 0:
            return False
        return not patches.are_needed(self.windows, members * self.groups, True, target.split_axes)

    def _filter_gradients_as_groups(self, operands: Operands) -> Array:
        """vmap would merge the members into the batch, which costs a GPU further copies."""
        members, axis = len(operands["x"]), self.windows.channel_axis
        joined = {
            role: lax.collapse(jnp.moveaxis(images, 0, axis), axis, axis + 2)
            for role, images in operands.items()
        }
        dw = Native(self.windows, members * self.groups, self.precision).run("w", joined)
        outputs = layouts(self.windows.rank, axis)[1].index("O")
        apart = (
            *dw.shape[:outputs],
            members,
            dw.shape[outputs] // members,
            *dw.shape[outputs + 1 :],
        )
        return jnp.moveaxis(dw.reshape(apart), outputs, 0)

    def _in_one_batch(
        self, result: Role, operands: Operands, stacks: Sequence[Stack], target: Target, level: int
    ) -> Array:
        """The images of a stack that shares its filter are just more examples."""

        def places(role: Role) -> tuple[int, int]:
            """Where the stack's axis is, and where it goes: next to the batch."""
            levels = [i for i, stack in enumerate(stacks) if role in stack]
            return levels.index(level), len(levels) - 1

        merged = dict(operands)
        for role in operands.keys() - {"w"}:
            start, end = places(role)
            images = jnp.moveaxis(operands[role], start, end)
            merged[role], sizes = lax.collapse(images, end, end + 2), images.shape[end : end + 2]
        y = self.for_target(result, merged, [*stacks[:level], *stacks[level + 1 :]], target)
        if result == "w":
            return y
        start, end = places(result)
        return jnp.moveaxis(y.reshape(*y.shape[:end], *sizes, *y.shape[end + 1 :]), end, start)

    def _suits_the_cpu_forms(
        self, operands: Operands, stacks: Sequence[Stack], target: Target
    ) -> bool:
        """They know every size but the batch, and loop over a stack, which may be sharded."""
        sizes = [slide.size for slide in self.windows.slides]
        for role, a in operands.items():
            batch = a.ndim - self.windows.rank
            sizes += a.shape if role == "w" else a.shape[:batch] + a.shape[batch + 1 :]
        if any(map(is_symbolic_dim, sizes)) or (stacks and target.split_axes):
            return False
        counts = [a.size for a in operands.values()]
        return any(map(is_symbolic_dim, counts)) or (min(counts) > 0 and max(counts) > TINY)

    def _on_cpu(
        self, result: Role, operands: Operands, stacks: Sequence[Stack], target: Target
    ) -> Array:
        """Bring the channels last, as XLA would for its own code."""
        rank, axis = self.windows.rank, self.windows.channel_axis
        given, last = (
            {"x": image, "w": filter_, "y": image}
            for image, filter_ in (layouts(rank, axis), layouts(rank, -1))
        )

        def run(operands: Operands) -> Array:
            arrays = {
                role: rearranged(cast(a, self.dtype), given[role], last[role])
                for role, a in operands.items()
            }
            job = Job.of(
                result,
                arrays,
                dataclasses.replace(self.windows, channel_axis=rank - 1),
                self.groups,
                jnp.result_type(*operands.values()),
                # A filter's gradient sums over all pixels anyway, so it keeps no zero or mask.
                may_round=(self.fast_math or result == "w")
                and self.precision in _FASTEST_PRECISIONS,
                may_be_sharded=target.split_axes > 0,
            )
            return rearranged(forms.run(job, arrays), last[result], given[result])

        for stack in reversed(stacks):
            run = functools.partial(over_stack, run, result, stack, in_turn=True)
        return run(operands)
