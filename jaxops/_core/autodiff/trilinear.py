"""One primitive for three passes that are each other's gradients, such as a convolution's.

Each pass takes two of the arrays x, w and y, is linear in both, and gives the third. As a primitive
it stays whole under every transformation, so that its form is chosen last, for the real target.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._core.autodiff.target import Target
from jaxops._core.compat import vary, varying_axes
from jaxops._core.sharding import reshard_like

Role = Literal["x", "w", "y"]
ROLES: tuple[Role, ...] = ("x", "w", "y")
Operands = dict[Role, Array]
Stack = frozenset[Role]
"""The two or three arrays that have one vmap's axis, in front of their own axes."""


class Passes(Protocol):
    def plainly(self, result: Role, operands: Operands) -> Array:
        """Run one pass in a way that gives the result its type."""

    def for_target(
        self, result: Role, operands: Operands, stacks: Sequence[Stack], target: Target
    ) -> Array:
        """Run one pass on arrays whose types have no sharding."""


@dataclasses.dataclass(frozen=True)
class _Call:
    passes: Passes
    result: Role
    stacks: tuple[Stack, ...] = ()

    @property
    def given(self) -> list[Role]:
        return [role for role in ROLES if role != self.result]

    def named(self, arrays: Sequence[Any]) -> Operands:
        return dict(zip(self.given, arrays, strict=True))

    def bind(self, operands: Operands) -> Array:
        arrays = [operands[role] for role in self.given]
        return trilinear_p.bind(*vary(arrays, varying_axes(arrays)), call=self)

    def __repr__(self) -> str:
        return f"{self.result} of {self.passes}"


trilinear_p = Primitive("convolution_pass")


def run_pass(passes: Passes, result: Role, operands: Operands) -> Array:
    """Return the array `result`, from the two others, which have one dtype."""
    return _Call(passes, result).bind(operands)


def over_stack(run: Any, result: Role, stack: Stack, operands: Operands) -> Array:
    """Map `run(operands)` over a stack. A result that is not in the stack is the sum."""
    results = jax.vmap(run, ({role: 0 if role in stack else None for role in operands},))(operands)
    return results if result in stack else jnp.sum(results, 0)


@functools.lru_cache(4096)
def _result_type(a: Any, b: Any, call: _Call, _mesh: Any) -> Any:
    run = functools.partial(call.passes.plainly, call.result)
    for stack in reversed(call.stacks):
        run = functools.partial(over_stack, run, call.result, stack)
    return jax.make_jaxpr(run)(call.named((a, b))).out_avals[0].update(weak_type=False)


@functools.partial(jax.jit, static_argnames="call")
def _compiled(a: Array, b: Array, *, call: _Call) -> Array:
    return trilinear_p.bind(a, b, call=call)


@trilinear_p.def_impl
def _evaluate(a: Array, b: Array, *, call: _Call) -> Array:
    with jax.disable_jit(False):
        return _compiled(a, b, call=call)


def _lower(is_cpu: bool, ctx: Any, *values: Any, call: _Call) -> Any:
    target = Target.of(ctx, is_cpu)

    def run(*arrays: Array) -> Array:
        return call.passes.for_target(call.result, call.named(arrays), call.stacks, target)

    # The types are settled by now. Without them a form may reshape freely, and XLA shards it.
    bare = [jax.core.ShapedArray(t.shape, t.dtype) for t in ctx.avals_in]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.disable_jit(False):
        return mlir.lower_fun(run, multiple_results=False)(ctx.replace(avals_in=bare), *values)


def _transpose(g: Any, a: Any, b: Any, *, call: _Call) -> list[Array | None]:
    if isinstance(g, ad.Zero):
        return [None, None]
    operands = call.named((a, b)) | {call.result: g}
    return [
        reshard_like(dataclasses.replace(call, result=role).bind(operands), operand.aval)
        if ad.is_undefined_primal(operand)
        else None
        for role, operand in zip(call.given, (a, b), strict=True)
    ]


def _batch(arrays: Sequence[Array], dims: Sequence[int | None], *, call: _Call) -> Any:
    mapped = [role for role, dim in zip(call.given, dims, strict=True) if dim is not None]
    arrays = [a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(arrays, dims, strict=True)]
    stacks = (frozenset([*mapped, call.result]), *call.stacks)
    return dataclasses.replace(call, stacks=stacks).bind(call.named(arrays)), 0


trilinear_p.def_abstract_eval(
    lambda a, b, *, call: _result_type(a, b, call, jax.sharding.get_abstract_mesh())
)
mlir.register_lowering(trilinear_p, functools.partial(_lower, False))
mlir.register_lowering(trilinear_p, functools.partial(_lower, True), platform="cpu")
ad.defjvp(
    trilinear_p,
    lambda tangent, a, b, *, call: trilinear_p.bind(tangent, b, call=call),
    lambda tangent, a, b, *, call: trilinear_p.bind(a, tangent, call=call),
)
ad.primitive_transposes[trilinear_p] = _transpose
batching.primitive_batchers[trilinear_p] = _batch
