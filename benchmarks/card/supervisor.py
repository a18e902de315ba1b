"""Running jobs in parallel processes, of which all but one are paused while that one is timed."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pipe, connection
from pathlib import Path
from typing import Any

from benchmarks.card.job import READY, Job

Record = Callable[[dict[str, Any]], None]

_ROOT = Path(__file__).parents[2]
_BYTES_FOR_A_HEAVY_JOB = 15e9
_LONGEST_ROW = 90.0  # Seconds of timing, after which a row is taken to hang.


class _Process:
    def __init__(self, job: Job) -> None:
        self.job, self.unfinished = job, dict(job.rows)
        self.pipe, theirs = Pipe()
        # In a group of its own, so that a signal also reaches the compilers that it starts.
        self.popen = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.card.worker", str(theirs.fileno())],
            cwd=_ROOT,
            env={"TORCHINDUCTOR_COMPILE_THREADS": "4", **os.environ},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        theirs.close()
        self.pipe.send(job)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def receive(self, seconds: float) -> Any:
        """Return the next message, or `None` if the process has ended or stays silent."""
        with contextlib.suppress(EOFError, ConnectionError):
            return self.pipe.recv() if self.pipe.poll(max(seconds, 0)) else None
        return None

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self.popen.wait()
        self.pipe.close()


class Supervisor:
    """Every row gets one result for each library, whatever happens to its process."""

    def __init__(self, jobs: Sequence[Job], processes: int, record: Record) -> None:
        self.waiting = [job._replace(rank=rank) for rank, job in enumerate(jobs)]
        self.processes, self.record = processes, record
        self.running: list[_Process] = []
        self.deadline = math.inf

    def run(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        try:
            while (self.waiting or self.running) and self._seconds_left() > 0:
                self._start_jobs()
                self.running.sort(key=lambda process: process.job.rank)
                # Timing pauses every compiler, so late in a run nothing may delay a better row.
                is_late = self.deadline - time.monotonic() < seconds / 2
                listened_to = self.running[:1] if is_late else self.running
                heard = connection.wait([p.pipe for p in listened_to], self._seconds_left())
                if process := next((p for p in self.running if p.pipe in heard), None):
                    self._attend_to(process)
        finally:
            for process in self.running:
                process.end()
        for rows in [p.unfinished for p in self.running] + [job.rows for job in self.waiting]:
            for result in rows.values():
                self._fail(result, "the run's time was up")

    def _seconds_left(self) -> float:
        return min(self.deadline - time.monotonic(), _LONGEST_ROW)

    def _start_jobs(self) -> None:
        for job in list(self.waiting):
            heavy = sum(process.job.heavy for process in self.running)
            fits = not job.heavy or heavy < max(job.setup.memory // _BYTES_FOR_A_HEAVY_JOB, 1)
            if fits and len(self.running) < self.processes:
                self.waiting.remove(job)
                self.running.append(_Process(job))

    def _attend_to(self, process: _Process) -> None:
        message = process.receive(0)
        if message == READY:
            self._time_alone(process)
        elif message:
            self._finish(process, message)
        if message in (READY, None) or not process.unfinished:
            self._retire(process)

    def _time_alone(self, process: _Process) -> None:
        others = [other for other in self.running if other is not process]
        for other in others:
            other.signal(signal.SIGSTOP)
        with contextlib.suppress(ConnectionError):
            process.pipe.send("go")
        while process.unfinished and (result := process.receive(self._seconds_left())):
            self._finish(process, result)
        for other in others:
            other.signal(signal.SIGCONT)

    def _finish(self, process: _Process, result: dict[str, Any]) -> None:
        del process.unfinished[result["row"]]
        self.record(result)

    def _retire(self, process: _Process) -> None:
        """Rows that a process left are tried again, each alone, which shows the one to blame."""
        process.end()
        self.running.remove(process)
        job, left = process.job, process.unfinished
        if len(job.rows) > 1 or self._seconds_left() <= 0:
            self.waiting[:0] = [job._replace(rows={name: left[name]}) for name in left]
        else:
            for result in left.values():
                self._fail(result, "its process crashed or hung")

    def _fail(self, result: dict[str, Any], reason: str) -> None:
        self.record(result | {"failed": dict.fromkeys(result["rivals"], reason)})
