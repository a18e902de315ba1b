"""Launching a sweep, for one example or for a vmapped batch of them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.experimental.pallas import mosaic_gpu as plgpu

from custom_kernels.mosaic.block import Block, Formula, Inputs, Outputs, Plan
from custom_kernels.mosaic.primitives import lowerable
from custom_kernels.mosaic.tiling import ALIGNMENT, MAX_ELEMENTS, TILE, ceil_div


# Under jit so that a model lowers each kernel once, however many layers use it.
@functools.partial(jax.jit, static_argnums=0)
def launch(plan: Plan, inputs: Inputs) -> Outputs:
    """Run the kernel over the whole tiles of flat inputs. Output tails are left unwritten."""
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
            merged = run(jax.tree.map(lambda a: a.reshape(size * examples, -1), inputs))
            outputs = jax.tree.map(lambda a: a.reshape(size, examples, -1), merged)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return run


def _launch_examples(plan: Plan, inputs: Inputs) -> Outputs:
    examples = jax.tree.leaves(inputs)[0].shape[0]

    def stride(size: int) -> int:
        return size if examples == 1 else ceil_div(size, ALIGNMENT) * ALIGNMENT

    def flatten(a: Array) -> Array:
        return jnp.pad(a, ((0, 0), (0, stride(a.shape[1]) - a.shape[1]))).ravel()

    types, tree = jax.tree.flatten(_output_types(plan, inputs))

    def body(input_refs: Inputs, *output_refs: Any) -> None:
        lowered = dataclasses.replace(plan, formula=lowerable(plan.formula, _tile_types(inputs)))
        Block(lowered, examples, input_refs, jax.tree.unflatten(tree, output_refs)).run()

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


def formula_types(formula: Formula, inputs: Inputs) -> Any:
    """Return the types of the results and the terms that `formula` gives for one tile."""
    return jax.eval_shape(formula, **_tile_types(inputs))


def _tile_types(inputs: Inputs) -> Any:
    dtypes = {name: a.dtype for name, a in (inputs.elements | inputs.tables).items()}
    dtypes |= dict.fromkeys(inputs.bits, jnp.bool_) | dict.fromkeys(inputs.rows, jnp.float32)
    return {name: _flat(TILE, dtype) for name, dtype in dtypes.items()}


def _output_types(plan: Plan, inputs: Inputs) -> Outputs:
    """Return the types of one example's outputs."""
    results, terms = formula_types(plan.formula, inputs)
    tiling = plan.tiling
    return Outputs(
        elements={n: _flat(tiling.size, r.dtype) for n, r in results.items() if r.dtype != bool},
        bits={n: _flat(tiling.words, jnp.uint16) for n, r in results.items() if r.dtype == bool},
        sums={n: _flat(plan.blocks * TILE, term.dtype) for n, term in terms.items()},
    )


def _flat(size: int, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), dtype)
