"""Write the tables and the chart of `docs/timings.md` from the recorded runs.

python -m benchmarks timings
"""

from pathlib import Path

from benchmarks.card import report
from jaxops._kernels.recorded import recorded_runs

PAGE = Path(__file__).parents[2] / "docs" / "timings.md"
_HEADING = "## Recorded runs\n"


def page_text() -> str:
    """Return the page, with everything below its last heading made anew."""
    introduction, runs = PAGE.read_text(encoding="utf-8").partition(_HEADING)[0], recorded_runs()
    picture = "![Speed over the peers, with the targets](timings.png)"
    parts = ["\n".join(report.markdown(run, level=3)) for run in runs]
    body = "\n\n".join([picture, *parts]) if runs else "No run has been recorded yet."
    return f"{introduction}{_HEADING}\n{body}\n"


def main() -> None:
    PAGE.write_text(page_text(), encoding="utf-8")
    if runs := recorded_runs():
        report.chart(runs).savefig(PAGE.with_suffix(".png"), dpi=90)
