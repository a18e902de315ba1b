"""Putting one step's candidates through tracing, checking, compiling and timing."""

import functools
import hashlib
import logging
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._core.settings import DEFAULTS, using
from jaxops._kernels.choice import only_xla, version_obstacle
from jaxops._kernels.kernel import Kernel
from jaxops._kernels.library_calls import LibraryCall, library_calls_in
from jaxops._ops.normalization.folding.site import Site, sites_in
from jaxops._tools.autotune import timing
from jaxops._tools.autotune.checking import fault_in, kernels_on_each_device
from jaxops._tools.autotune.fold_checking import fault_in_fold
from jaxops._tools.autotune.library_checking import fault_in_library_call
from jaxops._tools.autotune.processes import from_any_process, from_every_process
from jaxops._tools.autotune.verdict import Verdict

_log = logging.getLogger("jaxops")
_WARM_UPS = 2
_NO_KERNEL = (
    "no op in the step can be a kernel; each has its own implementation=, or arrays that are "
    "float64, integer or sharded along the axis that it sums"
)


def is_cuda(device: jax.Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


class Contest:
    """Every process takes each stage together, and drops a candidate that any of them rejects."""

    def __init__(
        self,
        step: jax.stages.Wrapped,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        devices: Sequence[jax.Device],
    ) -> None:
        self.step, self.arguments, self.devices = step, (args, kwargs), devices
        self.device = next(d for d in devices if d.process_index == jax.process_index())
        self.rejected: dict[str, str] = {}
        self._faults: dict[Hashable, str | None] = {}
        self._fingerprints: dict[str, str] = {}

    def trace(self, name: str) -> jax.stages.Traced:
        args, kwargs = self.arguments
        with using(DEFAULTS[name]):
            return self.step.trace(*args, **kwargs)

    def kernels(self, name: str) -> list[Kernel]:
        return kernels_on_each_device(self.trace(name).jaxpr, len(self.devices))

    def library_calls(self, name: str) -> list[LibraryCall]:
        return library_calls_in(self.trace(name).jaxpr)

    def kernel_names(self, name: str) -> list[str]:
        return list(map(str, [*self.kernels(name), *self.library_calls(name)]))

    def folds(self, name: str) -> list[Site]:
        return sites_in(self.trace(name).jaxpr)

    def fingerprint(self, name: str) -> str:
        """Hash a program. Names stand in for its kernels, whose code holds addresses that vary."""
        if name not in self._fingerprints:
            kernels = self.kernel_names(name)
            with using(DEFAULTS[name]), only_xla(bool(kernels)):
                text = self.trace(name).lower().as_text()
            self._fingerprints[name] = hashlib.sha256(f"{text}{kernels}".encode()).hexdigest()
        return self._fingerprints[name]

    def run(self, candidates: Sequence[str]) -> Verdict:
        names = self._passing(candidates, self._obstacle)
        same_as = self._repeats(names)
        names = self._passing([name for name in names if name not in same_as], self._wrong_kernel)
        names = self._passing(names, self._wrong_fold)
        samples = {}
        if len(candidates) - len(same_as) > 1:
            samples = self._time(self._passing(names, self._compile))
            names = list(samples)
        # XLA comes first, so that it is a kernel which has to win by more than the noise.
        names.sort(key=lambda name: (DEFAULTS[name].implementation != "xla", name != "xla"))
        if names:
            best = timing.winner({name: samples[name] for name in names}) if samples else names[0]
        else:
            best = self._last_resort()
        seconds = {name: statistics.median(times) for name, times in samples.items()}
        return Verdict(best, seconds, self.rejected, same_as, self.kernel_names(best))

    def _last_resort(self) -> str:
        if fault := from_any_process(self._wrong_kernel("xla")):
            raise ValueError(f"autotune: {fault}; the step asks for it with implementation=")
        if not from_any_process(self._wrong_fold("xla")):
            return "xla"
        if fault := from_any_process(self._wrong_fold("xla-unfolded")):
            raise ValueError(f"autotune: {fault}; the step asks for it with default_implementation")
        return "xla-unfolded"

    def _passing(self, names: Sequence[str], stage: Callable[[str], str | None]) -> list[str]:
        for name in names:
            if reason := from_any_process(_attempt(stage, name)):
                self.rejected[name] = reason
        return [name for name in names if name not in self.rejected]

    def _obstacle(self, name: str) -> str | None:
        default = DEFAULTS[name]
        if default.implementation != "xla":
            if too_old := version_obstacle():
                return too_old
            if default.implementation == "pallas" and not is_cuda(self.device):
                return f"needs an NVIDIA GPU, got {self.device.device_kind}"
            if not self.kernel_names(name):
                small = "no kernel would save passes over a large array"
                return small if default.large_only else _NO_KERNEL
        self.fingerprint(name)  # Lowering may fail too.
        return None

    def _repeats(self, names: Sequence[str]) -> dict[str, str]:
        first: dict[str, str] = {}
        originals = {name: first.setdefault(self.fingerprint(name), name) for name in names}
        repeats = {name: other for name, other in originals.items() if name != other}
        return from_every_process(repeats)[0]

    def _wrong_kernel(self, name: str) -> str | None:
        fault = self._first_fault("kernel", fault_in, self.kernels(name))
        return fault or self._first_fault(
            "call of", fault_in_library_call, self.library_calls(name)
        )

    def _wrong_fold(self, name: str) -> str | None:
        return self._first_fault("fold", fault_in_fold, self.folds(name))

    def _first_fault(
        self, kind: str, check: Callable[..., str | None], parts: Sequence[Hashable]
    ) -> str | None:
        for part in parts:
            if part not in self._faults:
                fault = self._faults[part] = _attempt(check, part, self.device)
                if fault:
                    _log.warning("autotune: not using the %s %s: %s", kind, part, fault)
            if fault := self._faults[part]:
                return f"the {kind} {part} failed its check: {fault}"
        return None

    def _compile(self, name: str) -> None:
        """Apart from the first run, where a failure would leave the other processes waiting."""
        with using(DEFAULTS[name]):
            self.trace(name).lower().compile()

    def _time(self, names: list[str]) -> dict[str, list[float]]:
        """The candidates take turns, so that all meet the same clock speed and the same load."""
        samples: dict[str, list[float]] = {name: [] for name in names}

        def sample(name: str) -> None:
            args, kwargs = jax.block_until_ready(jax.tree.map(self._expendable, self.arguments))
            with using(DEFAULTS[name]):
                samples[name].append(timing.seconds_for(lambda: self._results(args, kwargs)))

        for _ in range(_WARM_UPS):
            names = self._passing(names, sample)
        if not names:
            return {}
        rounds = timing.rounds_for(max(samples[name][-1] for name in names))
        for _ in range(min(from_every_process(rounds))):
            names = self._passing(names[1:] + names[:1], sample)
        kept = {name: times[_WARM_UPS:] for name, times in samples.items() if name in names}
        # A step is over when the slowest process has finished it.
        everyone = from_every_process(kept)
        return {n: np.max([each[n] for each in everyone], axis=0).tolist() for n in kept}

    def _results(self, args: Any, kwargs: Any) -> list[Any]:
        """Run the step and return what to wait for: its Refs, if it only writes to those."""
        refs = (a for a in jax.tree.leaves((args, kwargs)) if isinstance(a, jax.Ref))
        return jax.tree.leaves(self.step(*args, **kwargs)) or list(map(jax.ref.freeze, refs))

    def _expendable(self, leaf: Any) -> Any:
        """Return an argument that the step may donate or write to."""
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        if isinstance(leaf, jax.Array) and (leaf.shape, leaf.dtype) in self._donated_types:
            return leaf.copy()
        return leaf

    @functools.cached_property
    def _donated_types(self) -> set[tuple[tuple[int, ...], Any]]:
        """Types stand in for positions, which jit reports without its static arguments."""
        arguments = jax.tree.leaves(self.trace("xla").args_info)
        return {(a.shape, a.dtype) for a in arguments if a.donated}


def _attempt(stage: Callable[..., str | None], *args: Any) -> str | None:
    """Return the fault that `stage` reports or raises. Compilers raise errors of every kind."""
    try:
        return stage(*args)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line[:300]}"
