"""A linear map that is known only by its transpose.

This is how a reverse-mode rule yields forward mode. Transposing the map runs the rule as it was
written; evaluating the map transposes the rule. A second primitive, the rule run as one piece,
transposes back to the first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops._core.autodiff.tangents import jvp_of_perturbed
from jaxops._core.autodiff.trilinear import trilinear_p
from jaxops._core.compat import unmapped_aval
from jaxops._core.jaxprs import CallKind, calls_in, uses

# Operands are the residuals, then the tangents. `pullback` maps residuals and cotangents of the
# results to cotangents of the tangents.
_linear_p = Primitive("transposed_rule")
_linear_p.multiple_results = True
# Operands are the residuals, then the cotangents.
_rule_p = Primitive("gradient_rule")
_rule_p.multiple_results = True


def push_forward(
    pullback: Callable[..., Sequence[Array]], tangents: Sequence[Array], out_types: Sequence[Any]
) -> list[Array]:
    """Apply to `tangents` the transpose of `pullback`, a linear function of `out_types`."""
    residuals, jaxpr = _traced(pullback, [ad.zeros_like_aval(t) for t in out_types])
    return _linear_p.bind(*residuals, *tangents, pullback=jaxpr, residuals=len(residuals))


def _traced(
    pullback: Callable[..., Sequence[Array]], cotangents: Sequence[Array]
) -> tuple[list[Array], ClosedJaxpr]:
    """Return the arrays in the pullback's closure that it really reads, and its program."""
    traced = jax.make_jaxpr(pullback)(*cotangents)
    consts, jaxpr = traced.consts, traced.jaxpr
    jaxpr = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
    keep = [False] * len(consts) + [True] * len(cotangents)
    jaxpr, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=keep)
    residuals = [const for const, is_used in zip(consts, used, strict=False) if is_used]
    return residuals, ClosedJaxpr(jaxpr, ())


@_linear_p.def_abstract_eval
def _result_types(*_: Any, pullback: ClosedJaxpr, residuals: int) -> list[Any]:
    return list(pullback.in_avals[residuals:])


@_linear_p.def_impl
def _evaluate(*args: Array, pullback: ClosedJaxpr, residuals: int) -> list[Array]:
    zeros = map(ad.zeros_like_aval, pullback.in_avals[residuals:])
    _, transposed = jax.vjp(lambda *g: jaxpr_as_fun(pullback)(*args[:residuals], *g), *zeros)
    return list(transposed(list(args[residuals:])))


@_rule_p.def_impl
def _run_rule(*args: Array, pullback: ClosedJaxpr, residuals: int) -> list[Array]:
    return jaxpr_as_fun(pullback)(*args)


def _run_transposably(*args: Array, pullback: ClosedJaxpr, residuals: int) -> list[Array]:
    run = _rule_p.bind if _defeats_transposing(pullback) else _run_rule
    return run(*args, pullback=pullback, residuals=residuals)


def _defeats_transposing(jaxpr: Any) -> bool:
    """Tell whether JAX might fail to transpose a rule step by step.

    It transposes the body of a custom derivative, which fails for a kernel or a joint sum. And
    JAX 0.7 takes a residual for a cotangent once both have passed one barrier.
    """
    kinds = (CallKind.CUSTOM_JVP, CallKind.COMPOSITE)
    has_a_rule = any(call.kind in kinds for call in calls_in(jaxpr))
    return has_a_rule or uses(jaxpr, ("optimization_barrier", "barrier"))


def _transpose(
    other: Callable[..., Sequence[Array]], cotangents: Sequence[Any], *args: Any, **params: Any
) -> Sequence[Array | None]:
    residuals = params["residuals"]
    grads = other(*args[:residuals], *map(ad.instantiate_zeros, cotangents), **params)
    pairs = zip(args[residuals:], grads, strict=True)
    return [None] * residuals + [g if ad.is_undefined_primal(arg) else None for arg, g in pairs]


def _jvp(
    evaluate: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> Any:
    return jvp_of_perturbed(functools.partial(evaluate, **params), primals, tangents)


def _mapped(
    axis: Any, pullback: ClosedJaxpr, in_axes: Sequence[int | None], dim: int | None
) -> Any:
    # Even with nothing mapped, the pullback may hold collectives that need the axis's name.
    mapping = dict(axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name)
    return jax.vmap(jaxpr_as_fun(pullback), tuple(in_axes), dim, **mapping)


def _batch(
    axis: Any, args: Sequence[Array], dims: Sequence[int | None], *, pullback: Any, residuals: int
) -> tuple[list[Array], list[int | None]]:
    dim = None if all(d is None for d in dims) else 0
    tangents, out_types = list(args[residuals:]), pullback.in_avals[residuals:]
    is_convolution = uses(pullback, [trilinear_p.name]) and not _defeats_transposing(pullback)
    if is_convolution and dim is not None and None in dims[residuals:]:
        # The rule would give a shared filter one gradient for each example, only to add them up.
        evaluate = functools.partial(_evaluate, pullback=pullback, residuals=residuals)
        mapping = dict(axis_size=axis.size, spmd_axis_name=axis.spmd_name)
        return jax.vmap(evaluate, tuple(dims), **mapping)(*args), [0] * len(out_types)
    mapped = _mapped(axis, pullback, [*dims[:residuals], *[dim] * len(out_types)], dim)
    if dim is not None:
        tangents = [
            batching.bdim_at_front(tangent, d, axis.size, mesh_axis=axis.explicit_mesh_axis)
            for tangent, d in zip(tangents, dims[residuals:], strict=True)
        ]
        out_types = [unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis) for t in out_types]
    out = push_forward(functools.partial(mapped, *args[:residuals]), tangents, out_types)
    return out, [dim] * len(out)


def _batch_rule(
    axis: Any, args: Sequence[Array], dims: Sequence[int | None], *, pullback: Any, residuals: int
) -> tuple[list[Array], list[int | None]]:
    dim = None if all(d is None for d in dims) else 0
    mapped = functools.partial(_mapped(axis, pullback, dims, dim), *args[:residuals])
    kept, jaxpr = _traced(mapped, args[residuals:])
    out = _rule_p.bind(*kept, *args[residuals:], pullback=jaxpr, residuals=len(kept))
    return out, [dim] * len(out)


mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_linear_p] = functools.partial(_transpose, _run_transposably)
ad.primitive_jvps[_linear_p] = functools.partial(_jvp, _evaluate)
batching.fancy_primitive_batchers[_linear_p] = _batch

_rule_p.def_effectful_abstract_eval(
    lambda *_, pullback, residuals: (pullback.out_avals, pullback.effects)
)
mlir.register_lowering(
    _rule_p,
    lambda ctx, *args, pullback, residuals: mlir.core_call_lowering(
        ctx, *args, name="rule", call_jaxpr=pullback
    ),
)
ad.primitive_transposes[_rule_p] = functools.partial(_transpose, _linear_p.bind)
ad.primitive_jvps[_rule_p] = functools.partial(_jvp, _run_rule)
batching.fancy_primitive_batchers[_rule_p] = _batch_rule

# Newer JAX keeps some functions, such as frexp, whole while tracing, and expands them through this.
_linear_p.to_lojax, _rule_p.to_lojax = _evaluate, _run_rule  # type: ignore[method-assign]
