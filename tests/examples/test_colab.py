"""The notebook: "Run all", and its kernels as compiled code."""

import json
import re
import shutil

import jax
import pytest

from tests.support.basics import needs_kernels, run_python
from tests.support.checkout import copy_sources
from tests.support.notebook import NOTEBOOK, cell, run_cells

MOCK_COLAB = """
import sys
from types import SimpleNamespace

# Colab puts an upload into the working folder, and numbers a name that is taken.
files = SimpleNamespace(upload=lambda: {"jaxops (1).zip": b"its content"})
sys.modules["google.colab"] = SimpleNamespace(files=files, output=None)  # JAX imports output.
"""


@needs_kernels
@pytest.mark.slow
@pytest.mark.colab
def test_run_all(tmp_path, monkeypatch):
    # Imported here, so that the other tests can be collected without Jupyter.
    import nbclient
    import nbformat

    site, content = tmp_path / "site", tmp_path / "content"
    for folder in (site, content):
        folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("TMPDIR", str(content))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    checkout = copy_sources(tmp_path / "checkout")
    shutil.make_archive(content / "jaxops (1)", "zip", tmp_path, checkout.name)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    # Only jaxops itself is installed afresh; the other packages are the test environment's.
    cells["install"].source = cell("install").replace("matplotlib", f"--no-deps --target {site}")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(MOCK_COLAB))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": content}}).execute()

    def printed(name):
        return "".join(output.get("text", "") for output in cells[name].outputs)

    assert (site / "jaxops").is_dir()
    assert "optax:  [inf]" in printed("right") and "jax.nn: [25 0 0" in printed("right")
    for replaced in ("conv_batch_norm + residual + relu", "attention, causal", "cross-entropy"):
        assert replaced in printed("compare")
    assert any("image/png" in output.get("data", {}) for output in cells["chart"].outputs)
    summary = printed("summary")
    assert f"JAX {jax.__version__}" in summary and len(summary.splitlines()) <= 25
    assert summary.count(": passed\n") == 5 and "FAILED" not in summary, summary
    assert len(re.findall(r"-> [\d.,]+ ms a step, .* MB of scratch", summary)) == 2, summary


def test_a_failed_check_reaches_the_summary(capsys):
    names = run_cells("setup") | {"results": {}}
    with names["check"]("the card"):
        raise RuntimeError("no kernel image\nis available")
    capsys.readouterr()
    exec(cell("summary"), names)
    assert "the card: FAILED: RuntimeError: no kernel image is available" in capsys.readouterr().out


@pytest.mark.kernel
@pytest.mark.cuda_plugin
@pytest.mark.colab
@pytest.mark.slow
@pytest.mark.parametrize("card", ["t4", "h100"])
def test_its_compiled_kernels_match_float64(card):
    report = json.loads(run_python("-m", "tests.support.ptx.notebook_job", card))
    assert report["kernels in the step"] == report["launches in a step"] > 0
    assert report["launches of the formula"] == 2
    for name, error in report["errors"].items():
        assert error < 1e-5, name
