"""A fused function, traced once as it was written, and run with its arithmetic in float32."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from jaxops._core.dtypes import cast, is_float, widen
from jaxops._core.jaxprs import bind, call_of, uses
from jaxops._kernels.choice import in_formula
from jaxops._kernels.inlining import Inlined
from jaxops._kernels.picking import picked_from_rows
from jaxops._kernels.program import ELEMENTWISE, HALVES, ON_BITS, REARRANGING, REDUCTIONS
from jaxops._kernels.row_statistics import EXTREMES, compares_extremes

in_fused_function = jax.make_user_context(False)
"""Whether one is being traced. Its values are then worked out on the way, and not in memory."""

_ARITHMETIC = (ELEMENTWISE | REARRANGING | REDUCTIONS | {"stop_gradient"}) - ON_BITS
_KEPT = "fused_result"
_is_reused = jax.checkpoint_policies.save_only_these_names(_KEPT)


def _is_kept(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Whether XLA keeps a value between the passes. A row's sum is small, and saves a pass."""
    if primitive.name in REDUCTIONS:
        return any(operands[0].shape[axis] != 1 for axis in params["axes"])
    return bool(_is_reused(primitive, *operands, **params))


def as_arithmetic(op: Callable[..., Array], dtype: Any, *arrays: Any) -> Array:
    """Return `op(*arrays)`, which has `dtype`. A fused function need not round it to that."""
    if not in_fused_function.value or dtype not in HALVES:
        return op(*arrays)
    return _optional_cast(op(*jax.tree.map(widen, arrays)), dtype)


@functools.partial(jax.jit, static_argnums=1)
def _optional_cast(x: Array, dtype: Any) -> Array:
    return x.astype(dtype)


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """It takes what the function closed over and then its arguments, and has all of its rules."""

    jaxpr: Any
    tree: Any

    @classmethod
    def of(
        cls, function: Callable[..., Any], arrays: Sequence[Any]
    ) -> tuple["TracedFunction", list[Array]]:
        """Return the trace and its operands."""
        # Through a new function, or JAX would reuse a trace whose closure has changed since.
        with in_fused_function(True):
            closed, types = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arrays)
        jaxpr = closed.jaxpr
        jaxpr = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
        return cls(jaxpr, jax.tree.structure(types)), [*closed.consts, *arrays]

    @property
    def reused(self) -> list[int]:
        """The full-size float results that the function goes on to use, such as a residual sum.

        It uses them as they are returned, rounded. So the gradient can start from them, and need
        not keep what they were made from.
        """
        jaxpr = self.jaxpr
        read = {v for eqn in jaxpr.eqns for v in eqn.invars if not isinstance(v, Literal)}
        rank = max(v.aval.ndim for v in (*jaxpr.invars, *jaxpr.outvars))
        return [
            i
            for i, v in enumerate(jaxpr.outvars)
            if not isinstance(v, Literal)
            and v in read - set(jaxpr.invars)
            and is_float(v.aval.dtype)
            and v.aval.ndim == rank > 0
            and v.aval.shape[-1] != 1
        ]

    def keeping_little(self, *operands: Array) -> list[Array]:
        """Return the results, such that their gradient computes most values again."""
        named = functools.partial(self, is_named=True)
        has_barriers = jax.default_backend() in ("cpu", "gpu")  # As with `barrier`.
        # A maximum's gradient goes to the values that equal it, and is shared by their count. XLA
        # may round them otherwise in each pass, so all of that must come from the same one.
        policy = _is_reused if self._differentiates_an_extreme(operands) else _is_kept
        return jax.checkpoint(named, prevent_cse=has_barriers, policy=policy)(*operands)

    def _differentiates_an_extreme(self, operands: Sequence[Array]) -> bool:
        def gradients(*operands: Array) -> Any:
            results, pullback = jax.vjp(
                lambda *a: [y for y in self(*a) if is_float(y.dtype)], *operands
            )
            return [g for g in pullback(results) if is_float(g.dtype)]

        if not uses(self.jaxpr, EXTREMES):
            return False
        return compares_extremes(Inlined.of(jax.make_jaxpr(gradients)(*operands)))

    def __call__(
        self, *operands: Array, kept: Mapping[int, Array] | None = None, is_named: bool = False
    ) -> list[Array]:
        """Return the results. Those in `kept` are taken from there, and only differentiated."""
        reused = {self.jaxpr.outvars[i]: i for i in self.reused}

        def as_returned(var: Any, value: _Held) -> _Held:
            if var not in reused:
                return value
            rounded = checkpoint_name(value.as_written, _KEPT) if is_named else value.as_written
            return _Held(_as_stored(value.wide, (kept or {}).get(reused[var], rounded)), var)

        arguments = list(map(_Held, operands, self.jaxpr.invars))
        return [value.as_written for value in _run(self.jaxpr, arguments, as_returned)]


class _Held:
    """The value of a variable. If that is in half precision, it may be held in float32."""

    def __init__(self, array: Any, var: Any, sum_of: Any = None) -> None:
        self.dtype = var.aval.dtype
        self.array = array if isinstance(array, Array) else jnp.asarray(array, self.dtype)
        self.sum_of = sum_of
        """`jnp.sum` and `jnp.mean` cast to float32 and back. Between the two, the dtype to come."""

    # Each is made once, so that a gradient is added up before it is rounded.
    @functools.cached_property
    def wide(self) -> Array:
        return widen(self.array) if self.dtype in HALVES else self.array

    @functools.cached_property
    def as_written(self) -> Array:
        return cast(self.array, self.dtype)


def _run(jaxpr: Any, arguments: list[_Held], finish: Any = lambda _, value: value) -> list[_Held]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(var: Any) -> _Held:
        return _Held(var.val, var) if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        operands, call = list(map(read, equation.invars)), call_of(equation)
        if call and call.name == _optional_cast.__name__:
            results = [_Held(operands[0].array, *equation.outvars)]
        elif call and call.is_plain_jit:
            constants = map(_Held, call.body.consts, call.body.jaxpr.constvars)
            results = _run(call.body.jaxpr, [*constants, *operands])
        else:
            with equation.ctx.manager:
                results = _apply(jaxpr, equation, operands)
        known |= {var: finish(var, y) for var, y in zip(equation.outvars, results, strict=True)}
    return list(map(read, jaxpr.outvars))


def _apply(jaxpr: Any, equation: Any, operands: list[_Held]) -> list[_Held]:
    name, params = equation.primitive.name, equation.params
    if name == "convert_element_type":
        (x,), (var,) = operands, equation.outvars
        if var.aval.dtype in HALVES and var.aval.dtype in (x.dtype, x.sum_of):
            return [_Held(x.array, var)]
        before_a_sum = x.dtype in HALVES and _is_only_summed(jaxpr, var)
        return [
            _Held(equation.primitive.bind(x.wide, **params), var, x.dtype if before_a_sum else None)
        ]
    if name in _ARITHMETIC and not params.get("out_dtype"):
        carries_on = name in REARRANGING or name in ("reduce_sum", "div")
        result = equation.primitive.bind(*(x.wide for x in operands), **params)
        return [_Held(result, *equation.outvars, operands[0].sum_of if carries_on else None)]
    if name == "gather" and in_formula.value:
        picked = picked_from_rows(equation, operands[0].wide, operands[1].array)
        if picked is not None:
            return [_Held(picked, *equation.outvars)]
    results = bind(jaxpr, equation, [x.as_written for x in operands])
    return list(map(_Held, results, equation.outvars))


def _is_only_summed(jaxpr: Any, var: Any) -> bool:
    readers = [eqn.primitive.name for eqn in jaxpr.eqns if any(v is var for v in eqn.invars)]
    return readers == ["reduce_sum"]


@jax.custom_jvp
def _as_stored(computed: Array, stored: Array) -> Array:
    return cast(stored, computed.dtype)


@_as_stored.defjvp
def _tangent_of_the_computed(primals: Any, tangents: Any) -> tuple[Array, Array]:
    computed, stored = primals
    return cast(stored, computed.dtype), tangents[0]
