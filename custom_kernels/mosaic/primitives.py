"""Which primitives a kernel can use: those that Mosaic GPU lowers, and those built from them."""

import jax.numpy as jnp
from jax import Array, lax

from custom_kernels import special
from custom_kernels.elementwise import Program, Substitutes

NATIVE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "square", "sqrt", "rsqrt"}
    | {"exp", "exp2", "log", "logistic", "tanh", "sin", "cos"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"}
    | {"select_n", "convert_element_type"}
)


def _maximum(a: Array, b: Array) -> Array:
    return jnp.where((a > b) | (a != a), a, b)


def _minimum(a: Array, b: Array) -> Array:
    return jnp.where((a < b) | (a != a), a, b)


def _integer_pow(x: Array, *, y: int) -> Array:
    power = jnp.ones_like(x) if y == 0 else x if abs(y) == 1 else lax.integer_pow(x, abs(y))
    return 1 / power if y < 0 else power


SUBSTITUTES: Substitutes = {
    # Mosaic's need an instruction that a T4 lacks.
    "max": _maximum,
    "min": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    # Mosaic's turns NaN into 1.
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "add_any": lax.add,
    "integer_pow": _integer_pow,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": lambda x, **_: special.log1p(x),
    "expm1": lambda x, **_: special.expm1(x),
}


def missing_primitive(program: Program) -> str | None:
    """Name the first step of a float32 function that a kernel cannot take."""
    for step in program.steps:
        name = step.primitive.name
        if name not in NATIVE and name not in SUBSTITUTES:
            return name
        if step.dtype not in ("float32", "int32", "bool"):
            return f"{name} with a {step.dtype} result"
        if name == "select_n" and len(step.operands) != 3:
            return f"{name} with {len(step.operands) - 1} cases"
    return None
