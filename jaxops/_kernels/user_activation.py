"""A row of the activation table, made from the user's own elementwise function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export
from jax.extend.core import jaxpr_as_fun

from jaxops._core.dtypes import widen
from jaxops._core.jaxprs import CallKind, calls_in
from jaxops._kernels.formulas.activation_table import ActivationRule
from jaxops._kernels.mosaic.primitives import missing_primitive
from jaxops._kernels.program import Constant, Input, NotAFormulaError, Program, Step

# A function that depends on the size or on positions gives itself away on a symbolic length.
_ANY_LENGTH = export.symbolic_shape("n")


def from_function(function: Callable[[Array], Array], dtypes: tuple[str, ...]) -> ActivationRule:
    """Trace `function` in each of `dtypes`, float32 first. Functions that trace alike are equal.

    Nothing calls it afterwards. A gradient rule is traced late, when a variable that the function
    closes over, such as a loop's, may hold another value.
    """
    value = _Elementwise.of(dict.fromkeys(dtypes, function))
    if not _has_a_slope(value.jaxprs["float32"]):
        raise NotAFormulaError("has a custom_vjp rule that is not the gradient times a slope")
    missing = missing_primitive(value.programs[0]) or missing_primitive(value.slope.programs[0])
    return ActivationRule(value, value.slope, obstacle=missing)


@dataclasses.dataclass(frozen=True)
class _Elementwise:
    """An elementwise function, with one program for each dtype."""

    programs: tuple[Program, ...]
    jaxprs: dict[str, Any] = dataclasses.field(compare=False, repr=False)
    """These still have the function's custom derivative rules."""

    @classmethod
    def of(cls, functions: dict[str, Callable[[Array], Array]]) -> "_Elementwise":
        jaxprs = {dtype: _trace(function, dtype) for dtype, function in functions.items()}
        return cls(tuple(map(Program.of, jaxprs.values())), jaxprs)

    @functools.cached_property
    def slope(self) -> "_Elementwise":
        return self.of({dtype: _derivative(closed) for dtype, closed in self.jaxprs.items()})

    def __call__(self, z: Array) -> Array:
        return _evaluate(self, widen(z)).astype(z.dtype)


def _trace(function: Callable[[Array], Array], dtype: str) -> Any:
    def checked(z: Array) -> Array:
        y = function(z)
        if not isinstance(y, Array):
            raise NotAFormulaError(f"returns a {type(y).__name__}")
        if y.shape != z.shape:
            raise NotAFormulaError(f"turns shape {z.shape} into {y.shape}")
        return y.astype(z.dtype)

    with _without_mesh():
        return jax.make_jaxpr(checked)(jax.ShapeDtypeStruct(_ANY_LENGTH, dtype))


def _has_a_slope(closed: Any) -> bool:
    """A hand-written rule may clip the incoming gradient or test its sign, which no slope does."""
    if not any(call.kind is CallKind.CUSTOM_VJP for call in calls_in(closed)):
        return True
    like = jax.ShapeDtypeStruct(_ANY_LENGTH, "float32")
    with _without_mesh():
        rule = jax.make_jaxpr(lambda z, g: jax.vjp(jaxpr_as_fun(closed), z)[1]([g]))(like, like)
    return _is_linear_in(Program.of(rule), Input(1))


def _is_linear_in(program: Program, variable: Input) -> bool:
    """Whether each output is `variable` times something that does not depend on it."""
    multiples: set[int] = set()
    zeros = {i for i, n in enumerate(program.nodes) if isinstance(n, Constant) and n.value == 0}
    for position, node in enumerate(program.nodes):
        if node == variable:
            multiples.add(position)
        elif isinstance(node, Step) and not multiples.isdisjoint(node.operands):
            match node.primitive.name, node.operands:
                case "mul", (a, b):
                    is_linear = not {a, b} <= multiples
                case "div", (_, divisor):
                    is_linear = divisor not in multiples
                case ("select_n", (_, *terms)) | ("add" | "add_any" | "sub" | "neg", [*terms]):
                    is_linear = set(terms) <= multiples | zeros
                case name, _:
                    is_float = jax.dtypes.issubdtype(node.dtype, jnp.floating)
                    is_linear = name == "convert_element_type" and is_float
            if not is_linear:
                return False
            multiples.add(position)
    return set(program.outputs) <= multiples | zeros


def _without_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _derivative(closed: Any) -> Callable[[Array], Array]:
    return lambda z: jax.vjp(jaxpr_as_fun(closed), z)[1]([jnp.ones_like(z)])[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate(function: _Elementwise, z: Array) -> Array:
    return function.programs[list(function.jaxprs).index(z.dtype.name)].run([z])[0]


@_evaluate.defjvp
def _evaluate_jvp(function: _Elementwise, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _evaluate(function, *primals), tangents[0] * _evaluate(function.slope, *primals)
