"""The cells of the Colab notebook, by their ids."""

import json

from tests.support.basics import ROOT

NOTEBOOK = ROOT / "examples" / "colab.ipynb"


def cell(name):
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["id"] == name)


def run_cells(*names):
    """Run these cells in order, and return what they define."""
    defined = {}
    for name in names:
        exec(cell(name), defined)
    return defined
