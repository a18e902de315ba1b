"""The public call: its arguments, its default candidates, and its use of the cache."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version

from jaxops._core.compat import has_kernels
from jaxops._core.settings import DEFAULTS, Default, named_default
from jaxops._kernels import recorded
from jaxops._kernels.mosaic.tuning import current_tuning
from jaxops._tools.autotune import verdict as cache
from jaxops._tools.autotune.contest import Contest, is_cuda
from jaxops._tools.autotune.processes import from_any_process
from jaxops._tools.autotune.step import TunedStep
from jaxops._tools.autotune.verdict import Verdict

_CUDA_CANDIDATES = (
    "xla",
    "xla-unfolded",
    "pallas-large",
    "pallas-large-unfolded",
    "pallas",
    "pallas-unfolded",
)


def autotune(
    step: Callable[..., Any], /, *args: Any, candidates: Iterable[str] | None = None, **kwargs: Any
) -> TunedStep:
    """Time `step(*args, **kwargs)` under each candidate, and return it jitted under the fastest.

    Each kernel is first checked against XLA on the device, and each folded layer against its two
    ops. A candidate that is wrong, does not compile or runs out of memory is rejected, and if all
    are, the step runs through XLA, without a wrong fold. A kernel must win by more than the noise.
    With one candidate nothing is timed.

    The choice is kept in `$JAXOPS_CACHE_DIR`, or `~/.cache/jaxops`, so a rerun measures nothing
    and takes the same path. In a distributed run every process must make this call, and all get
    one choice.

    Args:
        step: A function that `jax.jit` takes, or one that is jitted already, whose static,
            donated and sharded arguments then hold. It runs many times, callbacks included.
        args: Real arguments for it, placed as they will be later. They are left as they were.
        candidates: Names that `default_implementation` takes. On an NVIDIA GPU the default is XLA,
            kernels on large arrays and kernels everywhere, each folded and unfolded. A card with
            a recorded run also gets `"auto"`, and a JAX too old for the kernels goes without
            them. Other devices get `"xla"` alone.
        kwargs: Keyword arguments for the step.

    >>> x = jnp.array([-1.0, 2.0])
    >>> step = jaxops.autotune(jax.grad(lambda x: jaxops.relu(x).sum()), x)
    >>> print(step(x), step.implementation)
    [0. 1.] xla
    """
    if not callable(step):
        raise TypeError(f"autotune: step must be a function, got {type(step).__name__}")
    if isinstance(step, TunedStep):
        step = step._jitted  # Or its own choice would override every candidate.
    jitted = step if isinstance(step, jax.stages.Wrapped) else jax.jit(step)
    devices = _devices_of((args, kwargs))
    names = _checked_names(_suited_to(devices[0]) if candidates is None else candidates)
    if len(names) == 1 and not _needs_checking(DEFAULTS[names[0]], devices[0]):
        return TunedStep(jitted, DEFAULTS[names[0]], Verdict(names[0], {}, {}, {}, []))

    contest = Contest(jitted, args, kwargs, devices)
    _refuse_hidden_state(contest.trace("xla"))
    key = cache.cache_key(
        [device.device_kind for device in devices],
        jax.process_count(),
        [jax.__version__, jaxlib.version.__version__],
        [cache.source_digest(), repr(current_tuning.value)],
        names,
        contest.fingerprint("xla"),
    )
    own = cache.read(key)
    # Steps that differ only in their ops' `implementation=` can share a key, but not a check.
    if own and own.kernels != contest.kernel_names(own.implementation):
        own = None
    known = from_any_process(own)
    verdict = Verdict(*known) if known else contest.run(names)
    # If nothing could run, the cause may pass: another program may have held the memory.
    if verdict != own and set(names) - verdict.rejected.keys() - verdict.same_as.keys():
        cache.write(key, verdict)
    return TunedStep(jitted, DEFAULTS[verdict.implementation], verdict, cached=bool(known))


def _suited_to(device: jax.Device) -> tuple[str, ...]:
    if not is_cuda(device):
        return ("xla",)
    names = _CUDA_CANDIDATES if has_kernels() else ("xla", "xla-unfolded")
    return (*names, "auto") if recorded.is_recorded(device.device_kind) else names


def _needs_checking(default: Default, device: jax.Device) -> bool:
    depends_on_the_card = default.recorded or default.folding == "where it pays"
    is_forced = default.folding == "always" or default.implementation != "xla"
    return is_forced or (depends_on_the_card and is_cuda(device))


def _checked_names(candidates: Iterable[str]) -> list[str]:
    is_list = isinstance(candidates, Iterable) and not isinstance(candidates, str)
    names = list(candidates) if is_list else []
    if not names:
        raise ValueError(
            "autotune: candidates must be a list of one or more names, such as ['xla', 'pallas'], "
            f"got {candidates!r}"
        )
    for name in names:
        named_default("autotune", "each of candidates", name)
    # A set's order differs between processes, which must take the candidates in one order.
    return sorted(names) if isinstance(candidates, set | frozenset) else list(dict.fromkeys(names))


def _devices_of(arguments: Any) -> list[jax.Device]:
    """Return the devices on which jit runs a function of `arguments`."""
    leaves = jax.tree.leaves(arguments)
    for leaf in leaves:
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                f"autotune: args must be real arrays to run the step on, got {leaf}; "
                "call autotune outside jit, grad and vmap"
            )
    placed = [a for a in leaves if isinstance(a, jax.Array) and a.committed] or [jnp.zeros(())]
    return sorted(set().union(*(a.sharding.device_set for a in placed)), key=lambda d: d.id)


def _refuse_hidden_state(traced: object) -> None:
    if not isinstance(traced, jax.stages.Traced):
        raise TypeError(
            "autotune: step must be pure, and jitted by jax.jit if at all, got one from "
            f"{type(traced).__module__}, whose objects timing could change; "
            "pass their state in and return it, as with nnx.split and nnx.merge"
        )
    if any(isinstance(constant, jax.Ref) for constant in traced.jaxpr.consts):
        raise ValueError(
            "autotune: step closes over a jax.Ref, which timing it could change; "
            "pass the Ref as an argument, and a copy is used"
        )
