"""What `implementation=None` means."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax

Implementation = Literal["xla", "pallas", "interpret"]
Folding = Literal["where it pays", "always", "never"]


@dataclasses.dataclass(frozen=True)
class Default:
    implementation: Implementation = "xla"
    large_only: bool = False
    """Kernels run only where they save passes over a large array."""
    folding: Folding = "where it pays"


_SWEEPS = {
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
}

# Part of jit's cache key, so a change of default traces again.
current_default = jax.make_user_context(Default())


@contextlib.contextmanager
def default_implementation(name: str) -> Iterator[None]:
    """Set what `implementation=None` means for the code that is traced inside the block.

    >>> with jaxops.default_implementation("xla"):
    ...     print(jaxops.relu(-1.0))
    0.0
    """
    if name not in DEFAULTS:
        raise ValueError(
            f"default_implementation: name must be one of {', '.join(_SWEEPS)}, with or without "
            f"-folded or -unfolded at its end, got {name!r}"
        )
    with current_default(DEFAULTS[name]):
        yield
