"""A linear map that is known only by its transpose.

This is how a reverse-mode rule yields forward mode. Transposing the map runs the rule as it was
written; evaluating the map transposes the rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops._autodiff.tangents import jvp_of_perturbed
from jaxops._compat import unmapped_aval

# Operands are the residuals, then the tangents. `pullback` maps residuals and cotangents of the
# results to cotangents of the tangents.
_linear_p = Primitive("transposed_rule")
_linear_p.multiple_results = True


def push_forward(
    pullback: Callable[..., Sequence[Array]], tangents: Sequence[Array], out_types: Sequence[Any]
) -> list[Array]:
    """Apply to `tangents` the transpose of `pullback`, a linear function of `out_types`.

    Only those arrays in the pullback's closure that it really reads are kept as residuals.
    """
    traced = jax.make_jaxpr(pullback)(*map(ad.zeros_like_aval, out_types))
    consts = list(traced.consts)

    def explicit(*args: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, args[: len(consts)], *args[len(consts) :])

    jaxpr = jax.make_jaxpr(explicit)(*consts, *map(ad.zeros_like_aval, out_types)).jaxpr
    keep = [False] * len(consts) + [True] * len(out_types)
    jaxpr, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(tangents), instantiate=keep)
    residuals = [const for const, is_used in zip(consts, used, strict=False) if is_used]
    return _linear_p.bind(
        *residuals, *tangents, pullback=ClosedJaxpr(jaxpr, ()), residuals=len(residuals)
    )


@_linear_p.def_abstract_eval
def _result_types(*_: Any, pullback: ClosedJaxpr, residuals: int) -> list[Any]:
    return list(pullback.in_avals[residuals:])


@_linear_p.def_impl
def _evaluate(*args: Array, pullback: ClosedJaxpr, residuals: int) -> list[Array]:
    zeros = map(ad.zeros_like_aval, pullback.in_avals[residuals:])
    _, transposed = jax.vjp(lambda *g: jaxpr_as_fun(pullback)(*args[:residuals], *g), *zeros)
    return list(transposed(list(args[residuals:])))


def _transpose(
    cotangents: Sequence[Any], *args: Any, pullback: ClosedJaxpr, residuals: int
) -> Sequence[Array | None]:
    grads = jaxpr_as_fun(pullback)(*args[:residuals], *map(ad.instantiate_zeros, cotangents))
    pairs = zip(args[residuals:], grads, strict=True)
    return [None] * residuals + [g if ad.is_undefined_primal(arg) else None for arg, g in pairs]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_of_perturbed(functools.partial(_evaluate, **params), primals, tangents)


def _batch(
    axis: Any, args: Sequence[Array], dims: Sequence[int | None], *, pullback: Any, residuals: int
) -> tuple[list[Array], list[int | None]]:
    # Even with nothing mapped, the pullback may hold collectives that need the axis's name.
    dim = None if all(d is None for d in dims) else 0
    mapping = dict(axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name)
    mapped = jax.vmap(
        lambda kept, g: jaxpr_as_fun(pullback)(*kept, *g),
        in_axes=(list(dims[:residuals]), dim),
        out_axes=dim,
        **mapping,
    )
    tangents, out_types = list(args[residuals:]), pullback.in_avals[residuals:]
    if dim is not None:
        tangents = [
            batching.bdim_at_front(tangent, d, axis.size, mesh_axis=axis.explicit_mesh_axis)
            for tangent, d in zip(tangents, dims[residuals:], strict=True)
        ]
        out_types = [unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis) for t in out_types]
    out = push_forward(lambda *g: mapped(list(args[:residuals]), g), tangents, out_types)
    return out, [dim] * len(out)


mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _jvp
batching.fancy_primitive_batchers[_linear_p] = _batch
