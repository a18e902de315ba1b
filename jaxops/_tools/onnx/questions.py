"""Refusing `n == 1`, `n in {1, 2}` or `if n % 2` in a model, where the answer depends on n.

JAX refuses `n > 1` for a symbolic n, but answers these as if n differed from every number, so a
file would hold one branch for all sizes. It has no setting for that, and trying a few sizes would
miss the others. So the export's own sizes are of a subclass that looks out for such questions.
"""

import contextlib
import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.core import max_dim
from jax.export import is_symbolic_dim

# These are written for symbolic sizes, and compare them only to choose between equal results.
_TRUSTED = {"jax", "jaxlib", "numpy", "jaxops", *sys.stdlib_module_names}
_BINARY = ("add", "sub", "mul", "pow", "floordiv", "mod", "divmod")
_ARITHMETIC = [
    *(f"__{side}{name}__" for name in _BINARY for side in ("", "r")),
    *("__neg__", "max", "rmax", "min", "rmin"),
]


class _AsItsBase(type):
    """JAX finds a scalar's dtype in tables of exact types, where a subclass must match too."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


@contextlib.contextmanager
def watched(sizes: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Yield these new symbolic sizes, which now refuse questions, as do all computed from them."""
    base: Any = type(sizes[0])
    errors = []

    def refuse_if_0(n: Any, question: str) -> None:
        asker = sys._getframe(2)
        if _may_be_0(n):
            place = f"line {asker.f_lineno} of {asker.f_code.co_filename}"
            errors.append(ValueError(f"{place} asks whether {question}, which depends on the size"))
            raise errors[-1]

    def comparing(method: Callable[..., bool]) -> Callable[..., bool]:
        def compare(n: Any, other: Any) -> bool:
            is_size = hasattr(other, "__index__") or getattr(other, "scope", None) is n.scope
            if is_size and _model_asks():
                refuse_if_0(n - other, f"{n} == {other}")
            return method(n, other)

        return compare

    def truth(n: Any) -> bool:
        if _model_asks():
            refuse_if_0(n, f"{n} == 0")
        return True

    def hashed(n: Any) -> int:
        frame = sys._getframe(1)
        if _model_asks() and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "CONTAINS_OP":
            refuse_if_0(n - 1, f"{n} is in a set")
        return base.__hash__(n)

    def adopted(result: Any) -> Any:
        for n in result if isinstance(result, tuple) else [result]:
            if type(n) is base and n.scope is sizes[0].scope:
                n.__class__ = subclass
        return result

    def adopting(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: adopted(method(*operands))

    methods: dict[str, Any] = {name: adopting(getattr(base, name)) for name in _ARITHMETIC}
    methods |= {name: comparing(getattr(base, name)) for name in ("__eq__", "__ne__")}
    methods |= {"__bool__": truth, "__hash__": hashed, "__slots__": ()}
    subclass = _AsItsBase("FreeSize", (base,), methods)
    yield adopted(tuple(sizes))
    if errors:  # The model caught it.
        raise errors[0]


def _model_asks() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] not in _TRUSTED


def _may_be_0(n: Any) -> bool:
    return is_symbolic_dim(n) and max_dim(n, 1) != n and max_dim(-n, 1) != -n
