"""What a rewrite replaced and what it left."""

import collections
import dataclasses
from typing import NamedTuple

import jax

asks_about_kernels = jax.make_user_context(False)
"""Whether a rewrite also finds out which of its ops get no kernel, which takes further traces."""


class Mismatch(Exception):
    """Something that looks like one of jaxops' ops must stay as it is. The message says why."""


class Finding(NamedTuple):
    what: str
    where: str
    why: str | None = None
    """The reason for leaving it, or `None` if it was replaced."""


class NoKernel(Finding):
    """An op that was put in but runs through XLA, with the reason."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `accelerate` does to one call of a function. Print it, or read its tuples.

    Each entry has `what`, `where` (the library's name for the layer, and the result's type) and
    `why`. A layer in the body of a loop counts once.

    `without_kernel` has those of the `replaced` ops that have a GPU kernel but will not use it. It
    is filled in on a GPU, and under a `default_implementation` that asks for kernels.

    >>> def product(x, w):
    ...     return jax.lax.conv(x, w, (1,), "VALID", precision="default")
    >>> with jax.default_matmul_precision("highest"):
    ...     report = jaxops.accelerate(product).report(jnp.ones((1, 1, 4)), jnp.ones((1, 1, 2)))
    >>> print(report.replaced, report.left[0].why)
    () it states its own precision
    """

    replaced: tuple[Finding, ...]
    left: tuple[Finding, ...]
    without_kernel: tuple[Finding, ...] = ()

    def __repr__(self) -> str:
        counts = collections.Counter(finding.what for finding in self.replaced)
        lines = [f"replaced {len(self.replaced)}"]
        lines += [f"  {count} x {what}" for what, count in counts.items()]
        lines += [f"left {len(self.left)}"]
        lines += _with_reasons(self.left)
        if self.without_kernel:
            lines += [f"without a kernel {len(self.without_kernel)}"]
            lines += _with_reasons(self.without_kernel)
        return "\n".join(lines)


def report_of(findings: list[Finding]) -> Report:
    replaced = tuple(finding for finding in findings if finding.why is None)
    left = tuple(f for f in findings if f.why and not isinstance(f, NoKernel))
    return Report(replaced, left, tuple(Finding(*f) for f in findings if isinstance(f, NoKernel)))


def _with_reasons(findings: tuple[Finding, ...]) -> list[str]:
    """Alike layers get one line, with the first one's place."""
    groups = collections.defaultdict(list)
    for what, where, why in findings:
        groups[what, why].append(where)
    return [
        f"  {what} at {first}{f' and {len(more)} more' if more else ''}: {why}"
        for (what, why), (first, *more) in groups.items()
    ]
