"""Launching a sweep, for one example or for a vmapped batch of them."""

import functools
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._kernels.mosaic.tiling import ALIGNMENT, MAX_ELEMENTS, ceil_div

Inputs: TypeAlias = Any
Outputs: TypeAlias = Any
"""Pytrees of arrays. An array is flat, or a matrix of rows."""


class Plan(Protocol):
    """Everything about a launch that is fixed while tracing. Equal plans share a kernel."""

    @property
    def name(self) -> str: ...

    @property
    def interpret(self) -> bool: ...

    @property
    def blocks(self) -> int:
        """The number of blocks for one example."""

    def output_types(self) -> Outputs:
        """Return the types of one example's outputs."""

    def run_block(self, examples: int, inputs: Inputs, outputs: Outputs) -> None:
        """Trace one block's work on refs, in which the examples lie end to end."""


# Under jit so that a model lowers each kernel once, however many layers use it.
@functools.partial(jax.jit, static_argnums=0)
def launch(plan: Plan, inputs: Inputs) -> Outputs:
    """Run the kernel that `plan` describes."""
    outputs = _batchable(plan)(jax.tree.map(lambda a: a[None], inputs))
    return jax.tree.map(lambda a: a[0], outputs)


def _batchable(plan: Plan) -> Any:
    """Return a launch over a leading axis of examples, into which vmap folds its own axis.

    Pallas's rule would add grid axes, which end at 65,535, and would misalign odd-sized examples.
    """

    @custom_vmap
    def run(inputs: Inputs) -> Outputs:
        return _launch_examples(plan, inputs)

    @run.def_vmap
    def run_batch(size: int, batched: list[Inputs], inputs: Inputs) -> tuple[Outputs, Outputs]:
        inputs = jax.tree.map(
            lambda a, mapped: a if mapped else lax.broadcast(a, (size,)), inputs, batched[0]
        )
        leaves = jax.tree.leaves(inputs)
        examples = leaves[0].shape[1]
        if size == 0 or max(a.size for a in leaves) > MAX_ELEMENTS:
            outputs = lax.map(run, inputs)
        else:
            merged = run(jax.tree.map(lambda a: lax.collapse(a, 0, 2), inputs))
            outputs = jax.tree.map(lambda a: a.reshape(size, examples, *a.shape[1:]), merged)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return run


def _launch_examples(plan: Plan, inputs: Inputs) -> Outputs:
    examples = jax.tree.leaves(inputs)[0].shape[0]

    def stride(size: int, *row: int) -> int:
        return size if examples == 1 or row else ceil_div(size, ALIGNMENT) * ALIGNMENT

    def flatten(a: Array) -> Array:
        if padding := stride(*a.shape[1:]) - a.shape[1]:
            a = jnp.pad(a, ((0, 0), (0, padding)))
        return lax.collapse(a, 0, 2)

    def joint(like: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((examples * stride(*like.shape), *like.shape[1:]), like.dtype)

    def apart(a: Array, like: Any) -> Array:
        return a.reshape(examples, -1, *like.shape[1:])[:, : like.shape[0]]

    types, tree = jax.tree.flatten(plan.output_types())

    def body(input_refs: Inputs, *output_refs: Any) -> None:
        plan.run_block(examples, input_refs, jax.tree.unflatten(tree, output_refs))

    outputs = plgpu.kernel(
        body,
        out_type=list(map(joint, types)),
        grid=(examples * plan.blocks,),
        grid_names=("block",),
        kernel_name=plan.name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if plan.interpret else None,
        compiler_params=plgpu.CompilerParams(
            # A sweep that needs its stores ordered does that itself.
            unsafe_no_auto_barriers=True,
            # Every layout is given, so there is no need to spend time inferring them.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(jax.tree.map(flatten, inputs))
    return jax.tree.unflatten(tree, map(apart, outputs, types))
