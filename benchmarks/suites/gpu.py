"""Check and time jaxops on this machine's GPU, beside XLA, Flax and PyTorch.

python -m benchmarks gpu                  # everything, within 8 minutes
python -m benchmarks gpu norms --rows RMS # some sections, and in them the rows that match
python -m benchmarks gpu --output FILE    # carry on with the rows that FILE lacks
python -m benchmarks gpu --report FILE    # print the tables of an earlier run
python -m benchmarks gpu --toy            # a tiny dry run on the CPU, whose times mean nothing
python -m benchmarks gpu --offline        # only compile, for an H100; needs the CUDA plugin
"""

import argparse
import datetime
import inspect
import json
import math
import os
import pkgutil
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import jaxops
from benchmarks.card import report
from benchmarks.card.job import jobs_of, libraries, share_one_card
from benchmarks.card.row import Setup, rows_of
from benchmarks.card.supervisor import Supervisor
from jaxops._kernels.choice import version_obstacle
from jaxops._kernels.recorded import RecordedRun

# The most important come first, since a run that is out of time drops the last.
SECTIONS = {
    "networks": "benchmarks.card.networks:unchanged_models",
    "errors": "benchmarks.card.ops:errors",
    "norms": "benchmarks.card.ops:norms",
    "loss": "benchmarks.card.loss:rows",
    "attention": "benchmarks.card.attention:rows",
    "defaults": "benchmarks.card.ops:defaults",
    "switches": "benchmarks.card.ops:switches",
    "kernels": "benchmarks.card.ops:kernels",
    "models": "benchmarks.card.networks:built_in_models",
    "tune": "benchmarks.card.ops:tune",
}
_H100_MEMORY = 63e9
_BYTES_FOR_A_PROCESS = 3e9


def setup_for(compute_capability: float, memory: float) -> Setup:
    return Setup("card", "bfloat16" if compute_capability >= 8 else "float16", memory)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--rows", default="", metavar="PATTERN")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="by default, a new file in build/"
    )
    parser.add_argument("--minutes", type=float, help="when to stop; 8 on a card, or else never")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--report", type=Path, metavar="FILE")
    modes.add_argument("--toy", action="store_true")
    modes.add_argument("--offline", action="store_true")
    return parser


def _machine(args: argparse.Namespace) -> tuple[Setup, str]:
    """Return the setup and the card's name."""
    if too_old := version_obstacle():
        raise ValueError(f"the benchmark {too_old}")
    if args.toy or args.offline:
        jax.config.update("jax_platforms", "cpu")
        setup = Setup("toy" if args.toy else "offline", "bfloat16", _H100_MEMORY)
        return setup, "CPU" if args.toy else "offline H100"
    share_one_card()
    card = jax.devices()[0]
    if card.platform != "gpu":
        raise ValueError("JAX sees no GPU; --toy and --offline work without one")
    memory = card.memory_stats()["bytes_limit"]
    return setup_for(float(card.compute_capability), memory), card.device_kind


def _finished_rows(path: Path, header: dict[str, Any]) -> set[tuple[str, str, str]]:
    """Start the file, or return the rows that an earlier run on this card has put in it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(header) + "\n", encoding="utf-8")
    earlier = RecordedRun.read(path)
    for fact in ("mode", "card", "dtype", "jax", "jaxops"):
        if earlier.header[fact] != header[fact]:
            was, now = earlier.header[fact], header[fact]
            raise ValueError(f"{path} is of a run whose {fact} was {was}, and not {now}")
    return {(r["section"], r["row"], r["library"]) for r in earlier.results if not r["failed"]}


def run(args: argparse.Namespace) -> Path:
    start, now = time.monotonic(), datetime.datetime.now()
    if unknown := set(args.sections) - SECTIONS.keys():
        raise ValueError(f"sections are {', '.join(SECTIONS)}; got {', '.join(unknown)}")
    setup, card = _machine(args)
    listed = {title: rows_of(section, setup) for title, section in SECTIONS.items()}
    places = [(title, row.name) for title, rows in listed.items() for row in rows]
    wanted = {
        title: [row for row in rows if re.search(args.rows, row.name)]
        for title, rows in listed.items()
        if title in (args.sections or SECTIONS)
    }
    if not any(wanted.values()):
        raise ValueError(f"no row matches {args.rows!r}")

    header = {"mode": setup.mode, "card": card, "dtype": setup.dtype, "batch": setup.batch}
    header |= {"jax": jax.__version__, "jaxops": jaxops.__version__, "date": f"{now:%Y-%m-%d}"}
    about = {t: inspect.getdoc(pkgutil.resolve_name(s)) or "" for t, s in SECTIONS.items()}
    path = args.output or Path("build", re.sub(r"\W+", "-", f"{card} {now:%F %H%M%S}") + ".jsonl")
    done = _finished_rows(path, header | {"sections": about})
    jobs = [j for t, rows in wanted.items() for j in jobs_of(t, SECTIONS[t], rows, setup, done)]
    print(f"{card}, {setup.dtype}, {' and '.join(libraries(setup))}. Results go to {path}.")

    def record(result: dict[str, Any]) -> None:
        place = places.index((result["section"], result["row"]))
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(result | {"place": place}), file=file)
        what = "{section}, {row}, in {library}".format(**result) + ": failed" * bool(
            result["failed"]
        )
        print(f"{time.monotonic() - start:4.0f} s  {what}", flush=True)

    fitting = min(os.cpu_count() or 1, int(setup.memory // _BYTES_FOR_A_PROCESS))
    minutes = args.minutes or (8 if setup.mode == "card" else math.inf)
    # The last ten seconds are for this process's own start and end.
    seconds = 60 * minutes - 10 - (time.monotonic() - start)
    Supervisor(jobs, max(args.processes or fitting, 1), record).run(seconds)
    return path


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        results = RecordedRun.read(args.report or run(args))
    except (ValueError, FileNotFoundError, re.error) as error:
        parser.error(str(error))
    print("", *report.markdown(results), sep="\n")
    if not args.report and any(result["failed"] for result in results.results):
        raise SystemExit(1)
