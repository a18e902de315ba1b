"""The tables of the manual, which the chart draws and CI holds the counts to."""

import itertools
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def table(first_heading: str, page: str = "performance") -> list[list[str]]:
    """Return the rows of one table, its headings first."""
    text = PAGE.with_stem(page).read_text(encoding="utf-8").replace("`", "")
    lines = itertools.takewhile(bool, text[text.index(f"| {first_heading} |") :].splitlines())
    return [line.strip("| ").split(" | ") for line in lines if "---" not in line]
