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
from jax import Array, lax
from jax.ad_checkpoint import Saveable
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops._core.autodiff.target import Target
from jaxops._core.compat import vary, varying_axes
from jaxops._core.sharding import reshard_like

Role = Literal["x", "w", "y"]
ROLES: tuple[Role, ...] = ("x", "w", "y")
Operands = dict[Role, Array]
Stack = frozenset[Role]
"""The two or three arrays that have one vmap's axis, in front of their own axes."""
_NO_MESH = jax.sharding.AbstractMesh((), ())


class Passes(Protocol):
    def plainly(self, result: Role, operands: Operands) -> Array:
        """Run one pass in a way that gives the result its type."""

    def for_target(
        self, result: Role, operands: Operands, stacks: Sequence[Stack], target: Target
    ) -> Array:
        """Run one pass on arrays whose types have no sharding."""


@dataclasses.dataclass(frozen=True)
class _PassCall:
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
    return _PassCall(passes, result).bind(operands)


def over_stack(
    run: Any, result: Role, stack: Stack, operands: Operands, in_turn: bool = False
) -> Array:
    """Map `run(operands)` over a stack. A result that is not in the stack is the sum."""
    members = {role: a for role, a in operands.items() if role in stack}

    def one(member: Operands) -> Array:
        return run(operands | member)

    # vmap would make a group of each member, and their number cannot be symbolic.
    in_turn |= any(is_symbolic_dim(a.shape[0]) for a in members.values())
    results = lax.map(one, members) if in_turn else jax.vmap(one)(members)
    return results if result in stack else jnp.sum(results, 0)


@functools.lru_cache(4096)
def _traced_plainly(a: Any, b: Any, call: _PassCall, _mesh: Any) -> Any:
    return jax.make_jaxpr(functools.partial(call.passes.plainly, call.result))(call.named((a, b)))


def _result_type(*types: Any, call: _PassCall) -> Any:
    """A stack's axis keeps its size and its sharding, which vmap of the pass would not manage."""
    if not call.stacks:
        program = _traced_plainly(*types, call, jax.sharding.get_abstract_mesh())
        return program.out_avals[0].update(weak_type=False)
    stack, named = call.stacks[0], dict[Role, Any](call.named(types))
    members = [
        _with_axes(t, t.shape[1:], t.sharding.spec[1:], t.sharding.mesh) if role in stack else t
        for role, t in named.items()
    ]
    one = _result_type(*members, call=dataclasses.replace(call, stacks=call.stacks[1:]))
    if call.result not in stack:
        return one
    stacked = next(t for role, t in named.items() if role in stack)
    mesh = stacked.sharding.mesh if one.sharding.mesh.empty else one.sharding.mesh
    spec = (stacked.sharding.spec[0], *one.sharding.spec)
    return _with_axes(one, (stacked.shape[0], *one.shape), spec, mesh)


def _with_axes(like: Any, shape: Sequence[Any], spec: Sequence[Any], mesh: Any) -> Any:
    return like.update(shape=shape, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def _is_saved(policy: Any, types: Sequence[Any], call: _PassCall) -> bool:
    """Ask a checkpoint's policy about the convolution that the pass stands for."""
    bare = [
        jax.core.ShapedArray(t.shape[sum(role in stack for stack in call.stacks) :], t.dtype)
        for role, t in call.named(types).items()
    ]
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        program = _traced_plainly(*bare, dataclasses.replace(call, stacks=()), _NO_MESH)
    answers = (
        policy(step.primitive, *(x.aval for x in step.invars), **step.params)
        for step in program.eqns
        if step.primitive is lax.conv_general_dilated_p
    )
    return any(answer in (True, Saveable) for answer in answers)


def _split_for_checkpoint(
    policy: Any, are_unknown: Sequence[bool], are_there: Sequence[bool], step: Any
) -> Any:
    """JAX's usual rule, but policies such as `dots_saveable` know only JAX's own primitives.

    It returns the step for the forward pass and for the backward one, whether the result is unknown
    in the first and there in the second, and what the first must keep.
    """
    is_unknown = any(are_unknown)
    if not is_unknown and _is_saved(policy, [x.aval for x in step.invars], step.params["call"]):
        return step, None, [False], [False], []
    kept = [x for x, is_there in zip(step.invars, are_there, strict=True) if not is_there]
    return None if is_unknown else step, step, [is_unknown], [True], kept


@functools.partial(jax.jit, static_argnames="call")
def _compiled(a: Array, b: Array, *, call: _PassCall) -> Array:
    return trilinear_p.bind(a, b, call=call)


@trilinear_p.def_impl
def _evaluate(a: Array, b: Array, *, call: _PassCall) -> Array:
    with jax.disable_jit(False):
        return _compiled(a, b, call=call)


def _lower(is_cpu: bool, ctx: Any, *values: Any, call: _PassCall) -> Any:
    target = Target.of(ctx, is_cpu)

    def run(*arrays: Array) -> Array:
        return call.passes.for_target(call.result, call.named(arrays), call.stacks, target)

    # The types are settled by now. Without them a form may reshape freely, and XLA shards it.
    bare = [jax.core.ShapedArray(t.shape, t.dtype) for t in ctx.avals_in]
    with jax.sharding.use_abstract_mesh(_NO_MESH), jax.disable_jit(False):
        return mlir.lower_fun(run, multiple_results=False)(ctx.replace(avals_in=bare), *values)


def _transpose(g: Any, a: Any, b: Any, *, call: _PassCall) -> list[Array | None]:
    if isinstance(g, ad.Zero):
        return [None, None]
    operands = call.named((a, b)) | {call.result: g}
    return [
        reshard_like(dataclasses.replace(call, result=role).bind(operands), operand.aval)
        if ad.is_undefined_primal(operand)
        else None
        for role, operand in zip(call.given, (a, b), strict=True)
    ]


def _batch(arrays: Sequence[Array], dims: Sequence[int | None], *, call: _PassCall) -> Any:
    mapped = [role for role, dim in zip(call.given, dims, strict=True) if dim is not None]
    arrays = [a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(arrays, dims, strict=True)]
    stacks = (frozenset([*mapped, call.result]), *call.stacks)
    return dataclasses.replace(call, stacks=stacks).bind(call.named(arrays)), 0


trilinear_p.def_abstract_eval(_result_type)
mlir.register_lowering(trilinear_p, functools.partial(_lower, False))
mlir.register_lowering(trilinear_p, functools.partial(_lower, True), platform="cpu")
ad.defjvp(
    trilinear_p,
    lambda tangent, a, b, *, call: trilinear_p.bind(tangent, b, call=call),
    lambda tangent, a, b, *, call: trilinear_p.bind(a, tangent, call=call),
)
ad.primitive_transposes[trilinear_p] = _transpose
batching.primitive_batchers[trilinear_p] = _batch
partial_eval.partial_eval_jaxpr_custom_rules[trilinear_p] = _split_for_checkpoint
