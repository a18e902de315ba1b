"""A jitted step together with the implementation that was chosen for it."""

from typing import Any

import jax

from jaxops._core.settings import Default, current_default
from jaxops._tools.autotune.verdict import Verdict


class TunedStep:
    """What `autotune` returns. Call it as you would the step; printing it shows the table.

    Attributes:
        implementation: The winner's name, which `default_implementation` takes.
        seconds: The median time of each candidate that was timed.
        rejected: For each candidate that could not run, or was wrong, the reason.
        same_as: For each candidate that repeats an earlier one's program, that one's name.
        cached: Whether all of this was read from disk, and nothing was measured.

    >>> step = jaxops.autotune(jaxops.relu, jnp.ones(3), candidates=["xla"])
    >>> print(step)
    xla  chosen; nothing was timed
    """

    def __init__(
        self, jitted: jax.stages.Wrapped, default: Default, verdict: Verdict, cached: bool = False
    ) -> None:
        self._jitted, self._default = jitted, default
        self.implementation: str = verdict.implementation
        self.seconds: dict[str, float] = verdict.seconds
        self.rejected: dict[str, str] = verdict.rejected
        self.same_as: dict[str, str] = verdict.same_as
        self.cached = cached

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with current_default(self._default):
            return self._jitted(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Trace the chosen program, as `jax.jit(step).trace` does."""
        with current_default(self._default):
            return self._jitted.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lower the chosen program, as `jax.jit(step).lower` does."""
        with current_default(self._default):
            return self._jitted.lower(*args, **kwargs)

    def __repr__(self) -> str:
        rows = {name: f"{1e3 * seconds:9.3f} ms" for name, seconds in self.seconds.items()}
        if self.implementation in rows:
            rows[self.implementation] += "  chosen" + " (from the cache)" * self.cached
        rows |= {name: f"the same program as {other}" for name, other in self.same_as.items()}
        rows |= {name: f"rejected: {reason}" for name, reason in self.rejected.items()}
        rows.setdefault(self.implementation, "chosen; nothing was timed")
        width = max(map(len, rows))
        return "\n".join(f"{name:{width}}  {row}" for name, row in rows.items())
