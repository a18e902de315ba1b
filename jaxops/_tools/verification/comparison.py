"""Comparing arrays, and saying where and by how much they differ."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.dtypes import is_float
from jaxops._core.jaxprs import equations_in


class Tolerance(NamedTuple):
    relative: float
    absolute: float | None = None
    """`None` stands for `relative` times the size of the array."""
    unit: float = 1.0
    """What the op's result was divided by. A message gives the sizes from before that."""

    def check(self, what: str, got: Any, want: Any, size: float | None = None) -> None:
        """`size` is that of the terms that `want` is a sum of, if they are larger than it."""
        import chex  # Here, so that `import jaxops` does not wait for it.

        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        size = max(size or 0.0, largest(want))
        absolute = self.relative * size if self.absolute is None else self.absolute
        with named(what):
            chex.assert_equal_shape([got, want])
        try:
            chex.assert_trees_all_close(got, want, rtol=self.relative, atol=absolute)
        except AssertionError:
            error, reach, allowed = self.unit * np.float64(
                [np.abs(got - want).max(), largest(want), absolute]
            )
            raise AssertionError(
                f"{what} is off by {error:.3g}, where its values reach {reach:.3g}; "
                f"about {allowed:.1g} is allowed"
            ) from None


def largest(tree: Any) -> float:
    return max((float(np.abs(a).max(initial=0)) for a in jax.tree.leaves(tree)), default=0.0)


@contextlib.contextmanager
def named(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{what} failed with {type(error).__name__}: {error}") from error


def roundings(jaxpr: Any) -> Iterator[np.dtype]:
    """Yield each float type that a program narrows an array to."""
    for eqn in equations_in(jaxpr):
        if eqn.primitive.name == "convert_element_type":
            old, new = eqn.invars[0].aval, eqn.outvars[0].aval
            if is_float(old.dtype) and is_float(new.dtype) and not old.weak_type:
                yield from [new.dtype] if eps(new.dtype) > eps(old.dtype) else []


def eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)
