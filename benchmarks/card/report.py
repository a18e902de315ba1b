"""A results file as Markdown tables and as a chart."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.measuring.timing import table_lines
from jaxops._kernels.recorded import RecordedRun

_FORMS = {"seconds": "{:.4g}", "errors": "{:.1e}", "compile_seconds": "{:.1f}"}
_UNITS = {"seconds": "ms", "errors": "error", "compile_seconds": "seconds to compile"}


class Outcome(NamedTuple):
    """How a row did against one of its targets."""

    ours: str
    peer: str
    speed: float
    target: float
    untimed: list[str]
    """Peers without a time, which might have been faster."""

    @property
    def word(self) -> str:
        return "missed" if self.speed < self.target else "open" if self.untimed else "met"

    def __str__(self) -> str:
        without = f", without {' and '.join(self.untimed)}" * bool(self.untimed)
        lead = f"{self.ours} is {self.speed:.2f}x {self.peer}"
        return f"{lead} (target {self.target:g}: {self.word}{without})"


def sections_of(run: RecordedRun) -> dict[str, list[dict[str, Any]]]:
    """Return each section's rows in the benchmark's order, with the libraries' results joined."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for result in sorted(run.results, key=lambda result: (result["place"], result["library"])):
        row = rows.setdefault((result["section"], result["row"]), dict(result))
        row["rivals"] = list(dict.fromkeys(row["rivals"] + result["rivals"]))
        row |= {field: row[field] | result[field] for field in (*_FORMS, "spread", "failed")}
    sections: dict[str, list[dict[str, Any]]] = {}
    for (section, _), row in rows.items():
        sections.setdefault(section, []).append(row)
    return sections


def outcomes(row: dict[str, Any]) -> Iterator[Outcome | None]:
    """Yield `None` for a target of which one side has no time at all."""
    seconds = row["seconds"]
    for target in row["targets"]:
        ours, peer = (
            min(seconds.keys() & set(target[side]), key=seconds.get, default=None)
            for side in ("ours", "peers")
        )
        untimed = [name for name in target["peers"] if name not in seconds]
        if ours is None or peer is None:
            yield None
        else:
            yield Outcome(ours, peer, seconds[peer] / seconds[ours], target["speed"], untimed)


def _table(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    field = next((field for field in _FORMS if any(row[field] for row in rows)), "seconds")
    rivals = list(dict.fromkeys(name for row in rows for name in row["rivals"]))

    def cell(row: dict[str, Any], name: str) -> str:
        if name not in row[field]:
            return "failed" if name in row["failed"] else ""
        text = _FORMS[field].format(row[field][name] * (1e3 if field == "seconds" else 1))
        return text + f" ±{row['spread'][name] / 2:.0%}" if name in row["spread"] else text

    def line(row: dict[str, Any]) -> list[str]:
        judged = "; ".join(map(str, filter(None, outcomes(row))))
        return [row["row"], *(cell(row, name) for name in rivals), judged]

    return table_lines([_UNITS[field], *rivals, "targets"], map(line, rows))


def markdown(run: RecordedRun, level: int = 2) -> Iterator[str]:
    """Yield the lines of the tables, and last a summary."""
    header, sections = run.header, sections_of(run)
    facts = "{card}, {dtype}, JAX {jax}, jaxops {jaxops}, {date}".format(**header)
    yield f"{'#' * level} {facts}"
    if header["mode"] == "toy":
        yield "\nThis was a dry run on the CPU, so the times mean nothing."
    for title, rows in sections.items():
        yield f"\n{'#' * (level + 1)} {title}\n\n{header['sections'].get(title, '')}"
        yield from _table(rows)
    rows = [row for section in sections.values() for row in section]
    if failed := [row for row in rows if row["failed"]]:
        yield f"\n{'#' * (level + 1)} Failures\n"
    for row in failed:
        for reason in dict.fromkeys(row["failed"].values()):
            names = ", ".join(name for name, why in row["failed"].items() if why == reason)
            yield f"- {row['section']}, {row['row']} ({names}): {reason}"
    yield f"\n{len(rows)} rows, of which {len(failed)} had a failure. {_totals(rows, header)}"


def _totals(rows: Sequence[dict[str, Any]], header: dict[str, Any]) -> str:
    if header["mode"] == "offline":
        seconds = [each for row in rows for each in row["compile_seconds"].values()]
        return f"{len(seconds)} programs took {sum(seconds):.0f} CPU seconds to trace and compile."
    words = [each.word if each else "open" for row in rows for each in outcomes(row)]
    counts = (f"{words.count(word)} {word}" for word in ("met", "missed", "open"))
    return f"Targets: {', '.join(counts)}."


def chart(runs: Sequence[RecordedRun]) -> Any:
    """Return a figure of each row's speed over its peers, with a mark at its first target."""
    from matplotlib.figure import Figure

    def bars(run: RecordedRun) -> dict[str, Outcome]:
        rows = (row for section in sections_of(run).values() for row in section)
        firsts = ((row["row"], next(outcomes(row), None)) for row in rows)
        return {f"{name}: over {o.peer}": o for name, o in firsts if o}

    found = list(map(bars, runs))
    figure = Figure(figsize=(10, sum(1 + len(b) / 5 for b in found)), layout="constrained")
    grid = figure.subplots(len(runs), squeeze=False, height_ratios=[5 + len(b) for b in found])
    for (axes,), run, rows in zip(grid, runs, found, strict=True):
        speeds = [outcome.speed for outcome in rows.values()]
        axes.bar_label(axes.barh(list(rows), speeds), fmt="{:.2f}", padding=2, fontsize=8)
        axes.plot([outcome.target for outcome in rows.values()], list(rows), "k|", label="target")
        axes.set_title(f"Speed on {run.header['card']} (higher is better)", fontsize=11)
        axes.tick_params(labelsize=8)
        axes.margins(x=0.1, y=0.01)
        axes.invert_yaxis()
        axes.legend(loc="lower right")
    return figure
