"""One process of the GPU benchmark. It compiles a few rows, waits for its turn, and times them."""

import contextlib
import dataclasses
import functools
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks.card.job import READY, Job
from benchmarks.card.row import JaxProgram, Row, Setup, TorchProgram, rows_of
from benchmarks.measuring import offline, timing
from benchmarks.workloads import Work
from jaxops import _kernels
from tests.support.reference import relative_error

Start = Callable[[], Any]
"""Starts work on the card, and returns what to wait for."""

_PAST_CACHE = 400 * 10**6  # Three times the largest L2, a B200's.
_MOST_COPIES = 8
_COMPILER_THREADS = 4
_LARGEST_DIFFERENCE = 0.02


class Executable(NamedTuple):
    """A JAX program that does its work once for each of `copies` sets of arguments."""

    compiled: Future[jax.stages.Compiled]
    types: tuple[Any, ...]
    copies: int


def copies_of(work: Work, row: Row, setup: Setup) -> int:
    if row.heavy or row.check:
        return 1
    size = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(work.args))
    return 2 if setup.toy else min(math.ceil(_PAST_CACHE / size), _MOST_COPIES)


def repeated(work: Work, copies: int) -> Work:
    """Do `work` several times in a row, so that its launches lie as far apart as in a real step."""
    once = jax.jit(work.function)

    def function(first: Any, *others: Any) -> list[Any]:
        results = [once(*first)]
        for args in others:
            args, results[-1] = lax.optimization_barrier((args, results[-1]))
            results.append(once(*args))
        return results

    return Work(function, (work.args,) * copies)


@functools.cache
def _noise(dtype: Any) -> np.ndarray:
    """Zeros can run faster than real data. The length is a prime, so no two rows are alike."""
    rng, length = np.random.default_rng(0), 1_000_003
    if jnp.issubdtype(dtype, jnp.floating):
        return rng.normal(size=length).astype(dtype)
    return rng.integers(2 if dtype == np.bool_ else 1000, size=length).astype(dtype)


def drawn(place: int, like: Any) -> np.ndarray:
    """Draw on the host, since `jax.random` would compile a program for every shape."""
    noise = np.roll(_noise(like.dtype), 7919 * place)[: like.size]
    if like.dtype == np.float32 and like.ndim > 1:
        noise = noise / np.float32(math.sqrt(math.prod(like.shape[:-1])))
    return np.resize(noise, like.shape)


class Worker:
    """Whatever goes wrong with a rival is noted in its row's result, and the others carry on."""

    def __init__(self, job: Job) -> None:
        self.job, self.setup = job, job.setup
        self.rows = [row for row in rows_of(job.section, job.setup) if row.name in job.rows]
        self.results = {row.name: job.blank_result(row) for row in self.rows}
        self.programs: dict[str, dict[str, Any]] = {row.name: {} for row in self.rows}
        self.wait: Callable[[Any], Any] = jax.block_until_ready
        if job.library == "torch":
            from benchmarks.peers import torch_peer

            self.wait = torch_peer.wait

    def run(self, send: Callable[[Any], None], wait_for_turn: Callable[[], None]) -> None:
        with ThreadPoolExecutor(_COMPILER_THREADS) as compilers:
            for row in self.rows:
                for name, program in self.job.rivals(row).items():
                    with self._attempt(row, name):
                        self.programs[row.name][name] = self._prepare(row, name, program, compilers)
        timed = [row for row in self.rows if not row.check and self.setup.mode != "offline"]
        for row in self.rows:
            if row not in timed:
                self._check(row)
                self._hand_in(row, send)
        if timed:
            head_start = self._head_start()
            wait_for_turn()
            for row in timed:
                self._time(row, head_start)
                self._hand_in(row, send)

    def _hand_in(self, row: Row, send: Callable[[Any], None]) -> None:
        send(self.results[row.name])
        if self.results[row.name]["failed"]:
            # After a bad memory access this raises, and a new process takes the other rows.
            self.wait(jnp.zeros(1) + 1)

    @contextlib.contextmanager
    def _attempt(self, row: Row, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            self.results[row.name]["failed"][name] = f"{type(error).__name__}: {first_line[:300]}"

    def _prepare(self, row: Row, name: str, program: Any, compilers: ThreadPoolExecutor) -> Any:
        """Tracing holds Python's lock, but XLA compiles one program while the next is traced."""
        if isinstance(program, TorchProgram):
            from benchmarks.peers import torch_peer

            return torch_peer.warmed_up(program.make())
        start, tuning = (
            time.process_time(),
            dataclasses.replace(_kernels.Tuning(), **program.tuning),
        )
        with jaxops.default_implementation(program.default), _kernels.tuned(tuning):
            work = program.make()
            copies = copies_of(work, row, self.setup)
            function, types = repeated(work, copies)
            if self.setup.mode != "offline":
                compiled = compilers.submit(jax.jit(function).lower(*types).compile)
                return Executable(compiled, work.args, copies)
            offline.compile_for("h100", function, *types)
        self.results[row.name]["compile_seconds"][name] = time.process_time() - start
        return None

    def _check(self, row: Row) -> None:
        for name, program in self.programs[row.name].items():
            if program and row.check:
                with self._attempt(row, name):
                    (args,) = _arguments(program, {})
                    (results,) = program.compiled.result()(args)
                    self.results[row.name]["errors"][name] = row.check(args, results)

    def _head_start(self) -> Start:
        """Return a few milliseconds of work, during which the host queues what is to be timed."""
        if self.job.library == "torch":
            return lambda: None  # A CUDA graph is launched at once.
        x = jnp.ones(8 if self.setup.toy else 2**26)
        busy = jax.jit(lambda x: lax.fori_loop(0, 16, lambda _, x: 1 - x, x)).lower(x).compile()
        return functools.partial(busy, x)

    def _time(self, row: Row, head_start: Start) -> None:
        result, wait = self.results[row.name], self.wait
        starts, copies, outputs = {}, {}, {}
        arrays: dict[Any, jax.Array] = {}
        for name, program in self.programs.pop(row.name).items():
            with self._attempt(row, name):
                start, copies[name] = self._loaded(row, name, program, arrays)
                wait(start())
                if name in row.agree and isinstance(program, Executable):
                    outputs[name] = [_sample(a) for a in jax.tree.leaves(start()[0])]
                    result["errors"][name] = _difference(outputs, name, row.agree[0])
                starts[name] = start
        rounds, burst = (2, 1) if self.setup.toy else (5, 3) if row.heavy else (11, 10)
        before = (lambda: None) if row.heavy else head_start
        for name, samples in _samples(starts, before, wait, rounds, burst).items():
            low, median, high = statistics.quantiles(samples, method="inclusive")
            with self._attempt(row, name):
                if median <= 0 and not self.setup.toy:
                    raise ValueError("too short to time")
                result["seconds"][name] = abs(median) / copies[name]
                result["spread"][name] = (high - low) / abs(median)

    def _loaded(self, row: Row, name: str, program: Any, arrays: Any) -> tuple[Start, int]:
        """Return a call that starts a rival, and how many times that does the work."""
        if isinstance(program, Executable):
            args = _arguments(program, arrays)
            return functools.partial(program.compiled.result(), *args), program.copies
        if row.heavy or self.setup.toy:
            return program, 1
        from benchmarks.peers import torch_peer

        in_jax = next(rival for rival in row.rivals.values() if isinstance(rival, JaxProgram))
        others = range(copies_of(in_jax.make(), row, self.setup) - 1)
        calls: list[Any] = [program, *(row.rivals[name].make() for _ in others)]
        return torch_peer.as_one_graph(calls), len(calls)


def _arguments(program: Executable, arrays: dict[Any, jax.Array]) -> list[Any]:
    """Return each copy of the arguments. A row's rivals share those in `arrays`."""
    leaves, tree = jax.tree.flatten(program.types)

    def array(copy: int, place: int, like: Any) -> jax.Array:
        key = (place, like.shape, like.dtype)
        if (copy, key) not in arrays:
            source = arrays[0, key] if copy else drawn(place, like)
            arrays[copy, key] = jax.device_put(source, may_alias=False)
        return arrays[copy, key]

    copies = range(program.copies)
    return [
        jax.tree.unflatten(tree, [array(i, *leaf) for leaf in enumerate(leaves)]) for i in copies
    ]


def _sample(a: jax.Array) -> np.ndarray:
    return np.asarray(a).ravel()[:: 1 if a.size < 10**6 else 101].copy()


def _difference(outputs: Mapping[str, list[np.ndarray]], name: str, standard: str) -> float:
    if standard not in outputs:
        raise ValueError(f"{standard} failed, so there is nothing to compare the results with")
    pairs = zip(outputs[name], outputs[standard], strict=True)
    worst = float(np.max([relative_error(*pair) for pair in pairs]))
    if not worst <= _LARGEST_DIFFERENCE:
        raise ValueError(f"its results differ from those of {standard} by {worst:.1e}")
    return worst


def _samples(
    starts: Mapping[str, Start], before: Start, wait: Any, rounds: int, burst: int
) -> dict[str, list[float]]:
    """Time bursts by the host's clock, less the time of `before`, which precedes each of them."""

    def queued(start: Start | None) -> Any:
        last = before()
        for _ in range(burst if start else 0):
            del last  # Its memory is free for the next result.
            last = start and start()
        return last

    calls = {name: functools.partial(queued, start) for name, start in {"": None, **starts}.items()}
    samples = timing.in_turns(calls, rounds, wait)
    idle = statistics.median(samples.pop(""))
    return {name: [(t - idle) / burst for t in times] for name, times in samples.items()}


def main() -> None:
    with Connection(int(sys.argv[1])) as supervisor:

        def wait_for_turn() -> None:
            supervisor.send(READY)
            supervisor.recv()

        job = supervisor.recv()
        job.configure_jax()
        Worker(job).run(supervisor.send, wait_for_turn)


if __name__ == "__main__":
    main()
