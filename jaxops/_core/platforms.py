"""Running the form of a computation that suits the platform."""

from collections.abc import Callable
from typing import Any

from jax import lax

from jaxops._core.settings import is_plain


def by_platform(*operands: Any, default: Callable[..., Any], **forms: Callable[..., Any]) -> Any:
    """`lax.platform_dependent`, which converters do not know. So "plain" gets the default form."""
    if is_plain() or not forms:
        return default(*operands)
    return lax.platform_dependent(*operands, default=default, **forms)
