"""The settings that change what ops trace to. Each is part of jit's cache key."""

import contextlib
import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Literal

import jax

Implementation = Literal[
    "auto", "auto-folded", "auto-unfolded",
    "xla", "xla-folded", "xla-unfolded",
    "pallas", "pallas-folded", "pallas-unfolded",
    "pallas-large", "pallas-large-folded", "pallas-large-unfolded",
    "interpret", "interpret-folded", "interpret-unfolded",
]  # fmt: skip
"""Any name that `default_implementation` takes, except "plain"."""
Folding = Literal["where it pays", "always", "never"]


@dataclasses.dataclass(frozen=True)
class Default:
    implementation: Literal["xla", "pallas", "interpret"] = "xla"
    recorded: bool = False
    """Whatever a recorded run found fastest on this kind of card runs."""
    large_only: bool = False
    """Kernels run only where they save passes over a large array."""
    folding: Folding = "where it pays"
    plain: bool = False
    """Ops trace to standard `lax` operations only, which converters know."""


_SWEEPS = {
    "auto": Default("xla", recorded=True),
    "xla": Default("xla"),
    "pallas": Default("pallas"),
    "pallas-large": Default("pallas", large_only=True),
    "interpret": Default("interpret"),
}
_FOLDINGS: dict[str, Folding] = {"": "where it pays", "-folded": "always", "-unfolded": "never"}
DEFAULTS = {
    name + suffix: dataclasses.replace(default, folding=folding)
    for name, default in _SWEEPS.items()
    for suffix, folding in _FOLDINGS.items()
} | {"plain": Default(folding="never", plain=True)}

current_default = jax.make_user_context(DEFAULTS["auto"])
current_fast_math = jax.make_user_context(False)


def is_plain() -> bool:
    return bool(current_default.value.plain)


def named_default(op: str, argument: str, name: str) -> Default:
    if not isinstance(name, str) or name not in DEFAULTS:
        raise ValueError(
            f"{op}: {argument} must be one of {', '.join(map(repr, _SWEEPS))}, with or without "
            f"'-folded' or '-unfolded' at its end, or 'plain', got {name!r}"
        )
    return DEFAULTS[name]


def default_implementation(name: str) -> AbstractContextManager[None]:
    """Set what `implementation=None` means for the code that this thread traces inside the block.

    The setting is part of jit's cache key, so a jitted function is traced again under each name.

    | name | what runs |
    |---|---|
    | `"auto"` | the kernels that won a recorded run on this kind of card; as outside any block |
    | `"xla"` | no kernel |
    | `"pallas"` | a kernel wherever one can run, and XLA elsewhere |
    | `"pallas-large"` | a kernel only where it saves passes over an array of 4 MiB or more |
    | `"interpret"` | as `"pallas"`, under the interpreter, on any machine; for tests |
    | `"plain"` | standard `lax` operations only, for converters to other formats; no forward mode |

    All but the last may end in `-folded`, for `conv_batch_norm` to fold wherever that is accurate,
    even if it does not pay, or in `-unfolded`, for it never to. An op's own `implementation=` comes
    first, and so does an inner block, except under `"plain"`. `autotune` picks a name by timing.

    >>> with jaxops.default_implementation("pallas"):
    ...     print(jaxops.relu(jnp.array([-1, 2])))  # There is no kernel for integers, so XLA runs.
    [0 2]
    """
    return using(named_default("default_implementation", "name", name))


def default_for(op: str, implementation: Implementation | None) -> Default:
    """Return what an op's `implementation=` stands for. A name without a suffix folds as set."""
    default: Default = current_default.value
    if implementation is None:
        return default
    if not isinstance(implementation, str) or implementation not in DEFAULTS.keys() - {"plain"}:
        hint = "; 'plain' is for a whole program, so give it to default_implementation"
        raise ValueError(
            f"{op}: implementation must be None or one of {', '.join(map(repr, _SWEEPS))}, with or "
            f"without '-folded' or '-unfolded' at its end, got {implementation!r}"
            + hint
            * (implementation == "plain")
        )
    named = DEFAULTS[implementation]
    if implementation in _SWEEPS:
        named = dataclasses.replace(named, folding=default.folding)
    return default if default.plain else named


@contextlib.contextmanager
def using(default: Default) -> Iterator[None]:
    with current_default(current_default.value if is_plain() else default):
        yield


@contextlib.contextmanager
def fast_math() -> Iterator[None]:
    """Allow faster convolutions whose error is small only beside the largest values nearby.

    By default, a convolution keeps exact zeros, signs, whole numbers and masks, and a NaN reaches
    only the windows that hold it. Inside this block a CPU may use Winograd's algorithm for 3 x 3
    windows, which keeps none of these. Its error is about 1e-6 in relative norm.

    The setting is part of jit's cache key. It also holds for the gradient of a call in the block,
    wherever that gradient is taken. `precision="highest"` overrides it.

    >>> x, w = jnp.ones((4, 16, 16, 16)), jnp.ones((3, 3, 16, 16))
    >>> with jaxops.fast_math():
    ...     print(jnp.allclose(jaxops.conv2d(x, w), 144))
    True
    """
    with current_fast_math(True):
        yield
