"""A call that JAX keeps whole, and asks for its derivative, its transpose and its `vmap`.

With `custom_jvp`, `vmap` would map a gradient that is already planned. The gradient of a shared
weight would then be stored for each example, only to be added up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxops._core.dtypes import is_float

Flat = Callable[..., list[Array]]
"""A function from arrays to a list of them."""


class Rules(Protocol):
    @property
    def portable(self) -> Flat | None:
        """What `jax.export` gets in place of a kernel that a default chose, which it refuses."""

    def jvp(self, arrays: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        """Return the results and their tangents. `None` is a tangent that is known to be zero."""

    def pull_back(self, arrays: list[Array], wanted: list[int], g: dict[int, Array]) -> list[Array]:
        """Return the gradients of the `wanted` arrays, which are zero and in which it is linear."""

    def mapped(self, vmap: Callable[..., Any], *arrays: Array) -> list[Array]:
        """Return the results for a batch. `vmap` maps a function of the `arrays` over it."""


def with_rules(function: Flat, rules: Rules, types: Sequence[Any]) -> Flat:
    """Return `function` as such a call, for arrays like `types`."""
    body = jax.make_jaxpr(lambda *arrays: function(*arrays))(*types)
    return functools.partial(_call_p.bind, body=body, rules=rules)


_call_p = Primitive("kernel_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, body, rules: body.out_avals)


@_call_p.def_impl
def _run(*arrays: Array, body: Any, rules: Rules) -> list[Array]:
    return jaxpr_as_fun(body)(*arrays)


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, body: Any, rules: Rules) -> Any:
    results, pushed = rules.jvp(arrays, tangents)
    return results, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if t is None or not is_float(y.dtype) else t
        for y, t in zip(results, pushed, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, body: Any, rules: Rules) -> list[Any]:
    g = {i: a for i, a in enumerate(cotangents) if not isinstance(a, ad.Zero)}
    if not g:
        return [None] * len(arrays)
    wanted = [i for i, a in enumerate(arrays) if ad.is_undefined_primal(a)]
    filled = [ad.zeros_like_aval(a.aval) if i in wanted else a for i, a in enumerate(arrays)]
    gradients = dict(zip(wanted, rules.pull_back(filled, wanted, g), strict=True))
    return list(map(gradients.get, range(len(arrays))))


def _batch(arrays: Sequence[Array], dims: Sequence[Any], *, body: Any, rules: Rules) -> Any:
    in_axes = [None if dim is None else 0 for dim in dims]
    pairs = zip(arrays, dims, strict=True)
    leading = [a if dim is None else jax.numpy.moveaxis(a, dim, 0) for a, dim in pairs]

    def vmap(function: Callable[..., Any]) -> Callable[..., Any]:
        """Arguments by keyword are mapped too."""
        return jax.vmap(function, in_axes)

    results = rules.mapped(vmap, *leading)
    return results, [0] * len(results)


def _lower(ctx: Any, *arrays: Any, body: Any, rules: Rules) -> Any:
    portable = ctx.module_context.lowering_parameters.for_export and rules.portable
    return mlir.lower_fun(portable or jaxpr_as_fun(body), multiple_results=True)(ctx, *arrays)


mlir.register_lowering(_call_p, _lower)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = _batch
