"""Seeded random formulas over everything that kernels accept, with their answers from NumPy.

Each is a set of small expression trees. Its answer is worked out in float64, and again several
times with each inexact step nudged. A kernel may be as far off as those nudges move the answer.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

import jaxops
from jaxops._kernels.mosaic.primitives import STORED
from tests.support.basics import x64
from tests.support.ptx.checks import Check, normal
from tests.support.reference import f64

F, I, B = "float32", "int32", "bool"  # noqa: E741
HALVES = ("bfloat16", "float16")
_NUDGE = 2.0**-19


class Operation(NamedTuple):
    takes: tuple[str, ...]
    gives: str
    traced: Callable
    exact: Callable


def _converted(a, dtype):
    """As XLA does it: a float is clamped to an integer's range, and an integer wraps around."""
    if dtype == I and a.dtype.kind == "f":
        return np.nan_to_num(a).clip(-(2**31), 2**31 - 1).astype(I)
    if dtype in (F, *HALVES):
        return f64(a.astype(F).astype(jnp.dtype(dtype)))
    return a.astype(dtype)


def _of_small_angles(xp, name, a):
    return getattr(xp, name)(xp.where(abs(a) < 9, a, 0))


def _sensitivity(value):
    """A power rounds its exponent, whose size is the result's logarithm."""
    return 1 + np.nan_to_num(abs(np.log(abs(value))), posinf=0) / 4


def _operations():
    def same(names, takes, gives, **exact):
        for name in names.split():
            function = exact.get(name) or getattr(np, name)
            yield Operation(takes, gives, getattr(jnp, name), function)

    def along_rows(function):
        return lambda a: function(a, axis=-1, keepdims=True)

    for kind in (F, I):
        yield from same("add subtract multiply maximum minimum", (kind, kind), kind)
        yield from same("negative abs square sign", (kind,), kind)
        yield from same("equal not_equal less less_equal greater greater_equal", (kind, kind), B)
        yield Operation(
            (kind,) * 3, kind, lax.clamp, lambda a, x, b: np.minimum(np.maximum(x, a), b)
        )
        yield from (
            Operation((kind,), kind, *map(along_rows, (getattr(jnp, n), getattr(np, n))))
            for n in ("max", "min")
        )
        yield Operation(
            (kind,), kind, along_rows(jnp.sum), lambda a: a.sum(-1, a.dtype, None, True)
        )
    for kind in (I, B):
        yield from same("bitwise_and bitwise_or bitwise_xor", (kind, kind), kind)
        yield from same("invert", (kind,), kind)
    yield from (Operation((B, kind, kind), kind, jnp.where, np.where) for kind in (F, I, B))
    yield from same("equal not_equal", (B, B), B)
    yield from same("divide power", (F, F), F)
    yield from same("sqrt exp exp2 expm1 log log2 log1p tanh floor ceil round", (F,), F)
    # Huge angles take a path through local memory, which the executed PTX does not model.
    for name in ("sin", "cos"):
        wave = [functools.partial(_of_small_angles, xp, name) for xp in (jnp, np)]
        yield Operation((F,), F, *wave)
    yield from same("isfinite", (F,), B)
    yield Operation((F,), F, lax.rsqrt, lambda a: 1 / np.sqrt(a))
    yield Operation((F,), F, lax.logistic, special.expit)
    yield Operation((F,), F, lax.erf, special.erf)
    yield Operation((F,), F, lax.erfc, special.erfc)
    yield Operation((F,), F, lax.round, lambda a: np.sign(a) * np.floor(abs(a) + 0.5))
    yield from (Operation((F,), F, lambda a, n=n: a**n, lambda a, n=n: a**n) for n in (-2, 3))
    yield Operation(
        (I, I), I, lambda a, b: a << (b & 63), lambda a, b: np.where(b & 32, 0, a << (b & 31))
    )
    yield Operation((I,), I, lambda a: a.view(F).view(I), lambda a: a)
    yield Operation(
        (F,), F, jax.grad(lambda a: lax.erf(a).sum()), lambda a: np.exp(-a * a) / np.pi**0.5 * 2
    )
    # The sum of two gradients and tanh's slope each have a primitive of their own.
    slope = jax.grad(lambda a: (jnp.tanh(a) + a).sum())
    yield Operation((F,), F, slope, lambda a: 2 - np.tanh(a) ** 2)
    for old, new in itertools.permutations(STORED, 2):
        if old not in (F, *HALVES) or new in (F, I, B, *HALVES):
            cast = functools.partial(lax.convert_element_type, new_dtype=new)
            yield Operation((old,), new, cast, functools.partial(_converted, dtype=new))


OPERATIONS = list(_operations())
PARTS = 8
"""Between them, so many formulas in a row have every operation at the top of a tree."""
_SHAPES = [(37, 24), (3, 5, 13), (260, 64), (9, 200), (2, 1031), (130, 7), (4, 3, 256)]


def _argument(random, dtype, shape):
    if dtype == B:
        return random.random(shape) < 0.6
    if dtype in (F, *HALVES):
        values = random.normal(size=shape) * 2
        odd = random.choice([0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan], shape)
        return np.where(random.random(shape) < 2 / max(shape[-1], 16), odd, values).astype(
            jnp.dtype(dtype)
        )
    info = np.iinfo(dtype)
    small, large = random.integers(-3, 4, shape), random.integers(info.min, info.max, shape)
    return np.where(random.random(shape) < 0.5, small, large).astype(dtype)


def random_formula(seed):
    random = np.random.default_rng(seed)
    shape = _SHAPES[seed % len(_SHAPES)]
    ones = (1,) * (len(shape) - 1)
    dtypes = [*STORED, F, I, B, F, I, F]
    shapes = [shape] * (len(STORED) + 3) + [(*shape[:-1], 1), (*ones, shape[-1]), (*ones, 1)]
    args = [_argument(random, *pair) for pair in zip(dtypes, shapes, strict=True)]

    def tree(dtype, depth, top=None):
        """An operation with its operands, an argument's place, or None for an iota."""
        # Arithmetic in half precision need not be rounded, so those come only from casts.
        if not top and (not depth or dtype not in (F, I, B) or random.random() < 0.25):
            places = [i for i, own in enumerate(dtypes) if own == dtype] + [None] * (dtype == I)
            return places[random.integers(len(places))]
        choices = [operation for operation in OPERATIONS if operation.gives == dtype]
        top = top or choices[random.integers(len(choices))]
        return top, [tree(own, depth - 1) for own in top.takes]

    deck = np.random.default_rng(seed // PARTS).permutation(len(OPERATIONS))[seed % PARTS :: PARTS]
    trees = [tree(OPERATIONS[i].gives, 3 - seed % 2, OPERATIONS[i]) for i in deck]

    def evaluate(tree, arrays, xp, apply):
        if not isinstance(tree, tuple):
            value = xp.arange(shape[-1], dtype=I) if tree is None else arrays[tree]
        else:
            value = apply(tree[0], [evaluate(own, arrays, xp, apply) for own in tree[1]])
        return xp.broadcast_to(value, shape)

    @jaxops.fuse
    def random_trees(*arrays):
        return [evaluate(t, arrays, jnp, lambda op, operands: op.traced(*operands)) for t in trees]

    def answer(tree, trial):
        def apply(operation, operands):
            value = operation.exact(*operands)
            if operation.gives != F or operation.traced in (jnp.where, jnp.negative, jnp.abs):
                return value
            if trial == 8:
                return f64(value.astype(F))
            sign = (0, 1, -1)[trial] if trial < 3 else random.choice([-1, 1], value.shape)
            # A sum's error is in proportion to what goes in.
            is_sum = value.shape != shape
            slack = (
                abs(np.nan_to_num(operands[0], posinf=0, neginf=0)).sum(-1, keepdims=True) * is_sum
            )
            value = value * (1 + sign * _NUDGE * _sensitivity(value)) + sign * _NUDGE * slack
            return np.where(
                abs(value) > 3.4e38, value * np.inf, value * (abs(value) > 2.0**-126 * (trial % 2))
            )

        arrays = [
            f64(a) if dtype in (F, *HALVES) else a for a, dtype in zip(args, dtypes, strict=True)
        ]
        with np.errstate(all="ignore"):
            return f64(evaluate(tree, arrays, np, apply))

    def verify(outputs):
        for got, tree in zip(outputs, trees, strict=True):
            assert got.dtype == tree[0].gives
            trials, got = np.stack([answer(tree, trial) for trial in range(9)]), f64(got)
            with np.errstate(all="ignore"):
                low, high = np.fmin.reduce(trials), np.fmax.reduce(trials)
                own = _NUDGE * _sensitivity(high) * abs(high) * (tree[0].gives == F)
                slack = np.nan_to_num(high - low + own, posinf=0) + 2.0**-126
                good = (got >= low - slack) & (got <= high + slack)
            good |= np.isnan(got) & np.isnan(trials).any(0)
            first = np.argmin(good)
            assert good.all(), (
                f"{_written(tree)}: {(~good).sum()} wrong; flat {first} is {got.flat[first]}, "
                f"not {trials[0].flat[first]}"
            )

    return Check(random_trees, tuple(args), verify)


def _written(tree):
    if not isinstance(tree, tuple):
        return "iota" if tree is None else f"x{tree}"
    name = getattr(tree[0].traced, "__name__", tree[0].gives)
    return f"{name}({', '.join(map(_written, tree[1]))})"


def random_layout(seed):
    """Operands that vary along random axes, whose gradients are sums over the others."""
    random = np.random.default_rng(seed)
    leading = random.choice([2, 3, 5, 8, 33, 70], random.integers(1, 4))
    widths = [
        n for n in (3, 8, 20, 64, 100, 256, 384, 1000, 2048, 8200) if n * leading.prod() < 3e5
    ]
    shape = (*map(int, leading), int(random.choice(widths or [2])))
    dtype = (F, *HALVES)[seed % 3]
    shapes = [shape, *(tuple(np.where(random.random(len(shape)) < 0.5, shape, 1)) for _ in "ab")]
    g, *args = (normal(i, own, dtype) for i, own in enumerate([shape, *shapes]))

    def formula(x, a, b):
        y = x * a + b
        return (y - y.mean(-1, keepdims=True)) * x if seed % 2 else y * x

    def both(function, g, *args):
        y, pullback = jax.vjp(function, *args)
        return y, *pullback(g)

    def verify(outputs):
        with x64():
            want = jax.device_get(both(formula, *map(f64, (g, *args))))
        for got, right in zip(outputs, want, strict=True):
            terms = np.prod(shape) / right.size
            allowed = float(jnp.finfo(dtype).eps) * abs(right) + 2e-5 * terms**0.5
            assert got.shape == right.shape and (abs(f64(got) - right) <= allowed).all(), shapes

    return Check(functools.partial(both, jaxops.fuse(formula)), (g, *args), verify)
