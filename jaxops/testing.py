"""Assertions for your own tests: of an accelerated function, and of an op that you wrote."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._core.dtypes import is_float, widen
from jaxops._core.leaves import Leaves
from jaxops._tools.verification.comparison import Tolerance, eps, largest, named, roundings
from jaxops._tools.verification.op_check import InFloat64, OpCheck

__all__ = ["assert_op", "assert_same"]

_MOST_ONE_BY_ONE = 256
_NUDGES = 3


def assert_same(
    fast: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Assert that two functions give the same results and gradients for these arguments.

    Results must have the same structure, shapes and dtypes. Gradients are those of a random
    weighting of all float results, for every float array among the arguments. Both functions are
    jitted, and arguments that are not arrays stay static.

    Each array may differ, in norm, by some roundings of the narrowest float type that `function`
    uses, plus a few times what `function` itself changes by when its arguments change in their
    last digits. So a deep network, which amplifies rounding, is allowed more than one layer.
    On a GPU, float32 counts as float16 unless `jax.default_matmul_precision` is "highest".

    Raises:
        AssertionError: It names the result or the argument, and the size of the error.

    >>> def pool(x):
    ...     return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 1), (1, 2, 1), "VALID")
    >>> jaxops.testing.assert_same(jaxops.accelerate(pool), pool, jnp.arange(8.0).reshape(1, 4, 2))
    """
    import chex  # Here, so that `import jaxops` does not wait for it.

    floats, names = _floats(args, kwargs)
    reference, candidate = (_Evaluation(f, floats) for f in (function, fast))
    with named("comparing the results' types"):
        chex.assert_trees_all_equal_structs(candidate.types, reference.types)
        chex.assert_equal(*(jax.tree.leaves(e.types) for e in (candidate, reference)))
    titles = [f"the call: result{path}" for path in reference.paths]
    titles += [f"grad: the gradient for {name}" for name in names]
    dtypes = [*(array.dtype for array in floats.arrays), *reference.dtypes]
    rounding = max(map(_rounding, dtypes), default=0)
    rng = np.random.default_rng(0)

    def nudged(array: Any) -> Any:
        step = max(rounding * (8 if rounding < 1e-6 else 1), eps(array.dtype))
        return (np.asarray(array) * (1 + step * rng.choice([-1, 1], array.shape))).astype(
            array.dtype
        )

    wanted = reference(floats.arrays)
    near = [reference([*map(nudged, floats.arrays)]) for _ in range(_NUDGES)]
    relative = rounding * (200 if rounding < 1e-6 else 2)
    for title, got, want, *others in zip(
        titles, candidate(floats.arrays), wanted, *near, strict=True
    ):
        allowed, size = 0.0, _distance(want, np.where(np.isfinite(want), 0, want))
        if want.dtype.kind in "fc":
            changes = [_distance(other, want) for other in others]
            allowed = relative * size + 3 * max(filter(np.isfinite, changes), default=0)
        if not (error := _distance(got, want)) <= allowed:
            raise AssertionError(
                f"{title} is off by {error:.3g}, where its norm is {size:.3g}; "
                f"{allowed:.2g} is allowed"
            )


def assert_op(
    op: Callable[..., Any], /, *args: Any, finite_differences: bool = True, **kwargs: Any
) -> None:
    """Assert that an op's gradient is right, and that it holds under JAX's transformations.

    The gradient for each float array among the arguments is compared with finite differences in
    float64, and so is that for each Python float that the op lets JAX trace. It is the gradient of
    a sum of the results, with weights between 0.5 and 1. The op must then agree with that with and
    without `jit`, in forward mode, to second order, under `scan` and `jax.checkpoint`, and under
    `vmap` over each argument and over all.

    Use small arrays, away from the op's kinks. Arrays in half precision go through those checks as
    float32, and the result and gradients in their own dtype are compared with float64 too. The op
    must take float64, so pass its float arrays as arguments and do not close over them.

    If the op runs a kernel, the float64 reference runs through XLA, and the kernel must agree with
    it. Under the interpreter, that takes a second or two for each transformation.

    Pass `finite_differences=False` for a rule that is deliberately not the true gradient, such as
    a straight-through one. The transformations must then agree with the rule itself.

    Raises:
        AssertionError: It names the transformation, the argument, and the size of the error.

    >>> square = jaxops.differentiable(lambda x: x * x, lambda saved, g: (g * saved[0],))
    >>> jaxops.testing.assert_op(square, jnp.array([0.5, 1.0]))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: grad against finite differences: the gradient for args[0] is off by 0.54, ...
    """
    checks.flag("assert_op", "finite_differences", finite_differences)
    floats, names = _floats(*_with_traced_floats(op, args, kwargs))
    arrays = [widen(jnp.asarray(array)) for array in floats.arrays]

    def results(*arrays: Any) -> Any:
        args, kwargs = floats.filled(arrays)
        leaves = [leaf for leaf in jax.tree.leaves(op(*args, **kwargs)) if _is_float_array(leaf)]
        if not arrays or not leaves:
            raise ValueError("assert_op: op must take and return at least one float array")
        return jnp.concatenate([jnp.ravel(widen(leaf)) for leaf in leaves])

    size = largest(results(*arrays)) or 1.0
    if not np.isfinite(size):
        raise ValueError("assert_op: the op's result must be finite for these arguments")

    def function(*arrays: Any) -> Any:
        return results(*arrays) / size

    rng = np.random.default_rng(0)

    def direction(array: Any) -> Any:
        return ((largest(array) or 1) * rng.uniform(-1, 1, array.shape)).astype(array.dtype)

    def directions(array: Any) -> Iterator[Any]:
        if array.size > _MOST_ONE_BY_ONE:
            return (direction(array) for _ in range(16))
        return ((largest(array) or 1) * row.reshape(array.shape) for row in np.eye(array.size))

    # A GPU's default for float32 products keeps three digits.
    with jax.default_matmul_precision("highest"):
        exact = InFloat64(function, arrays)
        fine, exact.step = (3e-3, 1e-3) if exact.rounds else (1e-5, 1e-6)
        others = [a * rng.uniform(0.95, 1, a.shape).astype(a.dtype) for a in arrays]
        tolerance = Tolerance(max(2 * fine, 5e-4), unit=size)
        check = OpCheck(function, arrays, others, exact, tolerance, names)
        for position, array in enumerate(arrays if finite_differences else ()):
            check.gradient(position, directions(array), Tolerance(fine, unit=size))
        check.in_half_precision(results, floats.arrays)
        check.jit_and_nested_vmap()
        check.vmaps([*np.eye(len(arrays), dtype=bool).tolist(), [True] * len(arrays)])
        is_small = sum(array.size for array in arrays) <= _MOST_ONE_BY_ONE
        derivatives = check.derivatives if finite_differences else check.derivatives_of_any_rule
        derivatives([*map(direction, arrays)], dense=is_small)


def _with_traced_floats(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make an array of each Python float, except the settings.

    Those cannot be traced, or have no values beside them, as the 2.0 in `(-1) ** 2.0`.
    """
    numbers = Leaves.of((args, kwargs), float)

    def as_argument(i: int, number: Any) -> Any:
        def call(traced: Any) -> list[Any]:
            args, kwargs = numbers.filled([*numbers.arrays[:i], traced, *numbers.arrays[i + 1 :]])
            return [traced, *filter(_is_float_array, jax.tree.leaves(op(*args, **kwargs)))]

        try:
            nearby = jax.jit(call)(0.97 * float(number))
        except Exception:  # The op may refuse a tracer in any way.
            return number
        return jnp.asarray(float(number)) if all(np.isfinite(a).all() for a in nearby) else number

    return numbers.filled([as_argument(*pair) for pair in enumerate(numbers.arrays)])


def _rounding(dtype: Any) -> float:
    """By default a GPU's float32 products keep float16's digits, and a TPU's bfloat16's."""
    is_exact = jax.config.jax_default_matmul_precision in ("highest", "float32")
    if dtype == jnp.float32 and not is_exact:
        dtype = {"gpu": jnp.float16, "tpu": jnp.bfloat16}.get(jax.default_backend(), dtype)
    return eps(dtype)


def _is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and is_float(leaf.dtype)


def _floats(args: Any, kwargs: Any) -> tuple[Leaves, list[str]]:
    """Return the float arrays among the arguments, and what to call each."""
    given = Leaves.of((args, kwargs))
    places = [i for i in given.places if _is_float_array(given.leaves[i])]
    leaves = [jnp.asarray(a) if i in places else a for i, a in enumerate(given.leaves)]
    paths = [path for path, _ in jax.tree.leaves_with_path((args, kwargs))]
    names = [
        ("args", "kwargs")[paths[i][0].idx] + jax.tree_util.keystr(paths[i][1:]) for i in places
    ]
    return Leaves(given.tree, leaves, places), names


class _Evaluation:
    """One function's results and gradients, as a list of NumPy arrays."""

    def __init__(self, function: Callable[..., Any], floats: Leaves) -> None:
        def weighted(arrays: list[Any]) -> tuple[Any, list[Any]]:
            args, kwargs = floats.filled(arrays)
            result = function(*args, **kwargs)
            returned, rng = Leaves.of(result), np.random.default_rng(1)
            paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(result)]
            self.paths = [paths[i] for i in returned.places]
            self.types = returned.filled([f"{a.dtype}{list(a.shape)}" for a in returned.arrays])
            results = [*map(_as_numbers, returned.arrays)]
            terms = [widen(a) for a in results if is_float(a.dtype)]
            weights = [rng.standard_normal(a.shape).astype(a.dtype) for a in terms]
            sums = [(a * w).sum().astype(float) for a, w in zip(terms, weights, strict=True)]
            return sum(sums, jnp.zeros(())), results

        self._run = jax.jit(jax.grad(weighted, has_aux=True))
        traced = self._run.trace(floats.arrays)
        self.dtypes = set(roundings(traced.jaxpr))

    def __call__(self, arrays: list[Any]) -> list[np.ndarray]:
        grads, results = jax.device_get(self._run(arrays))
        return [a.astype(np.float64) if is_float(a.dtype) else a for a in (*results, *grads)]


def _as_numbers(array: Any) -> Any:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else jnp.asarray(array)


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """Equal infinities, and two NaNs, are no distance apart."""
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return float(np.linalg.norm(a[differs].astype(complex) - b[differs]))
