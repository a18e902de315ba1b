"""Which primitives a kernel can use: those that Mosaic GPU lowers, and those built from them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import is_float
from jaxops._kernels import special
from jaxops._kernels.program import REDUCTIONS, Input, Program, Substitutes

NATIVE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "square", "rsqrt"}
    | {"exp", "exp2", "log", "logistic", "tanh", "sin", "cos", "erf", "round"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "bitcast_convert_type"}
)


def select_n(which: Array, no: Array, yes: Array) -> Array:
    """Mosaic takes a choice between integers for unsigned if `yes` is a constant."""
    if no.dtype == jnp.bool_:
        return (which & yes) | (~which & no)
    if no.dtype != jnp.int32:
        return lax.select_n(which, no, yes)
    as_floats = (lax.bitcast_convert_type(a, jnp.float32) for a in (no, yes))
    return lax.bitcast_convert_type(lax.select_n(which, *as_floats), jnp.int32)


def _convert(x: Array, dtype: Any) -> Array:
    """Go by way of 32 bits. Mosaic would take an integer's lowest bit for its truth."""
    if x.dtype == dtype:
        return x
    if x.dtype == jnp.bool_:
        wide = jnp.float32 if is_float(dtype) else jnp.int32
        return select_n(x, jnp.zeros_like(x, wide), jnp.ones_like(x, wide)).astype(dtype)
    x = x.astype(jnp.float32 if is_float(x.dtype) else jnp.int32)
    if dtype == jnp.bool_:
        return x != 0
    return (x.astype(jnp.float32) if is_float(dtype) else x).astype(dtype)


def _polynomial(x: Array, *coefficients: Array, **_: Any) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients[::-1])


def _shift_left(x: Array, by: Array) -> Array:
    return select_n((by >= 0) & (by < 32), jnp.zeros_like(x), lax.shift_left(x, by & 31))


def _maximum(a: Array, b: Array) -> Array:
    return select_n((a > b) | (a != a), b, a)


def _minimum(a: Array, b: Array) -> Array:
    return select_n((a < b) | (a != a), b, a)


def _integer_pow(x: Array, *, y: int) -> Array:
    power = jnp.ones_like(x) if y == 0 else x if abs(y) == 1 else lax.integer_pow(x, abs(y))
    return 1 / power if y < 0 else power


def _sqrt(x: Array, **_: Any) -> Array:
    inverse = lax.rsqrt(x)
    rough = x * inverse
    return jnp.where((x == 0) | (x == jnp.inf), x, rough + 0.5 * inverse * (x - rough * rough))


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _pow(x: Array, y: Array) -> Array:
    y = y.astype(x.dtype)
    size = jnp.where((y == 0) | (jnp.abs(x) == 1), 1, jnp.exp(y * jnp.log(jnp.abs(x))))
    is_whole = _floor(y) == y
    of_negative = jnp.where(is_whole & (_floor(y / 2) != y / 2), -size, size)
    return jnp.where(x < 0, jnp.where(is_whole | (x == -jnp.inf), of_negative, jnp.nan), size)


SUBSTITUTES: Substitutes = {
    # Mosaic's need an instruction that a T4 lacks.
    "max": _maximum,
    "min": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    # Mosaic's turns NaN into 1.
    "sign": lambda x: select_n(x > 0, select_n(x < 0, x, jnp.full_like(x, -1)), jnp.ones_like(x)),
    "select_n": select_n,
    "convert_element_type": _convert,
    "shift_left": _shift_left,
    "polynomial": _polynomial,
    "log2": lambda x, **_: jnp.log(x) * (1 / math.log(2)),
    # JAX 0.11.1 has no lowering for it.
    "sqrt": _sqrt,
    "add_any": lax.add,
    "integer_pow": _integer_pow,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": lambda x, **_: special.log1p(x),
    "expm1": lambda x, **_: special.expm1(x),
    "erfc": lambda x, **_: 2 * special.normal_cdf(x * -math.sqrt(2)),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "pow": _pow,
}


_ON_BOOLEANS = frozenset({"and", "or", "xor", "not", "eq", "ne", "select_n"})
_NOT_ON_INTEGERS = frozenset({"div", "integer_pow"})
COMPUTED = ("float32", "int32", "bool")
_FROM_FLOATS = (*COMPUTED, "bfloat16", "float16")
STORED = (*_FROM_FLOATS, "int8", "uint8", "int16", "uint16")


def missing_primitive(program: Program, inputs: Sequence[Any] = ("float32",)) -> str | None:
    """Name the first step that a kernel cannot take, given the dtypes of the program's inputs."""
    dtypes = [inputs[n.position] if isinstance(n, Input) else n.dtype for n in program.nodes]
    for step in program.steps:
        name, operands = step.primitive.name, [jnp.dtype(dtypes[i]) for i in step.operands]
        if name not in NATIVE and name not in SUBSTITUTES and name not in REDUCTIONS:
            return name
        allowed: Sequence[str] = STORED if step.is_conversion else COMPUTED
        if step.is_conversion and is_float(operands[0]):  # XLA would clamp to a narrow integer.
            allowed = _FROM_FLOATS
        if step.dtype not in allowed:
            return f"{name} with a {step.dtype} result"
        if not step.is_conversion:
            lacking = {"bool": name not in _ON_BOOLEANS, "int32": name in _NOT_ON_INTEGERS}
            allowed = tuple(dtype for dtype in COMPUTED if not lacking.get(dtype))
        if others := [dtype for dtype in operands if dtype not in allowed]:
            return f"{name} with a {others[0]} operand"
        if name == "select_n" and len(operands) != 3:
            return f"{name} with {len(operands) - 1} cases"
        if name == "select_n" and operands[0] != "bool":
            return f"{name} with an integer index"
    return next((f"an array of {dtype}" for dtype in dtypes if dtype not in STORED), None)
