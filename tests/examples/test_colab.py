"""The notebook: finding the sources, "Run all", and its kernels as compiled code."""

import io
import json
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from tests.support.basics import needs_kernels, run_python
from tests.support.checkout import copy_sources
from tests.support.notebook import NOTEBOOK, cell, run_cells


def zip_of(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return buffer.getvalue()


class TestTheNotebooksSource:
    @pytest.fixture
    def source_after(self, monkeypatch, tmp_path):
        """Run the cell that settles SOURCE, on a Colab where the user uploads some files."""
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

        def run(uploads, source=""):
            colab = SimpleNamespace(files=SimpleNamespace(upload=lambda: uploads))
            monkeypatch.setitem(sys.modules, "google.colab", None if uploads is None else colab)
            exec(cell("source").replace('SOURCE = ""', f"SOURCE = {source!r}"), names := {})
            return names["SOURCE"]

        return run

    def test_nothing_is_asked_for_if_it_is_set_or_in_a_checkout(self, source_after, monkeypatch):
        assert source_after({}, "jaxops.whl") == "jaxops.whl"
        monkeypatch.chdir(NOTEBOOK.parent)
        assert source_after({}) == ".."

    def test_a_wheel_that_was_uploaded_twice(self, source_after):
        wheel = Path(source_after({"jaxops-0.1.0-py3-none-any (1).whl": b"the wheel"}))
        assert (wheel.name, wheel.read_bytes()) == ("jaxops-0.1.0-py3-none-any.whl", b"the wheel")

    @pytest.mark.parametrize("top", ["", "jaxops-main/", "jaxops/"])
    def test_a_zip_with_or_without_a_top_folder(self, source_after, top):
        files = ["pyproject.toml", "jaxops/__init__.py", ".venv/other/pyproject.toml"]
        archive = zip_of("__MACOSX/._jaxops", *(top + name for name in files))
        assert Path(source_after({"jaxops.zip": archive}), "jaxops", "__init__.py").is_file()

    @pytest.mark.parametrize("uploads", [{}, {"a.zip": b"cut off"}, {"a.zip": zip_of("cat.png")}])
    def test_anything_else_is_refused(self, source_after, uploads):
        with pytest.raises(ValueError, match=r"Expected a wheel or a zip .* got \["):
            source_after(uploads)

    def test_outside_colab_it_must_be_set(self, source_after):
        with pytest.raises(ValueError, match="Set SOURCE to a git URL"):
            source_after(None)


MOCK_COLAB = """
import sys
from types import SimpleNamespace

files = SimpleNamespace(upload=lambda: {{"jaxops.zip": open({archive!r}, "rb").read()}})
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
    archive = shutil.make_archive(tmp_path / "jaxops", "zip", tmp_path, checkout.name)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    # Only jaxops itself is installed afresh; the other packages are the test environment's.
    others = "scikit-learn matplotlib"
    cells["install"].source = cell("install").replace(others, f"--no-deps --target {site}")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(MOCK_COLAB.format(archive=str(archive))))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": content}}).execute()

    def printed(name):
        return "".join(output.get("text", "") for output in cells[name].outputs)

    assert (site / "jaxops").is_dir()
    assert "1 x conv_batch_norm + residual + relu\nleft 0" in printed("accelerate")
    assert float(re.search(r"test accuracy: (.*)", printed("train"))[1]) > 0.95
    assert any("image/png" in output.get("data", {}) for output in cells["train"].outputs)
    summary = printed("summary")
    assert f"JAX {jax.__version__}" in summary and len(summary.splitlines()) <= 25
    assert summary.count(": passed\n") == 4 and "FAILED" not in summary, summary
    assert len(re.findall(r"chose \w+; xla \d+\.\d+ ms", summary)) >= 4, summary


def test_a_failed_check_reaches_the_summary(capsys):
    names = run_cells("setup") | {"shape": (16, 256)}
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
    # Four sweeps for the batch norm, and two for the hidden layer.
    assert report["kernels in the step"] == report["launches in a step"] == 6
    assert report["launches of the formula"] == 2
    for name, error in report["errors"].items():
        assert error < 1e-5, name
