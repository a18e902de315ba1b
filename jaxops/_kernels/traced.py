"""A fused function, traced once as it was written, and run with its arithmetic in float32."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from jaxops._core.autodiff.tangents import jvp_of_perturbed, perturbed
from jaxops._core.dtypes import cast, is_float, widen
from jaxops._core.jaxprs import Call, CallKind, bind, call_of, closed, uses
from jaxops._kernels.choice import in_formula
from jaxops._kernels.inlining import Inlined
from jaxops._kernels.picking import picked_from_rows
from jaxops._kernels.program import (
    COMPARISONS,
    ELEMENTWISE,
    EXTREMES,
    HALVES,
    ON_BITS,
    REARRANGING,
    REDUCTIONS,
)

in_fused_function = jax.make_user_context(False)
"""Whether one is being traced. Its values are then worked out on the way, and not in memory."""

# They see rounded values, so that a guard against overflow, such as `nan_to_num`, still holds.
_TESTS = COMPARISONS | {"is_finite"}
_ARITHMETIC = (ELEMENTWISE | REARRANGING | REDUCTIONS | {"stop_gradient"}) - ON_BITS - _TESTS
_CHEAP = REARRANGING | frozenset(
    """
    abs add add_any and convert_element_type div eq ge gt integer_pow le lt max min mul ne neg
    not or reduce_sum select_n slice square sub
    """.split()  # noqa: SIM905
)
_KEPT = "fused_result"
_is_reused = jax.checkpoint_policies.save_only_these_names(_KEPT)


def _is_kept(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Whether XLA keeps a value between the passes. A row's sum is small, and saves a pass."""
    if primitive.name == "reduce_sum":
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
            trace, types = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arrays)
        jaxpr = trace.jaxpr
        jaxpr = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
        return cls(jaxpr, jax.tree.structure(types)), [*trace.consts, *arrays]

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

    @property
    def gains_from_widening(self) -> bool:
        """Whether XLA should run it in float32, and work it out again for the gradient.

        It would store a costly value in float32 rather than compute it twice. So only the likes of
        a norm gain. So does anything in float16, whose sums and products overflow.
        """
        values = Inlined.of(closed(self.jaxpr)).values
        largest = max((value.sizes for value in values), key=len, default=())
        on_every_element = {x.name for x in values if any(a.sizes == largest for a in x.operands)}
        is_like_a_norm = "reduce_sum" in on_every_element and on_every_element <= _CHEAP
        return is_like_a_norm or any(var.aval.dtype == jnp.float16 for var in self.jaxpr.invars)

    def keeping_little(self, *operands: Array) -> list[Array]:
        """Return the results, such that their gradient computes most values again."""
        if self.jaxpr.effects:
            return self(*operands)
        has_barriers = jax.default_backend() in ("cpu", "gpu")  # As with `barrier`.
        # A maximum's gradient goes to the values that equal it, and is shared by their count. XLA
        # may round them otherwise in each pass, so all of that must come from the same one.
        policy = _is_reused if uses(self.jaxpr, EXTREMES) else _is_kept
        named = functools.partial(self, is_named=True)
        return jax.checkpoint(named, prevent_cse=has_barriers, policy=policy)(*operands)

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
        is_an_array = isinstance(var.aval, jax.core.ShapedArray)  # It could be a reference.
        self.array = (
            array if isinstance(array, Array) or not is_an_array else jnp.asarray(array, self.dtype)
        )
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
        if call and call.name == "_optional_cast":
            results = [_Held(operands[0].array, equation.outvars[0])]
        elif call and call.is_plain_jit:
            results = _run_closed(call.body, operands)
        elif call and call.kind is CallKind.CUSTOM_JVP and _can_be_widened(call):
            wide = _widened_with_its_rule(jaxpr, equation, call.body)(*(x.wide for x in operands))
            results = list(map(_Held, wide, equation.outvars))
        else:
            with equation.ctx.manager:
                results = _apply(jaxpr, equation, operands)
        known |= {var: finish(var, y) for var, y in zip(equation.outvars, results, strict=True)}
    return list(map(read, jaxpr.outvars))


def _run_closed(body: Any, operands: Iterable[_Held]) -> list[_Held]:
    return _run(body.jaxpr, [*map(_Held, body.consts, body.jaxpr.constvars), *operands])


def _can_be_widened(call: Call) -> bool:
    """An op made with `differentiable` has its own precision, which its rule must match."""
    has_halves = any(like.dtype in HALVES for like in call.body.in_avals)
    return has_halves and not uses(call.body, ["mapped_with"])


def _widened_with_its_rule(jaxpr: Any, equation: Any, body: Any) -> Callable[..., list[Array]]:
    """Return a function such as `logsumexp`, with it and its derivative computed in float32."""

    def widened(trace: Any, arrays: Sequence[Array]) -> list[Array]:
        return [y.wide for y in _run_closed(trace, map(_Held, arrays, trace.jaxpr.invars))]

    @jax.custom_jvp
    def call(*arrays: Array) -> list[Array]:
        return widened(body, arrays)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def rule(arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = perturbed(tangents)

        def as_written(arrays: Sequence[Array], own: dict[int, Array]) -> Any:
            given = [own.get(i, tangent) for i, tangent in enumerate(tangents)]
            return jvp_of_perturbed(lambda *a: bind(jaxpr, equation, a), arrays, given)

        types = body.in_avals
        trace = jax.make_jaxpr(as_written)(types, {i: types[i] for i in moving})
        outputs = widened(trace, [*arrays, *moving.values()])
        return outputs[: len(body.out_avals)], outputs[len(body.out_avals) :]

    return call


def _apply(jaxpr: Any, equation: Any, operands: list[_Held]) -> list[_Held]:
    name, params = equation.primitive.name, equation.params
    if name == "convert_element_type":
        (x,), (var,) = operands, equation.outvars
        if var.aval.dtype in HALVES and var.aval.dtype in (x.dtype, x.sum_of):
            return [_Held(x.array, var)]
        before_a_sum = x.dtype in HALVES and _is_only_summed(jaxpr, var)
        result = equation.primitive.bind(
            x.wide if var.aval.dtype == "float32" else x.array, **params
        )
        return [_Held(result, var, x.dtype if before_a_sum else None)]
    if name in _ARITHMETIC and not params.get("out_dtype"):
        carries_on = name in REARRANGING or name in ("reduce_sum", "div")
        result = equation.primitive.bind(*(x.wide for x in operands), **params)
        return [_Held(result, equation.outvars[0], operands[0].sum_of if carries_on else None)]
    if name == "gather" and in_formula.value:
        picked = picked_from_rows(equation, operands[0].wide, operands[1].array)
        if picked is not None:
            return [_Held(picked, equation.outvars[0])]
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
