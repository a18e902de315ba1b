"""A fused function, traced once and under the precision rule."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from jaxops._core.dtypes import cast, is_float, widen
from jaxops._core.jaxprs import uses

fused_dtype = jax.make_user_context(None)
"""While a fused function is traced: the name of its largest argument's dtype, before widening."""

_KEPT = "fused_result"
_is_reused = jax.checkpoint_policies.save_only_these_names(_KEPT)


def _is_kept(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Whether XLA keeps a value between the passes. A row's sum is small, and saves a pass."""
    if primitive.name == "reduce_sum":
        return any(operands[0].shape[axis] != 1 for axis in params["axes"])
    return bool(_is_reused(primitive, *operands, **params))


def largest_of(arrays: Sequence[Array]) -> Array:
    return max(arrays, key=lambda a: a.size if isinstance(a.size, int) else float("inf"))


@dataclasses.dataclass(frozen=True)
class Traced:
    """It takes what the function closed over and then its arguments, and has all of its rules."""

    jaxpr: Any
    tree: Any
    dtypes: list[Any]
    """Those of the results."""
    widened: Sequence[bool]
    """Which operands it takes as float32 if they come in half precision."""

    @classmethod
    def of(
        cls, function: Callable[..., Any], arrays: Sequence[Array], widens: bool
    ) -> tuple["Traced", list[Array]]:
        """Return the trace and its operands."""
        stored = fused_dtype.value or largest_of(arrays).dtype.name

        def trace(arrays: Sequence[Array]) -> Any:
            # Through a new function, or JAX would reuse a trace whose closure has changed since.
            with fused_dtype(stored):
                return jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arrays)

        closed, types = trace(arrays)
        results, tree = jax.tree.flatten(types)
        if widens and any(is_float(a.dtype) and a.dtype.itemsize < 4 for a in arrays):
            closed, _ = trace([widen(a) for a in arrays])
        widened = [False] * len(closed.consts) + [widens] * len(arrays)
        jaxpr = closed.jaxpr
        jaxpr = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
        return cls(jaxpr, tree, [y.dtype for y in results], widened), [*closed.consts, *arrays]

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
        policy = _is_reused if uses(self.jaxpr, ("reduce_max", "reduce_min")) else _is_kept
        return jax.checkpoint(named, prevent_cse=has_barriers, policy=policy)(*operands)

    def __call__(
        self, *operands: Array, kept: Mapping[int, Array] | None = None, is_named: bool = False
    ) -> list[Array]:
        """Return the results. Those in `kept` are taken from there, and only differentiated."""
        jaxpr = self.jaxpr
        wide = (widen(a) if flag else a for a, flag in zip(operands, self.widened, strict=True))
        known = dict(zip(jaxpr.invars, wide, strict=True))
        reused = {jaxpr.outvars[i]: i for i in self.reused}

        def run(start: int, stop: int, outvars: Sequence[Any]) -> list[Array]:
            part = jaxpr.replace(invars=[*known], eqns=jaxpr.eqns[start:stop], outvars=outvars)
            return jax.core.eval_jaxpr(part, (), *known.values())

        start = 0
        for stop, eqn in enumerate(jaxpr.eqns, 1):
            if results := [v for v in eqn.outvars if v in reused]:
                made = [v for e in jaxpr.eqns[start:stop] for v in e.outvars]
                known |= zip(made, run(start, stop, made), strict=True)
                start = stop
            for v in results:
                rounded = cast(known[v], self.dtypes[reused[v]])
                rounded = checkpoint_name(rounded, _KEPT) if is_named else rounded
                known[v] = _as_stored(known[v], (kept or {}).get(reused[v], rounded))
        results = run(start, len(jaxpr.eqns), jaxpr.outvars)
        return [cast(jax.numpy.asarray(y), d) for y, d in zip(results, self.dtypes, strict=True)]


@jax.custom_jvp
def _as_stored(computed: Array, stored: Array) -> Array:
    return cast(stored, computed.dtype)


@_as_stored.defjvp
def _tangent_of_the_computed(primals: Any, tangents: Any) -> tuple[Array, Array]:
    computed, stored = primals
    return cast(stored, computed.dtype), tangents[0]
