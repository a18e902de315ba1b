"""Running the form of a computation that suits the platform."""

from collections.abc import Callable
from typing import Any

from jax import lax

from jaxops._core.settings import is_plain


def by_platform(
    *operands: Any,
    default: Callable[..., Any],
    plain: Callable[..., Any] | None = None,
    **forms: Callable[..., Any],
) -> Any:
    """`lax.platform_dependent`, with the converters to other formats as one more platform.

    Under the default "plain" only that form is traced, or `default` if there is none.
    """
    if is_plain():
        return (plain or default)(*operands)
    return (
        lax.platform_dependent(*operands, default=default, **forms) if forms else default(*operands)
    )
