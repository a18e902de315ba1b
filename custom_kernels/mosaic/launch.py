"""Launching a sweep, for one example or for a vmapped batch of them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.experimental.pallas import mosaic_gpu as plgpu

from custom_kernels.mosaic.block import Block, Inputs, Launch, Outputs
from custom_kernels.mosaic.tiling import ALIGNMENT, MAX_ELEMENTS, TILE, ceil_div


# Under jit so that a model lowers each kernel once, however many layers use it.
@functools.partial(jax.jit, static_argnums=0)
def launch(plan: Launch, inputs: Inputs) -> Outputs:
    """Run the kernel over the whole tiles of flat inputs. Output tails are left unwritten."""
    outputs = _batchable(plan)(jax.tree.map(lambda a: a[None], inputs))
    return jax.tree.map(lambda a: a[0], outputs)


def _batchable(plan: Launch) -> Any:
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
            merged = run(jax.tree.map(lambda a: a.reshape(size * examples, -1), inputs))
            outputs = jax.tree.map(lambda a: a.reshape(size, examples, -1), merged)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return run


def _launch_examples(plan: Launch, inputs: Inputs) -> Outputs:
    examples = jax.tree.leaves(inputs)[0].shape[0]

    def stride(size: int) -> int:
        return size if examples == 1 else ceil_div(size, ALIGNMENT) * ALIGNMENT

    def flatten(a: Array) -> Array:
        return jnp.pad(a, ((0, 0), (0, stride(a.shape[1]) - a.shape[1]))).ravel()

    types, tree = jax.tree.flatten(_output_types(plan))

    def body(input_refs: Inputs, *output_refs: Any) -> None:
        Block(plan, examples, input_refs, jax.tree.unflatten(tree, output_refs)).run()

    outputs = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct((examples * stride(t.size),), t.dtype) for t in types],
        grid=(examples * plan.blocks,),
        grid_names=("block",),
        kernel_name=plan.name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if plan.interpret else None,
        compiler_params=plgpu.CompilerParams(
            # No sweep reads what it writes, so the barriers around stores guard nothing.
            unsafe_no_auto_barriers=True,
            # Every layout is given, so there is no need to spend time inferring them.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(jax.tree.map(flatten, inputs))
    return jax.tree.unflatten(
        tree, [a.reshape(examples, -1)[:, : t.size] for a, t in zip(outputs, types, strict=True)]
    )


def _output_types(plan: Launch) -> Outputs:
    """Return the types of one example's outputs."""
    tiling, results, terms = plan.tiling, plan.formula.results, len(plan.formula.terms)
    return Outputs(
        elements={n: _flat(tiling.size, dtype) for n, dtype in results if dtype != jnp.bool_},
        bits={n: _flat(tiling.words, tiling.word_dtype) for n, d in results if d == jnp.bool_},
        sums=_flat(plan.blocks * terms * TILE, jnp.float32) if terms else None,
    )


def _flat(size: int, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), dtype)
