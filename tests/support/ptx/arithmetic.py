"""PTX's types and roundings. Floats are held as float64, so each result is rounded just once."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Values = np.ndarray

_FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": jax.dtypes.bfloat16}
APPROXIMATE: dict[str, tuple[Callable[..., Values], float]] = {  # With the relative error.
    "ex2.approx": (np.exp2, 2**-22),
    "rcp.approx": (np.reciprocal, 2**-23),
    "rsqrt.approx": (lambda x: 1 / np.sqrt(x), 2**-22),
    "tanh.approx": (np.tanh, 2**-11),
    "div.full": (np.divide, 2**-22),
}
COMPARE: dict[str, Callable[..., Values]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
WHOLE = {"cvt.rni": np.rint, "cvt.rzi": np.trunc, "cvt.rmi": np.floor, "cvt.rpi": np.ceil}
INTEGER: dict[str, Callable[..., Values]] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
}


def bit_count(kind: str) -> int:
    if kind.endswith("x2"):
        return 2 * bit_count(kind[:-2])
    return 1 if kind == "pred" else int(kind.lstrip("bfsu"))


def raw_type(kind: str) -> np.dtype:
    return np.dtype(bool if kind == "pred" else f"u{bit_count(kind) // 8}")


def float_type(kind: str) -> Any:
    return _FLOATS.get(kind.removesuffix("x2"))


def fma(a: Values, b: Values | float, c: Values) -> Values:
    """Return a * b + c with its last bit set if inexact, so that narrowing it is correct."""
    product = a * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    nudge = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, error * np.inf), total) if nudge.any() else total


def narrow(x: Values, dtype: Any, down: bool) -> Values:
    """Round to nearest even, or down, and return the bits. NaN has the bits that a GPU gives it."""
    if down or dtype is _FLOATS["bf16"]:
        info = jax.dtypes.finfo(dtype)
        step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant)
        x = (np.floor if down else np.rint)(x / step) * step
        x = np.where(np.isfinite(x) & down, np.minimum(x, float(info.max)), x)
    bits = x.astype(dtype).view(f"u{np.dtype(dtype).itemsize}")
    bits[np.isnan(x)] = np.iinfo(bits.dtype).max >> 1
    return bits


def flush(x: Values) -> Values:
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)
