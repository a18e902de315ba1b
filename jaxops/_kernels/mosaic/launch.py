"""Handing a kernel's arrays to Mosaic GPU, or to its interpreter."""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._kernels.mosaic.block import ThreadBlock
from jaxops._kernels.mosaic.partial_sums import finished
from jaxops._kernels.mosaic.tiling import Tiling

_interpreter_lock = threading.Lock()  # The interpreter has one state for the whole process.


def launch(
    tiling: Tiling, operands: Sequence[Array], tables: Sequence[int] = (), whole: Sequence[Any] = ()
) -> list[Array]:
    """Run the kernel, and return its outputs.

    An operand may be longer than the kernel's shape, which then covers its start, and so may the
    results, whose `whole` types are then given. The operands at the places `tables` are joined into
    one array, so that XLA computes them all in one launch.
    """
    kernel = tiling.kernel
    inputs: list[Array] = []
    sources: dict[int, tuple[int, int]] = {}
    for i, (a, spec) in enumerate(zip(operands, kernel.operands, strict=True)):
        like, a = spec.type_in(tiling.shape), a.astype(_in_memory(a.dtype))
        joins = [sources[j][0] for j in tables if j < i and operands[j].dtype == spec.dtype]
        if i in tables and joins:
            sources[i] = joins[0], inputs[joins[0]].size
            inputs[joins[0]] = jnp.append(inputs[joins[0]], a)
        elif not spec.is_iota:
            sources[i] = len(inputs), 0
            inputs.append(a.reshape(like.shape) if a.size == like.size else a.ravel())

    types = list(map(tiling.buffer_types, kernel.outputs))
    for i, (spec, like) in enumerate(zip(kernel.outputs, whole, strict=False)):
        if not spec.summed and like.size > types[i][0].size:
            types[i] = [jax.ShapeDtypeStruct((like.size,), like.dtype)]
    leaves, tree = jax.tree.flatten(types)
    stored = tuple(jax.ShapeDtypeStruct(like.shape, _in_memory(like.dtype)) for like in leaves)
    call = MosaicCall(tiling, tuple(sources.items()), stored)
    run = interpreted if kernel.implementation == "interpret" else compiled
    return finished(tiling, jax.tree.unflatten(tree, run(call, *inputs)))


def _in_memory(dtype: Any) -> Any:
    return jnp.uint8 if dtype == jnp.bool_ else dtype


@dataclasses.dataclass(frozen=True)
class MosaicCall:
    """Everything about a launch that is fixed while tracing. Equal ones share their code."""

    tiling: Tiling
    sources: tuple[tuple[int, tuple[int, int]], ...]
    """For each operand that is read: which input holds it, and from which element on."""
    out_types: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def seen_types(self) -> list[list[jax.ShapeDtypeStruct]]:
        return list(map(self.tiling.buffer_types, self.tiling.kernel.outputs))

    def operands(self, inputs: Sequence[Any]) -> dict[int, Any]:
        """Find the operands in the inputs, which are arrays or refs."""
        specs, shape = self.tiling.kernel.operands, self.tiling.shape
        return {
            i: _part(inputs[j], start, specs[i].type_in(shape)) for i, (j, start) in self.sources
        }

    def run(self, operands: dict[int, Any], outputs: Sequence[Any], *, interpret: bool) -> None:
        types, tree = jax.tree.flatten(self.seen_types)
        refs = jax.tree.unflatten(
            tree, (_part(ref, 0, like) for ref, like in zip(outputs, types, strict=True))
        )
        ThreadBlock(self.tiling, operands, refs, interpret).run()

    def mosaic_kernel(self, body: Any, out_types: Sequence[Any], interpret: Any = None) -> Any:
        return plgpu.kernel(
            body,
            out_type=list(out_types),
            grid=(math.prod(self.tiling.grid),),
            grid_names=("block",),
            kernel_name=self.tiling.kernel.name,
            interpret=interpret,
            compiler_params=plgpu.CompilerParams(
                # A block that needs its stores ordered does that itself.
                unsafe_no_auto_barriers=True,
                # Every layout is given, so there is no need to spend time inferring them.
                lowering_semantics=plgpu.LoweringSemantics.Lane,
            ),
        )

    @property
    def in_place(self) -> tuple[int, int] | None:
        """The input that is written over, and the place of that result in `out_types`."""
        if not self.tiling.kernel.in_place:
            return None
        operand, output = self.tiling.kernel.in_place
        return dict(self.sources)[operand][0], sum(map(len, self.seen_types[:output]))


def _part(whole: Any, start: int, like: Any) -> Any:
    if whole.shape == like.shape:
        return whole
    part = (
        whole[start : start + like.size]
        if isinstance(whole, np.ndarray)
        else whole.at[pl.ds(start, like.size)]
    )
    return part.reshape(like.shape)


# Under jit so that a model traces each kernel once, however many layers use it.
@functools.partial(jax.jit, static_argnums=0)
def compiled(call: MosaicCall, *inputs: Array) -> list[Array]:
    def body(refs: Sequence[Any], *outputs: Any) -> None:
        call.run(call.operands(refs), outputs, interpret=False)

    if not call.in_place:
        return list(call.mosaic_kernel(body, call.out_types)(inputs))
    source, place = call.in_place

    def over(ref: Any, others: Sequence[Any], *outputs: Any) -> None:
        body([*others[:source], ref, *others[source:]], *outputs[:place], ref, *outputs[place:])

    def run(ref: Any) -> Any:
        types = call.out_types[:place] + call.out_types[place + 1 :]
        return call.mosaic_kernel(over, types)(ref, inputs[:source] + inputs[source + 1 :])

    ref = jax.new_ref(inputs[source])
    outputs = list(run(ref))
    return [*outputs[:place], jax.freeze(ref), *outputs[place:]]


def interpreted(call: MosaicCall, *inputs: Array) -> list[Array]:
    """Run it in a callback, since the interpreter's effects would rule out `jax.checkpoint`."""

    def on_the_host(*inputs: Any) -> list[Any]:
        with _interpreter_lock, jax.disable_jit(False):
            outputs = jax.device_get(_interpret(call, call.operands(list(map(np.asarray, inputs)))))
        pairs = zip(outputs, call.out_types, strict=True)
        return [np.resize(a, like.shape) for a, like in pairs]

    return jax.pure_callback(on_the_host, list(call.out_types), *inputs)


@functools.partial(jax.jit, static_argnums=0)
def _interpret(call: MosaicCall, operands: dict[int, Array]) -> list[Array]:
    def body(refs: dict[int, Any], *outputs: Any) -> None:
        call.run(refs, outputs, interpret=True)

    seen = jax.tree.leaves(call.seen_types)
    types = [jax.ShapeDtypeStruct(like.shape, _in_memory(like.dtype)) for like in seen]
    return call.mosaic_kernel(body, types, plgpu.InterpretGPUParams(detect_races=True))(operands)
