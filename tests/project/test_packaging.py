"""Installing jaxops as a user would, and using it from another folder or from the notebook."""

import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.basics import ROOT, run_python

NOTEBOOK = ROOT / "examples" / "colab.ipynb"


@pytest.fixture
def checkout(tmp_path):
    """The sources as they are now, committed or not."""
    folder = tmp_path / "checkout"
    for package in ("jaxops", "custom_kernels"):
        shutil.copytree(
            ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.slow
def test_a_wheel_built_from_git_trains_in_another_folder(checkout, tmp_path):
    for command in ("init", "add .", "-c user.name=test -c user.email=t@example.com commit -m t"):
        subprocess.run(["git", *command.split()], cwd=checkout, check=True, capture_output=True)
    run_python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, f"git+{checkout.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"jaxops/py.typed", "custom_kernels/mosaic/block.py"} <= set(names)
    # With its dependencies, a dry run shows that the JAX that is there would stay.
    plan = run_python("-m", "pip", "install", "--dry-run", wheel, PYTHONPATH="")
    assert not re.search(r"Would install.*\bjax(lib)?-\d", plan)
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, wheel, PYTHONPATH="")
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (readme_program,) = (program for program in programs if '"accuracy"' in program)
    output = run_python(
        "-c", f"{readme_program}\nprint(jaxops.__file__)", cwd=tmp_path, PYTHONPATH=str(site)
    )
    *_, accuracy, location = output.splitlines()
    assert float(accuracy.split()[-1]) > 0.9 and location.startswith(str(site))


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
            cell = "".join(json.loads(NOTEBOOK.read_text())["cells"][1]["source"])
            exec(cell.replace('SOURCE = ""', f"SOURCE = {source!r}"), names := {})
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


@pytest.mark.slow
@pytest.mark.oldest_jax
def test_the_notebook_runs(checkout, tmp_path, monkeypatch):
    # Imported here, so that the other tests can be collected without Jupyter.
    import nbclient
    import nbformat

    site, content = tmp_path / "site", tmp_path / "content"
    for folder in (site, content):
        folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("TMPDIR", str(content))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    archive = shutil.make_archive(tmp_path / "jaxops", "zip", tmp_path, checkout.name)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    # Only jaxops itself is installed afresh; the other packages are the test environment's.
    install = notebook.cells[2]
    others = "flax scikit-learn matplotlib"
    install.source = install.source.replace(others, f"--no-deps --target {site}")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(MOCK_COLAB.format(archive=str(archive))))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": content}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert (site / "jaxops").is_dir()
    assert "1 x conv_batch_norm + residual + relu\nleft 0" in text
    assert re.search(r"^implementation: (xla|pallas)", text, re.M)
    assert float(re.search(r"test accuracy: (.*)", text)[1]) > 0.95
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    assert len(re.findall(r"^\w+\nxla +\d+\.\d+ ms.*\npallas ", text, re.M)) == 3
