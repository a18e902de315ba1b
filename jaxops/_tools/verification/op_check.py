"""One op under the transformations.

Finite differences anchor its gradient in float64. Each transformation must then give what that
one program gives.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.experimental
import numpy as np

from jaxops._kernels.choice import only_xla
from jaxops._tools.verification.comparison import Tolerance, eps, largest, named, roundings
from jaxops._tools.verification.routes import (
    Function,
    Routes,
    derivative_routes,
    grad_of,
    nested,
    with_grad,
)

Arguments = Sequence[Any]

_LARGEST_GRADIENT = 2**10


def x64() -> Any:
    """JAX 0.7 keeps the switch in `jax.experimental`."""
    module: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return module.enable_x64(True)


def dot(a: Arguments, b: Arguments) -> Any:
    return sum(np.vdot(p, q) for p, q in zip(a, b, strict=True))


class InFloat64:
    """A function's result and gradients. It compiles once, so a call costs next to nothing."""

    def __init__(self, function: Function, args: Arguments) -> None:
        with x64(), only_xla(True), named("grad in float64"):
            traced = jax.jit(with_grad(function)).trace(*self._wide(args))
            self.lowered = traced.lower()
        self._jaxpr, self._compile = traced.jaxpr, functools.cache(self.lowered.compile)
        self.step = 1e-6

    @property
    def rounds(self) -> bool:
        """Whether the function casts to a narrower type, which a small step would not survive."""
        return any(True for _ in roundings(self._jaxpr))

    @staticmethod
    def _wide(args: Arguments) -> list[np.ndarray]:
        return [np.asarray(a, np.float64) for a in args]

    def __call__(self, *args: Any) -> Any:
        with x64():
            return jax.tree.map(np.asarray, self._compile()(*self._wide(args)))

    def differences(self, args: Arguments, direction: Arguments) -> tuple[Any, tuple[Any, ...]]:
        """Return the slopes of the loss and of the gradients, by central differences."""
        (y, grads), (other_y, other_grads) = (
            self(*(a + h * t for a, t in zip(self._wide(args), self._wide(direction), strict=True)))
            for h in (self.step, -self.step)
        )
        changes = tuple((a - b) / (2 * self.step) for a, b in zip(grads, other_grads, strict=True))
        return (np.sin(y) - np.sin(other_y)).sum() / (2 * self.step), changes


@dataclasses.dataclass
class OpCheck:
    function: Function
    """Takes float arrays, and returns one."""
    args: Arguments
    others: Arguments
    """A second set of arguments, for vmap to put beside the first."""
    exact: InFloat64
    tolerance: Tolerance
    names: Sequence[str] = ()

    def gradient(self, position: int, directions: Iterable[Any], tolerance: Tolerance) -> None:
        """Compare one argument's gradient with differences along each of the directions."""
        grads, zeros = self.exact(*self.args)[1], [*map(np.zeros_like, self.args)]
        got, want, longest = [], [], 0.0
        for direction in directions:
            moved = [*zeros[:position], direction, *zeros[position + 1 :]]
            got.append(np.vdot(grads[position], direction))
            want.append(self.exact.differences(self.args, moved)[0])
            longest = max(longest, largest(direction))
        what = f"grad against finite differences: the gradient for {self._name(position)}"
        slopes = np.array([got, want]) / (longest or 1)
        # The others' rounding errors, in this argument's units: a tiny array has a huge gradient.
        effect = max(largest(g) * (largest(a) or 1) for g, a in zip(grads, self.args, strict=True))
        tolerance.check(what, slopes[0], slopes[1], effect / (longest or 1) / 100)

    def derivatives(self, tangents: Arguments, *, smooth: bool = True, dense: bool = True) -> None:
        """Check both modes and both orders, and the gradient under scan and checkpoint.

        Unless the op is `smooth`, its second derivatives need only agree with each other. The
        `dense` routes cost the square of the arguments' size.
        """
        routes = self._routes(dense)
        got = self._results(routes, tangents)
        gradient = self.exact(*self.args)[1]
        product = self.exact.differences(self.args, tangents)[1] if smooth else got["jvp of grad"]
        self._first_order(routes, got, tangents)
        for name in routes["product"]:
            self._each(f"{name}: the second derivative", got[name], product)
        self._along(tangents, "jvp of jvp", "slope", got["jvp of jvp"][0], gradient)
        self._along(tangents, "jvp of jvp", "curvature", got["jvp of jvp"][1], product)
        if smooth and dense:
            first_alone = [tangents[0], *map(np.zeros_like, tangents[1:])]
            want = self.exact.differences(self.args, first_alone)[1]
            value = np.tensordot(got["hessian"], tangents[0], np.ndim(tangents[0]))
            what = f"hessian: the second derivative for {self._name(0)}"
            self.tolerance.check(what, value, want[0], largest(want) / 100)

    def derivatives_of_any_rule(self, tangents: Arguments, *, dense: bool) -> None:
        """Check what must hold even for a rule that is not the true gradient.

        Its second derivatives need not be symmetric, so they only have to run. And forward mode
        can agree with it only if it is linear in `g`, which one that clips `g` is not.
        """
        routes = self._routes(dense)
        with only_xla(True):
            y, pullback = jax.vjp(self.function, *self.args)
            small, large = (pullback(factor * np.cos(y)) for factor in (2.0**-20, -(2.0**20)))
        pairs = zip(small, large, strict=True)
        if not all(np.allclose(a * -(2.0**40), b, 1e-3, 1e-3 * largest(b)) for a, b in pairs):
            routes["gradient"].pop("jacfwd", None)
            routes["slope"] = {}
        self._first_order(routes, self._results(routes, tangents), tangents)

    def _routes(self, dense: bool) -> dict[str, Routes]:
        routes = derivative_routes(self.function)
        if not dense:
            del routes["gradient"]["jacfwd"], routes["Hessian"]
        return routes

    def _results(self, routes: dict[str, Routes], tangents: Arguments) -> dict[str, Any]:
        flat = {name: route for group in routes.values() for name, route in group.items()}
        return _run(flat, tuple(self.args), tuple(tangents))

    def _first_order(self, routes: dict[str, Routes], got: Any, tangents: Arguments) -> None:
        gradient = self.exact(*self.args)[1]
        for name in routes["gradient"]:
            self._each(f"{name}: the gradient", got[name], gradient)
        for name in routes["slope"]:
            self._along(tangents, name, "slope", got[name], gradient)

    def _along(
        self, tangents: Arguments, name: str, kind: str, value: Any, terms: Arguments
    ) -> None:
        size = dot([*map(np.abs, terms)], [*map(np.abs, tangents)])
        what = f"{name}: the {kind} along {', '.join(map(self._name, range(len(terms))))}"
        self.tolerance.check(what, value, dot(terms, tangents), size)

    def vmaps(self, subsets: Iterable[Sequence[bool]]) -> None:
        """Compare with a loop of calls, over examples that differ in the mapped arguments."""
        stacked = [np.stack(pair, axis=-1) for pair in zip(self.args, self.others, strict=True)]

        def chosen(subset: Sequence[bool], mapped: Arguments, shared: Arguments) -> list[Any]:
            return [a if on else b for a, b, on in zip(mapped, shared, subset, strict=True)]

        def both(subset: Sequence[bool], stacked: Arguments, shared: Arguments) -> Any:
            axes, args = [-1 if on else None for on in subset], chosen(subset, stacked, shared)
            inside = jax.vmap(with_grad(self.function), axes, -1)(*args)
            return inside, grad_of(jax.vmap(self.function, axes, -1))(*args)

        titled = {
            f"vmap over {', '.join(self._name(i) for i, on in enumerate(s) if on)}": s
            for s in subsets
        }
        got = _run({n: functools.partial(both, s) for n, s in titled.items()}, stacked, self.args)
        for name, subset in titled.items():
            calls = (self.exact(*chosen(subset, a, self.args)) for a in (self.args, self.others))
            y, grads = jax.tree.map(lambda *a: np.stack(a, -1), *calls)
            self.agrees(name, got[name][0], (y, grads))
            summed = chosen(subset, grads, [g.sum(-1) for g in grads])
            self._each(f"grad of {name}: the gradient", got[name][1], summed)

    def jit_and_nested_vmap(self) -> None:
        def corner(args: Arguments, others: Arguments) -> Any:
            return with_grad(nested(self.function, others))(*args)

        with named("a call without jit"):
            got = {"a call without jit": with_grad(self.function)(*self.args)}
        routes: Routes = {"jit": lambda a, _: with_grad(self.function)(*a), "nested vmap": corner}
        for name, value in (got | _run(routes, self.args, self.others)).items():
            self.agrees(name, value, self.exact(*self.args))

    def in_half_precision(self, unscaled: Function, given: Arguments) -> None:
        """Compare the result and gradients for the arguments as they were given, if any is narrow.

        `unscaled` is the function before its result was divided by the tolerance's unit.
        """
        narrowest = max((a.dtype for a in given), key=eps)
        if narrowest.itemsize >= 4:
            return
        y, grads = self.exact(*self.args)
        # A loss scale, which keeps the true gradients within float16's range.
        unit = self.tolerance.unit
        scale = min(unit, _LARGEST_GRADIENT / (largest(grads) or 1))
        with named(route := f"a call in {narrowest}"):
            result, pullback = jax.vjp(unscaled, *given)
            got = pullback(np.asarray(np.cos(y) * scale / unit, result.dtype))
        coarse = dataclasses.replace(self, tolerance=Tolerance(16 * eps(narrowest), unit=unit))
        wide = [np.asarray(a, np.float64) for a in (result, *got)]
        coarse.agrees(route, (wide[0] / unit, [g / scale for g in wide[1:]]), (y, grads))

    def agrees(self, route: str, got: Any, want: Any) -> None:
        """Compare two pairs of a result and gradients."""
        self.tolerance.check(f"{route}: the result", got[0], want[0])
        self._each(f"{route}: the gradient", got[1], want[1])

    def _each(self, what: str, got: Arguments, want: Arguments) -> None:
        # A gradient that is 0 in theory holds the rounding errors of the others.
        for i, (a, b) in enumerate(zip(got, want, strict=True)):
            self.tolerance.check(f"{what} for {self._name(i)}", a, b, largest(want) / 100)

    def _name(self, position: int) -> str:
        return self.names[position] if self.names else f"args[{position}]"


def _run(routes: Routes, *args: Any) -> dict[str, Any]:
    """Compile the routes together, which is quicker. If that fails, find the one to blame."""
    try:
        return dict(
            jax.device_get(jax.jit(lambda *a: {n: f(*a) for n, f in routes.items()})(*args))
        )
    except Exception:
        for name, route in routes.items():
            with named(name):
                jax.jit(route)(*args)
        raise
