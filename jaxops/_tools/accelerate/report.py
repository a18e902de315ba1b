"""What a rewrite replaced and what it left."""

import collections
import dataclasses
from typing import NamedTuple


class Mismatch(Exception):
    """Something that looks like one of jaxops' ops must stay as it is. The message says why."""


class Finding(NamedTuple):
    what: str
    where: str
    why: str | None = None
    """The reason for leaving it, or `None` if it was replaced."""


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `accelerate` does to one call of a function. Print it, or read its two tuples.

    Each entry has `what`, `where` (the library's name for the layer, and the result's type) and
    `why`. A layer in the body of a loop counts once.

    >>> def product(x, w):
    ...     return jax.lax.conv(x, w, (1,), "VALID", precision="default")
    >>> with jax.default_matmul_precision("highest"):
    ...     report = jaxops.accelerate(product).report(jnp.ones((1, 1, 4)), jnp.ones((1, 1, 2)))
    >>> print(report.replaced, report.left[0].why)
    () it states its own precision
    """

    replaced: tuple[Finding, ...]
    left: tuple[Finding, ...]

    def __repr__(self) -> str:
        counts = collections.Counter(finding.what for finding in self.replaced)
        lines = [f"replaced {len(self.replaced)}"]
        lines += [f"  {count} x {what}" for what, count in counts.items()]
        lines += [f"left {len(self.left)}"]
        lines += [f"  {what} at {where}: {why}" for what, where, why in self.left]
        return "\n".join(lines)
