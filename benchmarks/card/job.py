"""The rows that one process takes on, and how a run is cut into such jobs."""

import importlib.util
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax

from benchmarks.card.row import JaxProgram, Row, Setup, TorchProgram
from benchmarks.measuring import offline

READY = "ready"
"""What a worker sends when it has compiled its rows, and needs the card to itself."""

Library = Literal["jax", "torch"]
_KINDS: dict[Library, type] = {"jax": JaxProgram, "torch": TorchProgram}
# Enough to be worth a process's start. Past eight shapes, PyTorch would quietly stop compiling.
_MOST_PROGRAMS: dict[Library, int] = {"jax": 12, "torch": 6}


class Job(NamedTuple):
    title: str
    """The section's name in the results."""
    section: str
    """Its function, for `rows_of`."""
    setup: Setup
    library: Library
    rows: Mapping[str, dict[str, Any]] = {}
    """For each row's name, its result if it is never run."""
    heavy: bool = False
    rank: int = 0
    """Its place in the run. The first is the most important."""

    def rivals(self, row: Row) -> dict[str, Any]:
        return {n: p for n, p in row.rivals.items() if isinstance(p, _KINDS[self.library])}

    def blank_result(self, row: Row) -> dict[str, Any]:
        """Return a line of the results file. Each of the dicts has an entry for a rival."""
        decides = row.decides if self.library == "jax" else None
        return {
            "section": self.title,
            "row": row.name,
            "library": self.library,
            "rivals": list(self.rivals(row)),
            "targets": [target._asdict() for target in row.targets],
            "decides": decides and decides._asdict(),
        } | {field: {} for field in ("seconds", "spread", "errors", "compile_seconds", "failed")}

    def configure_jax(self) -> None:
        if self.setup.mode == "offline":
            offline.devices("h100")
        elif self.setup.toy or self.library == "torch":
            jax.config.update("jax_platforms", "cpu")
        else:
            share_one_card()


def share_one_card() -> None:
    """Use the first card only, and take its memory only as it is needed."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_cuda_visible_devices", "0")


def libraries(setup: Setup) -> list[Library]:
    has_torch = setup.mode != "offline" and importlib.util.find_spec("torch")
    return ["jax", "torch"] if has_torch else ["jax"]


def jobs_of(
    title: str, section: str, rows: Sequence[Row], setup: Setup, done: Container[Any] = ()
) -> list[Job]:
    """Cut rows into jobs, in their order. `done` holds (title, row, library) of those to skip."""

    def in_library(library: Library) -> Iterator[Job]:
        empty = Job(title, section, setup, library)
        job, programs = empty, 0
        for row in rows:
            if not (count := len(empty.rivals(row))) or (title, row.name, library) in done:
                continue
            if job.rows and (job.heavy or row.heavy or programs + count > _MOST_PROGRAMS[library]):
                yield job
                job, programs = empty, 0
            job = job._replace(rows={**job.rows, row.name: job.blank_result(row)}, heavy=row.heavy)
            programs += count
        yield from [job] * bool(job.rows)

    names = [row.name for row in rows]
    jobs = (job for library in libraries(setup) for job in in_library(library))
    return sorted(jobs, key=lambda job: names.index(next(iter(job.rows))))
