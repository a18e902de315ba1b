"""Draw the chart of `docs/performance.md` from that page's tables, so that the two agree.

python -m benchmarks chart
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.measuring.published import PAGE, table


def grouped_bars(axes: Any, labels: list[str], series: dict[str, list[str]]) -> None:
    height = 0.8 / len(series)
    for i, (name, cells) in enumerate(series.items()):
        places = np.arange(len(labels)) - 0.4 + (i + 0.5) * height
        bars = axes.barh(places, list(map(float, cells)), height, label=name)
        axes.bar_label(bars, cells, padding=2, fontsize=8)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.legend(loc="lower right")


def main() -> None:
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    left, right = figure.subplots(1, 2)

    headings, *rows = table("passes")
    series = {headings[i]: [row[i] for row in rows] for i in (1, 2, 3)}
    grouped_bars(right, [row[0] for row in rows], series)
    right.set_title("Passes over memory, counted for an H100 (fewer is better)", fontsize=11)

    _, *rows = table("network")
    labels = [f"{row[0]}\n{row[1]}" for row in rows]
    series = {"GB moved": [row[2].split()[0] for row in rows]}
    grouped_bars(left, labels, series)
    left.set_title("Bytes moved, counted for an H100 (fewer is better)", fontsize=11)
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)
